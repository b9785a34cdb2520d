//! Opens a checkpoint exactly as its framework saved it, says what it is, and runs it fast.
//!
//! A [`Checkpoint`] is metadata, and opens at once. It can be described, converted, trained, or loaded as a language
//! [`Model`], a robot's [`Policy`] or an ncnn [`Graph`].
//!
//! ```
//! use relume::{Checkpoint, GenerateOptions, LoadOptions, OpenOptions};
//!
//! # let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/t5-x-scanned/model");
//! let checkpoint = Checkpoint::open(folder, &OpenOptions::default())?;
//! assert_eq!(checkpoint.report().family, Some("t5"));
//!
//! let model = checkpoint.load(&LoadOptions::default())?;
//! let mut options = GenerateOptions::default();
//! options.max_tokens = 3;
//! // With a vocabulary, `model.encode("Translate to German: …")` gives the ids.
//! let answer = model.generate(&[17, 48, 18, 77, 40, 49, 68, 53, 49, 63, 36, 1], &options)?;
//! assert_eq!(answer.tokens, [29, 6, 76]);
//! # Ok::<(), relume::Error>(())
//! ```
//!
//! | to | see |
//! |---|---|
//! | describe and read | [`Checkpoint::report`], [`Checkpoint::tensors`], [`Checkpoint::read`] |
//! | generate | [`Model::generate`], [`Model::stream`], [`Model::generate_all`], [`Chat`], [`Scheduler`] |
//! | constrain an answer, or let it call functions | [`Constraint`], [`Tools`], [`Model::encode_conversation`] |
//! | score and embed | [`Model::score`], [`Model::embed`] |
//! | classify | [`Model::classify`] |
//! | run or evaluate on a file of rows | [`Job`], [`TextMetrics`] |
//! | act | [`Policy`], [`Episode`] |
//! | read demonstrations, and evaluate a policy on them | [`Dataset`], [`Checkpoint::evaluate`] |
//! | run one pass on tensors | [`Model::forward`], [`Policy::forward`], [`Graph::forward`] |
//! | write and compare | [`Checkpoint::convert`], [`Checkpoint::diff`], [`init`] |
//! | train | [`Training`], and [`Training::gradients`] for several workers |
//!
//! Options are structs that may gain fields: start from the default, and set what you need. Bad input gives an
//! [`Error`]. Nothing is printed; an [`Observer`] is told of notes and downloads.
//!
//! The cargo features are `hub`, which is on by default and opens `owner/name`, `gpu`, and `parquet` for training data
//! and LeRobot datasets.

mod bench;
#[cfg(feature = "hub")]
mod cache;
mod chat;
mod checkpoint;
mod classify;
mod convert;
mod datasets;
mod device;
mod embed;
mod engine;
mod forward;
mod framing;
mod generate;
mod graph;
mod job;
mod locate;
mod model;
mod picture;
mod policy;
mod report;
mod score;
mod tensor;
mod train;
mod vocabulary;

pub use bench::{BenchOptions, OperationProfile, Profile, Timings};
#[cfg(feature = "hub")]
pub use cache::{CachedModel, cache_folder, cached_models, pull, remove_cached};
pub use chat::Chat;
pub use checkpoint::{Checkpoint, Event, Observer, OpenOptions};
pub use classify::{Candidates, Classification};
pub use convert::{InitOptions, init, save};
pub use datasets::{ActionErrors, Dataset, DatasetReport, EvalOptions, Matching, NumberError, Replay, Values};
pub use device::{Device, DeviceInfo, devices};
pub use embed::{Pooling, normalize};
pub use forward::ForwardOptions;
pub use framing::Framing;
pub use graph::{Blob, Channels, Class, Detection, Finding, ForwardInputs, Graph, GraphReport, Pass};
pub use job::{
    Answer, BadRows, ChangedRow, Job, JobOptions, JobSummary, LabelScores, RowResult, TextEvaluation, TextScores, Work,
};
pub use model::{LoadOptions, Model, TokenizerUse};
pub use picture::Picture;
pub use policy::{
    Actions, Camera, Episode, EpisodeBatch, EpisodeOptions, Observation, Policy, PolicyInterface, ProprioPart, Task,
};
pub use relume_convert::{Comparison, ConfigDifference, ConvertOptions, ExportOptions, Manifest, TensorDifference};
pub use relume_data::{
    CameraKey, Columns, Feature, FeatureKind, Keys, Normalization, Record, Rows, is_dataset, set_bundled_ffmpeg,
};
pub use relume_diagnostic::{
    Diagnostic as Error, Diagnostic, Kind as ErrorKind, Library, Message, Result, Setting, Subject, Wording, command,
    config_field, is_panic_caught, message, setting,
};
#[doc(hidden)]
pub use relume_formats::{read_text, read_text_from};
pub use relume_generate::{
    Completion, Constraint, Delta, EarlyStopping, FinishReason, GenerateOptions, Hypothesis, Logprob, Progress,
    Scheduler, SchedulerOptions, Ticket, ToolCall, ToolCallDelta, ToolChoice, Tools, Workload,
};
pub use relume_models::AdapterReport;
pub use relume_models::fine_tune::{HeadKind, TrainedPart};
pub use relume_report::{Optimizer, Statistics, TensorInfo, TextMetrics};
pub use relume_tensor::Quantization as Quantize;
pub use relume_text::Conversation;
#[doc(hidden)]
pub use relume_text::list_characters;
pub use relume_train::demonstrations::Modality;
pub use relume_train::{
    Decay, Evaluation, Gradients, OptimizerKind, PolicyOptions, Share, TrainOptions, TrainPlan, TrainStep,
};
pub use report::{Report, plot_actions};
pub use score::{Continuation, Score};
pub use tensor::Tensor;
pub use train::Training;

/// Reads prompts, and their targets if there are any, from text, JSON Lines, CSV or TSV. `-` is standard input.
/// [`Rows`] streams them, and says which columns it reads.
///
/// ```
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("pairs.csv");
/// std::fs::write(&path, "prompt,answer\n1 + 1,2\n").unwrap();
/// let records = relume::read_records(&path, &Default::default())?;
/// assert_eq!((&*records[0].prompt, records[0].target.as_deref()), ("1 + 1", Some("2")));
/// # Ok::<(), relume::Error>(())
/// ```
pub fn read_records(path: &std::path::Path, columns: &Columns) -> Result<Vec<Record>> {
    Rows::open(path, columns).and_then(Iterator::collect).map_err(Error::input)
}
