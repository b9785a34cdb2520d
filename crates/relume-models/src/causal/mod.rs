//! What Phi and Llama share: a config, a naming driven by a table of names, rotary attention, and the stack.

mod config;
pub mod export;
mod infer;
mod model;
mod naming;
mod rotary;

use std::marker::PhantomData;

use relume_formats::Checkpoint;

pub use self::config::Config;
pub use self::infer::Defaults;
pub use self::model::{Layer, SelfAttention, bind};
pub use self::naming::Names;
use crate::draft::{Draft, Result};
use crate::family::{Architecture, Family, Vocabulary};
use crate::naming::Naming;

/// What sets one causal family apart, besides its [`Layer`].
pub trait Member {
    const NAME: &'static str;

    /// Its title, names and defaults, if the checkpoint is one.
    fn detect(checkpoint: &Checkpoint, model_type: Option<&str>) -> Option<(&'static str, Names, Defaults)>;
    fn architecture(config: Config) -> Architecture;
}

/// A [`Member`] as one origin stores it.
pub struct Origin<M> {
    title: &'static str,
    names: Names,
    defaults: Defaults,
    member: PhantomData<M>,
}

impl<M: Member> Family for Origin<M> {
    const NAME: &'static str = M::NAME;
    const VOCABULARY: Vocabulary = Vocabulary::Causal;
    type Config = Config;

    fn detect(checkpoint: &Checkpoint) -> Option<Self> {
        let (title, names, defaults) = M::detect(checkpoint, crate::model_type(checkpoint))?;
        Some(Self { title, names, defaults, member: PhantomData })
    }

    fn infer(&self, checkpoint: &Checkpoint, draft: &mut Draft) -> Result<()> {
        infer::infer(&self.names, self.defaults, checkpoint, draft)
    }

    fn check(config: &Config) -> Result<()> {
        config.check()
    }

    fn naming(&self, config: &Config, checkpoint: &Checkpoint) -> Naming {
        self.names.enumerate(config, checkpoint)
    }

    fn title(&self, _: &Config) -> String {
        self.title.into()
    }

    fn architecture(config: Config) -> Architecture {
        M::architecture(config)
    }
}
