//! RLDS: its description, and records. Each record gets its checksums, which mutation alone would never keep.
#![no_main]

use relume_fuzz::{Folder, read_dataset, sections};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (folder, mut shard) = (Folder::empty(), Vec::new());
    for (name, content) in sections(input) {
        match name {
            "record" => shard.extend(relume_data::tfrecord(content)),
            "unframed" => shard.extend(content),
            _ => folder.write(name, content),
        }
    }
    folder.write("shard", &shard);
    read_dataset(folder.path());
});
