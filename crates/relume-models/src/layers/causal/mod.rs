//! The parts of a causal transformer with RoPE, which a family puts together: its config, names, layers and outputs.

mod config;
pub mod export;
mod infer;
mod model;
mod naming;

pub use self::config::Config;
pub use self::infer::{Defaults, infer, infer_from};
pub use self::model::{GatedMlp, Layer, SelfAttention, bind, with_stack};
pub use self::naming::Names;
