//! LeRobot: the folder `meta`, rows of Parquet, and the boxes of an MP4.
#![no_main]

use relume_fuzz::{Folder, read_dataset};

libfuzzer_sys::fuzz_target!(|input: &[u8]| read_dataset(Folder::unpack(input).path()));
