//! The real binary, as a user meets it.

mod act;
mod cases;
mod faults;
mod graph;
mod hub;
mod inspect;
mod run;
mod rwkv;
mod support;
