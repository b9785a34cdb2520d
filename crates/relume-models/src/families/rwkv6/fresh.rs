//! A fresh RWKV-6, as its trainer RWKV-LM starts one.

use relume_diagnostic::Result;

use super::config::Config;
use crate::contract::{ConfigBuilder, Initialiser, SettingsFile};
use crate::families::rwkv::fresh::{self, Place};

pub fn config(json: SettingsFile<'_>, builder: &mut ConfigBuilder<'_>) -> Result<Config> {
    let stack = fresh::stack(json, |width| width.saturating_mul(7) / 64 * 32)?;
    let rank = if stack.width == 4096 { 64 } else { 32 };
    let mix_rank = json.get("time_mix_extra_dim")?.unwrap_or(rank);
    let decay_rank = json.get("time_decay_extra_dim")?.unwrap_or(2 * rank);
    builder.set_all(&Config::new(stack, mix_rank, decay_rank, json.get("key_clamp")?.unwrap_or(false)));
    Config::finish(builder)
}

pub fn initialiser(c: &Config, name: &str) -> Initialiser {
    let place = Place::of(c.stack, name);
    let (depth, remaining) = (place.depth(), place.remaining());
    match place.name {
        "time.mu_x" | "time.mix_up.w.bias" | "time.mix_up.k.bias" => place.lerp(remaining, 0.0),
        "channel.mu_k" | "channel.mu_r" => place.lerp(remaining.powi(3), 0.0),
        "time.mix_up.v.bias" => place.lerp(remaining, 0.3 * depth),
        "time.mix_up.r.bias" | "time.mix_up.g.bias" => place.lerp(0.5 * remaining, 0.0),
        "time.decay_up.bias" => place.per_channel(|_, t| -6.0 + 5.0 * t.powf(0.7 + 1.3 * depth)),
        "time.bonus" => place.per_channel(|n, t| depth * (1.0 - t) + ((n + 1.0) % 3.0 - 1.0) * 0.1),
        name if name.contains("_up") => Initialiser::Uniform(0.01),
        _ => place.in_any_version(),
    }
}
