//! The real binary, as a user meets it.

mod act;
mod bench;
mod cases;
mod convert;
mod device;
mod diff;
mod faults;
mod graph;
mod hub;
mod init;
mod inspect;
mod run;
mod rwkv;
#[cfg(feature = "serve")]
mod serve;
mod support;
mod train;
mod train_faults;
