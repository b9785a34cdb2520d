//! Tests of the public interface, on checkpoints that the frameworks wrote and on files built here.

mod build;
mod detection;
mod faults;
mod fixtures;
mod flax;
mod gguf;
mod gin;
mod ipex;
mod ncnn;
mod orbax;
mod pytorch;
mod remote;
mod support;
mod t5x;
mod text;
mod writers;
mod writing;
