//! The model families of relume.
