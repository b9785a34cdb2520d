//! The graphs that rwkv-mobile's ncnn converter writes: one token, with the state as inputs and outputs.

use std::collections::HashMap;

use relume_formats::ncnn::Graph;

use super::stack::{CONTEXT, Stack};

/// A graph that equals a lowering, but for its inner names.
pub struct Lifted {
    /// The tensors of each layer, by the first blob that it makes in the lowering.
    tensors: HashMap<String, Vec<String>>,
}

impl Lifted {
    pub fn of(graph: &Graph, lowered: &str) -> Option<Self> {
        let lowered = Graph::parse(lowered).ok()?;
        let is_same = lowered.layers.len() == graph.layers.len()
            && lowered.layers.iter().zip(&graph.layers).all(|(a, b)| a.kind == b.kind && a.parameters == b.parameters)
            && wiring(&lowered) == wiring(graph)
            && lowered.inputs().map(|input| &input.tops).eq(graph.inputs().map(|input| &input.tops))
            && results(&lowered) == results(graph);
        let tensors =
            lowered.layers.iter().zip(&graph.layers).map(|(ours, its)| (ours.tops[0].clone(), its.tensors.clone()));
        is_same.then(|| Self { tensors: tensors.collect() })
    }

    pub fn tensor(&self, blob: &str, array: usize) -> Option<&str> {
        Some(self.tensors.get(blob)?.get(array)?)
    }
}

/// For each layer, the blobs that it reads and makes, numbered in the order they are made.
fn wiring(graph: &Graph) -> Vec<[Vec<Option<usize>>; 2]> {
    let numbers: HashMap<_, _> = graph.layers.iter().flat_map(|layer| &layer.tops).zip(0..).collect();
    let numbered = |blobs: &Vec<String>| blobs.iter().map(|blob| numbers.get(blob).copied()).collect();
    graph.layers.iter().map(|layer| [&layer.bottoms, &layer.tops].map(numbered)).collect()
}

/// The outputs that a caller asks for by name, in their places. A blob that merely goes unread may be called anything.
fn results(graph: &Graph) -> Vec<Option<&str>> {
    graph.outputs().into_iter().map(|name| (name == "logits" || name.starts_with("state_")).then_some(name)).collect()
}

/// A parameter of the `index`th layer of a kind.
pub fn size(graph: &Graph, kind: &str, index: usize, parameter: u8) -> Option<usize> {
    graph.layers.iter().filter(|layer| layer.kind == kind).nth(index)?.parameters.count(parameter, 0).ok()
}

/// The sizes that a graph has, if it is an RWKV.
pub fn stack(graph: &Graph, hidden: usize, head_epsilon: f32) -> Option<Stack> {
    Some(Stack {
        vocabulary: size(graph, "Embed", 0, 1)?,
        width: size(graph, "Embed", 0, 0)?,
        layers: graph.inputs().count() / 3,
        head_size: size(graph, "Input", 2, 0)?,
        hidden,
        embedding_norm: false,
        head_epsilon,
        context: CONTEXT,
        time_state: false,
    })
}

/// The text of a `.param` file. Both mixings are given their layer's index and read `.x`. Time mixing makes `.x_gate`,
/// and channel mixing returns the blob that it makes.
pub fn lower(
    stack: Stack,
    time_mixing: impl Fn(&mut Writer, usize),
    channel_mixing: impl Fn(&mut Writer, usize) -> &'static str,
) -> String {
    let Stack { width, head_size: size, vocabulary, .. } = stack;
    let mut g = Writer { stack, lines: Vec::new(), blobs: 0, scope: String::new(), counts: HashMap::new() };
    g.named("MemoryData", "model_info", &[], &["model_info"], "0=5 21=1");
    g.named("Input", "input_0", &[], &["token"], "0=1 1=1 2=1");
    for index in 0..3 * stack.layers {
        let shape =
            if index % 3 == 1 { format!("0={size} 1={size} 2={}", stack.heads()) } else { format!("0={width}") };
        g.named("Input", &format!("input_{}", index + 1), &[], &[&format!("state_{index}_in")], &shape);
    }
    g.named("Embed", "embedding", &["token"], &["emb"], &format!("0={width} 1={vocabulary} 3={}", width * vocabulary));
    let mut stream = "emb".to_owned();
    for index in 0..stack.layers {
        let (timed, mixed) = (format!("time_mixing_{index}_out"), format!("channel_mixing_{index}_out"));
        g.scope = format!("att_{index}_");
        g.split(&stream, &[".x_last", ".x"]);
        time_mixing(&mut g, index);
        g.gemm(".x_gate", ".x_out", [width, width]);
        g.add(".x_out", ".x_last", &timed);
        g.scope = format!("ffn_{index}_");
        g.split(&timed, &[".x_last", ".x"]);
        let made = channel_mixing(&mut g, index);
        g.add(made, ".x_last", &mixed);
        stream = mixed;
    }
    g.layer_norm(&stream, "norm_head");
    g.gemm("norm_head", "logits", [vocabulary, width]);
    format!("7767517\n{} {}\n{}", g.lines.len(), g.blobs, g.lines.concat())
}

/// A blob's name that starts with a dot is within `scope`.
pub struct Writer {
    stack: Stack,
    lines: Vec<String>,
    blobs: usize,
    scope: String,
    counts: HashMap<&'static str, usize>,
}

