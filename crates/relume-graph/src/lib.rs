//! Runs any ncnn graph on the CPU kernels, in four stages.
//!
//! 1. An [`Interpreter`] reads each layer's options, and names all that are not supported.
//! 2. Given the inputs' shapes, it lowers the layers to a [`Plan`] of a few kinds of step, fusing as it goes. No
//!    weight has been read yet, but for the scales of int8 blobs.
//! 3. Compiling that gives a [`Program`]: constants are folded, weights packed, and buffers shared out.
//! 4. A [`Run`] is one caller's memory for a program. After its first execution only routines allocate.

mod interpreter;
mod layers;
mod plan;
mod program;

pub use interpreter::{Input, Interpreter};
pub use plan::Plan;
pub use program::{Program, Run};

/// A result whose error is a sentence, to which the caller adds the layer or the file.
type Checked<T> = Result<T, String>;
