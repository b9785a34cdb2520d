//! `config.gin`, read as data.

/// The bindings of a gin file, with macros resolved.
#[derive(Clone, Debug, Default)]
pub struct Gin {}

/// The value of a binding.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Value {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(String),
    List(Vec<Value>),
    Reference(String),
    Other(String),
}
impl std::fmt::Display for Value {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{self:?}")
    }
}
#[allow(missing_docs)]
impl Gin {
    pub fn parse(_text: &str) -> Result<Self, String> {
        Ok(Self {})
    }
    pub fn get(&self, _name: &str) -> Option<&Value> {
        None
    }
    pub fn bindings(&self) -> impl Iterator<Item = (&str, &Value)> {
        std::iter::empty()
    }
    pub fn imports(&self) -> &[String] {
        &[]
    }
    pub fn includes(&self) -> &[String] {
        &[]
    }
}
