//! `config.gin`, read as data.

mod include;
mod literal;
mod statement;

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::path::Path;

use literal::Evaluator;
use relume_diagnostic::{At, Diagnostic};
use statement::Statement;

/// The bindings of a gin file, with macros resolved.
#[derive(Clone, Debug, Default)]
pub struct Gin {
    bindings: BTreeMap<String, Value>,
    /// By their scope, which may be empty, and the last two parts of their name.
    by_scope: HashMap<(String, String), Value>,
    macros: HashMap<String, Value>,
    imports: Vec<String>,
    includes: Vec<String>,
}

/// The value of a binding. It is displayed as gin would write it, with tuples as lists.
#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    /// Python's `None`.
    None,
    /// `True` or `False`.
    Bool(bool),
    /// An integer.
    Int(i64),
    /// A float.
    Float(f64),
    /// A string, without its quotes and escapes.
    Text(String),
    /// A list or a tuple.
    List(Vec<Value>),
    /// What follows an `@`, such as `network.T5Config()`.
    Reference(String),
    /// A dict, a macro that the file does not define, or anything else, as written.
    Other(String),
}

impl Gin {
    /// Parses the text of a gin file. Nothing is imported, included or run.
    pub fn parse(text: &str) -> Result<Self, String> {
        Self::of(&statement::parse(text)?)
    }

    /// Reads a file, and those that it includes from its folder, one above that, or the current one.
    pub fn open(path: &Path) -> Result<Self, Diagnostic> {
        Self::of(&include::statements(path, &mut 0)?).at(path)
    }

    fn of(statements: &[Statement]) -> Result<Self, String> {
        let mut gin = Self::default();
        let mut macros = HashMap::new();
        let (mut scoped, mut unscoped) = (BTreeMap::new(), BTreeMap::new());
        for statement in statements {
            match statement {
                Statement::Import(module) => gin.imports.push(module.clone()),
                Statement::Include(file) => gin.includes.push(file.clone()),
                Statement::Macro(name, value) => drop(macros.insert(name.as_str(), value.as_str())),
                Statement::Binding(name, value) if name.contains('/') => drop(scoped.insert(last_two(name), value)),
                Statement::Binding(name, value) => drop(unscoped.insert(last_two(name), value)),
            }
        }
        scoped.append(&mut unscoped);
        let mut evaluator = Evaluator::new(&macros);
        for (name, value) in scoped {
            gin.bindings.insert(name.into(), evaluator.evaluate(value)?);
        }
        let mut evaluator = Evaluator::new(&macros);
        for statement in statements {
            if let Statement::Binding(name, value) = statement {
                let scope = name.rsplit_once('/').map_or("", |(scope, _)| scope);
                gin.by_scope.insert((scope.into(), last_two(name).into()), evaluator.evaluate(value)?);
            }
        }
        for (&name, value) in &macros {
            gin.macros.insert(name.into(), evaluator.evaluate(value)?);
        }
        Ok(gin)
    }

    /// The binding whose last two parts are those of `name`, such as `T5Config.emb_dim`: the last one without a scope,
    /// or else the last one with any. A name without a dot is a macro's.
    pub fn get(&self, name: &str) -> Option<&Value> {
        self.bindings.get(last_two(name)).or_else(|| self.macros.get(name))
    }

    /// The binding that code in `scope` sees: the last one in that scope, or else the last one without any.
    pub fn get_in(&self, scope: &str, name: &str) -> Option<&Value> {
        [scope, ""].into_iter().find_map(|scope| self.by_scope.get(&(scope.into(), last_two(name).into())))
    }

    /// Every binding in effect, sorted by the last two parts of its name. Macros are not among them.
    pub fn bindings(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.bindings.iter().map(|(name, value)| (name.as_str(), value))
    }

    /// The imported modules, such as `t5x.examples.scalable_t5.network`.
    pub fn imports(&self) -> &[String] {
        &self.imports
    }

    /// The included files whose bindings are not here.
    pub fn includes(&self) -> &[String] {
        &self.includes
    }
}

/// Reads one Python literal.
pub(crate) fn literal(text: &str) -> Result<Value, String> {
    Evaluator::new(&HashMap::new()).evaluate(text)
}

fn last_two(name: &str) -> &str {
    let name = name.rsplit_once('/').map_or(name, |(_, name)| name);
    name.rmatch_indices('.').nth(1).map_or(name, |(dot, _)| &name[dot + 1..])
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => f.write_str("None"),
            Self::Bool(value) => f.write_str(if *value { "True" } else { "False" }),
            Self::Int(value) => write!(f, "{value}"),
            Self::Float(value) => write!(f, "{value:?}"),
            Self::Text(text) => {
                f.write_str("'")?;
                text.chars().try_for_each(|c| match c {
                    '\'' | '\\' => write!(f, "\\{c}"),
                    _ if c.is_control() => write!(f, "\\x{:02x}", u32::from(c)),
                    _ => write!(f, "{c}"),
                })?;
                f.write_str("'")
            }
            Self::List(items) => write!(f, "[{}]", items.iter().map(Self::to_string).collect::<Vec<_>>().join(", ")),
            Self::Reference(name) => write!(f, "@{name}"),
            Self::Other(text) => f.write_str(text),
        }
    }
}
