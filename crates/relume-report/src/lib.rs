//! What is shown of a checkpoint and of a policy's run: lists of tensors, statistics, the page and plots.

mod page;
mod plot;
mod statistics;
mod tensors;

pub use page::write_html;
pub use plot::{Actions, plot_actions, plot_replays};
pub use statistics::Statistics;
pub use tensors::{Optimizer, TensorInfo, optimizer, tensors};
