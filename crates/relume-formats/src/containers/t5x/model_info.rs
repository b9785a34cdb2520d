//! `model-info.txt`: a line for each array of a run, with its shape and partitioning.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use relume_diagnostic::{At, Diagnostic, Result, message};
use relume_tensor::element_count;

use crate::containers::Manifest;
use crate::containers::unsupported::TENSORFLOW;
use crate::encodings::tree;
use crate::error::Parsed;
use crate::files::paths;
use crate::gin::{self, Value};
use crate::stored::Source;
use crate::{Checkpoint, Format, StoredTensor, limits, read_text};

pub const MANIFEST: Manifest = Manifest { name: "model-info.txt", is_in: |text| text.lines().any(is_variable), open };

const TOTAL: &str = "Total number of parameters:";
const NO_DATA: &str =
    "it lists a T5X model's tensors but holds no weights; running needs the run's checkpoint_N folder";

fn open(path: &Path, text: &str) -> Result<Checkpoint> {
    let mut checkpoint = Checkpoint::new(path, Format::T5x, vec![paths::parent(path)]);
    checkpoint.tensors = parse(path, text).at(path)?;
    checkpoint.mark_manifest(NO_DATA);
    if !text.contains(TOTAL) {
        checkpoint.problems.push(Diagnostic::at(path, "it lacks its total, so it may be cut short"));
    }
    checkpoint.load_gin_settings();
    Ok(checkpoint)
}

/// Adds what the run's file says of partitioning. No result depends on it, so a damaged file is only noted.
pub fn add_partitions(checkpoint: &mut Checkpoint) {
    let Some(path) = checkpoint.side_file(MANIFEST.name).transpose() else { return };
    match path.and_then(|path| parse(&path, &read_text(&path)?).at(&path)) {
        Ok(listed) => {
            let listed: HashMap<_, _> = listed.iter().map(|entry| (&entry.name, entry)).collect();
            for tensor in &mut checkpoint.tensors {
                let entry = listed.get(&tensor.name).filter(|entry| entry.shape == tensor.shape);
                tensor.partition = entry.and_then(|entry| entry.partition.clone()).or(tensor.partition.take());
            }
        }
        Err(error) => checkpoint.notes.push(Diagnostic::note(message!("The partitioning is unknown ({}).", error))),
    }
}

/// What follows `Variable`, which a pasted page or a log may have put something before.
fn variable(line: &str) -> Option<impl Iterator<Item = &str>> {
    let mut words = line.split_whitespace();
    words.find(|&word| word == "Variable").map(|_| words)
}

fn is_variable(line: &str) -> bool {
    variable(line).is_some_and(|mut words| words.nth(1) == Some("size"))
}

fn parse(path: &Path, text: &str) -> Parsed<Vec<StoredTensor>> {
    let (path, source) = (Arc::from(path), Source::Absent(NO_DATA.into()));
    let mut tensors = Vec::new();
    let (mut elements, mut is_past_total) = (0u128, false);
    for (line, number) in text.lines().zip(1..) {
        if let Some((_, total)) = line.split_once(TOTAL) {
            let total = total.split_whitespace().next().unwrap_or_default();
            if total.parse() != Ok(elements) {
                return Err(format!("line {number} gives {total:?} parameters, but the lines above list {elements}"));
            }
            is_past_total = true;
        } else if is_variable(line) && line.contains(" slice_size ") {
            return Err(format!("Mesh TensorFlow wrote it, so {TENSORFLOW}"));
        } else if is_variable(line) {
            let entry = Entry::parse(line).ok_or_else(|| format!("line {number} is cut short or damaged"))?;
            let is_state = is_past_total || entry.name == "step" || entry.name.starts_with("param_states/");
            elements += if is_state { 0 } else { entry.size as u128 };
            let name = format!("{}/{}", if is_state { "state" } else { "target" }, entry.name);
            let named = StoredTensor::named(name, &path, source.clone());
            let tensor = StoredTensor { shape: Some(entry.shape), partition: entry.partition, is_state, ..named };
            tree::push(&mut tensors, tensor)?;
        }
    }
    if tensors.is_empty() { Err("it lists no variables".into()) } else { Ok(tensors) }
}

struct Entry<'a> {
    name: &'a str,
    size: usize,
    shape: Vec<usize>,
    partition: Option<Vec<Option<String>>>,
}

impl<'a> Entry<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let mut words = variable(line)?;
        let (name, size) = (words.next()?, words.nth(1)?.parse().ok()?);
        let rest: String = words.collect();
        let (axes, spec) = rest.strip_prefix("shape(")?.split_once(")partitionspec")?;
        let sizes = axes.split_terminator(',').map(|axis| axis.rsplit('=').next()?.parse().ok());
        let shape: Vec<usize> = sizes.collect::<Option<_>>()?;
        let partition = if spec.starts_with("None") { None } else { Some(mesh_axes(spec, shape.len())?) };
        (shape.len() <= limits::RANK && element_count(&shape)? == size).then_some(Self { name, size, shape, partition })
    }
}

/// Reads `(None,'model')` or `PartitionSpec('model')`. An axis split over several mesh axes has them joined by `+`.
fn mesh_axes(spec: &str, rank: usize) -> Option<Vec<Option<String>>> {
    let inner = spec.split_once('(')?.1.rsplit_once(')')?.0;
    let Value::List(axes) = gin::literal(&format!("[{inner}]")).ok()? else { return None };
    let text = |axis: &Value| if let Value::Text(name) = axis { Some(name.clone()) } else { None };
    let mesh_axis = |axis: &Value| match axis {
        Value::List(names) => Some(names.iter().filter_map(text).collect::<Vec<_>>().join("+")),
        single => text(single),
    };
    Some((0..rank).map(|axis| axes.get(axis).and_then(mesh_axis)).collect())
}
