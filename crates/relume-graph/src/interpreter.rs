//! From a graph's layers to a plan.

use std::collections::{HashMap, HashSet};

use relume_formats::ncnn::{Graph, Layer};
use relume_formats::{Checkpoint, StoredTensor};
use relume_tensor::DType;

use crate::Checked;
use crate::layers::{self, Rule};
use crate::plan::{Plan, Value};

/// A graph whose layers are all supported.
pub struct Interpreter<'a> {
    graph: &'a Graph,
    /// For each layer; an `Input` has no rule.
    rules: Vec<(Option<Rule>, Vec<&'a StoredTensor>)>,
}

impl<'a> Interpreter<'a> {
    /// Fails with a sentence for each thing that is not supported. Panics unless the checkpoint has a graph.
    pub fn new(checkpoint: &'a Checkpoint) -> Result<Self, Vec<String>> {
        let graph = checkpoint.graph.as_ref().expect("the checkpoint is a graph");
        let stored: HashMap<_, _> = checkpoint.tensors.iter().map(|tensor| (&tensor.name, tensor)).collect();
        let (mut rules, mut faults, mut int8_blobs) = (Vec::new(), Faults::default(), HashSet::new());
        for layer in &graph.layers {
            let tensors: Vec<_> = layer.tensors.iter().map(|name| stored[name]).collect();
            let has = |role: &str| layer.tensors.iter().any(|name| name.ends_with(role));
            let takes_int8 = layer.bottoms.first().is_some_and(|blob| int8_blobs.contains(blob));
            if has("/output_scale") || (takes_int8 && !has("/input_scale")) {
                int8_blobs.extend(&layer.tops);
            }
            if !has("/weight_scales") && tensors.iter().any(|tensor| tensor.dtype == Some(DType::I8)) {
                faults.add(format!("{} has int8 weights, but no scales for them", layer.kind), layer);
            }
            let rule = (layer.kind != "Input").then(|| layers::rule(layer, takes_int8)).transpose();
            match rule {
                Ok(rule) => rules.push((rule, tensors)),
                Err(causes) => causes.into_iter().for_each(|cause| faults.add(cause, layer)),
            }
        }
        if faults.causes.is_empty() { Ok(Self { graph, rules }) } else { Err(faults.sentences()) }
    }

    /// Lowers the graph for a shape of each input, in the graph's order. An error names the layer.
    pub fn plan(&self, shapes: &[Vec<usize>]) -> Checked<Plan> {
        assert_eq!(shapes.len(), self.graph.inputs().count());
        let mut readers = HashMap::<&str, usize>::new();
        for blob in self.graph.layers.iter().flat_map(|layer| &layer.bottoms) {
            *readers.entry(blob).or_default() += 1;
        }
        let (mut plan, mut blobs, mut shapes) = (Plan::default(), HashMap::<&str, Value>::new(), shapes.iter());
        for (layer, (rule, tensors)) in self.graph.layers.iter().zip(&self.rules) {
            let bottoms: Vec<_> = layer.bottoms.iter().map(|blob| blobs[&**blob]).collect();
            let tops = match rule {
                Some(rule) => rule.lower(&mut plan, &bottoms, tensors),
                None => plan.input(shapes.next().expect("they were counted")).map(|input| vec![input]),
            };
            let tops = tops.map_err(|cause| layer_error(layer, &bottoms, &cause))?;
            for (blob, top) in layer.tops.iter().zip(tops) {
                // An output is read by the caller.
                plan.hold(top, readers.get(&**blob).copied().unwrap_or(1));
                blobs.insert(blob, top);
            }
            bottoms.iter().for_each(|&bottom| plan.release(bottom));
        }
        self.graph.outputs().into_iter().try_for_each(|blob| plan.output(blobs[blob]))?;
        Ok(plan)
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
