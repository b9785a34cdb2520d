//! A fresh RWKV-7, as its trainer RWKV-LM starts one.

use relume_diagnostic::Result;

use super::config::{Config, Ranks};
use crate::contract::Initialiser::{self, Constant, Orthogonal};
use crate::contract::{ConfigBuilder, Parameter, SettingsFile};
use crate::families::rwkv::fresh::{self, Place};

/// The ranks have the keys that flash-linear-attention's configs give them.
pub fn config(json: SettingsFile<'_>, builder: &mut ConfigBuilder<'_>) -> Result<Config> {
    let mut stack = fresh::stack(json, |width| width.saturating_mul(4))?;
    stack.head_size = json.get("head_dim")?.unwrap_or(stack.head_size);
    let rank = |key: &str, factor: f64| {
        let usual = 32 * ((factor * (stack.width as f64).sqrt() / 32.0).round_ties_even() as usize).max(1);
        json.get(key).map(|rank| rank.unwrap_or(usual))
    };
    let ranks = Ranks {
        w: rank("decay_low_rank_dim", 2.5)?,
        a: rank("a_low_rank_dim", 2.5)?,
        v: rank("v_low_rank_dim", 1.7)?,
        g: rank("gate_low_rank_dim", 5.0)?,
    };
    builder.set_all(&Config::new(stack, ranks));
    Config::finish(builder)
}

pub fn initialiser(c: &Config, parameter: &Parameter) -> Initialiser {
    let (place, size) = (Place::of(c.stack, &parameter.name), c.head_size as f32);
    let (depth, remaining) = (place.depth(), place.remaining());
    // From -1 to 1 along each head.
    let zigzag = |n: f32| {
        let along = 2.0 * (n % size) / (size - 1.0).max(1.0) - 1.0;
        along * along.abs()
    };
    match place.name {
        "time.mu_r" | "time.mu_g" => place.lerp(0.2 * remaining, 0.0),
        "time.mu_k" | "time.mu_v" => place.lerp(0.7 * remaining, 0.0),
        "time.mu_w" | "time.mu_a" => place.lerp(0.9 * remaining, 0.0),
        "channel.mu_k" => place.lerp(remaining.powi(4), 0.0),
        "time.w_up.bias" => place.per_channel(|n, t| 6.0 * t.powf(1.0 + depth.powf(0.3)) + 2.5 * zigzag(n) - 5.5),
        "time.a_up.bias" => place.per_channel(|n, t| 0.4 * t + 0.3 * zigzag(n) - 0.39),
        "time.v_up.bias" => place.per_channel(|_, t| 0.93 - 0.4 * t),
        "time.k_k" => place.per_channel(|_, t| 0.76 - 0.1 * t),
        "time.k_a" => Constant(1.02),
        "time.r_k" => Constant(-0.04),
        name if name.ends_with("_up") => Orthogonal(0.1 * (parameter.shape[1] as f32 / c.width as f32).max(1.0).sqrt()),
        _ => place.in_any_version(),
    }
}
