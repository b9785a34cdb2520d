//! AdamW, as PyTorch has it or as Octo has optax's. Its weight decay is the recipe's, which any optimizer may have.

use relume_compute::learn::{AdamStep, Learner};
use relume_models::training::Master;
use serde::{Deserialize, Serialize};

use super::{Factoring, Optimizer, Update};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AdamW {
    betas: [f64; 2],
    epsilon: f32,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub bf16_momentum: bool,
}

impl Default for AdamW {
    fn default() -> Self {
        Self { betas: [0.9, 0.999], epsilon: 1e-8, bf16_momentum: false }
    }
}

impl Optimizer for AdamW {
    fn name(&self) -> &'static str {
        "AdamW"
    }

    fn factoring(&self, _: &Master) -> Factoring {
        Factoring::Whole
    }

    fn has_momentum(&self) -> bool {
        true
    }

    fn update(&self, learner: &mut Learner, update: Update<'_>) -> bool {
        let Update { step, rate, columns, gradients, weights, moments } = update;
        let [first, second] = self.betas.map(|beta| 1.0 - beta.powf(step as f64 + 1.0));
        let step = AdamStep {
            gains: self.betas.map(|beta| (1.0 - beta) as f32),
            rate: (rate / first) as f32,
            correction: second.sqrt().recip() as f32,
            epsilon: self.epsilon,
            rounds_momentum: self.bf16_momentum,
        };
        learner.adam(step, columns, gradients, [moments.m, moments.v], weights)
    }
}
