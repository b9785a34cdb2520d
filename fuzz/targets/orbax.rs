//! Orbax's metadata and layouts, and Zarr in versions 2 and 3 with its shards.
#![no_main]

use relume_fuzz::{Folder, inspect};

libfuzzer_sys::fuzz_target!(|input: &[u8]| inspect(Folder::unpack(input).path()));
