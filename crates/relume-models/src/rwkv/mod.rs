//! RWKV-6, from PyTorch's tensors or from an ncnn graph that is exactly this model.

mod config;
pub mod export;
pub mod fresh;
mod lifting;
mod lowering;
mod model;
mod naming;
mod session;

use relume_formats::Checkpoint;

pub use self::config::Config;
use self::lifting::Lifted;
pub use self::model::Rwkv;
use self::naming::Names;
use crate::draft::{Draft, Result};
use crate::family::{Architecture, Family, Vocabulary};
use crate::naming::Naming;

pub enum Origin {
    Tensors(Names),
    Graph(Box<Lifted>),
}

impl Family for Origin {
    const NAME: &'static str = "rwkv6";
    const VOCABULARY: Vocabulary = Vocabulary::Rwkv;
    type Config = Config;

    fn detect(checkpoint: &Checkpoint) -> Option<Self> {
        match &checkpoint.graph {
            Some(graph) => Lifted::of(graph).map(Box::new).map(Self::Graph),
            None => Names::of(checkpoint).map(Self::Tensors),
        }
    }

    fn infer(&self, checkpoint: &Checkpoint, draft: &mut Draft) -> Result<()> {
        match self {
            Self::Tensors(names) => config::infer(names, checkpoint, draft),
            Self::Graph(lifted) => {
                config::propose(&lifted.config, draft);
                Ok(())
            }
        }
    }

    fn check(config: &Config) -> Result<()> {
        config.check()
    }

    fn naming(&self, config: &Config, checkpoint: &Checkpoint) -> Naming {
        naming::enumerate(self, config, checkpoint)
    }

    fn title(&self, config: &Config) -> String {
        let member = if config.key_clamp { "RWKV-6 with the key clamp" } else { "RWKV-6" };
        if matches!(self, Self::Graph(_)) { format!("{member}, lifted from the graph") } else { member.into() }
    }

    fn architecture(config: Config) -> Architecture {
        Architecture::Rwkv(config)
    }
}
