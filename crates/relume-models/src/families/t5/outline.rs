//! T5's diagram.

use super::config::{Config, Side};
use crate::contract::outline::{self, Block, Column, Kind, Node, Outline};

pub fn of(c: &Config) -> Outline {
    let output = if c.decoder_layers == 0 { "vectors" } else { "" };
    let encoder = Column { input: "input tokens".into(), steps: encoder_steps(c), output };
    let steps = [steps(c, Side::Decoder), vec![Block::head(c.width, c.vocabulary, c.tied).into()]].concat();
    let decoder = Column { input: "output so far".into(), steps, output: "logits" };
    if c.decoder_layers == 0 { vec![encoder] } else { vec![encoder, decoder] }
}

/// From the embedding to the encoder's last norm.
pub fn encoder_steps(c: &Config) -> Vec<Node> {
    steps(c, Side::Encoder)
}

fn steps(c: &Config, side: Side) -> Vec<Node> {
    let (scope, is_decoder) = (format!("{}.#.", side.name()), side == Side::Decoder);
    let heads = outline::heads(c.heads, c.head_size);
    let residual = |name: &str, kind, title, detail: String, more: &[&str]| {
        let mut block = Block::new(kind, title, detail, &scope, &[&[name], more].concat());
        block.from.extend((name == "cross").then_some(0));
        Block::norm("RMS norm", &format!("{scope}{name}.norm")).before([block])
    };
    let title = if is_decoder { "Causal attention" } else { "Self-attention" };
    let mut layer =
        vec![residual("attention", Kind::Attention, title, format!("{heads}, relative positions"), &["position_bias"])];
    if is_decoder {
        layer.push(residual("cross", Kind::Cross, "Cross-attention", format!("{heads}, over the encoder"), &[]));
    }
    let title = if c.activations.len() > 1 { "Gated MLP" } else { "MLP" };
    layer.push(residual("mlp", Kind::Mlp, title, outline::mlp(c.width, c.hidden, c.activations[0].title()), &[]));

    let mut embedding = Block::embedding(c.vocabulary, c.width);
    embedding.tied = is_decoder;
    let norm = Block::norm("RMS norm", &format!("{}.norm", side.name()));
    vec![embedding.into(), Node::Repeated { times: c.layers(side), steps: layer }, norm.into()]
}
