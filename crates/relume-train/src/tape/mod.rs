//! Reverse-mode autodiff of any model that is written in [`Backend`](relume_compute::Backend)'s operations.
//!
//! | module | its job |
//! |---|---|
//! | `record` | a backend that computes nothing, and notes each operation in a `graph` |
//! | `by_name` | notes the same for a policy's loss, which is written as a [`Graph`](relume_models::graph::Graph) |
//! | `plan` | the order of a graph's forward and backward steps, within a budget of memory |
//! | `machine` | carries a plan out, with `forward` and `backward` |
//! | `trainer` | cuts a batch into passes, and sums what they found |
//! | `objective` | one pass over a policy's loss |

mod backward;
mod by_name;
mod dropout;
mod forward;
mod graph;
mod machine;
mod objective;
mod plan;
mod record;
mod store;
mod trainer;

pub use self::objective::Direction;
pub use self::trainer::{IGNORED, Memory, Metrics, Pass, Sequence, Trainer};
pub use crate::parameters::Layout;
