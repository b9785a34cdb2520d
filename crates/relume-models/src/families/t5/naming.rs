//! T5's parameters, and where T5X, transformers and llama.cpp keep them.

use relume_formats::Checkpoint;

use super::config::{Config, Side};
use crate::contract::{Naming, Role, Stored, count_layers, model_type, shape_of};

/// What each origin calls a block of a layer.
struct BlockNames {
    ours: &'static str,
    t5x: &'static str,
    t5x_norm: &'static str,
    transformers: &'static str,
    gguf: &'static str,
}

const ENCODER_ATTENTION: BlockNames = BlockNames {
    ours: "attention",
    t5x: "attention",
    t5x_norm: "pre_attention_layer_norm",
    transformers: "SelfAttention",
    gguf: "attn",
};
const DECODER_ATTENTION: BlockNames =
    BlockNames { t5x: "self_attention", t5x_norm: "pre_self_attention_layer_norm", ..ENCODER_ATTENTION };
const CROSS_ATTENTION: BlockNames = BlockNames {
    ours: "cross",
    t5x: "encoder_decoder_attention",
    t5x_norm: "pre_cross_attention_layer_norm",
    transformers: "EncDecAttention",
    gguf: "cross_attn",
};
const MLP: BlockNames =
    BlockNames { ours: "mlp", t5x: "mlp", t5x_norm: "pre_mlp_layer_norm", transformers: "DenseReluDense", gguf: "ffn" };

impl Side {
    /// The blocks of a layer, in order.
    fn blocks(self) -> &'static [BlockNames] {
        match self {
            Self::Encoder => &[ENCODER_ATTENTION, MLP],
            Self::Decoder => &[DECODER_ATTENTION, CROSS_ATTENTION, MLP],
        }
    }
}

/// A layer of one side.
pub type Layer = (Side, usize);

/// A parameter, apart from how anyone names it.
#[derive(Clone, Copy)]
pub enum Key<'a> {
    Embedding,
    Head,
    FinalNorm(Side),
    /// A side's own, or a layer's.
    PositionBias(Side, Option<usize>),
    /// Before a block.
    Norm(Layer, usize),
    /// In a block, by T5X's name.
    Matrix(Layer, usize, &'a str),
}

/// Who wrote the checkpoint, and so how it names and lays out its tensors.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    T5x(T5xLayout),
    /// transformers on PyTorch. `embedding` is whichever copy of it is stored.
    Torch {
        embedding: &'static str,
    },
    /// transformers on Flax.
    Flax,
    /// llama.cpp. An MLP's first matrix is `ffn_gate` only if it has two.
    Gguf,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct T5xLayout {
    /// The axis along which each side's layers are stacked, if they are.
    pub stacked: Option<usize>,
    /// Whether names are those of April 2022: `layers` for the stack, and `relative_posemb`.
    early_stack: bool,
    early_bias: bool,
    /// Whether attention's matrices have an axis for the heads.
    pub split_heads: bool,
}

const TORCH_EMBEDDINGS: [&str; 3] = ["shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"];

impl Origin {
    pub fn of(checkpoint: &Checkpoint) -> Option<Self> {
        let has = |prefix: &str| checkpoint.parameters().any(|tensor| tensor.name.starts_with(prefix));
        if has("encoder.block.") {
            let embedding = TORCH_EMBEDDINGS.into_iter().find(|name| checkpoint.get(name).is_some());
            return Some(Self::Torch { embedding: embedding.unwrap_or(TORCH_EMBEDDINGS[0]) });
        } else if has("enc.blk.") && matches!(model_type(checkpoint), Some("t5" | "t5encoder")) {
            return Some(Self::Gguf);
        } else if has("encoder/block/") {
            return Some(Self::Flax);
        } else if !has("target/encoder/") || !(has("target/token_embedder/") || has("target/encoder/encoder_norm/")) {
            return None;
        }
        let early_stack = has("target/encoder/layers/");
        let axis = super::state::scan_axis(checkpoint.settings.gin.as_ref());
        let mut layout = T5xLayout {
            stacked: (early_stack || has("target/encoder/encoder/")).then_some(axis),
            early_stack,
            early_bias: checkpoint.parameters().any(|tensor| tensor.name.contains("/relative_posemb/")),
            split_heads: false,
        };
        let query = Self::T5x(layout).shape(checkpoint, Key::Matrix((Side::Encoder, 0), 0, "query"));
        layout.split_heads = query.is_some_and(|shape| shape.len() == 3);
        Some(Self::T5x(layout))
    }

