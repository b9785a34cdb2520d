//! PEFT's config and factors, in the folder of the model that they are applied to.
#![no_main]

use relume_fuzz::{Folder, inspect};

libfuzzer_sys::fuzz_target!(|input: &[u8]| inspect(Folder::unpack(input).path()));
