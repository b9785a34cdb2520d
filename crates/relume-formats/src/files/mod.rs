//! The file system and memory, with no knowledge of any container.

pub mod atomic;
pub mod atomic_folder;
pub mod buffer;
pub mod folder;
pub mod impostor;
pub mod links;
pub mod map;
pub mod paths;
pub mod text;
