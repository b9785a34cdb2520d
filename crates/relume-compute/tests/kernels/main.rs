//! Every operation of the CPU, on each instruction set that this machine has, against the reference.

mod attention;
mod best;
mod elements;
mod feed_forward;
mod linear;
mod recurrence;
mod rows;
mod support;
