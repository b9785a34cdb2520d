//! pi0's diagram.

use super::config::Pi0;
use crate::contract::outline::{self, Block, Column, Kind, Node, Outline};

pub fn of(c: &Pi0) -> Outline {
    vec![vision(c), backbone(c), expert(c)]
}

/// `scope` ends in the `#.` that stands for a layer.
fn layers(times: usize, scope: &str, norm: &'static str, attention: Block, mlp: Block) -> Node {
    let norm = |name: &str| Block::norm(norm, &format!("{scope}{name}"));
    Node::Repeated { times, steps: vec![norm("norm").before([attention]), norm("mlp_norm").before([mlp])] }
}

fn attention(detail: String, scope: &str) -> Block {
    Block::new(Kind::Attention, "Attention", detail, scope, &["query", "key", "value", "out"])
}

fn vision(c: &Pi0) -> Column {
    let (scope, width) = ("vision.#.", c.vision_width);
    let patches = format!("{} patches of {1} × {1}", c.image_tokens(), c.patch_size);
    let attention = attention(outline::heads(c.vision_heads, width / c.vision_heads), scope);
    let mlp = Block::new(Kind::Mlp, "MLP", outline::mlp(width, c.vision_hidden, "GELU"), scope, &["up", "down"]);
    let steps = vec![
        Block::new(Kind::Convolution, "Patch embedding", patches, "vision.", &["patches", "positions"]).into(),
        layers(c.vision_layers, scope, "Layer norm", attention, mlp),
        Block::norm("Layer norm", "vision.norm").into(),
        Block::new(Kind::Embedding, "Projection", format!("{width} → {}", c.width), "vision.", &["head"]).into(),
    ];
    Column { input: format!("each camera, {0} × {0} × 3", c.image_size), steps, output: "" }
}

fn gemma(c: &Pi0, scope: &str, norm: &'static str, [width, hidden]: [usize; 2]) -> [Node; 2] {
    let (of_layer, heads) = (format!("{scope}#."), outline::heads(c.heads, c.head_size));
    let attention = attention(format!("{heads}, {} KV, RoPE", c.key_value_heads), &of_layer);
    let mlp =
        Block::new(Kind::Mlp, "Gated MLP", outline::mlp(width, hidden, "GELU"), &of_layer, &["gate", "up", "down"]);
    [layers(c.layers, &of_layer, norm, attention, mlp), Block::norm(norm, &format!("{scope}norm")).into()]
}

fn backbone(c: &Pi0) -> Column {
    let mut embedding = Block::embedding(c.vocabulary, c.width);
    embedding.from.push(0);
    let mut steps = vec![embedding.into()];
    steps.extend(gemma(c, "backbone.", "RMS norm", [c.width, c.hidden]));
    Column { input: format!("prompt, {} tokens", c.prompt_tokens), steps, output: "" }
}

fn expert(c: &Pi0) -> Column {
    let inputs = ["action_in_proj", "action_time_mlp", "time_mlp", "state_proj"];
    let mut tokens = Block::new(Kind::Embedding, "Suffix", "after the backbone's keys and values", "", &inputs);
    tokens.from.push(1);
    let mut steps = vec![tokens.into()];
    let norm = if c.is_pi05() { "Adaptive RMS norm" } else { "RMS norm" };
    steps.extend(gemma(c, "expert.", norm, [c.expert_width, c.expert_hidden]));
    let detail = format!("{} steps, {} actions of {}", c.steps, c.horizon, c.action_dim);
    steps.push(Block::new(Kind::Head, "Flow matching", detail, "", &["action_out_proj"]).into());
    Column {
        input: if c.is_pi05() { "noise and time" } else { "state, noise and time" }.into(),
        steps,
        output: "actions",
    }
}
