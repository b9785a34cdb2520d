//! RWKV-6 as the graph that rwkv-mobile's ncnn converter writes: one token, with the state as inputs and outputs.

use std::collections::HashMap;

use super::config::Config;

/// The text of the `.param` file.
pub fn lower(c: &Config) -> String {
    let (width, size, vocabulary) = (c.width, c.head_size, c.vocabulary);
    let mut g = Writer::default();
    g.named("MemoryData", "model_info", &[], &["model_info"], "0=5 21=1");
    g.named("Input", "input_0", &[], &["token"], "0=1 1=1 2=1");
    for index in 0..3 * c.layers {
        let shape = if index % 3 == 1 { format!("0={size} 1={size} 2={}", width / size) } else { format!("0={width}") };
        g.named("Input", &format!("input_{}", index + 1), &[], &[&format!("state_{index}_in")], &shape);
    }
    g.named("Embed", "embedding", &["token"], &["emb"], &format!("0={width} 1={vocabulary} 3={}", width * vocabulary));
    let mut stream = "emb".to_owned();
    for index in 0..c.layers {
        let (timed, mixed) = (format!("time_mixing_{index}_out"), format!("channel_mixing_{index}_out"));
        g.scope = format!("att_{index}_");
        g.shift(c, &stream, 3 * index);
        g.mixes(c);
        g.recurrence(c, 3 * index + 1);
        g.add(".x_out", ".x_last", &timed);
        g.scope = format!("ffn_{index}_");
        g.shift(c, &timed, 3 * index + 2);
        g.channel_mixing(c);
        g.add(".rv", ".x_last", &mixed);
        stream = mixed;
    }
    g.layer_norm(c, &stream, "norm_head");
    g.gemm("norm_head", "logits", [vocabulary, width]);
    format!("7767517\n{} {}\n{}", g.lines.len(), g.blobs, g.lines.concat())
}

/// A blob's name that starts with a dot is within `scope`.
#[derive(Default)]
struct Writer {
    lines: Vec<String>,
    blobs: usize,
    scope: String,
    counts: HashMap<&'static str, usize>,
}

/// The parts of a block.
impl Writer {
    /// Makes the normalised stream `xx` and its difference `sx` from the token before, each in several copies.
    fn shift(&mut self, c: &Config, stream: &str, state: usize) {
        self.split(stream, &[".x_last", ".x"]);
        self.layer_norm(c, ".x", ".xx");
        self.split(".xx", &[".xx_0", ".xx_1", ".xx_2", &format!("state_{state}_out")]);
        self.counted("BinaryOp", "sub", &[&format!("state_{state}_in"), ".xx_0"], ".sx", "0=1");
        self.split(".sx", &[".sx_0", ".sx_1"]);
    }

    fn mixes(&mut self, c: &Config) {
        let (width, rank) = (c.width, c.mix_rank);
        self.data(".maa_x", &format!("0={width}"));
        self.mul(".sx_0", ".maa_x", ".maa_xx");
        self.add(".xx_1", ".maa_xx", ".xxx");
        self.gemm(".xxx", ".maa_x_lora", [5 * rank, width]);
        self.named("TanH", "tanh_.maa_x_lora", &[".maa_x_lora"], &[".maa_x_lora_tanh"], "");
        self.reshape(".maa_x_lora_tanh", ".maa_x_lora_tanh_reshape", "0=-1 1=1 2=5");
        self.data(".maa_w2", &format!("0={width} 1={rank} 2=5"));
        self.matmul(".maa_x_lora_tanh_reshape", ".maa_w2", ".maa_x_post_lora");
        self.data(".maa", &format!("0={width} 1=1 2=5"));
        self.add(".maa_x_post_lora", ".maa", ".maa_wkvrg_pre");
        let squeezed = ".maa_wkvrg_pre_squeezed";
        self.named("Squeeze", &format!("squeeze_{squeezed}"), &[".maa_wkvrg_pre"], &[squeezed], "1=1");
        self.mul(".sx_1", squeezed, ".maa_wkvrg_sx");
        self.add(".xx_2", ".maa_wkvrg_sx", ".maa_wkvrg");
        let equal_parts = format!("-23300=5{} 1=0", ",-233".repeat(5));
        self.named("Slice", "slice_.maa_wkvrg", &[".maa_wkvrg"], &[".mw", ".mk", ".mv", ".mr", ".mg"], &equal_parts);
    }

    fn decay(&mut self, c: &Config) {
        self.gemm(".mw", ".mw_lora", [c.decay_rank, c.width]);
        self.named("TanH", "tanh_.mw_lora", &[".mw_lora"], &[".mw_lora_tanh"], "");
        self.gemm(".mw_lora_tanh", ".mw_lora_tanh_linear", [c.width, c.decay_rank]);
        self.data(".td", &format!("0={}", c.width));
        self.add(".mw_lora_tanh_linear", ".td", ".time_decay_pre");
        if c.key_clamp {
            self.split(".time_decay_pre", &[".time_decay_pre_0", ".time_decay_pre_1"]);
        }
        let exponent = if c.key_clamp { ".time_decay_pre_0" } else { ".time_decay_pre" };
        self.counted("Exp", "exp", &[exponent], ".time_decay_exp0", "");
        self.counted("Exp", "exp", &[".time_decay_exp0"], ".time_decay", "1=-1.0");
        if c.key_clamp {
            self.counted("Clip", "clip", &[".time_decay_pre_1"], ".time_decay_clip", "1=0");
            self.counted("Exp", "exp", &[".time_decay_clip"], ".time_decay_clip_exp", "");
        }
    }

