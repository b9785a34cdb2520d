//! The parameters of a causal transformer, enumerated from a table of one origin's module names.

use relume_formats::{Checkpoint, Format};

use super::config::Config;
use crate::contract::{Naming, Role, Step, Stored, count_layers};
use crate::layers::rope::FACTOR_TENSORS;

/// An origin's modules. Each stores a `.weight`, and perhaps a `.bias`. An empty name is a module that it never has.
#[derive(Clone, Copy)]
pub struct Names {
    pub embedding: &'static str,
    /// Followed by the layer's number, a dot, and one of the modules from `norm` to `down`.
    pub layer: &'static str,
    /// The number of the first layer.
    pub first_layer: usize,
    pub norm: &'static str,
    pub qkv: [&'static str; 3],
    /// All rows of the queries, then the keys, then the values.
    pub fused_qkv: &'static str,
    pub head_norms: [&'static str; 2],
    pub out: &'static str,
    pub mlp_norm: &'static str,
    pub gate: &'static str,
    pub up: &'static str,
    /// All rows of the gate, then those of `up`.
    pub fused_gate_up: &'static str,
    pub down: &'static str,
    /// In these two, `{}` is the number after the last layer's.
    pub final_norm: &'static str,
    pub head: &'static str,
    pub norms_have_biases: bool,
    /// Whether the halves of each head of the queries and keys are shuffled together.
    pub interleaved: bool,
    /// Whether `fused_gate_up` is meant whatever is stored, as it is when nothing is yet.
    pub always_fuses_mlp: bool,
}

impl Names {
    /// What most decoders call their modules in transformers.
    pub const TRANSFORMERS: Self = Self {
        embedding: "model.embed_tokens",
        layer: "model.layers.",
        first_layer: 0,
        norm: "input_layernorm",
        qkv: ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        fused_qkv: "self_attn.qkv_proj",
        head_norms: ["self_attn.q_norm", "self_attn.k_norm"],
        out: "self_attn.o_proj",
        mlp_norm: "post_attention_layernorm",
        gate: "mlp.gate_proj",
        up: "mlp.up_proj",
        fused_gate_up: "mlp.gate_up_proj",
        down: "mlp.down_proj",
        final_norm: "model.norm",
        head: "lm_head",
        norms_have_biases: false,
        interleaved: false,
        always_fuses_mlp: false,
    };

    /// What every architecture calls its modules in GGUF.
    pub const GGUF: Self = Self {
        embedding: "token_embd",
        layer: "blk.",
        norm: "attn_norm",
        qkv: ["attn_q", "attn_k", "attn_v"],
        fused_qkv: "attn_qkv",
        head_norms: ["attn_q_norm", "attn_k_norm"],
        out: "attn_output",
        mlp_norm: "ffn_norm",
        gate: "ffn_gate",
        up: "ffn_up",
        fused_gate_up: "ffn_up",
        down: "ffn_down",
        final_norm: "output_norm",
        head: "output",
        ..Self::TRANSFORMERS
    };

    /// The usual names of a container.
    pub fn usual(format: Format) -> Self {
        if format == Format::Gguf { Self::GGUF } else { Self::TRANSFORMERS }
    }

    /// Those of the bare stack, as transformers' `AutoModel` saves it.
    pub fn without_scope(self) -> Self {
        let bare = |name: &'static str| name.strip_prefix("model.").unwrap_or(name);
        Self { embedding: bare(self.embedding), layer: bare(self.layer), final_norm: bare(self.final_norm), ..self }
    }

    /// With or without the scope, as the checkpoint has them.
    pub fn as_in(self, checkpoint: &Checkpoint) -> Self {
        Some(self.without_scope()).filter(|bare| bare.finds(checkpoint, bare.down)).unwrap_or(self)
    }

    pub fn in_layer(&self, layer: usize, module: &str, leaf: &str) -> String {
        format!("{}{}.{module}.{leaf}", self.layer, self.first_layer + layer)
    }

    pub fn last(&self, module: &str, layers: usize, leaf: &str) -> String {
        format!("{}.{leaf}", module.replace("{}", &self.first_layer.saturating_add(layers).to_string()))
    }

    /// IPEX-LLM keeps a quantised embedding under another name, beside an empty `weight`.
    pub fn embedding(&self, checkpoint: &Checkpoint) -> String {
        let quantized = format!("{}.qweight", self.embedding);
        if checkpoint.get(&quantized).is_some() { quantized } else { format!("{}.weight", self.embedding) }
    }

    pub fn count_layers(&self, checkpoint: &Checkpoint) -> usize {
        let numbered_after_layers = usize::from(self.head.contains("{}"));
        count_layers(checkpoint, self.layer).saturating_sub(self.first_layer + numbered_after_layers)
    }

    /// Whether the first layer has this module.
    pub fn finds(&self, checkpoint: &Checkpoint, module: &str) -> bool {
        checkpoint.get(&self.in_layer(0, module, "weight")).is_some()
    }

    pub fn enumerate(&self, c: &Config, checkpoint: &Checkpoint) -> Naming {
        let mut naming = Naming::default();
        let (embedding, vocabulary) = (self.embedding(checkpoint), [c.vocabulary, c.width]);
        naming.add("embedding", &vocabulary, Role::Embedding, Stored::plain(&embedding, &vocabulary));

        let (queries, keys) = (c.heads * c.head_size(), c.key_value_heads() * c.head_size());
        for index in 0..c.layers {
            let mut layer = LayerNaming { names: self, index, naming: &mut naming, checkpoint };
            layer.norm("norm", self.norm, c.width);
            let shuffled = self.interleaved.then_some(c.head_size());
            let [query, key, value] = self.qkv;
            let qkv = [("query", query, queries, shuffled), ("key", key, keys, shuffled), ("value", value, keys, None)];
            layer.matrices(&qkv, self.fused_qkv, c.width, c.qkv_bias);
            if c.head_norms {
                layer.norm("query_norm", self.head_norms[0], c.head_size());
                layer.norm("key_norm", self.head_norms[1], c.head_size());
            }
            layer.matrices(&[("out", self.out, c.width, None)], "", queries, c.out_bias);
            if !self.mlp_norm.is_empty() {
                layer.norm("mlp_norm", self.mlp_norm, c.width);
            }
            let gate = if self.always_fuses_mlp { "" } else { self.gate };
            let mlp = [("gate", gate, c.hidden, None), ("up", self.up, c.hidden, None)];
            layer.matrices(&mlp[usize::from(self.gate.is_empty())..], self.fused_gate_up, c.width, c.mlp_bias);
            layer.matrices(&[("down", self.down, c.width, None)], "", c.hidden, c.mlp_bias);
        }

        let last = |module, leaf, shape: &[usize]| Stored::plain(self.last(module, c.layers, leaf), shape);
        naming.add("norm", &[c.width], Role::Values, last(self.final_norm, "weight", &[c.width]));
        if self.norms_have_biases {
            naming.add("norm.bias", &[c.width], Role::Values, last(self.final_norm, "bias", &[c.width]));
        }
        let head = last(self.head, "weight", &vocabulary);
        naming.unused.extend([head.name.clone(), format!("{}.weight", self.embedding)]);
        naming.add("head", &vocabulary, Role::Head, if c.tied { Stored::plain(embedding, &vocabulary) } else { head });
        if c.head_bias {
            naming.add("head.bias", &[c.vocabulary], Role::Values, last(self.head, "bias", &[c.vocabulary]));
        }

        let derived = checkpoint.parameters().filter(|tensor| tensor.name.ends_with("rotary_emb.inv_freq"));
        naming.unused.extend(derived.map(|tensor| tensor.name.clone()).chain(FACTOR_TENSORS.map(String::from)));
        naming
    }
}

struct LayerNaming<'a> {
    names: &'a Names,
    index: usize,
    naming: &'a mut Naming,
    checkpoint: &'a Checkpoint,
}

/// Our name for a matrix, its module, its outputs, and the size of its interleaved heads.
type Matrix = (&'static str, &'static str, usize, Option<usize>);

impl LayerNaming<'_> {
    /// Our suffix and the stored one, for a weight and perhaps its bias.
    fn leaves(has_bias: bool) -> impl Iterator<Item = (&'static str, &'static str)> {
        [("", "weight"), (".bias", "bias")].into_iter().take(1 + usize::from(has_bias))
    }

