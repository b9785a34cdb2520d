//! The crate through its public interface, against a hub on loopback.

mod cache;
mod choice;
mod mock;
mod settings;
mod transfer;
