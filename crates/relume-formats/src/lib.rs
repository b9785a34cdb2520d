//! Bytes on disk ⇄ [`Checkpoint`], with one module per container. Nothing here knows of architectures or kernels.
//!
//! [`open`] detects the container and lists its tensors, and [`StoredTensor::read`] fetches one. Every file is
//! untrusted: whatever is wrong with it becomes a diagnostic that names it.

mod checkpoint;
mod containers;
mod detect;
mod encodings;
mod error;
pub mod extension;
mod files;
mod format;
pub mod gin;
pub mod limits;
pub mod ncnn;
mod own_files;
mod remote;
mod settings;
mod stored;
pub mod write;

pub use checkpoint::{AbsentChunks, Checkpoint};
pub use containers::adapter::Adapter;
pub use containers::gguf::read_gguf_header;
pub use containers::safetensors::read_safetensors;
pub use detect::{OpenOptions, open, step_folder};
pub use encodings::json::{check_size as check_json_size, read_object as read_json};
pub use files::atomic::AtomicFile;
pub use files::atomic_folder::AtomicFolder;
pub use files::links::{check_side_file, check_within};
pub use files::paths::{inside, is_present, open_file};
pub use files::text::{open_text, read_text, read_text_from, refuse_lfs_pointer};
pub use format::Format;
pub use own_files::OwnFiles;
pub use remote::{Remote, open_remote};
pub use settings::Settings;
pub use stored::StoredTensor;
pub use write::flax::flax_bytes;
pub use write::orbax::write_orbax;
pub use write::safetensors::write_safetensors;
