//! `model-info.txt`, as T5X pads it.

use super::t5x::Variable;
use crate::gin::{Gin, Value};

/// The options of T5X's standard rules from logical axes to mesh axes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Partitioning {
    parameters_in_two: bool,
    activations_in_two: bool,
}

impl Partitioning {
    /// As a run's `config.gin` sets them.
    pub fn of(gin: Option<&Gin>) -> Self {
        let is_two = |option: &str| {
            let key = format!("standard_logical_axis_rules.{option}_partitioning_dims");
            gin.and_then(|gin| gin.get(&key)) == Some(&Value::Int(2))
        };
        Self { parameters_in_two: is_two("parameter"), activations_in_two: is_two("activation") }
    }

    fn spec(self, axes: &[&str]) -> String {
        let is_split = |axis: &&str| ["vocab", "mlp", "heads", "joined_kv"].contains(axis);
        tuple(axes.iter().map(|axis| match *axis {
            "embed" if self.activations_in_two && !axes.iter().any(is_split) => "'model'",
            "embed" if self.parameters_in_two => "'data'",
            _ if is_split(axis) => "'model'",
            _ => "None",
        }))
    }
}

/// The text that lists these arrays.
pub fn model_info(variables: &[Variable], partitioning: Partitioning) -> String {
    let under = |root: &'static str| {
        let mut found: Vec<_> = variables.iter().filter_map(|v| Some((v.name.strip_prefix(root)?, v))).collect();
        found.sort_by(|(a, _), (b, _)| a.split('/').cmp(b.split('/')));
        found
    };
    let lines = |found: &[(&str, &Variable)]| -> String {
        found.iter().map(|(name, variable)| line(name, variable, partitioning)).collect()
    };
    let (parameters, state) = (under("target/"), under("state/"));
    let total: u128 = parameters.iter().map(|(_, variable)| elements(variable)).sum();
    format!("{}Total number of parameters: {total}\n\n{}", lines(&parameters), lines(&state))
}

fn line(name: &str, variable: &Variable, partitioning: Partitioning) -> String {
    let (shape, spec) = match &variable.axes {
        Some(axes) => {
            let sizes: Vec<_> = axes.iter().zip(&variable.shape).map(|(axis, size)| format!("{axis}={size}")).collect();
            (format!("({})", sizes.join(", ")), partitioning.spec(axes))
        }
        None => (tuple(variable.shape.iter()), "None".into()),
    };
    format!("Variable {name:<80} size {:<12} shape {shape:<40} partition spec {spec}\n", elements(variable))
}

fn elements(variable: &Variable) -> u128 {
    relume_tensor::element_count(&variable.shape).unwrap_or(usize::MAX) as u128
}

/// In Python's notation.
fn tuple(items: impl Iterator<Item = impl ToString>) -> String {
    let items: Vec<_> = items.map(|item| item.to_string()).collect();
    format!("({}{})", items.join(", "), if items.len() == 1 { "," } else { "" })
}
