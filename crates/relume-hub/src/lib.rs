//! A small Hugging Face hub client that shares the official cache.
//!
//! [`Hub::fetch`] looks in the cache first. Otherwise it lists the repository, chooses the files that relume needs
//! from that listing, and downloads those that are missing.

mod cache;
mod download;
mod error;
mod fetch;
mod http;
mod names;
mod orbax;
mod remote;
mod select;
mod settings;

pub use download::Progress;
pub use fetch::Hub;
pub use names::is_repo_name;
pub use select::Want;
pub use settings::Settings;
