//! `config.gin`, read as data.

/// The bindings of a gin file, with macros resolved.
#[derive(Clone, Debug, Default)]
pub struct Gin {}
