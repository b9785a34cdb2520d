//! A fresh Octo, with the initialisers of Flax and of transformers' T5.

use relume_diagnostic::Result;
use relume_formats::Checkpoint;
use relume_tensor::{Bytes, DType, Tensor};
use serde_json::{Map, Value, json};

use super::config::Config;
use super::example::Example;
use super::tokenizer::Input;
use super::training::Training;
use super::{infer, naming};
use crate::contract::Initialiser::{self, Constant, Normal, TruncatedNormal, Uniform};
use crate::contract::{ConfigBuilder, Naming, Parameter, check};
use crate::families::t5::EncoderSizes;

/// From `config.json` alone. `None` if it is not an Octo's.
pub fn config(source: &Checkpoint, builder: &mut ConfigBuilder<'_>) -> Option<Result<Config>> {
    let file = source.settings.config.as_ref()?;
    file.get("model")?.get("observation_tokenizers").map(|_| read(file, builder))
}

fn read(file: &Map<String, Value>, builder: &mut ConfigBuilder<'_>) -> Result<Config> {
    let training = Training { config: file, finetune: None };
    infer::read(training, &Example::of_config(training, None)?, None, builder)?;
    let c: Config = builder.finish()?;
    c.check().map(|()| c)
}

pub fn naming(c: &Config) -> Result<Naming> {
    check(c.window <= 64 && c.horizon * c.action_dim <= 1 << 16, "the window or the chunk of actions is too long")?;
    Ok(naming::enumerate(c))
}

pub fn initialiser(c: &Config, parameter: &Parameter) -> Initialiser {
    match &c.language {
        Some(language) if parameter.stored.name.starts_with(&naming::t5_scope(&language.name)) => {
            of_t5(&parameter.name, language.encoder)
        }
        _ => of_flax(parameter),
    }
}

fn of_t5(name: &str, sizes: EncoderSizes) -> Initialiser {
    let fan = match name.rsplit('.').next().unwrap_or_default() {
        "norm" => return Constant(1.0),
        "embedding" => 1,
        "query" => sizes.width * sizes.head_size,
        "key" | "value" | "out" | "position_bias" => sizes.heads * sizes.head_size,
        "wo" => sizes.hidden,
        _ => sizes.width,
    };
    Normal((fan as f32).sqrt().recip())
}

fn of_flax(Parameter { name, shape, stored, .. }: &Parameter) -> Initialiser {
    let within = |part: &str| stored.name.contains(part);
    let elements: f32 = stored.shape.iter().map(|&size| size as f32).product();
    let outputs = if stored.transposed { shape[0] } else { shape[shape.len() - 1] } as f32;
    let inputs = elements / outputs;
    let is_xavier = ["/MlpBlock_0/", "Attention_0/", "/probe", "/cond_encoder/", "/reverse_network/Dense_"];
    match name.rsplit('.').next().unwrap_or_default() {
        "norm" if within("/gn3/") => Constant(0.0),
        "norm" => Constant(1.0),
        "bias" if within("/MlpBlock_0/") => Normal(1e-6),
        "bias" => Constant(0.0),
        "positions" => Normal(0.02),
        "frequencies" => Normal(0.2),
        _ if is_xavier.into_iter().any(within) => Uniform((6.0 / (inputs + outputs)).sqrt()),
        _ => TruncatedNormal(inputs.sqrt().recip()),
    }
}

/// Statistics that change nothing, under either normalisation.
pub fn identity_statistics(c: &Config) -> Value {
    let identity = |length: usize| {
        let all = |value: f64| vec![value; length];
        json!({"mean": all(0.0), "std": all(1.0), "min": all(-1.0), "max": all(1.0), "p01": all(-1.0), "p99": all(1.0)})
    };
    let mut statistics = json!({"action": identity(c.action_dim), "num_transitions": 0, "num_trajectories": 0});
    for (name, length) in c.proprio_inputs() {
        statistics[name] = identity(length);
    }
    statistics
}

/// Octo builds its model by running it on this batch, so it has every input.
pub fn example_batch(c: &Config) -> Vec<(String, Tensor)> {
    let mut batch = Vec::new();
    let mut add = |name: String, dtype: DType, shape: &[usize]| {
        let shape = [&[1], shape].concat();
        let bytes = vec![u8::from(dtype == DType::Bool); dtype.byte_count(&shape).expect("the sizes were checked")];
        batch.push((name, Tensor::new(dtype, shape, Bytes::new(bytes)).expect("the bytes fit")));
    };
    for (side, axes, inputs) in [("observation", &[c.window][..], c.inputs()), ("task", &[], c.goals())] {
        for input @ Input { name, shape } in inputs {
            add(
                format!("{side}/{name}"),
                if input.is_colour() { DType::U8 } else { DType::F32 },
                &[axes, shape].concat(),
            );
            add(format!("{side}/pad_mask_dict/{name}"), DType::Bool, axes);
        }
    }
    if let Some(language) = &c.language {
        add("task/language_instruction/input_ids".into(), DType::I32, &[language.tokens]);
        add("task/language_instruction/attention_mask".into(), DType::I32, &[language.tokens]);
        add("task/pad_mask_dict/language_instruction".into(), DType::Bool, &[]);
    }
    // Its name is what tells which version's data pipeline the model expects.
    let mask = if c.percentile_bounds { "timestep_pad_mask" } else { "pad_mask" };
    add(format!("observation/{mask}"), DType::Bool, &[c.window]);
    add("action".into(), DType::F32, &[c.window, c.horizon, c.action_dim]);
    add("action_pad_mask".into(), DType::Bool, &[c.window, c.horizon, c.action_dim]);
    batch
}
