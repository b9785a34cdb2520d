//! Reverse-mode autodiff of any model that is written in [`Backend`](relume_compute::Backend)'s operations.
//!
//! | module | its job |
//! |---|---|
//! | `backend` | a backend that computes nothing, and has `record` add each operation to a `graph` |
//! | `by_name` | records the same for a policy's loss, which is written as a [`Graph`](relume_models::graph::Graph) |
//! | `plan` | the order of a graph's forward and backward steps, within a budget of memory |
//! | `machine` | carries a plan out, with `forward` and `backward` |
//! | `trainer` | owns the weights, the gradients and the buffers |
//! | `sequences` | cuts a language model's batch into passes, and sums their metrics |
//! | `policy` | one pass over a policy's loss |

mod backend;
mod backward;
mod by_name;
mod dropout;
mod forward;
mod graph;
mod machine;
mod plan;
mod policy;
mod record;
mod sequences;
mod store;
mod trainer;

pub use self::policy::Direction;
pub use self::sequences::{IGNORED, Memory, Metrics, Pass, Sequence};
pub use self::trainer::Trainer;
pub use crate::parameters::Layout;
