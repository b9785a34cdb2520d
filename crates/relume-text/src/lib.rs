//! Tokenizers, chat templates and text files for relume.
