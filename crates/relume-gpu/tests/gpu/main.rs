//! The GPU backend: the tests of every operation, which it shares with the CPU, and those of its own.

#[path = "../../../relume-compute/tests/kernels/argmax.rs"]
mod argmax;
#[path = "../../../relume-compute/tests/kernels/attention.rs"]
mod attention;
#[path = "../../../relume-compute/tests/kernels/convolution.rs"]
mod convolution;
#[path = "../../../relume-compute/tests/kernels/elements.rs"]
mod elements;
#[path = "../../../relume-compute/tests/kernels/feed_forward.rs"]
mod feed_forward;
#[path = "../../../relume-compute/tests/kernels/linear.rs"]
mod linear;
#[path = "../../../relume-compute/tests/kernels/low_rank.rs"]
mod low_rank;
#[path = "../../../relume-compute/tests/kernels/recurrence.rs"]
mod recurrence;
#[path = "../../../relume-compute/tests/kernels/rows.rs"]
mod rows;
#[path = "../../../relume-compute/tests/kernels/support.rs"]
mod support;

mod faults;
mod steps;
mod subjects;
