//! The parameters, as openpi's Orbax trees and its PyTorch port name them.

use relume_tensor::GROUP;

use super::config::Pi0;
use crate::contract::{LowRank, Naming, Role, Step, Stored};

/// How the names of the PyTorch port start.
pub mod port {
    pub const VISION: &str = "paligemma_with_expert.paligemma.model.vision_tower.vision_model.";
    pub const PROJECTOR: &str = "paligemma_with_expert.paligemma.model.multi_modal_projector.linear";
    pub const BACKBONE: &str = "paligemma_with_expert.paligemma.model.language_model.";
    pub const EXPERT: &str = "paligemma_with_expert.gemma_expert.model.";
    /// Of two tied names, safetensors keeps the first.
    pub const EMBEDDING: &str = "paligemma_with_expert.paligemma.lm_head.weight";
    /// It is never used, but the port's strict loader wants it.
    pub const EXPERT_HEAD: &str = "paligemma_with_expert.gemma_expert.lm_head.weight";
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    /// After training, each name has the `/value` of NNX's wrapper as its `suffix`.
    Orbax {
        prefix: &'static str,
        suffix: &'static str,
    },
    Pytorch,
}

impl Layout {
    pub const ORBAX: Self = Self::Orbax { prefix: "params/", suffix: "" };

    /// `None` unless the names are of a PaliGemma that openpi saved.
    pub fn among<'a>(mut names: impl Iterator<Item = &'a str>) -> Option<Self> {
        names.find_map(|name| {
            let prefix = if name.starts_with("params/") { "params/" } else { "" };
            let suffix = if name.ends_with("/value") { "/value" } else { "" };
            let tree = name[prefix.len()..].starts_with("PaliGemma/").then_some(Self::Orbax { prefix, suffix });
            tree.or(name.starts_with("paligemma_with_expert.").then_some(Self::Pytorch))
        })
    }

    /// The stored name of a path in the tree.
    pub fn leaf(self, path: &str) -> String {
        if let Self::Orbax { prefix, suffix } = self { format!("{prefix}{path}{suffix}") } else { path.into() }
    }
}

pub fn enumerate(c: &Pi0, layout: Layout) -> Naming {
    let mut names = Names { c, layout, naming: Naming::default(), layer: None };
    names.vision();
    let table = [c.vocabulary, c.width];
    names.add(
        "embedding",
        &table,
        Role::Embedding,
        names.stored("PaliGemma/llm/embedder/input_embedding", &table),
        port::EMBEDDING,
    );
    let lora =
        |rank: Option<usize>, alpha: Option<f32>| rank.map(|rank| (rank, alpha.unwrap_or(rank as f32) / rank as f32));
    names.gemma(&Gemma {
        scope: "backbone",
        mark: "",
        port: port::BACKBONE,
        width: c.width,
        hidden: c.hidden,
        is_adaptive: false,
        lora: lora(c.lora_rank, c.lora_alpha),
    });
    names.gemma(&Gemma {
        scope: "expert",
        mark: "_1",
        port: port::EXPERT,
        width: c.expert_width,
        hidden: c.expert_hidden,
        is_adaptive: c.is_pi05(),
        lora: lora(c.expert_lora_rank, c.expert_lora_alpha),
    });
    names.projections();
    names.naming.unused.extend([port::EXPERT_HEAD.into(), format!("{}embed_tokens.weight", port::BACKBONE)]);
    names.naming
}

/// The backbone or the action expert.
struct Gemma {
    scope: &'static str,
    /// Ends the name of each of its modules in a tree.
    mark: &'static str,
    port: &'static str,
    width: usize,
    hidden: usize,
    is_adaptive: bool,
    /// The rank, and alpha over that.
    lora: Option<(usize, f32)>,
}

struct Names<'a> {
    c: &'a Pi0,
    layout: Layout,
    naming: Naming,
    /// The index of the layer that is being named, and the depth of its stack.
    layer: Option<[usize; 2]>,
}

