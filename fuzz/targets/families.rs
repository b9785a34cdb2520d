//! The JSON beside real weights (configs, statistics, indexes of shards), and the families that are read from it.
#![no_main]

use relume_fuzz::{Folder, inspect};

libfuzzer_sys::fuzz_target!(|input: &[u8]| inspect(Folder::unpack(input).path()));
