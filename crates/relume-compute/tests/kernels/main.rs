//! Every operation of the CPU, on each instruction set that this machine has, against the reference.
//!
//! `relume-gpu` runs the same files, so they name no backend but through `subjects`.

mod argmax;
mod attention;
mod convolution;
mod elements;
mod feed_forward;
mod frozen;
mod linear;
mod low_rank;
mod recurrence;
mod rows;
mod subjects;
mod support;