    fn norm(&mut self, ours: &str, module: &str, size: usize) {
        for (suffix, leaf) in Self::leaves(self.names.norms_have_biases) {
            let stored = Stored::plain(self.names.in_layer(self.index, module, leaf), &[size]);
            self.naming.add(format!("{}.{ours}{suffix}", self.index), &[size], Role::Values, stored);
        }
    }

    /// Matrices with the same inputs, which are the rows of `fused` if that is stored and the first of them is not.
    fn matrices(&mut self, parts: &[Matrix], fused: &str, inputs: usize, has_bias: bool) {
        let is_stored = |module| self.checkpoint.get(&self.names.in_layer(self.index, module, "weight")).is_some();
        let is_fused = parts[0].1.is_empty() || (is_stored(fused) && !is_stored(parts[0].1));
        let (all_rows, mut first_row) = (parts.iter().map(|part| part.2).sum(), 0);
        for &(ours, module, outputs, interleaved) in parts {
            let rows = is_fused.then_some(first_row..first_row + outputs);
            let (module, stored_rows) = if is_fused { (fused, all_rows) } else { (module, outputs) };
            for (suffix, leaf) in Self::leaves(has_bias) {
                let (rank, role) = if suffix.is_empty() { (2, Role::Matrix) } else { (1, Role::Values) };
                let whole =
                    Stored::plain(self.names.in_layer(self.index, module, leaf), &[stored_rows, inputs][..rank]);
                let stored = whole.then(rows.clone().map(Step::Rows)).then(interleaved.map(Step::Deinterleave));
                self.naming.add(format!("{}.{ours}{suffix}", self.index), &[outputs, inputs][..rank], role, stored);
            }
            first_row += outputs;
        }
    }
}
