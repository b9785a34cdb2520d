//! From a graph's layers to a plan.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};

use relume_formats::ncnn::{Graph, Layer};
use relume_formats::{Checkpoint, StoredTensor};
use relume_tensor::DType;

use crate::Checked;
use crate::layers::{self, Rule};
use crate::plan::{Plan, Value};

/// The layers that may read a blob whose number of rows is only known once it is computed.
const TAKE_VARYING_ROWS: [&str; 5] = ["Split", "Noop", "ROIPooling", "ROIAlign", "PSROIPooling"];

/// A graph, or a part of one, whose layers are all supported.
pub struct Interpreter<'a> {
    /// Without the `Input` layers.
    layers: Vec<(&'a Layer, Rule, Vec<&'a StoredTensor>)>,
    inputs: Vec<Input<'a>>,
    outputs: Vec<&'a str>,
}

/// A blob that the caller gives.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    /// Its name.
    pub blob: &'a str,
    /// The layer that it is a top of.
    pub layer: &'a Layer,
    /// Whether only attention reads it, as its KV cache. That is empty at first.
    pub is_cache: bool,
}

impl<'a> Interpreter<'a> {
    /// Fails with a sentence for each thing that is not supported. Panics unless the checkpoint has a graph.
    pub fn new(checkpoint: &'a Checkpoint) -> Result<Self, Vec<String>> {
        let graph = graph_of(checkpoint);
        Self::of(checkpoint, graph.blobs().map(String::as_str).collect(), &[], graph.outputs())
    }

    /// Only the layers that the `wanted` blobs need, if the `given` ones are at hand. Either may be inner blobs.
    pub fn between(checkpoint: &'a Checkpoint, given: &[&str], wanted: &[&str]) -> Result<Self, Vec<String>> {
        let graph = graph_of(checkpoint);
        let own = |name: &&str| {
            let found = graph.blobs().find(|blob| blob == name).map(String::as_str);
            found.ok_or_else(|| vec![no_such_blob(graph, name)])
        };
        let outputs = wanted.iter().map(own).collect::<Result<Vec<_>, _>>()?;
        let mut needed: HashSet<_> = outputs.iter().copied().collect();
        for layer in graph.layers.iter().rev() {
            if must_run(layer, &needed, given) {
                needed.extend(layer.bottoms.iter().map(String::as_str));
            }
        }
        Self::of(checkpoint, needed, given, outputs)
    }

    fn of(
        checkpoint: &'a Checkpoint,
        needed: HashSet<&str>,
        given: &[&str],
        outputs: Vec<&'a str>,
    ) -> Result<Self, Vec<String>> {
        let stored: HashMap<_, _> = checkpoint.tensors.iter().map(|tensor| (&tensor.name, tensor)).collect();
        let (mut layers, mut inputs) = (Vec::new(), Vec::new());
        let (mut faults, mut int8_blobs) = (Faults::default(), HashSet::new());
        for layer in &graph_of(checkpoint).layers {
            let has = |role: &str| layer.tensors.iter().any(|name| name.ends_with(role));
            let takes_int8 = layer.bottoms.first().is_some_and(|blob| int8_blobs.contains(blob));
            if has("/output_scale") || (takes_int8 && !has("/input_scale") && layer.kind != "Cast") {
                int8_blobs.extend(&layer.tops);
            }
            let is_input = |blob: &&str| needed.contains(blob) && (layer.kind == "Input" || given.contains(blob));
            let own = layer.tops.iter().map(String::as_str).filter(is_input);
            inputs.extend(own.map(|blob| Input { blob, layer, is_cache: false }));
            if layer.kind == "Input" || !must_run(layer, &needed, given) {
                continue;
            }
            let tensors: Vec<_> = layer.tensors.iter().map(|name| stored[name]).collect();
            if !has("_scales") && tensors.iter().any(|tensor| tensor.dtype == Some(DType::I8)) {
                faults.add(format!("{} has int8 weights, but no scales for them", layer.kind), layer);
            }
            match layers::rule(layer, takes_int8) {
                Ok(rule) => layers.push((layer, rule, tensors)),
                Err(causes) => causes.into_iter().for_each(|cause| faults.add(cause, layer)),
            }
        }
        let others = layers.iter().flat_map(|(layer, rule, _)| &layer.bottoms[..layer.bottoms.len() - rule.caches]);
        let others: HashSet<_> = others.map(String::as_str).chain(outputs.iter().copied()).collect();
        let caches = layers.iter().flat_map(|(layer, rule, _)| layer.bottoms.iter().rev().take(rule.caches));
        let caches: HashSet<_> = caches.map(String::as_str).collect();
        inputs
            .iter_mut()
            .for_each(|input| input.is_cache = caches.contains(input.blob) && !others.contains(input.blob));
        if faults.causes.is_empty() { Ok(Self { layers, inputs, outputs }) } else { Err(faults.sentences()) }
    }

