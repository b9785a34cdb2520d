//! Tests of the public interface. What each layer computes is held against ncnn by the command's fixtures.

mod convolution;
mod faults;
mod fusion;
mod int8;
mod normalize;
mod support;
