//! An ncnn graph as plain data, with its text form.

mod arrays;
mod binary;
mod parameters;
mod text;

use std::collections::{HashMap, HashSet};
use std::fmt;

pub use arrays::{Array, has_int8_matrices};
pub(crate) use binary::MAGIC as BINARY_MAGIC;
pub use parameters::{Parameters, Value};
pub(crate) use text::{MAGIC, is_in};

use crate::error::Parsed;
use crate::limits;

/// Layers joined by named blobs. `Display` writes the text of a `.param` file.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Graph {
    /// Producers come before consumers.
    pub layers: Vec<Layer>,
}

/// One line of a `.param` file.
#[derive(Clone, Debug, PartialEq)]
pub struct Layer {
    /// Its type, such as `Convolution`.
    pub kind: String,
    /// Not always unique.
    pub name: String,
    /// The blobs that it reads.
    pub bottoms: Vec<String>,
    /// The blobs that it makes.
    pub tops: Vec<String>,
    /// Its options.
    pub parameters: Parameters,
    /// The names in the checkpoint of its [`arrays`](Self::arrays), each `layer/role`.
    pub tensors: Vec<String>,
}

impl Graph {
    /// Parses the text of a `.param` file, which may stand among the lines of a web page.
    pub fn parse(text: &str) -> Result<Self, String> {
        Self::parse_whole(text).map(|(graph, _)| graph)
    }

    /// Also gives the layers past the header's count, which ncnn never reads.
    pub(crate) fn parse_whole(text: &str) -> Parsed<(Self, Vec<Layer>)> {
        check_size(text.len())?;
        text::parse(text)
    }

    /// Parses a `.param.bin` file. Layers and blobs are named by their numbers.
    pub(crate) fn parse_binary(bytes: &[u8]) -> Parsed<Self> {
        check_size(bytes.len())?;
        binary::parse(bytes)
    }

    /// The `Input` layers.
    pub fn inputs(&self) -> impl Iterator<Item = &Layer> {
        self.layers.iter().filter(|layer| layer.kind == "Input")
    }

    /// The tops of the `Input` layers, each with its layer.
    pub fn input_blobs(&self) -> impl Iterator<Item = (&Layer, &str)> {
        self.inputs().flat_map(|layer| layer.tops.iter().map(move |blob| (layer, blob.as_str())))
    }

    /// The blobs that nothing reads, in the order they are made.
    pub fn outputs(&self) -> Vec<&str> {
        let read: HashSet<_> = self.layers.iter().flat_map(|layer| &layer.bottoms).collect();
        self.blobs().filter(|blob| !read.contains(blob)).map(String::as_str).collect()
    }

    /// Every blob, in the order they are made.
    pub fn blobs(&self) -> impl Iterator<Item = &String> {
        self.layers.iter().flat_map(|layer| &layer.tops)
    }

    /// Checks the wiring against the header's count of blobs, and names the tensors.
    fn assemble(layers: Vec<Layer>, blob_count: usize) -> Parsed<Self> {
        let mut graph = Self { layers };
        graph.check_wiring()?;
        // Optimisers leave the count too high, which is harmless. Too low, and ncnn itself cannot load the graph.
        let made = graph.blobs().count();
        if let Some(blob) = graph.blobs().nth(blob_count) {
            let layer = graph.layers.iter().find(|layer| layer.tops.contains(blob)).expect("a blob is a top");
            return Err(format!(
                "its header counts {blob_count} blobs, but the layers make {made}, and {} goes over; \
                 correct the second number of the header",
                layer.title()
            ));
        }
        let mut names = HashSet::new();
        for (index, layer) in graph.layers.iter_mut().enumerate() {
            let arrays = layer.arrays().map_err(|cause| format!("{}: {cause}", layer.title()))?.unwrap_or_default();
            let mut prefix = layer.name.clone();
            while !names.insert(prefix.clone()) {
                prefix = format!("{prefix}#{index}");
            }
            layer.tensors = arrays.iter().map(|array| format!("{prefix}/{}", array.role)).collect();
        }
        Ok(graph)
    }

    fn check_wiring(&self) -> Parsed<()> {
        let mut producers = HashMap::new();
        for layer in &self.layers {
            let title = layer.title();
            if let Some(blob) = layer.bottoms.iter().find(|blob| !producers.contains_key(blob)) {
                return Err(match self.layers.iter().find(|later| later.tops.contains(blob)) {
                    Some(later) => format!("{title} reads the blob {blob:?} before {} makes it", later.title()),
                    None => format!("{title} reads the blob {blob:?}, which no layer makes"),
                });
            }
            for blob in &layer.tops {
                if let Some(earlier) = producers.insert(blob, layer) {
                    return Err(format!("{title} makes the blob {blob:?}, which {} has made", earlier.title()));
                }
            }
            if let ("Input", bottoms @ 1.., tops) | ("Input", bottoms, tops @ 0) =
                (&*layer.kind, layer.bottoms.len(), layer.tops.len())
            {
                return Err(format!("{title} has {bottoms} bottoms and {tops} tops, and must have only tops"));
            }
        }
        Ok(())
    }
}

fn check_size(bytes: usize) -> Parsed<()> {
    match bytes {
        ..=limits::GRAPH_BYTES => Ok(()),
        _ => Err(format!("it is over the {} MiB limit for an ncnn graph", limits::GRAPH_BYTES >> 20)),
    }
}

impl Layer {
    /// How messages refer to it.
    pub fn title(&self) -> String {
        format!("layer {:?} ({})", self.name, self.kind.escape_debug())
    }

    /// What it reads from the `.bin`, in order. `None` if its type, or the layout of its weights, is not known.
    pub fn arrays(&self) -> Result<Option<Vec<Array>>, String> {
        arrays::of(&self.kind, &self.parameters)
    }

    /// The shape that an `Input` or a `MemoryData` gives, outermost first. An `Input`'s is only a hint.
    pub fn declared_shape(&self) -> Option<Vec<usize>> {
        let is_whole = |shape: &Vec<usize>| !shape.contains(&0);
        let declared = arrays::declared_shape(&self.parameters).ok().filter(is_whole);
        declared.or_else(|| arrays::hinted_shape(&self.parameters, self.tops.len()).filter(is_whole))
    }
}

impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{MAGIC}\n{} {}", self.layers.len(), self.blobs().count())?;
        self.layers.iter().try_for_each(|layer| writeln!(f, "{layer}"))
    }
}

impl fmt::Display for Layer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {} {}", self.kind, self.name, self.bottoms.len(), self.tops.len())?;
        self.bottoms.iter().chain(&self.tops).try_for_each(|blob| write!(f, " {blob}"))?;
        self.parameters.fmt(f)
    }
}
