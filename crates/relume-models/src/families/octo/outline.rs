//! Octo's diagram.

use super::config::Config;
use super::tokenizer::{Encoder, Tokenizer};
use crate::contract::outline::{self, Block, Column, Kind, Node, Outline};
use crate::families::t5;

pub fn of(c: &Config) -> Outline {
    let projection = |group: String, from: usize| -> Node {
        let detail = format!("{from} → {}, with positions", c.width);
        Block::new(Kind::Embedding, "Projection", detail, &group, &[".projection", ".positions"]).into()
    };
    let language = c.language.iter().map(|language| {
        let mut steps = t5::encoder_steps(&language.encoder.config());
        steps.push(projection(format!("task_{}", language.name), language.encoder.width));
        Column { input: format!("instruction, {} tokens", language.tokens), steps, output: "" }
    });
    let observations = c.observations.iter().map(|tokenizer| {
        let (Tokenizer { name, inputs, .. }, [_, features]) = (tokenizer, tokenizer.output());
        let shape: Vec<_> = inputs.iter().take(1).flat_map(|input| &input.shape).map(usize::to_string).collect();
        let detail = format!("to {features} features");
        let title = match &tokenizer.encoder {
            Encoder::Stem(stem) if stem.layers.is_empty() => "Patch embedding",
            Encoder::Resnet(_) => "ResNet",
            _ => "Convolutional stem",
        };
        let stem = Block::new(Kind::Convolution, title, detail, &format!("obs_{name}"), &[".stem"]);
        let steps =
            (shape.len() == 3).then(|| stem.into()).into_iter().chain([projection(format!("obs_{name}"), features)]);
        Column { input: format!("{name}, {}", shape.join(" × ")), steps: steps.collect(), output: "" }
    });
    let mut columns: Vec<_> = language.chain(observations).collect();
    columns.push(trunk(c, columns.len()));
    columns
}

fn trunk(c: &Config, inputs: usize) -> Column {
    let norm = |name: &str| Block::norm("Layer norm", name);
    let frames = format!("task, {} frame{} and readouts", c.window, if c.window == 1 { "" } else { "s" });
    let mut sequence = Block::new(Kind::Embedding, "Sequence", frames, "", &["readout"]);
    sequence.from.extend(0..inputs);
    let heads = outline::heads(c.heads, c.width / c.heads);
    let attention = Block::new(Kind::Attention, "Block attention", heads, "blocks.#.", &["attention"]);
    let mlp = Block::new(Kind::Mlp, "MLP", outline::mlp(c.width, c.hidden, "GELU"), "blocks.#.", &["mlp"]);
    let layer = vec![norm("blocks.#.attention.norm").before([attention]), norm("blocks.#.mlp.norm").before([mlp])];
    let pooling = Block::new(Kind::Cross, "Attention pooling", "over the readouts", "", &["pool"]);
    let actions = format!("{} actions of {}", c.horizon, c.action_dim);
    let head = match (c.diffusion, c.discrete) {
        (Some(own), _) => {
            Block::new(Kind::Head, "Diffusion head", format!("{} steps, {actions}", own.steps), "", &["diffusion"])
        }
        (_, Some(own)) => {
            Block::new(Kind::Head, "Discrete head", format!("{} bins, {actions}", own.bins.count), "", &["logits"])
        }
        _ => Block::new(Kind::Head, "Regression head", actions, "", &["regression"]),
    };

    let mut steps = vec![sequence.into(), Node::Repeated { times: c.layers, steps: layer }, norm("norm").into()];
    steps.extend(c.attention_pooling.then(|| pooling.into()));
    steps.push(head.into());
    Column { input: String::new(), steps, output: "actions" }
}
