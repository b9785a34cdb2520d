//! A fresh RWKV-6, as its trainer RWKV-LM starts one. The mixes and decays are set by formula, over channel and depth.

use relume_diagnostic::Result;
use relume_formats::{Checkpoint, Format, Settings};

use super::config::Config;
use super::naming::{self, Origin, TRAINER};
use crate::contract::Initialiser::{self, Constant, Orthogonal, Uniform, Values};
use crate::contract::{ConfigBuilder, Naming, Parameter, SettingsFile, model_type};

/// From a config with transformers' keys. `None` if it is not an RWKV-6's.
pub fn config(source: &Checkpoint, builder: &mut ConfigBuilder<'_>) -> Option<Result<Config>> {
    (model_type(source) == Some("rwkv6"))
        .then(|| read(SettingsFile::new("the config", source.settings.config.as_ref()), builder))
}

fn read(json: SettingsFile<'_>, builder: &mut ConfigBuilder<'_>) -> Result<Config> {
    let width: usize = json.need("hidden_size")?;
    let rank = if width == 4096 { 64 } else { 32 };
    let config = Config {
        vocabulary: json.need("vocab_size")?,
        width,
        layers: json.need("num_hidden_layers")?,
        head_size: json.get("head_size")?.unwrap_or(64),
        hidden: json.get("intermediate_size")?.unwrap_or(width.saturating_mul(7) / 64 * 32),
        mix_rank: json.get("time_mix_extra_dim")?.unwrap_or(rank),
        decay_rank: json.get("time_decay_extra_dim")?.unwrap_or(2 * rank),
        key_clamp: json.get("key_clamp")?.unwrap_or(false),
        head_epsilon: (1e-5 * json.get::<f64>("head_size_divisor")?.unwrap_or(8.0).powi(2)) as f32,
        ..Config::usual()
    };
    builder.set_all(&config);
    Config::finish(builder)
}

/// A graph's config becomes that of the model it was made from, which is what the initialisers are for.
pub fn naming(c: &mut Config) -> Naming {
    if !c.embedding_norm {
        (c.embedding_norm, c.head_epsilon) = (true, Config::usual().head_epsilon);
    }
    naming::enumerate(
        &Origin::Tensors(TRAINER),
        c,
        &Checkpoint::of_settings("".as_ref(), Format::Pytorch, Settings::default()),
    )
}

pub fn initialiser(c: &Config, Parameter { name, .. }: &Parameter) -> Initialiser {
    let numbered = name.split_once('.').and_then(|(layer, rest)| Some((layer.parse::<f32>().ok()?, rest)));
    let (layer, part) = numbered.unwrap_or((0.0, name));
    let (layers, width) = (c.layers as f32, c.width as f32);
    let (depth, remaining, last) = (layer / (layers - 1.0).max(1.0), 1.0 - layer / layers, (width - 1.0).max(1.0));
    let each = |formula: &dyn Fn(f32) -> f32| Values((0..c.width).map(|channel| formula(channel as f32)).collect());
    let mix = |power: f32, less: f32| each(&|n| 1.0 - (n / width).powf(power * remaining) - less);
    match part {
        "embedding" => Uniform(1e-4),
        "head" => Orthogonal(0.5 * (c.vocabulary as f32 / width).max(1.0).sqrt()),
        "time.share" | "time.mix_up.w.bias" | "time.mix_up.k.bias" | "channel.share_k" | "channel.share_r" => {
            mix(1.0, 0.0)
        }
        "time.mix_up.v.bias" => mix(1.0, 0.3 * depth),
        "time.mix_up.r.bias" | "time.mix_up.g.bias" => mix(0.5, 0.0),
        "time.decay_up.bias" => each(&|n| -6.0 + 5.0 * (n / last).powf(0.7 + 1.3 * depth)),
        "time.bonus" => each(&|n| depth * (1.0 - n / last) + ((n + 1.0) % 3.0 - 1.0) * 0.1),
        "time.receptance" | "time.value" | "channel.key" => Orthogonal(1.0),
        "time.key" | "time.gate" => Orthogonal(0.1),
        "time.head_norm" => Constant(((1.0 + layer) / layers).powf(0.7)),
        _ if part.ends_with("norm") => Constant(1.0),
        _ if part.contains("_up") => Uniform(0.01),
        // The norms' biases, and every way back into the stream or into a low rank.
        _ => Constant(0.0),
    }
}
