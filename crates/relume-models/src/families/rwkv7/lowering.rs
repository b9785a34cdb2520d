//! RWKV-7 as the graph that rwkv-mobile's ncnn converter writes. A graph is this family only if it equals the lowering
//! of the sizes read from it.

use relume_formats::Checkpoint;
use relume_formats::ncnn::Graph;

use super::config::{Config, Ranks};
use crate::families::rwkv::graph::{self, Lifted, Writer, size};
use crate::families::rwkv::stack::HEAD_EPSILON;

/// The vectors that have a lerp, in the order in which a graph stacks their weights.
pub const LERPS: [&str; 6] = ["r", "w", "k", "v", "a", "g"];
/// The blob of time mixing's Normalize layer, whose one weight must be 1.
pub const NORMALIZE: &str = "key_k_norm";

/// The config of a graph that is RWKV-7, and where it keeps its tensors.
pub fn lift(graph: &Graph, checkpoint: &Checkpoint) -> Option<(Config, Lifted)> {
    let outputs = |gemm: usize| size(graph, "Gemm", gemm, 8);
    let stack = graph::stack(graph, outputs(10)?, HEAD_EPSILON)?;
    // The first layer has 12 products, and no value residual.
    let v = if stack.layers > 1 { outputs(19)? } else { 1 };
    let config = Config::new(stack, Ranks { w: outputs(7)?, a: outputs(3)?, v, g: outputs(5)? });
    config.check().ok()?;
    let lifted = Lifted::of(graph, &lower(&config))?;
    // A graph without its weights is described as what it would be with the converter's.
    let stored = scales(&lifted, &config).filter_map(|name| checkpoint.get(name)).filter(|scale| scale.has_data());
    let is_plain = stored.into_iter().all(|scale| scale.read().is_ok_and(|scale| scale.to_f32() == [1.0]));
    is_plain.then_some((config, lifted))
}

/// The tensor of each Normalize layer.
pub fn scales<'a>(lifted: &'a Lifted, c: &Config) -> impl Iterator<Item = &'a str> + use<'a> {
    (0..c.layers).filter_map(|index| lifted.tensor(&format!("att_{index}_{NORMALIZE}"), 0))
}

/// The text of the `.param` file.
pub fn lower(c: &Config) -> String {
    let time_mixing = |g: &mut Writer, index: usize| {
        lerps(g, c, index);
        keys(g, c);
        value_residual(g, c, index);
        decay(g, c);
        wkv(g, c, 3 * index + 1);
        output(g, c);
    };
    graph::lower(c.stack, time_mixing, |g, index| channel_mixing(g, c, index))
}

fn lerps(g: &mut Writer, c: &Config, index: usize) {
    g.shift(3 * index, &[".xx_0", ".xx_1"]);
    g.data(".maa", &format!("0={} 1=6", c.width));
    g.mul(".sx", ".maa", ".maa_x");
    g.add(".xx_1", ".maa_x", ".maa_rwkvag");
    g.slice(".maa_rwkvag", &[".mr", ".mw", ".mk", ".mv", ".ma", ".mg"]);
    g.split(".mv", &[".mv_0", ".mv_1"]);
    for (from, to) in [(".mk", ".key"), (".mv_0", ".value"), (".mr", ".receptance")] {
        g.gemm(from, to, [c.width; 2]);
    }
}

/// The learning rate, the gate, the removal key and the replacement key.
fn keys(g: &mut Writer, c: &Config) {
    let (width, flat) = (c.width, format!("0={}", c.width));
    g.gemm(".ma", ".ma_lora_0", [c.rate_rank, width]);
    g.gemm(".ma_lora_0", ".ma_lora_1", [width, c.rate_rank]);
    g.data(".a0", &flat);
    g.add(".ma_lora_1", ".a0", ".ma_lora_2");
    g.sigmoid(".ma_lora_2", ".a");
    g.split(".a", &[".a_0", ".a_1"]);
    g.gemm(".mg", ".mg_lora", [c.gate_rank, width]);
    g.sigmoid(".mg_lora", ".mg_lora_sigmoid");
    g.gemm(".mg_lora_sigmoid", ".gate", [width, c.gate_rank]);
    [".k_k", ".k_a", ".r_k"].iter().for_each(|top| g.data(top, &flat));
    g.split(".key", &[".key_0", ".key_1"]);
    g.mul(".key_0", ".k_k", ".key_k");
    g.rows(".key_k");
    g.counted("Normalize", "l2norm", &[".key_k_reshape"], ".key_k_norm", "0=1 1=1 2=0.0000001 3=1 4=0 9=1");
    g.reshape(".key_k_norm", ".key_k_norm_reshape", &flat);
    g.counted("BinaryOp", "add", &[".a_0"], ".a_0_minus", "0=0 1=1 2=-1.0");
    g.mul(".a_0_minus", ".k_a", ".a_minus1_mulka");
    g.counted("BinaryOp", "add", &[".a_minus1_mulka"], ".a_minus1_mulka_plus1", "0=0 1=1 2=1.0");
    g.mul(".a_minus1_mulka_plus1", ".key_1", ".key_a");
}

