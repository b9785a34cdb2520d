//! The relume command.
