//! The real binary, as a user meets it.

mod act;
mod adapters;
mod as_saved;
mod bench;
#[allow(dead_code, reason = "the containers' own tests use the rest")]
#[path = "../../../relume-formats/tests/formats/build.rs"]
mod build;
mod cases;
mod config_keys;
mod constraints;
mod convert;
mod device;
mod diff;
mod faults;
mod gemma;
mod graph;
mod help;
#[cfg(target_os = "linux")]
mod hostile;
#[cfg(feature = "hub")]
mod hub;
mod init;
mod inspect;
mod jobs;
mod ordinary;
mod outputs;
mod pi0;
mod reasoning;
mod rlds;
mod rows;
mod run;
mod rwkv;
#[cfg(feature = "serve")]
mod serve;
mod support;
mod train;
mod train_decoders;
mod train_faults;
mod train_policies;
