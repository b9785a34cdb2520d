use relume_data::{Columns, Record, Rows};
use relume_diagnostic::Result;

/// A file's records, and all that is said of it.
pub fn open(name: &str, content: impl AsRef<[u8]>, columns: &Columns) -> Result<(Vec<Record>, String)> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(name), content).unwrap();
    let rows = Rows::open(&folder.path().join(name), columns)?;
    let remarks = rows.remarks(true).iter().map(|remark| format!("{remark}\n")).collect();
    Ok((rows.collect::<Result<_>>()?, remarks))
}

#[track_caller]
pub fn assert_says<T: std::fmt::Debug>(result: Result<T>, words: &[&str]) {
    let message = result.unwrap_err().to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks one of {words:?}");
}
