//! Trains T5 as T5X does.
//!
//! The model code of inference runs on a backend that records a tape, for the backward pass. A [`Trainer`]
//! makes a step of that and Adafactor, in two halves so that workers can sum their gradients in between. A [`Run`] adds
//! the data, the folder of checkpoints and the logs.

mod adafactor;
mod data;
mod evaluate;
mod events;
mod folder;
mod moments;
mod options;
mod parameters;
mod position;
mod random;
mod recipe;
mod report;
mod run;
mod schedule;
mod settings;
mod share;
mod start;
pub mod tape;
mod trainer;

pub use data::{Batch, Example, SpanCorruption, is_ready_batch};
pub use options::TrainOptions;
pub use recipe::Recipe;
pub use report::{Evaluation, TrainPlan, TrainStep};
pub use run::Run;
pub use share::{Gradients, Share};
pub use start::Start;
pub use trainer::{Metrics, Trainer};

/// A result from code that does not know which file it is reading.
type Checked<T> = Result<T, String>;