fn value_residual(g: &mut Writer, c: &Config, index: usize) {
    let Some(before) = index.checked_sub(1) else { return g.split(".value", &[".value_final", "v_first_0"]) };
    g.split(".value", &[".value_0", ".value_1"]);
    g.split(&format!("v_first_{before}"), &[".v_first", &format!("v_first_{index}")]);
    g.counted("BinaryOp", "minus", &[".v_first", ".value_1"], ".vfirst_minus_value", "0=1");
    g.gemm(".mv_1", ".mv_lora_0", [c.value_rank, c.width]);
    g.gemm(".mv_lora_0", ".mv_lora_1", [c.width, c.value_rank]);
    g.data(".v0", &format!("0={}", c.width));
    g.add(".mv_lora_1", ".v0", ".mv_lora_2");
    g.sigmoid(".mv_lora_2", ".mv_lora_sigmoid");
    g.mul(".mv_lora_sigmoid", ".vfirst_minus_value", ".vfirst_minus_value_mul");
    g.add(".value_0", ".vfirst_minus_value_mul", ".value_final");
}

fn decay(g: &mut Writer, c: &Config) {
    g.decay_lora(c.decay_rank);
    g.sigmoid(".time_decay_pre", ".time_decay_sigmoid");
    g.counted("Exp", "exp", &[".time_decay_sigmoid"], ".time_decay", "1=-0.606531");
    g.rows(".time_decay");
}

fn wkv(g: &mut Writer, c: &Config, state: usize) {
    let (size, heads) = (c.head_size, c.heads());
    g.split(".key_a", &[".key_a_0", ".key_a_1"]);
    g.reshape(".key_a_0", ".key_a_reshape", &format!("0={size} 1=1 2={heads}"));
    g.split(".value_final", &[".value_final_0", ".value_final_1", ".value_final_2"]);
    g.reshape(".value_final_0", ".value_final_0_reshape", &format!("0={size} 1={heads}"));
    g.columns(".value_final_1");
    g.matmul(".value_final_1_reshape", ".key_a_reshape", ".vk");
    g.split(".key_k_norm_reshape", &[".kk_0", ".kk_1"]);
    g.counted("BinaryOp", "mul", &[".kk_0"], ".kk_0_neg", "0=2 1=1 2=-1.0");
    g.columns(".kk_0_neg");
    g.mul(".kk_1", ".a_1", ".kk_a");
    g.rows(".kk_a");
    g.matmul(".kk_0_neg_reshape", ".kk_a_reshape", ".ab");
    g.split(&format!("state_{state}_in"), &[".state_prev_0", ".state_prev_1"]);
    g.mul(".state_prev_0", ".time_decay_reshape", ".state_td");
    g.matmul(".state_prev_1", ".ab", ".sab");
    g.add(".sab", ".vk", ".sab_vk");
    g.add(".sab_vk", ".state_td", ".state_new");
    g.split(".state_new", &[".state_new_0", &format!("state_{state}_out")]);
    g.split(".receptance", &[".receptance_0", ".receptance_1"]);
    g.reshape(".receptance_0", ".receptance_reshape", &format!("0=1 1={size} 2={heads}"));
    g.matmul(".state_new_0", ".receptance_reshape", ".wkv_out");
}

/// The group norm, the bonus and the gate.
fn output(g: &mut Writer, c: &Config) {
    g.group_norm("0.00064");
    g.mul(".receptance_1", ".key_a_1", ".receptance_key_a");
    g.mul(".receptance_key_a", ".r_k", ".rk");
    g.reshape(".rk", ".rk_reshape", &format!("0={} 1={}", c.head_size, c.heads()));
    g.counted("Reduction", "sum", &[".rk_reshape"], ".rk_sum", "1=0 -23303=1,-1 4=1 5=1");
    g.mul(".value_final_0_reshape", ".rk_sum", ".value_final_0_rk");
    g.reshape(".value_final_0_rk", ".value_final_0_rk_reshape", &format!("0={}", c.width));
    g.add(".value_final_0_rk_reshape", ".x_gn", ".x_gn_rkv");
    g.mul(".x_gn_rkv", ".gate", ".x_gate");
}

fn channel_mixing(g: &mut Writer, c: &Config, index: usize) -> &'static str {
    g.shift(3 * index + 2, &[".xx_0", ".xx_1"]);
    g.split(".sx", &[".sx_0"]);
    g.data(".x_k", &format!("0={}", c.width));
    g.mul(".sx_0", ".x_k", ".xk");
    g.add(".xk", ".xx_1", ".xxk");
    g.gemm(".xxk", ".key", [c.hidden, c.width]);
    g.channel_value();
    ".value"
}
