//! An Orbax tree in the aggregate layout, which every version of Orbax loads.

use std::io::Write;
use std::path::Path;

use relume_diagnostic::{At, Result};
use relume_tensor::Tensor;
use serde_json::Value;

use super::flax::{Leaf, sorted, write_array, write_tree};
use crate::AtomicFile;
use crate::containers::orbax::AGGREGATE;
use crate::containers::orbax::metadata::{NAME, TREE_KEY};

/// Writes `_METADATA` and `checkpoint` into `folder`, which is created. The names are paths with slashes.
/// `next` is asked for each tensor once, by its index, and only one is held at a time.
pub fn write_orbax(folder: &Path, names: &[&str], mut next: impl FnMut(usize) -> Result<Tensor>) -> Result<()> {
    std::fs::create_dir_all(folder).at(folder)?;
    let path = folder.join(AGGREGATE);
    let mut file = AtomicFile::create(&path, false)?;
    write_tree(&mut file, &path, names, &mut |file, index| write_array(file, &next(index)?).at(&path))?;
    file.commit()?;

    let path = folder.join(NAME);
    let mut file = AtomicFile::create(&path, false)?;
    file.write_all(metadata(&sorted(names)).as_bytes()).at(&path)?;
    file.commit()
}

/// `_METADATA` for leaves that are all aggregated arrays, exactly as Orbax writes it.
fn metadata(leaves: &[Leaf<'_>]) -> String {
    let entry = |Leaf { keys, .. }: &Leaf<'_>| {
        let tuple = keys.iter().map(|key| python_literal(key)).collect::<Vec<_>>().join(", ");
        let name = json_literal(&format!("({tuple}{})", if keys.len() == 1 { "," } else { "" }));
        let keys: Vec<_> =
            keys.iter().map(|key| format!(r#"{{"key": {}, "key_type": 2}}"#, json_literal(key))).collect();
        let value = r#"{"value_type": "jax.Array", "skip_deserialize": true}"#;
        format!(r#"{name}: {{"key_metadata": [{}], "value_metadata": {value}}}"#, keys.join(", "))
    };
    format!("{{{TREE_KEY}: {{{}}}}}", leaves.iter().map(entry).collect::<Vec<_>>().join(", "))
}

fn python_literal(text: &str) -> String {
    let escaped = text.replace('\\', r"\\");
    if text.contains('\'') && !text.contains('"') {
        format!("\"{escaped}\"")
    } else {
        format!("'{}'", escaped.replace('\'', r"\'"))
    }
}

/// Python keeps JSON in ASCII.
fn json_literal(text: &str) -> String {
    let escape = |unit: u16| match u8::try_from(unit) {
        Ok(byte) if byte.is_ascii() => char::from(byte).into(),
        _ => format!("\\u{unit:04x}"),
    };
    Value::from(text).to_string().encode_utf16().map(escape).collect()
}
