//! Trains language models, whole or through an adapter, and robot policies.
//!
//! The model code of inference runs on a backend that records a [`tape`], for the backward pass. A [`TrainState`]
//! makes a step of that and an optimizer, in two halves so that workers can sum their gradients in between. A [`Run`]
//! adds the data, the folder of checkpoints and the logs, and a [`Job`] starts or resumes one.

mod data;
pub mod demonstrations;
mod evaluate;
mod events;
mod folder;
mod framework;
mod job;
mod language;
mod memory;
mod objective;
mod optimizer;
mod options;
mod parameters;
mod policy;
mod position;
mod quantized_base;
mod random;
mod recipe;
mod report;
mod run;
mod schedule;
mod share;
mod start;
mod state;
mod store;
mod t5x;
pub mod tape;

pub use data::{Batch, EncodeChat, Example, SpanCorruption, is_ready_batch};
pub use job::{Job, ModelWriter};
pub use options::{Decay, OptimizerKind, TrainOptions};
pub use policy::PolicyOptions;
pub use quantized_base::quantized_base_note;
pub use recipe::Recipe;
pub use report::{Evaluation, TrainPlan, TrainStep};
pub use run::Run;
pub use share::{Gradients, Share};
pub use state::TrainState;

/// A result from code that does not know which file it is reading.
type Checked<T> = Result<T, String>;
