//! Opens a checkpoint exactly as its framework saved it, and runs it fast.