/// The parts of a block that every version has.
impl Writer {
    /// Token shift: makes `copies` of the normalised stream, and its difference `.sx` from the token before.
    pub fn shift(&mut self, state: usize, copies: &[&str]) {
        self.layer_norm(".x", ".xx");
        self.split(".xx", &[copies, &[&format!("state_{state}_out")]].concat());
        self.counted("BinaryOp", "sub", &[&format!("state_{state}_in"), ".xx_0"], ".sx", "0=1");
    }

    /// From `.mw` to `.time_decay_pre`.
    pub fn decay_lora(&mut self, rank: usize) {
        let width = self.stack.width;
        self.gemm(".mw", ".mw_lora", [rank, width]);
        self.tanh(".mw_lora");
        self.gemm(".mw_lora_tanh", ".mw_lora_tanh_linear", [width, rank]);
        self.data(".td", &format!("0={width}"));
        self.add(".mw_lora_tanh_linear", ".td", ".time_decay_pre");
    }

    /// From `.wkv_out` to `.x_gn`.
    pub fn group_norm(&mut self, epsilon: &str) {
        let (heads, width) = (self.stack.heads(), self.stack.width);
        self.reshape(".wkv_out", ".wkv_out_flatten", &format!("0={width}"));
        self.counted(
            "GroupNorm",
            "groupnorm",
            &[".wkv_out_flatten"],
            ".x_gn",
            &format!("0={heads} 1={width} 2={epsilon} 3=1"),
        );
    }

    /// From the `.key` of channel mixing to its `.value`.
    pub fn channel_value(&mut self) {
        self.counted("ReLU", "relu", &[".key"], ".key_relu", "");
        self.named("UnaryOp", "square_.key_relu", &[".key_relu"], &[".key_relu_square"], "0=4");
        self.gemm(".key_relu_square", ".value", [self.stack.width, self.stack.hidden]);
    }
}

/// Single layers.
impl Writer {
    pub fn named(&mut self, kind: &str, name: &str, bottoms: &[&str], tops: &[&str], parameters: &str) {
        let (counts, blobs) = (format!("{} {}", bottoms.len(), tops.len()), [bottoms, tops].concat().join(" "));
        let wiring = format!("{kind} {name} {counts} {blobs}").replace('.', &self.scope);
        self.lines.push(format!("{}\n", format!("{wiring} {parameters}").trim_end()));
        self.blobs += tops.len();
    }

    /// A layer that is called `stem` and a number.
    pub fn counted(&mut self, kind: &str, stem: &'static str, bottoms: &[&str], top: &str, parameters: &str) {
        let number = *self.counts.entry(stem).and_modify(|last| *last += 1).or_default();
        self.named(kind, &format!("{stem}_{number}"), bottoms, &[top], parameters);
    }

    pub fn split(&mut self, bottom: &str, tops: &[&str]) {
        self.named("Split", &format!("split_{bottom}"), &[bottom], tops, "");
    }

    /// Into equal parts.
    pub fn slice(&mut self, bottom: &str, tops: &[&str]) {
        let parts = format!("-23300={}{} 1=0", tops.len(), ",-233".repeat(tops.len()));
        self.named("Slice", &format!("slice_{bottom}"), &[bottom], tops, &parts);
    }

    pub fn data(&mut self, top: &str, shape: &str) {
        self.named("MemoryData", &format!("data_{top}"), &[], &[top], &format!("{shape} 21=0"));
    }

    pub fn gemm(&mut self, bottom: &str, top: &str, [outputs, inputs]: [usize; 2]) {
        let parameters = format!("4=0 5=1 6=0 7=0 8={outputs} 9={inputs} 10=-1");
        self.named("Gemm", &format!("gemm_{top}"), &[bottom], &[top], &parameters);
    }

    pub fn matmul(&mut self, a: &str, b: &str, top: &str) {
        self.named("MatMul", &format!("matmul_{top}"), &[a, b], &[top], "0=0");
    }

    fn layer_norm(&mut self, bottom: &str, top: &str) {
        self.counted("LayerNorm", "layernorm", &[bottom], top, &format!("0={} 1=0.00001 2=1", self.stack.width));
    }

    pub fn reshape(&mut self, bottom: &str, top: &str, shape: &str) {
        self.counted("Reshape", "reshape", &[bottom], top, shape);
    }

    /// Makes `bottom_reshape`, in which each head is a row vector.
    pub fn rows(&mut self, bottom: &str) {
        let shape = format!("0={} 1=1 2={}", self.stack.head_size, self.stack.heads());
        self.reshape(bottom, &format!("{bottom}_reshape"), &shape);
    }

    /// Makes `bottom_reshape`, in which each head is a column vector.
    pub fn columns(&mut self, bottom: &str) {
        let shape = format!("0=1 1={} 2={}", self.stack.head_size, self.stack.heads());
        self.reshape(bottom, &format!("{bottom}_reshape"), &shape);
    }

    /// Makes `bottom_tanh`.
    pub fn tanh(&mut self, bottom: &str) {
        self.named("TanH", &format!("tanh_{bottom}"), &[bottom], &[&format!("{bottom}_tanh")], "");
    }

    pub fn sigmoid(&mut self, bottom: &str, top: &str) {
        self.counted("Sigmoid", "sigmoid", &[bottom], top, "");
    }

    pub fn add(&mut self, a: &str, b: &str, top: &str) {
        self.counted("BinaryOp", "add", &[a, b], top, "0=0");
    }

    pub fn mul(&mut self, a: &str, b: &str, top: &str) {
        self.counted("BinaryOp", "mul", &[a, b], top, "0=2");
    }
}
