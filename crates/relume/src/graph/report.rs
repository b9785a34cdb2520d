//! What `inspect` says of a graph.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use relume_graph::Interpreter;
use serde::{Serialize, Serializer};

use super::language::Wiring;

/// An ncnn graph.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct GraphReport {
    /// Whether it runs layer by layer. If not, it is exactly a model of a known family, and runs as that.
    pub interpreted: bool,
    /// With the shapes that the graph suggests. Most image graphs take other sizes too.
    pub inputs: Vec<Blob>,
    /// With the shapes that follow from those.
    pub outputs: Vec<Blob>,
    /// How many layers there are of each type, the commonest first.
    #[serde(serialize_with = "as_map")]
    pub layers: Vec<(String, usize)>,
}

/// An input or an output of a graph.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Blob {
    /// Its name.
    pub name: String,
    /// Outermost first, without a batch axis, if it is known.
    pub shape: Option<Vec<usize>>,
}

fn as_map<S: Serializer>(counts: &[(String, usize)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(counts.iter().cloned())
}

impl GraphReport {
    pub(crate) fn of(stored: &relume_formats::Checkpoint, interpreted: bool) -> Option<Self> {
        let graph = stored.graph.as_ref()?;
        let inputs: Vec<_> = graph
            .input_blobs()
            .map(|(layer, blob)| Blob { name: blob.into(), shape: layer.declared_shape() })
            .collect();
        let plan = Interpreter::new(stored).ok().and_then(|interpreter| match Wiring::of(graph) {
            Some(wiring) => wiring.plan(&interpreter).ok(),
            None => interpreter.plan(&inputs.iter().map(|blob| blob.shape.clone()).collect::<Option<Vec<_>>>()?).ok(),
        });
        let mut shapes = plan.iter().flat_map(|plan| {
            plan.output_shapes().into_iter().enumerate().map(|(index, shape)| (!plan.is_list(index)).then_some(shape))
        });
        let outputs = graph
            .outputs()
            .into_iter()
            .map(|name| Blob { name: name.into(), shape: shapes.next().flatten() })
            .collect();

        let mut counts = BTreeMap::<String, usize>::new();
        graph.layers.iter().for_each(|layer| *counts.entry(layer.kind.clone()).or_default() += 1);
        let mut layers = Vec::from_iter(counts);
        layers.sort_by_key(|&(_, count)| Reverse(count));
        Some(Self { interpreted, inputs, outputs, layers })
    }
}
