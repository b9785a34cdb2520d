//! RWKV's diagram.

use super::stack::Stack;
use crate::contract::outline::{self, Block, Column, Kind, Node, Outline};

/// `recurrence` says in a few words how the heads keep their state.
pub fn of(stack: Stack, recurrence: &str) -> Outline {
    let norm = |name: &str| Block::norm("Layer norm", name);
    let heads = format!("{}, {recurrence}", outline::heads(stack.heads(), stack.head_size));
    let time = Block::new(Kind::Attention, "Time mixing", heads, "#.", &["time"]);
    let channel =
        Block::new(Kind::Mlp, "Channel mixing", outline::mlp(stack.width, stack.hidden, "ReLU²"), "#.", &["channel"]);
    let layer = vec![norm("#.time.norm").before([time]), norm("#.channel.norm").before([channel])];

    let mut steps = vec![Block::embedding(stack.vocabulary, stack.width).into()];
    steps.extend(stack.embedding_norm.then(|| norm("embedding_norm").into()));
    steps.push(Node::Repeated { times: stack.layers, steps: layer });
    steps.extend([norm("norm").into(), Block::head(stack.width, stack.vocabulary, false).into()]);
    vec![Column { input: "token".into(), steps, output: "logits" }]
}
