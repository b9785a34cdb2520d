//! OCDBT's manifests and nodes. Each file gets a sound envelope, which mutation alone would never keep.
#![no_main]

use relume_fuzz::{Folder, inspect, sections};

const METADATA: &str = r#"{"tree_metadata": {"w": {"key_metadata": [{"key": "w"}],
    "value_metadata": {"value_type": "jax.Array"}}}}"#;
/// A parent records its children's lengths, so nodes are padded to this one.
const NODE_BYTES: usize = 400;

fn envelope(magic: u32, body: &[u8]) -> Vec<u8> {
    let bytes = [&magic.to_be_bytes()[..], &(body.len() as u64 + 16).to_le_bytes(), body].concat();
    [&bytes[..], &crc32c::crc32c(&bytes).to_le_bytes()].concat()
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let folder = Folder::empty();
    folder.write("_METADATA", METADATA.as_bytes());
    for (name, content) in sections(input) {
        let mut padded = content.to_vec();
        padded.resize(NODE_BYTES - 16, 0);
        match name.as_bytes() {
            [b'm', ..] => folder.write(name, &envelope(0x0cdb_3a2a, content)),
            [.., b'0'..=b'9'] => folder.write(name, &envelope(0x0cdb_20de, &padded)),
            _ => folder.write(name, content),
        }
    }
    inspect(folder.path());
});
