//! The model families: each recognises its checkpoints, infers a config, names its parameters, and runs.
//!
//! Nothing here knows of containers' bytes, of SIMD or of text.

mod activation;
mod causal;
mod draft;
pub mod export;
mod family;
mod fresh;
mod language;
mod llama;
mod naming;
mod octo;
mod passes;
mod phi;
pub mod policy;
mod rwkv;
mod session;
mod t5;
mod transformer;
mod weights;

pub use family::{Recognised, Vocabulary, model_type, recognise};
pub use fresh::describe;
pub use language::{Facts, Feed, Kind, LanguageModel, Output, Sequence, Session, Watch};
pub use t5::state as t5x_state;
pub use weights::LoadOptions;
