//! What is done with whichever family a checkpoint is of.

use std::any::Any;
use std::sync::Arc;

use relume_compute::Backend;
use relume_diagnostic::{Diagnostic, Result};
use relume_formats::Checkpoint;

use crate::contract::recognised::Recognised;
use crate::contract::training::Trainable;
use crate::contract::{
    Family, Info, LanguageModel, LoadOptions, Network, Overrides, ParameterStore, Spec, Weights, scopes,
};
use crate::families::{self, with_families};

macro_rules! dispatch {
    ($($module:ident::$family:ident,)*) => {
        /// Every family.
        pub const FAMILIES: &[&Info] = &[$(&<families::$module::$family>::INFO),*];

        /// Finds the checkpoint's family, and gives unshaped tensors their shapes. `overrides` are fields of the config.
        pub fn recognise(checkpoint: &mut Checkpoint, overrides: &Overrides) -> Option<Recognised> {
            scopes::recognise(checkpoint, |checkpoint| {
                None$(.or_else(|| Recognised::of::<families::$module::$family>(checkpoint, overrides)))*
            })
        }

        /// The model that a checkpoint's shapes describe, or else its settings, named as its own framework names it.
        pub fn describe(source: &Checkpoint, overrides: &Overrides) -> Result<Recognised> {
            let unknown = || format!("it describes none of the families that can be initialised ({})", members());
            None$(.or_else(|| Recognised::for_init::<families::$module::$family>(source, overrides)))*
                .ok_or_else(unknown)?
        }

        /// Binding is generic over the backend, so a `dyn Spec` cannot offer it.
        fn bind<B: Backend>(spec: &dyn Spec, weights: Weights<B>) -> Result<Network> {
            $(if let Some(family) = (spec as &dyn Any).downcast_ref::<families::$module::$family>() {
                return family.bind(weights);
            })*
            unreachable!("every spec comes from the list")
        }
    };
}
with_families!(dispatch);

/// The members of every family, for a message.
pub fn members() -> String {
    FAMILIES.iter().rev().map(|info| info.members).collect::<Vec<_>>().join(", ")
}

/// The names of the files that some family reads beside its weights.
pub fn side_files() -> Vec<&'static str> {
    FAMILIES.iter().flat_map(|info| info.side_files).copied().collect()
}

/// Reads and packs the weights of the checkpoint that `recognised` was made from.
pub fn load<B: Backend>(
    recognised: &Recognised,
    checkpoint: &Checkpoint,
    backend: Arc<B>,
    options: &LoadOptions,
) -> Result<Network> {
    let model = recognised.sound().map_err(|problem| Diagnostic::at(&checkpoint.path, problem))?;
    bind(&*model.spec, Weights::load(checkpoint, &model.naming, backend, options)?)
}

impl Trainable<'_> {
    /// The model, on a backend that holds its parameters, unless it is a policy.
    pub fn bind<B: ParameterStore>(&self, backend: Arc<B>) -> Result<Option<Box<dyn LanguageModel>>> {
        let parameters = self.parameters();
        if parameters.info.is_policy {
            return Ok(None);
        }
        Ok(match bind(&*parameters.spec, Weights::lent(&parameters.naming, backend))? {
            Network::Language(model) => Some(model),
            Network::Policy(_) => None,
        })
    }
}