impl Names<'_> {
    /// A leaf of the tree, or the present layer's part of one.
    fn stored(&self, path: &str, shape: &[usize]) -> Stored {
        self.fused(path, shape, None)
    }

    /// The same for one of several matrices in a leaf: its place, and their count.
    fn fused(&self, path: &str, shape: &[usize], part: Option<[usize; 2]>) -> Stored {
        let stack = |stored: Stored, [index, count]: [usize; 2]| stored.stacked(0, index, count);
        part.into_iter().chain(self.layer).fold(Stored::plain(self.layout.leaf(path), shape), stack)
    }

    /// A parameter that is `in_tree`, or that the port holds as it is under the name `in_port`.
    fn add(&mut self, ours: &str, shape: &[usize], role: Role, in_tree: Stored, in_port: &str) -> &mut Option<LowRank> {
        let stored = if self.layout == Layout::Pytorch { Stored::plain(in_port, shape) } else { in_tree };
        &mut self.naming.add(ours, shape, role, stored).low_rank
    }

    /// A Flax `Dense`, whose inputs or outputs may have several axes.
    fn dense(&mut self, ours: &str, role: Role, [inputs, outputs]: [&[usize]; 2], module: &str, in_port: &str) {
        let shape = [outputs.iter().product(), inputs.iter().product()];
        let kernel = transposed(self.stored(&format!("{module}/kernel"), &[inputs, outputs].concat()));
        self.add(ours, &shape, role, kernel, &format!("{in_port}.weight"));
        self.bias(ours, outputs, module, in_port);
    }

    fn bias(&mut self, owner: &str, axes: &[usize], module: &str, in_port: &str) {
        let bias = self.stored(&format!("{module}/bias"), axes);
        self.add(&format!("{owner}.bias"), &[axes.iter().product()], Role::Values, bias, &format!("{in_port}.bias"));
    }

    fn scale(&mut self, ours: &str, width: usize, module: &str, in_port: &str) {
        let scale = self.stored(&format!("{module}/scale"), &[width]);
        self.add(ours, &[width], Role::Values, scale, &format!("{in_port}.weight"));
    }

    fn layer_norm(&mut self, ours: &str, module: &str, in_port: &str) {
        self.scale(ours, self.c.vision_width, module, in_port);
        self.bias(ours, &[self.c.vision_width], module, in_port);
    }

    fn vision(&mut self) {
        let &Pi0 { patch_size: side, vision_width: width, vision_hidden: hidden, vision_layers: depth, .. } = self.c;
        let tree = |path: &str| format!("PaliGemma/img/{path}");
        let port = |path: &str| format!("{}{path}", port::VISION);
        let (module, in_port) = (tree("embedding"), port("embeddings.patch_embedding"));
        let kernel = match self.layout {
            Layout::Pytorch => {
                Stored::plain(format!("{in_port}.weight"), &[width, 3, side, side]).then([Step::ChannelsLast])
            }
            _ => transposed(self.stored(&format!("{module}/kernel"), &[side, side, 3, width])),
        };
        self.naming.add("vision.patches", &[width, 3 * side * side], Role::LowRank, kernel);
        self.bias("vision.patches", &[width], &module, &in_port);
        let (patches, in_port) = (self.c.image_tokens(), port("embeddings.position_embedding.weight"));
        let positions = self.stored(&tree("pos_embedding"), &[1, patches, width]);
        self.add("vision.positions", &[patches, width], Role::Embedding, positions, &in_port);

        let heads = &[self.c.vision_heads, width / self.c.vision_heads][..];
        for index in 0..depth {
            self.layer = Some([index, depth]);
            let ours = |name: &str| format!("vision.{index}.{name}");
            let tree = |path: &str| tree(&format!("Transformer/encoderblock/{path}"));
            let port = |path: &str| port(&format!("encoder.layers.{index}.{path}"));
            self.layer_norm(&ours("norm"), &tree("LayerNorm_0"), &port("layer_norm1"));
            for (name, short) in [("query", "q"), ("key", "k"), ("value", "v"), ("out", "out")] {
                let axes = if name == "out" { [heads, &[width]] } else { [&[width], heads] };
                let module = tree(&format!("MultiHeadDotProductAttention_0/{name}"));
                self.dense(&ours(name), Role::Matrix, axes, &module, &port(&format!("self_attn.{short}_proj")));
            }
            self.layer_norm(&ours("mlp_norm"), &tree("LayerNorm_1"), &port("layer_norm2"));
            self.dense(&ours("up"), Role::Matrix, [&[width], &[hidden]], &tree("MlpBlock_0/Dense_0"), &port("mlp.fc1"));
            self.dense(
                &ours("down"),
                Role::Matrix,
                [&[hidden], &[width]],
                &tree("MlpBlock_0/Dense_1"),
                &port("mlp.fc2"),
            );
            // SigLIP's 4304 is not whole blocks, and a third of its work would stay in floats.
            let wider = hidden.next_multiple_of(GROUP);
            let shapes = [("up", vec![wider, width]), ("up.bias", vec![wider]), ("down", vec![width, wider])];
            self.naming.padded_for_blocks.extend(shapes.map(|(name, shape)| (ours(name), shape)));
        }
        self.layer = None;
        self.layer_norm("vision.norm", &tree("Transformer/encoder_norm"), &port("post_layernorm"));
        self.dense("vision.head", Role::Matrix, [&[width], &[self.c.width]], &tree("head"), port::PROJECTOR);
    }

    fn gemma(&mut self, g: &Gemma) {
        for index in 0..self.c.layers {
            self.layer = Some([index, self.c.layers]);
            let (ours, port) = (format!("{}.{index}.", g.scope), format!("{}layers.{index}.", g.port));
            self.rms_norm(g, &format!("{ours}norm"), "layers/pre_attention_norm", &format!("{port}input_layernorm"));
            self.attention(g, &ours, &port);
            let in_port = format!("{port}post_attention_layernorm");
            self.rms_norm(g, &format!("{ours}mlp_norm"), "layers/pre_ffw_norm", &in_port);
            self.mlp(g, &ours, &port);
        }
        self.layer = None;
        self.rms_norm(g, &format!("{}.norm", g.scope), "final_norm", &format!("{}norm", g.port));
    }

    fn rms_norm(&mut self, g: &Gemma, ours: &str, module: &str, in_port: &str) {
        let module = format!("PaliGemma/llm/{module}{}", g.mark);
        if !g.is_adaptive {
            return self.scale(ours, g.width, &module, in_port);
        }
        let axes = [&[g.width][..], &[3 * g.width]];
        self.dense(ours, Role::LowRank, axes, &format!("{module}/Dense_0"), &format!("{in_port}.dense"));
    }

    fn attention(&mut self, g: &Gemma, ours: &str, port: &str) {
        let &Pi0 { heads, key_value_heads, head_size, .. } = self.c;
        let leaf = |module: &str, name: &str| format!("PaliGemma/llm/layers/attn/{module}{}/{name}", g.mark);
        for (place, (name, short)) in [("query", "q"), ("key", "k"), ("value", "v")].into_iter().enumerate() {
            let (module, part, count) = match place {
                _ if heads == key_value_heads => ("qkv_einsum", Some([place, 3]), heads),
                0 => ("q_einsum", None, heads),
                _ => ("kv_einsum", Some([place - 1, 2]), key_value_heads),
            };
            let stored = |name, rows, columns| self.fused(&leaf(module, name), &[count, rows, columns], part);
            let shape = [count * head_size, g.width];
            // Each head has factors of its own.
            let low_rank = g.lora.map(|(rank, scale)| LowRank {
                a: stored("lora_a", g.width, rank).then([Step::SwapLastAxes]),
                b: transposed(stored("lora_b", rank, head_size).then([Step::BlockDiagonal])),
                rank: count * rank,
                scale,
                shape,
            });
            let weights = stored("w", g.width, head_size).then([Step::SwapLastAxes]);
            let in_port = format!("{port}self_attn.{short}_proj.weight");
            *self.add(&format!("{ours}{name}"), &shape, Role::Matrix, weights, &in_port) = low_rank;
        }
        let stored =
            |name, rows, columns| transposed(self.stored(&leaf("attn_vec_einsum", name), &[heads, rows, columns]));
        let shape = [g.width, heads * head_size];
        // openpi's contraction sums the second factor over all heads, and training has fitted that.
        let low_rank = g.lora.map(|(rank, scale)| LowRank {
            a: stored("lora_a", head_size, rank),
            b: stored("lora_b", rank, g.width).then([Step::Sum]),
            rank,
            scale,
            shape,
        });
        let (weights, in_port) = (stored("w", head_size, g.width), format!("{port}self_attn.o_proj.weight"));
        *self.add(&format!("{ours}out"), &shape, Role::Matrix, weights, &in_port) = low_rank;
    }

    fn mlp(&mut self, g: &Gemma, ours: &str, port: &str) {
        let matrices = [
            ("gate", "gating_einsum", Some([0, 2]), [g.hidden, g.width]),
            ("up", "gating_einsum", Some([1, 2]), [g.hidden, g.width]),
            ("down", "linear", None, [g.width, g.hidden]),
        ];
        for (name, leaf, part, shape @ [outputs, inputs]) in matrices {
            let path = |ending: &str| format!("PaliGemma/llm/layers/mlp{}/{leaf}{ending}", g.mark);
            let stored = |ending, rows, columns| transposed(self.fused(&path(ending), &[rows, columns], part));
            // openpi leaves alpha out here.
            let low_rank = g.lora.map(|(rank, _)| LowRank {
                a: stored("_lora_a", inputs, rank),
                b: stored("_lora_b", rank, outputs),
                rank,
                scale: 1.0,
                shape,
            });
            let (weights, in_port) = (stored("", inputs, outputs), format!("{port}mlp.{name}_proj.weight"));
            *self.add(&format!("{ours}{name}"), &shape, Role::Matrix, weights, &in_port) = low_rank;
        }
    }

    fn projections(&mut self) {
        let (numbers, width, is_pi05) = (self.c.action_dim, self.c.expert_width, self.c.is_pi05());
        let mut dense = |name: &str, role, inputs, outputs| self.dense(name, role, [&[inputs], &[outputs]], name, name);
        dense("action_out_proj", Role::LowRank, width, numbers);
        if is_pi05 {
            dense("action_in_proj", Role::LowRank, numbers, width);
            dense("time_mlp_in", Role::LowRank, width, width);
            dense("time_mlp_out", Role::LowRank, width, width);
        } else {
            // Binding folds these two into one.
            dense("action_in_proj", Role::Values, numbers, width);
            dense("action_time_mlp_in", Role::Values, 2 * width, width);
            dense("action_time_mlp_out", Role::LowRank, width, width);
            dense("state_proj", Role::LowRank, numbers, width);
        }
    }
}

/// The same, as `[inputs, outputs]`.
fn transposed(stored: Stored) -> Stored {
    Stored { transposed: true, ..stored }
}
