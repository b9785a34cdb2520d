//! The backends of relume: operations, thread pool and SIMD kernels.
