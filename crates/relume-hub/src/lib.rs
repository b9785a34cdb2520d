//! A small Hugging Face hub client that shares the official cache.
