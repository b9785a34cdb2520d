//! Gemma's parameters as the `gemma` library and its trainer save them: einsum weights, perhaps with LoRA's factors.

use relume_diagnostic::Result;
use relume_formats::Checkpoint;

use super::config::Gemma;
use crate::contract::{LowRank, Naming, Role, Step, Stored, check, count_layers, shape_of};

/// What comes before every name: in the nested layout, the flat one of the released models, and Kauldron's runs.
const SCOPES: [&str; 4] = ["", "transformer/", "params/", "params/transformer/"];
const EMBEDDING: &str = "embedder/input_embedding";
const STACKS: &str = "stacked_layers/attention_type_";

/// What the shapes tell.
pub struct Sizes {
    pub vocabulary: usize,
    pub width: usize,
    pub layers: usize,
    pub hidden: usize,
    pub heads: usize,
    pub key_value_heads: usize,
    pub head_size: usize,
}

pub struct Tree<'a> {
    pub checkpoint: &'a Checkpoint,
    scope: &'static str,
    /// Among how many stacks the layers are dealt out, or zero if each stands alone.
    stacks: usize,
}

impl<'a> Tree<'a> {
    pub fn of(checkpoint: &'a Checkpoint) -> Option<Self> {
        let is_gemma = |scope: &&str| {
            let mut names = checkpoint.parameters().filter_map(|tensor| tensor.name.strip_prefix(*scope));
            names.any(|name| {
                (name.starts_with("layer_") || name.starts_with(STACKS)) && name.contains("/attn_vec_einsum/")
            })
        };
        let scope = SCOPES.into_iter().find(is_gemma)?;
        Some(Self { checkpoint, scope, stacks: count_layers(checkpoint, &format!("{scope}{STACKS}")) })
    }

    pub fn generation(&self) -> Result<u8> {
        let has = |part: &str| self.checkpoint.parameters().any(|tensor| tensor.name.contains(part));
        let is_later = ["per_layer_", "skip_scale", "/altup"].into_iter().any(has);
        check(!is_later, "it is a Gemma 3n or 4, which relume does not implement")?;
        let has_base = self.checkpoint.get(&format!("{}{EMBEDDING}", self.scope)).is_some() || !has("/lora/");
        check(
            has_base,
            "it holds only LoRA's factors; join them to their base with `peft.merge_params`, and save that",
        )?;
        let has = |module| self.checkpoint.get(&self.name(0, module)).is_some();
        Ok(if has("attn/_query_norm/scale") { 3 } else { 1 + u8::from(has("post_ffw_norm/scale")) })
    }

    pub fn sizes(&self) -> Result<Sizes> {
        let embedding = format!("{}{EMBEDDING}", self.scope);
        let [vocabulary, width] = self.sides(&embedding, 0)?;
        let of_layer = usize::from(self.stacks > 0);
        let [heads, head_size, _] = self.sides(&self.name(0, "attn/attn_vec_einsum/w"), of_layer)?;
        let [hidden, _] = self.sides(&self.name(0, "mlp/linear"), of_layer)?;
        let key_value_heads = match self.is_fused() {
            true => heads,
            false => self.sides::<4>(&self.name(0, "attn/kv_einsum/w"), of_layer)?[1],
        };
        let depth = |stack| shape_of(self.checkpoint, &self.name(stack, "mlp/linear"))?.first().copied();
        let layers = match self.stacks {
            0 => count_layers(self.checkpoint, &format!("{}layer_", self.scope)),
            stacks => (0..stacks).map_while(depth).fold(0, usize::saturating_add),
        };
        Ok(Sizes { vocabulary, width, layers, hidden, heads, key_value_heads, head_size })
    }

    /// A tensor's shape, after its first `skipped` axes.
    fn sides<const N: usize>(&self, name: &str, skipped: usize) -> Result<[usize; N]> {
        let sides = shape_of(self.checkpoint, name).and_then(|shape| shape.get(skipped..)?.try_into().ok());
        Ok(sides.ok_or_else(|| format!("the parameter {name} is missing, or does not have {} axes", N + skipped))?)
    }

    fn is_fused(&self) -> bool {
        self.checkpoint.get(&self.name(0, "attn/qkv_einsum/w")).is_some()
    }

    /// The flat layout has a `/w` after the MLP's two tensors.
    fn name(&self, layer: usize, path: &str) -> String {
        let name = match self.stacks {
            0 => format!("{}layer_{layer}/{path}", self.scope),
            stacks => format!("{}{STACKS}{}/{path}", self.scope, layer % stacks),
        };
        Some(format!("{name}/w")).filter(|flat| self.checkpoint.get(flat).is_some()).unwrap_or(name)
    }