    /// In the order in which the graph makes them.
    pub fn inputs(&self) -> &[Input<'a>] {
        &self.inputs
    }

    /// The blobs that a plan gives.
    pub fn outputs(&self) -> &[&'a str] {
        &self.outputs
    }

    /// Lowers the layers for a shape of each input, which for a cache may hold nothing. An error names the layer.
    pub fn plan(&self, shapes: &[Vec<usize>]) -> Checked<Plan> {
        assert_eq!(shapes.len(), self.inputs.len());
        let mut readers = HashMap::<&str, usize>::new();
        let bottoms = self.layers.iter().flat_map(|(layer, ..)| &layer.bottoms).map(String::as_str);
        for blob in bottoms.chain(self.outputs.iter().copied()) {
            *readers.entry(blob).or_default() += 1;
        }
        let (mut plan, mut blobs) = (Plan::default(), HashMap::<&str, Option<Value>>::new());
        for (input, shape) in self.inputs.iter().zip(shapes) {
            let is_empty = input.is_cache && shape.contains(&0);
            let value = plan.input(if is_empty { &[1] } else { shape });
            let value = value.map_err(|cause| layer_error(input.layer, &[], &cause))?;
            plan.hold(value, readers.get(input.blob).copied().unwrap_or(0));
            blobs.insert(input.blob, (!is_empty).then_some(value));
        }
        for (layer, rule, tensors) in &self.layers {
            let bottoms: Vec<_> = layer.bottoms.iter().filter_map(|blob| blobs[&**blob]).collect();
            let tops = match bottoms.iter().any(|&bottom| plan.rows_vary(bottom)) {
                true if !TAKE_VARYING_ROWS.contains(&&*layer.kind) => {
                    Err("it cannot take a list of boxes, whose length varies; ask for that blob as an output".into())
                }
                _ => rule.lower(&mut plan, &bottoms, tensors),
            };
            for (blob, top) in layer.tops.iter().zip(tops.map_err(|cause| layer_error(layer, &bottoms, &cause))?) {
                // One that the caller gives wins.
                if let Entry::Vacant(place) = blobs.entry(blob) {
                    plan.hold(top, readers.get(&**blob).copied().unwrap_or(0));
                    place.insert(Some(top));
                }
            }
            bottoms.iter().for_each(|&bottom| plan.release(bottom));
        }
        self.outputs.iter().try_for_each(|blob| plan.output(blobs[blob].expect("an output is no empty cache")))?;
        Ok(plan)
    }
}

fn graph_of(checkpoint: &Checkpoint) -> &Graph {
    checkpoint.graph.as_ref().expect("the checkpoint is a graph")
}

fn must_run(layer: &Layer, needed: &HashSet<&str>, given: &[&str]) -> bool {
    layer.tops.iter().any(|blob| needed.contains(&**blob) && !given.contains(&&**blob))
}

fn no_such_blob(graph: &Graph, name: &str) -> String {
    match graph.layers.iter().find(|layer| layer.name == name) {
        Some(layer) => format!("{name:?} is a layer and no blob; it makes {:?}", layer.tops),
        None => {
            format!("the graph has no blob {name:?}; each line of its .param names those that a layer reads and makes")
        }
    }
}

fn layer_error(layer: &Layer, bottoms: &[Value], cause: &str) -> String {
    let given = layer.bottoms.iter().zip(bottoms).map(|(blob, value)| format!("{blob:?} {:?}", value.shape()));
    match given.collect::<Vec<_>>().join(", ") {
        given if given.is_empty() => format!("{}: {cause}", layer.title()),
        given => format!("{} is given {given}, but {cause}", layer.title()),
    }
}

/// Each cause once, with the first layer that has it and how many do.
#[derive(Default)]
struct Faults<'a> {
    causes: Vec<(String, &'a Layer, usize)>,
    places: HashMap<String, usize>,
}

impl<'a> Faults<'a> {
    fn add(&mut self, cause: String, layer: &'a Layer) {
        let place = *self.places.entry(cause.clone()).or_insert(self.causes.len());
        match self.causes.get_mut(place) {
            Some((.., count)) => *count += 1,
            None => self.causes.push((cause, layer, 1)),
        }
    }

    fn sentences(self) -> Vec<String> {
        let sentence = |(cause, layer, count): (String, &Layer, usize)| match count {
            1 => format!("{cause} (layer {:?})", layer.name),
            _ => format!("{cause} (layer {:?} and {} more)", layer.name, count - 1),
        };
        self.causes.into_iter().map(sentence).collect()
    }
}
