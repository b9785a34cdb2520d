//! RWKV-6's parameters, and where the trainer, transformers and the ncnn converter keep them.

use relume_formats::Checkpoint;

use super::config::{Config, MIXES};
use super::lifting::Lifted;
use crate::contract::{Naming, Role, Step, Stored, shape_of};

/// The modules whose names differ between checkpoints of tensors.
#[derive(Clone, Copy)]
pub struct Names {
    pub embedding: &'static str,
    pub blocks: &'static str,
    embedding_norm: &'static str,
    pub time: &'static str,
    pub channel: &'static str,
    final_norm: &'static str,
}

pub const TRAINER: Names = Names {
    embedding: "emb",
    blocks: "blocks.",
    embedding_norm: "ln0",
    time: "att",
    channel: "ffn",
    final_norm: "ln_out",
};
pub const TRANSFORMERS: Names = Names {
    embedding: "rwkv.embeddings",
    blocks: "rwkv.blocks.",
    embedding_norm: "pre_ln",
    time: "attention",
    channel: "feed_forward",
    final_norm: "rwkv.ln_out",
};

impl Names {
    /// For any version of RWKV, so that the others can be refused by name.
    pub fn of(checkpoint: &Checkpoint) -> Option<Self> {
        let has = |names: &Self, leaf| checkpoint.get(&format!("{}0.{}.{leaf}", names.blocks, names.time)).is_some();
        [TRAINER, TRANSFORMERS].into_iter().find(|names| has(names, "receptance.weight") || has(names, "time_maa_x"))
    }
}

/// A parameter's name among tensors, and the blob that its layer makes in the lowered graph.
type Places<'a> = [&'a str; 2];

struct Table<'a> {
    origin: &'a Origin,
    checkpoint: &'a Checkpoint,
    naming: Naming,
}

