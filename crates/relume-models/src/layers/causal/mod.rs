//! The parts of a causal transformer with RoPE, which a family puts together: its config, names, layers and outputs.

mod config;
pub mod export;
mod infer;
mod model;
mod naming;

pub use self::config::Config;
pub use self::infer::{Defaults, infer};
pub use self::model::{GatedMlp, Layer, SelfAttention, bind};
pub use self::naming::Names;
