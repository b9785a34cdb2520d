//! T5: 1.0, 1.1 and Flan, mT5, umT5, and their encoders alone.

mod config;
pub mod export;
pub mod fresh;
mod gin;
mod model;
mod naming;
mod position;
pub mod state;
mod within;

use relume_formats::Checkpoint;

pub use self::config::Config;
pub use self::model::{Encoder, bind};
pub use self::naming::Origin;
pub use self::within::EncoderSizes;
use crate::draft::{Draft, Result};
use crate::family::{Architecture, Family, Vocabulary};
use crate::naming::Naming;

impl Family for Origin {
    const NAME: &'static str = "t5";
    const VOCABULARY: Vocabulary = Vocabulary::T5;
    type Config = Config;

    fn detect(checkpoint: &Checkpoint) -> Option<Self> {
        Self::of(checkpoint)
    }

    fn infer(&self, checkpoint: &Checkpoint, draft: &mut Draft) -> Result<()> {
        config::infer(*self, checkpoint, draft)
    }

    fn check(config: &Config) -> Result<()> {
        config.check()
    }

    fn naming(&self, config: &Config, checkpoint: &Checkpoint) -> Naming {
        naming::enumerate(*self, config, checkpoint)
    }

    fn title(&self, config: &Config) -> String {
        let member = match (config.bias_per_layer, config.activations.len()) {
            (true, _) => "umT5",
            (false, 1) => "T5 1.0",
            (false, _) => "T5 1.1, Flan-T5 or mT5",
        };
        if config.decoder_layers == 0 { format!("{member}, encoder only") } else { member.into() }
    }

    fn architecture(config: Config) -> Architecture {
        Architecture::T5(config)
    }
}