    fn recurrence(&mut self, c: &Config, state: usize) {
        let (width, size, heads) = (c.width, c.head_size, c.width / c.head_size);
        let (column, row) = (format!("0=1 1={size} 2={heads}"), format!("0={size} 1=1 2={heads}"));
        self.decay(c);
        for (from, to) in [(".mk", ".key"), (".mv", ".value"), (".mr", ".receptance"), (".mg", ".gate")] {
            self.gemm(from, to, [width, width]);
        }
        self.split(".gate", &[".gate_0", ".gate_1"]);
        self.counted("Sigmoid", "sigmoid", &[".gate_0"], ".gate_sigmoid", "");
        self.mul(".gate_1", ".gate_sigmoid", ".gate_silu");
        self.data(".time_first", &column);
        if c.key_clamp {
            self.mul(".key", ".time_decay_clip_exp", ".key_extended");
        }
        self.reshape(if c.key_clamp { ".key_extended" } else { ".key" }, ".key_reshape", &column);
        for (blob, shape) in [(".value", &row), (".receptance", &row), (".time_decay", &column)] {
            self.reshape(blob, &format!("{blob}_reshape"), shape);
        }
        self.matmul(".key_reshape", ".value_reshape", ".kv");
        self.split(".kv", &[".kv_0", ".kv_1"]);
        self.split(&format!("state_{state}_in"), &[".wkv_state_0", ".wkv_state_1"]);
        self.mul(".kv_0", ".time_first", ".kv_time_first");
        self.add(".kv_time_first", ".wkv_state_0", ".kv_tf_state");
        self.matmul(".receptance_reshape", ".kv_tf_state", ".wkv_out");
        self.mul(".wkv_state_1", ".time_decay_reshape", ".state_td");
        self.add(".state_td", ".kv_1", &format!("state_{state}_out"));
        self.reshape(".wkv_out", ".wkv_out_flatten", &format!("0={width}"));
        let groups = format!("0={heads} 1={width} 2=0.00001 3=1");
        self.counted("GroupNorm", "groupnorm", &[".wkv_out_flatten"], ".x_gn", &groups);
        self.mul(".x_gn", ".gate_silu", ".x_gate");
        self.gemm(".x_gate", ".x_out", [width, width]);
    }

    fn channel_mixing(&mut self, c: &Config) {
        self.data(".maa_k", &format!("0={}", c.width));
        self.data(".maa_r", &format!("0={}", c.width));
        self.mul(".sx_0", ".maa_k", ".xk");
        self.mul(".sx_1", ".maa_r", ".xr");
        self.add(".xk", ".xx_1", ".xxk");
        self.add(".xr", ".xx_2", ".xxr");
        self.gemm(".xxk", ".key", [c.hidden, c.width]);
        self.gemm(".xxr", ".receptance", [c.width, c.width]);
        self.counted("Sigmoid", "sigmoid", &[".receptance"], ".receptance_sigmoid", "");
        self.counted("ReLU", "relu", &[".key"], ".key_relu", "");
        self.named("UnaryOp", "square_.key_relu", &[".key_relu"], &[".key_relu_square"], "0=4");
        self.gemm(".key_relu_square", ".value", [c.width, c.hidden]);
        self.mul(".value", ".receptance_sigmoid", ".rv");
    }
}

/// Single layers.
impl Writer {
    fn named(&mut self, kind: &str, name: &str, bottoms: &[&str], tops: &[&str], parameters: &str) {
        let (counts, blobs) = (format!("{} {}", bottoms.len(), tops.len()), [bottoms, tops].concat().join(" "));
        let wiring = format!("{kind} {name} {counts} {blobs}").replace('.', &self.scope);
        self.lines.push(format!("{}\n", format!("{wiring} {parameters}").trim_end()));
        self.blobs += tops.len();
    }

    /// A layer that is called `stem` and a number.
    fn counted(&mut self, kind: &str, stem: &'static str, bottoms: &[&str], top: &str, parameters: &str) {
        let number = *self.counts.entry(stem).and_modify(|last| *last += 1).or_default();
        self.named(kind, &format!("{stem}_{number}"), bottoms, &[top], parameters);
    }

    fn split(&mut self, bottom: &str, tops: &[&str]) {
        self.named("Split", &format!("split_{bottom}"), &[bottom], tops, "");
    }

    fn data(&mut self, top: &str, shape: &str) {
        self.named("MemoryData", &format!("data_{top}"), &[], &[top], &format!("{shape} 21=0"));
    }

    fn gemm(&mut self, bottom: &str, top: &str, [outputs, inputs]: [usize; 2]) {
        let parameters = format!("4=0 5=1 6=0 7=0 8={outputs} 9={inputs} 10=-1");
        self.named("Gemm", &format!("gemm_{top}"), &[bottom], &[top], &parameters);
    }

    fn matmul(&mut self, a: &str, b: &str, top: &str) {
        self.named("MatMul", &format!("matmul_{top}"), &[a, b], &[top], "0=0");
    }

    fn layer_norm(&mut self, c: &Config, bottom: &str, top: &str) {
        self.counted("LayerNorm", "layernorm", &[bottom], top, &format!("0={} 1=0.00001 2=1", c.width));
    }

    fn reshape(&mut self, bottom: &str, top: &str, shape: &str) {
        self.counted("Reshape", "reshape", &[bottom], top, shape);
    }

    fn add(&mut self, a: &str, b: &str, top: &str) {
        self.counted("BinaryOp", "add", &[a, b], top, "0=0");
    }

    fn mul(&mut self, a: &str, b: &str, top: &str) {
        self.counted("BinaryOp", "mul", &[a, b], top, "0=2");
    }
}
