//! Pickles, and the views of storages in them, in both of PyTorch's layouts.
#![no_main]

use relume_fuzz::{Folder, inspect};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let folder = Folder::empty();
    folder.write("model.pth", input);
    inspect(&folder.path().join("model.pth"));
});
