//! MessagePack trees, as Flax and T5X write them, and T5X's TensorStore specs.
#![no_main]

use relume_fuzz::{Folder, inspect};

libfuzzer_sys::fuzz_target!(|input: &[u8]| inspect(Folder::unpack(input).path()));
