//! RWKV-6 as the graph that rwkv-mobile's ncnn converter writes. A graph is this family only if it equals the lowering
//! of the sizes read from it.

use relume_formats::ncnn::Graph;

use super::config::{Config, MIXES};
use crate::families::rwkv::graph::{self, Lifted, Writer, size};
use crate::families::rwkv::stack::EPSILON;

/// The config of a graph that is RWKV-6, and where it keeps its tensors.
pub fn lift(graph: &Graph) -> Option<(Config, Lifted)> {
    let outputs = |gemm: usize| size(graph, "Gemm", gemm, 8);
    // The converter halves the keys and quarters the values, so the heads' epsilon is a 64th of the trainer's.
    let stack = graph::stack(graph, outputs(8)?, EPSILON)?;
    let key_clamp = graph.layers.iter().any(|layer| layer.kind == "Clip");
    let config = Config::new(stack, outputs(0)? / MIXES.len(), outputs(1)?, key_clamp);
    config.check().ok()?;
    Lifted::of(graph, &lower(&config)).map(|lifted| (config, lifted))
}

/// The text of the `.param` file.
pub fn lower(c: &Config) -> String {
    let time_mixing = |g: &mut Writer, index: usize| {
        shift(g, 3 * index);
        ddlerp(g, c);
        decay(g, c);
        wkv(g, c, 3 * index + 1);
    };
    graph::lower(c.stack, time_mixing, |g, index| channel_mixing(g, c, index))
}

fn shift(g: &mut Writer, state: usize) {
    g.shift(state, &[".xx_0", ".xx_1", ".xx_2"]);
    g.split(".sx", &[".sx_0", ".sx_1"]);
}

fn ddlerp(g: &mut Writer, c: &Config) {
    let (width, rank) = (c.width, c.mix_rank);
    g.data(".maa_x", &format!("0={width}"));
    g.mul(".sx_0", ".maa_x", ".maa_xx");
    g.add(".xx_1", ".maa_xx", ".xxx");
    g.gemm(".xxx", ".maa_x_lora", [5 * rank, width]);
    g.tanh(".maa_x_lora");
    g.reshape(".maa_x_lora_tanh", ".maa_x_lora_tanh_reshape", "0=-1 1=1 2=5");
    g.data(".maa_w2", &format!("0={width} 1={rank} 2=5"));
    g.matmul(".maa_x_lora_tanh_reshape", ".maa_w2", ".maa_x_post_lora");
    g.data(".maa", &format!("0={width} 1=1 2=5"));
    g.add(".maa_x_post_lora", ".maa", ".maa_wkvrg_pre");
    let squeezed = ".maa_wkvrg_pre_squeezed";
    g.named("Squeeze", &format!("squeeze_{squeezed}"), &[".maa_wkvrg_pre"], &[squeezed], "1=1");
    g.mul(".sx_1", squeezed, ".maa_wkvrg_sx");
    g.add(".xx_2", ".maa_wkvrg_sx", ".maa_wkvrg");
    g.slice(".maa_wkvrg", &[".mw", ".mk", ".mv", ".mr", ".mg"]);
}

fn decay(g: &mut Writer, c: &Config) {
    g.decay_lora(c.decay_rank);
    if c.key_clamp {
        g.split(".time_decay_pre", &[".time_decay_pre_0", ".time_decay_pre_1"]);
    }
    let exponent = if c.key_clamp { ".time_decay_pre_0" } else { ".time_decay_pre" };
    g.counted("Exp", "exp", &[exponent], ".time_decay_exp0", "");
    g.counted("Exp", "exp", &[".time_decay_exp0"], ".time_decay", "1=-1.0");
    if c.key_clamp {
        g.counted("Clip", "clip", &[".time_decay_pre_1"], ".time_decay_clip", "1=0");
        g.counted("Exp", "exp", &[".time_decay_clip"], ".time_decay_clip_exp", "");
    }
}

fn wkv(g: &mut Writer, c: &Config, state: usize) {
    let column = format!("0=1 1={} 2={}", c.head_size, c.heads());
    for (from, to) in [(".mk", ".key"), (".mv", ".value"), (".mr", ".receptance"), (".mg", ".gate")] {
        g.gemm(from, to, [c.width; 2]);
    }
    g.split(".gate", &[".gate_0", ".gate_1"]);
    g.sigmoid(".gate_0", ".gate_sigmoid");
    g.mul(".gate_1", ".gate_sigmoid", ".gate_silu");
    g.data(".time_first", &column);
    if c.key_clamp {
        g.mul(".key", ".time_decay_clip_exp", ".key_extended");
    }
    g.reshape(if c.key_clamp { ".key_extended" } else { ".key" }, ".key_reshape", &column);
    g.rows(".value");
    g.rows(".receptance");
    g.columns(".time_decay");
    g.matmul(".key_reshape", ".value_reshape", ".kv");
    g.split(".kv", &[".kv_0", ".kv_1"]);
    g.split(&format!("state_{state}_in"), &[".wkv_state_0", ".wkv_state_1"]);
    g.mul(".kv_0", ".time_first", ".kv_time_first");
    g.add(".kv_time_first", ".wkv_state_0", ".kv_tf_state");
    g.matmul(".receptance_reshape", ".kv_tf_state", ".wkv_out");
    g.mul(".wkv_state_1", ".time_decay_reshape", ".state_td");
    g.add(".state_td", ".kv_1", &format!("state_{state}_out"));
    g.group_norm("0.00001");
    g.mul(".x_gn", ".gate_silu", ".x_gate");
}

fn channel_mixing(g: &mut Writer, c: &Config, index: usize) -> &'static str {
    shift(g, 3 * index + 2);
    g.data(".maa_k", &format!("0={}", c.width));
    g.data(".maa_r", &format!("0={}", c.width));
    g.mul(".sx_0", ".maa_k", ".xk");
    g.mul(".sx_1", ".maa_r", ".xr");
    g.add(".xk", ".xx_1", ".xxk");
    g.add(".xr", ".xx_2", ".xxr");
    g.gemm(".xxk", ".key", [c.hidden, c.width]);
    g.gemm(".xxr", ".receptance", [c.width, c.width]);
    g.sigmoid(".receptance", ".receptance_sigmoid");
    g.channel_value();
    g.mul(".value", ".receptance_sigmoid", ".rv");
    ".rv"
}
