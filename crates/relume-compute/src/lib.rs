//! The operations that models are written in, and the backends that carry them out.
//!
//! [`Reference`] is the obvious scalar version of each operation. [`Cpu`] is the fast one, and is tested against it.

mod backend;
#[allow(unsafe_code)]
mod cpu;
mod operands;
mod reference;
mod window;

pub use backend::{Backend, Error, Result};
pub use cpu::{Cpu, CpuOptions, Isa, array, learn, profile};
pub use operands::*;
pub use reference::Reference;
pub use window::{Convolution, Slide};
