//! A small Hugging Face hub client that shares the official cache.
//!
//! [`Hub::open`] looks in the cache first. Otherwise it lists the repository, chooses the files that relume needs
//! from that listing, and downloads the side files. The [`Snapshot`] fetches the weights when they are wanted.

mod cache;
mod download;
mod error;
mod fetch;
mod http;
mod inventory;
mod names;
mod orbax;
mod remote;
mod select;
mod settings;
mod snapshot;
mod t5x;

pub use download::Progress;
pub use fetch::{Hub, Notes};
pub use inventory::CachedModel;
pub use names::is_repo_name;
pub use select::Want;
pub use settings::Settings;
pub use snapshot::Snapshot;
