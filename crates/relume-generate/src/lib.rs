//! Text generation: continuous batching, prefix caching, logits processors, sampling, constraints, tool calls, beam
//! search and speculative decoding, for any [`LanguageModel`](relume_models::LanguageModel).
//!
//! A [`Generator`] borrows a model's parts and makes a [`Scheduler`], which runs every request.

mod answer;
mod batch;
mod beam;
mod budget;
mod completion;
mod config;
mod constraint;
mod cursor;
mod detokenizer;
mod generator;
mod logprob;
mod offline;
mod options;
mod prefix_cache;
mod processors;
mod rules;
mod sampler;
mod scheduler;
mod speculation;
mod tools;

pub use completion::{Completion, Delta, FinishReason, Hypothesis};
pub use config::{GGUF_SUPPRESS_TOKENS, GenerationConfig, StatedRules};
pub use constraint::{Constraint, LazyVocabulary};
pub use generator::{Generator, check_id, check_ids};
pub use logprob::{Logprob, log_sum_exp};
pub use offline::{answer, offline, step_all};
pub use options::{EarlyStopping, GenerateOptions};
pub use scheduler::{Progress, Scheduler, SchedulerOptions, Ticket, Workload};
pub use speculation::Speculation;
pub use tools::{ToolCall, ToolCallDelta, ToolChoice, Tools};
