//! The model families: each recognises its checkpoints, infers a config, names its parameters, and runs.
//!
//! Imports point down this list, and a test keeps it so:
//!
//! | module | holds |
//! |---|---|
//! | `registry` | recognising, describing and loading, for whichever family |
//! | `families` | a module for each, and the one list of them |
//! | `layers` | attention, RoPE, MLPs, the stacks and their sequences' caches |
//! | `contract` | what a family provides, and what the library does with any family |
//!
//! Nothing here knows of containers' bytes, of SIMD or of text.

mod contract;
mod families;
mod layers;
mod registry;

pub use contract::adapt::AdapterReport;
pub use contract::peft::{Factors, Peft};
pub use contract::recognised::Recognised;
pub use contract::{
    Cancellation, Facts, Feed, Info, Kind, LanguageModel, LoadOptions, Network, Output, ParameterStore, Sequence,
    Session, Vocabulary, export, graph, model_type, outline, policy, training,
};
pub use families::octo::{fine_tune, resize_picture};
pub use families::t5::state as t5x_state;
pub use layers::causal::export::sort_as_modules;
pub use registry::{FAMILIES, describe, load, members, recognise, side_files};
