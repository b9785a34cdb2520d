//! RWKV-6's diagram.

use super::config::Config;
use crate::contract::outline::{self, Block, Column, Kind, Node, Outline};

pub fn of(c: &Config) -> Outline {
    let norm = |name: &str| Block::norm("Layer norm", name);
    let clamp = if c.key_clamp { ", key clamp" } else { "" };
    let heads = format!("{}, recurrent{clamp}", outline::heads(c.width / c.head_size, c.head_size));
    let time = Block::new(Kind::Attention, "Time mixing", heads, "#.", &["time"]);
    let channel = Block::new(Kind::Mlp, "Channel mixing", outline::mlp(c.width, c.hidden, "ReLU²"), "#.", &["channel"]);
    let layer = vec![norm("#.time.norm").before([time]), norm("#.channel.norm").before([channel])];

    let mut steps = vec![Block::embedding(c.vocabulary, c.width).into()];
    steps.extend(c.embedding_norm.then(|| norm("embedding_norm").into()));
    steps.push(Node::Repeated { times: c.layers, steps: layer });
    steps.extend([norm("norm").into(), Block::head(c.width, c.vocabulary, false).into()]);
    vec![Column { input: "token".into(), steps, output: "logits" }]
}