    pub fn name(self, key: Key<'_>) -> String {
        match self {
            Self::T5x(layout) => format!("target/{}", layout.path(key)),
            Self::Torch { embedding } if matches!(key, Key::Embedding) => embedding.into(),
            Self::Torch { .. } => format!("{}.weight", transformers_module(key)),
            Self::Gguf => format!("{}.weight", gguf_module(key)),
            Self::Flax => {
                let leaf = match key {
                    Key::Embedding | Key::PositionBias(..) => "embedding",
                    Key::FinalNorm(_) | Key::Norm(..) => "weight",
                    Key::Head | Key::Matrix(..) => "kernel",
                };
                format!("{}/{leaf}", transformers_module(key).replace('.', "/"))
            }
        }
    }

    /// Our matrices are `[outputs, inputs]`, and our position bias `[heads, buckets]`.
    fn is_transposed(self, key: Key<'_>) -> bool {
        match key {
            Key::Head | Key::Matrix(..) => !matches!(self, Self::Torch { .. } | Self::Gguf),
            Key::PositionBias(..) => !matches!(self, Self::T5x(_)),
            _ => false,
        }
    }

    /// The layer and the axis, if the parameter is one of a stack.
    fn stack(self, key: Key<'_>) -> Option<(Layer, usize)> {
        let Self::T5x(layout) = self else { return None };
        match key {
            Key::Norm(layer, _) | Key::Matrix(layer, ..) => Some(layer),
            Key::PositionBias(side, index) => index.map(|index| (side, index)),
            _ => None,
        }
        .zip(layout.stacked)
    }

    /// The stored shape, without the axis of layers, and the right way round.
    pub fn shape(self, checkpoint: &Checkpoint, key: Key<'_>) -> Option<Vec<usize>> {
        let mut shape = shape_of(checkpoint, &self.name(key))?.to_vec();
        if let Some((_, axis)) = self.stack(key) {
            shape.remove(axis.min(shape.len().checked_sub(1)?));
        }
        if self.is_transposed(key) {
            shape.reverse();
        }
        Some(shape)
    }

    pub fn layers(self, checkpoint: &Checkpoint, side: Side) -> usize {
        let (norm, side) = (self.name(Key::Norm((side, 0), 0)), side.name());
        match self {
            Self::T5x(T5xLayout { stacked: Some(axis), .. }) => {
                shape_of(checkpoint, &norm).and_then(|shape| shape.get(axis.min(1)).copied()).unwrap_or(0)
            }
            Self::T5x(_) => count_layers(checkpoint, &format!("target/{side}/layers_")),
            Self::Torch { .. } => count_layers(checkpoint, &format!("{side}.block.")),
            Self::Gguf => count_layers(checkpoint, &format!("{}.blk.", &side[..3])),
            Self::Flax => count_layers(checkpoint, &format!("{side}/block/")),
        }
    }

    fn stored(self, key: Key<'_>, shape: &[usize], config: &Config) -> Stored {
        let mut stored =
            if self.is_transposed(key) { Stored::transposed } else { Stored::plain }(self.name(key), shape);
        if let (Self::T5x(T5xLayout { split_heads: true, .. }), Key::Matrix(.., part)) = (self, key) {
            match part {
                "query" | "key" | "value" => stored.shape = vec![config.width, config.heads, config.head_size],
                "out" => stored.shape = vec![config.heads, config.head_size, config.width],
                _ => {}
            }
        }
        match self.stack(key) {
            Some(((side, index), axis)) => stored.stacked(axis, index, config.layers(side)),
            None => stored,
        }
    }
}

impl T5xLayout {
    /// That of T5X's `t5` network, or of its `scalable_t5`.
    pub fn usual(is_scalable: bool) -> Self {
        Self { stacked: is_scalable.then_some(1), early_stack: false, early_bias: false, split_heads: is_scalable }
    }

    fn path(self, key: Key<'_>) -> String {
        let layer = |(side, index): Layer| match (self.stacked, self.early_stack) {
            (None, _) => format!("{}/layers_{index}", side.name()),
            (Some(_), true) => format!("{}/layers", side.name()),
            (Some(_), false) => format!("{0}/{0}", side.name()),
        };
        let bias = if self.early_bias { "relative_posemb/rel_embedding" } else { "relpos_bias/rel_embedding" };
        match key {
            Key::Embedding => "token_embedder/embedding".into(),
            Key::Head => "decoder/logits_dense/kernel".into(),
            Key::FinalNorm(side) => format!("{0}/{0}_norm/scale", side.name()),
            Key::PositionBias(side, None) => format!("{}/{bias}", side.name()),
            Key::PositionBias(side, Some(index)) => format!("{}/{bias}", layer((side, index))),
            Key::Norm(at, block) => format!("{}/{}/scale", layer(at), at.0.blocks()[block].t5x_norm),
            Key::Matrix(at, block, part) => format!("{}/{}/{part}/kernel", layer(at), at.0.blocks()[block].t5x),
        }
    }
}