impl Table<'_> {
    /// `array` counts the arrays of a graph's layer. Origins differ in their axes of size 1.
    fn stored(&self, [tensor, blob]: Places<'_>, array: usize, shape: &[usize]) -> Stored {
        let name = match self.origin {
            Origin::Tensors(_) => tensor,
            Origin::Graph(lifted) => lifted.tensor(blob, array).unwrap_or(blob),
        };
        let squeezed = |shape: &[usize]| shape.iter().copied().filter(|&size| size != 1).collect::<Vec<_>>();
        let is_alike = |found: &&[usize]| {
            squeezed(found) == squeezed(shape) && (shape.len() == 1 || found.first() == shape.first())
        };
        Stored::plain(name, shape_of(self.checkpoint, &[name]).filter(is_alike).unwrap_or(shape))
    }

    fn values(&mut self, ours: &str, places: Places<'_>, shape: &[usize]) {
        self.naming.add(ours, &[shape.iter().product()], Role::Values, self.stored(places, 0, shape));
    }

    fn norm(&mut self, ours: &str, [module, blob]: Places<'_>, size: usize) {
        for (array, (suffix, leaf)) in [("", "weight"), (".bias", "bias")].into_iter().enumerate() {
            let stored = self.stored([&format!("{module}.{leaf}"), blob], array, &[size]);
            self.naming.add(format!("{ours}{suffix}"), &[size], Role::Values, stored);
        }
    }

    /// A graph's matrices are all `[inputs, outputs]`, and so are the low-rank ones among tensors.
    fn matrix(&mut self, ours: &str, places: Places<'_>, [outputs, inputs]: [usize; 2], role: Role) {
        let transposed = role == Role::LowRank || matches!(self.origin, Origin::Graph(_));
        let stored = self.stored(places, 0, &if transposed { [inputs, outputs] } else { [outputs, inputs] });
        self.naming.add(ours, &[outputs, inputs], role, Stored { transposed, ..stored });
    }

    fn time_mixing(&mut self, c: &Config, index: usize, module: &str) {
        let (ours, blob) = (|name: &str| format!("{index}.time.{name}"), |name: &str| format!("att_{index}_{name}"));
        let (tensor, width) = (|name: &str| format!("{module}.{name}"), c.width);
        self.values(&ours("share"), [&tensor("time_maa_x"), &blob("maa_x")], &[width]);
        let down = [MIXES.len() * c.mix_rank, width];
        self.matrix(&ours("mix_down"), [&tensor("time_maa_w1"), &blob("maa_x_lora")], down, Role::LowRank);
        for (place, mix) in MIXES.into_iter().enumerate() {
            let stack = self.stored([&tensor("time_maa_w2"), &blob("maa_w2")], 0, &[MIXES.len(), c.mix_rank, width]);
            let up = Stored { transposed: true, ..stack }.then([Step::Select { axis: 0, index: place }]);
            self.naming.add(ours(&format!("mix_up.{mix}")), &[width, c.mix_rank], Role::LowRank, up);
            let places = [&*tensor(&format!("time_maa_{mix}")), &blob("maa")];
            let bias = match self.origin {
                Origin::Tensors(_) => self.stored(places, 0, &[width]),
                Origin::Graph(_) => {
                    self.stored(places, 0, &[MIXES.len(), width]).then([Step::Select { axis: 0, index: place }])
                }
            };
            self.naming.add(ours(&format!("mix_up.{mix}.bias")), &[width], Role::Values, bias);
        }
        let (down, up) = ([c.decay_rank, width], [width, c.decay_rank]);
        self.matrix(&ours("decay_down"), [&tensor("time_decay_w1"), &blob("mw_lora")], down, Role::LowRank);
        self.matrix(&ours("decay_up"), [&tensor("time_decay_w2"), &blob("mw_lora_tanh_linear")], up, Role::LowRank);
        self.values(&ours("decay_up.bias"), [&tensor("time_decay"), &blob("td")], &[width]);
        self.values(&ours("bonus"), [&tensor("time_faaaa"), &blob("time_first")], &[width / c.head_size, c.head_size]);
        for name in ["key", "value", "receptance", "gate", "output"] {
            let made = blob(if name == "output" { "x_out" } else { name });
            self.matrix(&ours(name), [&tensor(&format!("{name}.weight")), &made], [width, width], Role::Matrix);
        }
        self.norm(&ours("head_norm"), [&tensor("ln_x"), &blob("x_gn")], width);
    }

    fn channel_mixing(&mut self, c: &Config, index: usize, module: &str) {
        let (ours, blob) = (|name: &str| format!("{index}.channel.{name}"), |name: &str| format!("ffn_{index}_{name}"));
        for mix in ["k", "r"] {
            let places = [&*format!("{module}.time_maa_{mix}"), &blob(&format!("maa_{mix}"))];
            self.values(&ours(&format!("share_{mix}")), places, &[c.width]);
        }
        for (name, shape) in
            [("key", [c.hidden, c.width]), ("receptance", [c.width; 2]), ("value", [c.width, c.hidden])]
        {
            self.matrix(&ours(name), [&format!("{module}.{name}.weight"), &blob(name)], shape, Role::Matrix);
        }
    }
}

/// How a checkpoint holds the model.
pub enum Origin {
    Tensors(Names),
    Graph(Box<Lifted>),
}

pub fn enumerate(origin: &Origin, c: &Config, checkpoint: &Checkpoint) -> Naming {
    let names = if let Origin::Tensors(names) = origin { names } else { &TRAINER };
    let (mut table, vocabulary) = (Table { origin, checkpoint, naming: Naming::default() }, [c.vocabulary, c.width]);
    let embedding = table.stored([&format!("{}.weight", names.embedding), "emb"], 0, &vocabulary);
    table.naming.add("embedding", &vocabulary, Role::Embedding, embedding);
    if c.embedding_norm {
        table.norm("embedding_norm", [&format!("{}0.{}", names.blocks, names.embedding_norm), "ln0"], c.width);
    }
    for index in 0..c.layers {
        let module = |name: &str| format!("{}{index}.{name}", names.blocks);
        table.norm(&format!("{index}.time.norm"), [&module("ln1"), &format!("att_{index}_xx")], c.width);
        table.time_mixing(c, index, &module(names.time));
        table.norm(&format!("{index}.channel.norm"), [&module("ln2"), &format!("ffn_{index}_xx")], c.width);
        table.channel_mixing(c, index, &module(names.channel));
    }
    table.norm("norm", [names.final_norm, "norm_head"], c.width);
    table.matrix("head", ["head.weight", "logits"], vocabulary, Role::Head);
    if let Origin::Graph(lifted) = origin {
        table.naming.unused.extend(lifted.tensor("model_info", 0).map(String::from));
    }
    table.naming
}
