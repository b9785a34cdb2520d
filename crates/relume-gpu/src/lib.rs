//! The operations of [`relume_compute::Backend`] on any GPU that wgpu reaches: through Vulkan, Metal or Direct3D 12.
//!
//! [`adapters`] lists the GPUs, a [`Device`] is one that is open, and a [`Gpu`] is a backend on it. Operations only
//! note what is to be done; reading a result submits all of that at once.

mod backend;
mod buffer;
mod cache;
mod chain;
mod device;
mod gpu;
mod kernel;
mod memory;
mod operations;
mod profile;
mod queue;
mod state;
mod transfer;
mod weights;

pub use device::{Adapter, AdapterKind, Device, adapters};
pub use gpu::{Gpu, GpuOptions};
pub use queue::Traffic;
