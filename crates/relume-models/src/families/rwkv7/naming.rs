//! RWKV-7's parameters, and where the trainer and the ncnn converter keep them.

use relume_formats::Checkpoint;

use super::config::Config;
use super::lowering::{LERPS, NORMALIZE};
use crate::contract::{Naming, Role};
use crate::families::rwkv::naming::{self, Origin, Table};

/// The LoRA that gates the value residual. The trainer gives the first layer one too, which nothing reads.
pub const VALUE_RESIDUAL: [&str; 3] = ["v0", "v1", "v2"];

pub fn enumerate(origin: &Origin, c: &Config, checkpoint: &Checkpoint) -> Naming {
    let channel_mixing = |table: &mut Table<'_>| {
        table.values("mu_k", ["x_k", "x_k"], &[c.width]);
        table.matrix("key", ["key.weight", "key"], [c.hidden, c.width], Role::Matrix);
        table.matrix("value", ["value.weight", "value"], [c.width, c.hidden], Role::Matrix);
    };
    naming::enumerate(origin, c.stack, checkpoint, |table, index| time_mixing(table, c, index), channel_mixing)
}

fn time_mixing(table: &mut Table<'_>, c: &Config, index: usize) {
    for (row, name) in LERPS.into_iter().enumerate() {
        table.stacked_in_graph(&format!("mu_{name}"), [&format!("x_{name}"), "maa"], row, [LERPS.len(), c.width]);
    }
    // For each LoRA: its rank, and the blobs of its two factors and its bias.
    let loras = [
        ("w", c.decay_rank, "mw_lora", "mw_lora_tanh_linear", Some("td")),
        ("a", c.rate_rank, "ma_lora_0", "ma_lora_1", Some("a0")),
        ("v", c.value_rank, "mv_lora_0", "mv_lora_1", Some("v0")),
        ("g", c.gate_rank, "mg_lora", "gate", None),
    ];
    for (name, rank, down, up, bias) in loras {
        if name == "v" && index == 0 {
            VALUE_RESIDUAL.iter().for_each(|tensor| table.unused([tensor, tensor]));
            continue;
        }
        table.matrix(&format!("{name}_down"), [&format!("{name}1"), down], [rank, c.width], Role::LowRank);
        table.matrix(&format!("{name}_up"), [&format!("{name}2"), up], [c.width, rank], Role::LowRank);
        if let Some(bias) = bias {
            table.values(&format!("{name}_up.bias"), [&format!("{name}0"), bias], &[c.width]);
        }
    }
    table.values("k_k", ["k_k", "k_k"], &[c.width]);
    table.values("k_a", ["k_a", "k_a"], &[c.width]);
    let by_head = [c.heads(), c.head_size];
    table.values("r_k", ["r_k", "r_k"], if table.is_graph() { std::slice::from_ref(&c.width) } else { &by_head });
    for name in ["receptance", "key", "value"] {
        table.matrix(name, [&format!("{name}.weight"), name], [c.width; 2], Role::Matrix);
    }
    if table.is_graph() {
        table.unused([NORMALIZE; 2]);
    }
}
