//! Octo 1.0 and 1.5: a transformer over an instruction and a window of frames, with a head that gives actions.

mod blocks;
mod config;
mod example;
pub mod export;
pub mod fresh;
mod head;
mod infer;
mod inputs;
mod model;
mod naming;
mod random;
mod sequence;
mod spec;
mod tokenizer;
mod tokens;

use relume_formats::Checkpoint;

pub use self::config::Config;
pub use self::model::bind;
pub use self::random::Key;
use crate::draft::{Draft, Result};
use crate::family::{Architecture, Family, Vocabulary};
use crate::naming::Naming;

/// Only Flax has ever stored it.
pub struct Origin;

impl Family for Origin {
    const NAME: &'static str = "octo";
    const VOCABULARY: Vocabulary = Vocabulary::T5;
    const IS_POLICY: bool = true;
    type Config = Config;

    fn detect(checkpoint: &Checkpoint) -> Option<Self> {
        checkpoint.parameters().any(|tensor| tensor.name.split('/').next() == Some(naming::ROOT)).then_some(Self)
    }

    fn infer(&self, checkpoint: &Checkpoint, draft: &mut Draft) -> Result<()> {
        infer::from_checkpoint(checkpoint, draft)
    }

    fn check(config: &Config) -> Result<()> {
        config.check()
    }

    fn naming(&self, config: &Config, checkpoint: &Checkpoint) -> Naming {
        // A model may have been trained with further heads, which nothing reads back from.
        let is_of_other_head =
            |name: &&String| name.starts_with("heads_") && name.split('/').next() != Some(naming::HEAD);
        let unused = checkpoint.parameters().map(|tensor| &tensor.name).filter(is_of_other_head).cloned().collect();
        Naming { unused, ..naming::enumerate(config) }
    }

    fn title(&self, c: &Config) -> String {
        let size = match (c.layers, c.width) {
            (12, 384) => " small",
            (12, 768) => " base",
            _ => "",
        };
        let head = if c.diffusion.is_some() { "diffusion" } else { "regression" };
        format!("Octo {}{size}, {head} head", if c.correct_attention { "1.5" } else { "1.0" })
    }

    fn architecture(config: Config) -> Architecture {
        Architecture::Octo(config)
    }
}