    pub fn naming(&self, c: &Gemma) -> Naming {
        let (d, mut naming) = (&c.decoder, Naming::default());
        let (width, head_size, table) = (d.width, d.head_size(), [d.vocabulary, d.width]);
        let embedding = Stored::plain(format!("{}{EMBEDDING}", self.scope), &table);
        naming.add("embedding", &table, Role::Embedding, embedding.clone());
        for index in 0..d.layers {
            let mut layer = Layer { tree: self, index, layers: d.layers, naming: &mut naming };
            layer.norm("norm", "pre_attention_norm", width);
            for (place, (ours, heads)) in
                [("query", d.heads), ("key", d.key_value_heads()), ("value", d.key_value_heads())]
                    .into_iter()
                    .enumerate()
            {
                let (module, fused) = match place {
                    _ if self.is_fused() => ("attn/qkv_einsum", Some([place, 3])),
                    0 => ("attn/q_einsum", None),
                    _ => ("attn/kv_einsum", Some([place - 1, 2])),
                };
                let einsum = Einsum { inputs: &[width], outputs: &[heads, head_size], fused };
                let stored = layer.stored(&format!("{module}/w"), &[heads, width, head_size], fused, 0);
                layer.matrix(ours, &format!("{module}/_LoRAEinsum_0"), einsum, stored.then([Step::SwapLastAxes]));
            }
            let stored = layer.stored("attn/attn_vec_einsum/w", &[d.heads, head_size, width], None, 0);
            let einsum = Einsum { inputs: &[d.heads, head_size], outputs: &[width], fused: None };
            layer.matrix("out", "attn/attn_vec_einsum/_LoRAEinsum_0", einsum, Stored { transposed: true, ..stored });
            if d.head_norms {
                layer.norm("query_norm", "attn/_query_norm", head_size);
                layer.norm("key_norm", "attn/_key_norm", head_size);
            }
            layer.norm("mlp_norm", "pre_ffw_norm", width);
            layer.mlp(width, d.hidden);
            if c.has_post_norms() {
                layer.norm("post_attention_norm", "post_attention_norm", width);
                layer.norm("post_mlp_norm", "post_ffw_norm", width);
            }
        }
        naming.add("norm", &[width], Role::Values, Stored::plain(format!("{}final_norm/scale", self.scope), &[width]));
        naming.add("head", &table, Role::Head, embedding);
        // A trainer keeps its own state beside the parameters.
        let beside = self.checkpoint.parameters().filter(|tensor| !tensor.name.starts_with("params/"));
        naming.unused.extend(beside.filter(|_| self.scope.starts_with("params/")).map(|tensor| tensor.name.clone()));
        naming
    }
}

/// The axes of a product.
#[derive(Clone, Copy)]
struct Einsum<'a> {
    inputs: &'a [usize],
    outputs: &'a [usize],
    /// Its place among the products that share a tensor, and their count.
    fused: Option<[usize; 2]>,
}

struct Layer<'a> {
    tree: &'a Tree<'a>,
    index: usize,
    layers: usize,
    naming: &'a mut Naming,
}

impl Layer<'_> {
    /// A tensor of this layer. If it is `fused` with others, they are along `axis`.
    fn stored(&self, path: &str, shape: &[usize], fused: Option<[usize; 2]>, axis: usize) -> Stored {
        let mut stored = Stored::plain(self.tree.name(self.index, path), shape);
        if let Some([place, count]) = fused {
            stored = stored.stacked(axis, place, count);
        }
        match self.tree.stacks {
            0 => stored,
            stacks => stored.stacked(0, self.index / stacks, (self.layers - self.index % stacks).div_ceil(stacks)),
        }
    }

    fn norm(&mut self, ours: &str, module: &str, size: usize) {
        let stored = self.stored(&format!("{module}/scale"), &[size], None, 0);
        self.naming.add(format!("{}.{ours}", self.index), &[size], Role::Values, stored);
    }

    /// Adds a matrix, with the factors of the module `lora` if the tree has them.
    fn matrix(&mut self, ours: &str, lora: &str, Einsum { inputs, outputs, fused }: Einsum<'_>, stored: Stored) {
        let shape = [outputs.iter().product(), inputs.iter().product()];
        let [a, b] = ["a", "b"].map(|factor| format!("{lora}/lora/{factor}"));
        let rank = shape_of(self.tree.checkpoint, &self.tree.name(self.index, &a)).and_then(<[usize]>::last);
        let low_rank = rank.filter(|&&rank| rank > 0).map(|&rank| LowRank {
            a: Stored { transposed: true, ..self.stored(&a, &[inputs, &[rank]].concat(), None, 0) },
            b: Stored { transposed: true, ..self.stored(&b, &[&[rank], outputs].concat(), fused, 1) },
            rank,
            scale: 1.0,
            shape,
        });
        self.naming.add(format!("{}.{ours}", self.index), &shape, Role::Matrix, stored).low_rank = low_rank;
    }

    fn mlp(&mut self, width: usize, hidden: usize) {
        // The gate and `up` come either way round, and only the shape tells which.
        let found = shape_of(self.tree.checkpoint, &self.tree.name(self.index, "mlp/gating_einsum"));
        let transposed = found.and_then(<[usize]>::last) != Some(&width);
        for (place, ours) in ["gate", "up"].into_iter().enumerate() {
            let (shape, fused) = (if transposed { [width, hidden] } else { [hidden, width] }, Some([place, 2]));
            let stored = Stored { transposed, ..self.stored("mlp/gating_einsum", &shape, fused, 0) };
            self.matrix(
                ours,
                "mlp/_LoRAEinsum_gating_einsum",
                Einsum { inputs: &[width], outputs: &[hidden], fused },
                stored,
            );
        }
        let stored = Stored { transposed: true, ..self.stored("mlp/linear", &[hidden, width], None, 0) };
        self.matrix(
            "down",
            "mlp/_LoRAEinsum_linear",
            Einsum { inputs: &[hidden], outputs: &[width], fused: None },
            stored,
        );
    }
}
