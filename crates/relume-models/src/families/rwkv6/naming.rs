//! RWKV-6's parameters, and where the trainer, transformers and the ncnn converter keep them.

use relume_formats::Checkpoint;

use super::config::{Config, MIXES};
use crate::contract::{Naming, Role, Step, Stored};
use crate::families::rwkv::naming::{self, Origin, Table};

pub fn enumerate(origin: &Origin, c: &Config, checkpoint: &Checkpoint) -> Naming {
    let mut naming = naming::enumerate(
        origin,
        c.stack,
        checkpoint,
        |table, _| time_mixing(table, c),
        |table| channel_mixing(table, c),
    );
    if let Origin::Graph(_) = origin {
        naming.folded.extend(c.graph_scales());
    }
    naming
}

fn time_mixing(table: &mut Table<'_>, c: &Config) {
    let width = c.width;
    table.values("mu_x", ["time_maa_x", "maa_x"], &[width]);
    table.matrix("mix_down", ["time_maa_w1", "maa_x_lora"], [MIXES.len() * c.mix_rank, width], Role::LowRank);
    for (index, mix) in MIXES.into_iter().enumerate() {
        let stack = table.stored(["time_maa_w2", "maa_w2"], 0, &[MIXES.len(), c.mix_rank, width]);
        let up = Stored { transposed: true, ..stack }.then([Step::Select { axis: 0, index }]);
        table.add(&format!("mix_up.{mix}"), &[width, c.mix_rank], Role::LowRank, up);
        table.stacked_in_graph(
            &format!("mix_up.{mix}.bias"),
            [&format!("time_maa_{mix}"), "maa"],
            index,
            [MIXES.len(), width],
        );
    }
    table.matrix("decay_down", ["time_decay_w1", "mw_lora"], [c.decay_rank, width], Role::LowRank);
    table.matrix("decay_up", ["time_decay_w2", "mw_lora_tanh_linear"], [width, c.decay_rank], Role::LowRank);
    table.values("decay_up.bias", ["time_decay", "td"], &[width]);
    table.values("bonus", ["time_faaaa", "time_first"], &[c.heads(), c.head_size]);
    for name in ["key", "value", "receptance", "gate"] {
        table.matrix(name, [&format!("{name}.weight"), name], [width; 2], Role::Matrix);
    }
}

fn channel_mixing(table: &mut Table<'_>, c: &Config) {
    table.values("mu_k", ["time_maa_k", "maa_k"], &[c.width]);
    table.values("mu_r", ["time_maa_r", "maa_r"], &[c.width]);
    for (name, shape) in [("key", [c.hidden, c.width]), ("receptance", [c.width; 2]), ("value", [c.width, c.hidden])] {
        table.matrix(name, [&format!("{name}.weight"), name], shape, Role::Matrix);
    }
}