fn transformers_module(key: Key<'_>) -> String {
    let path = |(side, index): Layer, block: usize| format!("{}.block.{index}.layer.{block}", side.name());
    match key {
        Key::Embedding => "shared".into(),
        Key::Head => "lm_head".into(),
        Key::FinalNorm(side) => format!("{}.final_layer_norm", side.name()),
        Key::PositionBias(side, index) => {
            format!("{}.SelfAttention.relative_attention_bias", path((side, index.unwrap_or(0)), 0))
        }
        Key::Norm(layer, block) => format!("{}.layer_norm", path(layer, block)),
        Key::Matrix(layer, block, part) => {
            let part = if part.starts_with('w') { part } else { &part[..1] };
            format!("{}.{}.{part}", path(layer, block), layer.0.blocks()[block].transformers)
        }
    }
}

fn gguf_module(key: Key<'_>) -> String {
    let path =
        |(side, index): Layer, block: usize| format!("{}.blk.{index}.{}", &side.name()[..3], side.blocks()[block].gguf);
    match key {
        Key::Embedding => "token_embd".into(),
        Key::Head => "output".into(),
        Key::FinalNorm(side) => format!("{}.output_norm", &side.name()[..3]),
        Key::PositionBias(side, index) => format!("{}_rel_b", path((side, index.unwrap_or(0)), 0)),
        Key::Norm(layer, block) => format!("{}_norm", path(layer, block)),
        Key::Matrix(layer, block, part) => {
            let part = match part {
                "wi_0" => "gate",
                "wi" | "wi_1" => "up",
                "wo" => "down",
                _ => &part[..1],
            };
            format!("{}_{part}", path(layer, block))
        }
    }
}

/// The matrices that feed an MLP with so many activations.
pub fn mlp_inputs(activations: usize) -> &'static [&'static str] {
    if activations == 1 { &["wi"] } else { &["wi_0", "wi_1"] }
}

pub fn parameters(origin: Origin, c: &Config) -> Naming {
    let mut naming = Naming::default();
    let mut add =
        |name: String, key, shape: &[usize], role| _ = naming.add(name, shape, role, origin.stored(key, shape, c));
    let joined = c.heads * c.head_size;

    add("embedding".into(), Key::Embedding, &[c.vocabulary, c.width], Role::Embedding);
    if c.decoder_layers > 0 {
        add("head".into(), if c.tied { Key::Embedding } else { Key::Head }, &[c.vocabulary, c.width], Role::Head);
    }
    for side in [Side::Encoder, Side::Decoder].into_iter().filter(|&side| c.layers(side) > 0) {
        add(format!("{}.norm", side.name()), Key::FinalNorm(side), &[c.width], Role::Values);
        for index in 0..c.layers(side) {
            let (layer, scope) = ((side, index), format!("{}.{index}", side.name()));
            if index == 0 || c.bias_per_layer {
                let key = Key::PositionBias(side, c.bias_per_layer.then_some(index));
                add(format!("{scope}.position_bias"), key, &[c.heads, c.buckets], Role::Values);
            }
            for (block, BlockNames { ours: name, .. }) in side.blocks().iter().enumerate() {
                let (inputs, output, inner) = match *name {
                    "mlp" => (mlp_inputs(c.activations.len()), "wo", c.hidden),
                    _ => (&["query", "key", "value"][..], "out", joined),
                };
                add(format!("{scope}.{name}.norm"), Key::Norm(layer, block), &[c.width], Role::Values);
                for (part, shape) in
                    inputs.iter().map(|&part| (part, [inner, c.width])).chain([(output, [c.width, inner])])
                {
                    add(format!("{scope}.{name}.{part}"), Key::Matrix(layer, block, part), &shape, Role::Matrix);
                }
            }
        }
    }
    naming
}

/// With the tensors that may be stored and play no part.
pub fn enumerate(origin: Origin, c: &Config, checkpoint: &Checkpoint) -> Naming {
    let mut naming = parameters(origin, c);
    // The first releases of T5 have a position bias for cross-attention that was never used.
    let leftover = origin.name(Key::PositionBias(Side::Decoder, None));
    let crossed = [
        ("0.SelfAttention", "1.EncDecAttention"),
        ("0/SelfAttention", "1/EncDecAttention"),
        ("0.attn", "0.cross_attn"),
    ];
    naming.unused.push(crossed.into_iter().fold(leftover, |name, (own, cross)| name.replace(own, cross)));
    naming.unused.extend(TORCH_EMBEDDINGS.map(String::from));
    naming.shared_embedding = &TORCH_EMBEDDINGS;
    if c.tied || c.decoder_layers == 0 {
        naming.unused.extend(checkpoint.get(&origin.name(Key::Head)).map(|head| head.name.clone()));
    }
    naming
}
