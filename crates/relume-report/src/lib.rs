//! What is shown of a checkpoint and of its answers: lists of tensors, statistics, the page, plots and metrics.

mod metrics;
mod page;
mod plot;
mod statistics;
mod tensors;

pub use metrics::TextMetrics;
pub use page::write_html;
pub use plot::{Actions, plot_actions, plot_replays};
pub use statistics::Statistics;
pub use tensors::{Optimizer, TensorInfo, optimizer, tensors};
