//! gin and T5's config from it, `model-info.txt`, and manifests pasted from a page.
#![no_main]

use relume_fuzz::{Folder, inspect, sections};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Some((first, _)) = sections(input).next() {
        inspect(&Folder::unpack(input).path().join(first.trim_end_matches('@')));
    }
});
