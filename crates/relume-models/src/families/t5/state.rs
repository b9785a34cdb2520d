//! A T5X training state, from its parameters' stored names and shapes: their logical axes, and Adafactor's moments.

use std::collections::HashMap;

use relume_formats::gin::{Gin, Value};
use relume_formats::write::Entry;
use relume_formats::write::t5x::Variable;
use relume_tensor::{Bytes, DType, Tensor};

/// The array that counts the updates.
pub const STEP: &str = "state/step";
/// Adafactor's default `min_dim_size_to_factor`.
const LEAST_FACTORED: usize = 128;

/// The axis along which a run stacks its layers, if it does.
pub fn scan_axis(gin: Option<&Gin>) -> usize {
    match gin.and_then(|gin| gin.get("T5Config.param_scan_axis")) {
        Some(&Value::Int(axis)) => usize::try_from(axis).unwrap_or(1),
        _ => 1,
    }
}

/// The value of [`STEP`], if it fits T5X's type.
pub fn step_tensor(step: u64) -> Option<Tensor> {
    Tensor::new(DType::I32, Vec::new(), Bytes::new(vec![i32::try_from(step).ok()?])).ok()
}

/// The arrays that default Adafactor keeps for `parameters`, whose names start with `target/`: for each in turn its
/// `m`, `v`, `v_col` and `v_row`, and last the step. A fresh state is all zeros.
pub fn adafactor(parameters: &[Entry], scan_axis: usize) -> Vec<Entry> {
    let moments = parameters.iter().flat_map(|(name, _, shape)| {
        let factors = factors(shape, &logical_axes(name, shape.len(), scan_axis).unwrap_or_default(), LEAST_FACTORED);
        let [v, v_col, v_row] = match factors {
            Some([rows, columns]) => [vec![1], columns, rows],
            None => [shape.clone(), vec![1], vec![1]],
        };
        let scope = name.replacen("target/", "state/param_states/", 1);
        [("m", vec![1]), ("v", v), ("v_col", v_col), ("v_row", v_row)]
            .map(|(slot, shape)| (format!("{scope}/{slot}"), DType::F32, shape))
    });
    moments.chain([(STEP.into(), DType::I32, Vec::new())]).collect()
}

/// The shapes of `v_row` and `v_col`, if the second moment is factored, as a matrix is from a side of `least` on.
pub fn factors(shape: &[usize], axes: &[&str], least: usize) -> Option<[Vec<usize>; 2]> {
    match *shape {
        [rows, columns] if !axes.contains(&"layers") => {
            (rows.min(columns) >= least).then(|| [vec![rows.min(columns)], vec![rows.max(columns)]])
        }
        _ if axes.contains(&"embed") && axes.iter().any(|axis| ["mlp", "heads", "kv"].contains(axis)) => {
            let keep = |is_kept: fn(&str) -> bool| {
                axes.iter().zip(shape).filter(|(axis, _)| is_kept(axis)).map(|(_, &size)| size).collect()
            };
            Some([keep(|axis| matches!(axis, "embed" | "layers")), keep(|axis| axis != "embed")])
        }
        _ => None,
    }
}

/// Gives each array of a state its logical axes: a parameter has them, and so has a moment of its parameter's shape.
pub fn variables(layout: &[Entry], scan_axis: usize) -> Vec<Variable> {
    let shapes: HashMap<_, _> = layout.iter().map(|(name, _, shape)| (&**name, shape)).collect();
    let variable = |(name, dtype, shape): &Entry| {
        let owner = match name.strip_prefix("state/param_states/").and_then(|slot| slot.rsplit_once('/')) {
            Some((_, "v_row" | "v_col")) => String::new(),
            Some((path, _)) => format!("target/{path}"),
            None => name.clone(),
        };
        let axes = logical_axes(&owner, shape.len(), scan_axis).filter(|_| shapes.get(&*owner) == Some(&shape));
        Variable { name: name.clone(), dtype: *dtype, shape: shape.clone(), axes }
    };
    layout.iter().map(variable).collect()
}

fn logical_axes(name: &str, rank: usize, scan_axis: usize) -> Option<Vec<&'static str>> {
    let path: Vec<_> = name.strip_prefix("target/")?.split('/').collect();
    let is_stacked = matches!(path[..], [side, stack, ..] if stack == side || stack == "layers");
    let mut axes = match (&path[..], rank.checked_sub(is_stacked.into())?) {
        ([.., "scale"], 1) => vec!["embed"],
        ([.., "embedding"], 2) => vec!["vocab", "embed"],
        ([.., "rel_embedding"], 2) => vec!["heads", "relpos_buckets"],
        ([.., "logits_dense", _], 2) => vec!["embed", "vocab"],
        ([.., "query" | "key" | "value", _], 2) => vec!["embed", "joined_kv"],
        ([.., "query" | "key" | "value", _], 3) => vec!["embed", "heads", "kv"],
        ([.., "out", _], 2) => vec!["joined_kv", "embed"],
        ([.., "out", _], 3) => vec!["heads", "kv", "embed"],
        ([.., "wo", _], 2) => vec!["mlp", "embed"],
        ([.., "mlp", _, _], 2) => vec!["embed", "mlp"],
        _ => return None,
    };
    if is_stacked {
        axes.insert(scan_axis.min(axes.len()), "layers");
    }
    Some(axes)
}
