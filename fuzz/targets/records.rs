//! Files of prompts and of training data: lines, JSON, CSV and TSV, in each encoding.
#![no_main]

use relume_fuzz::{Folder, sections};
use relume_text::{Columns, read_records};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (folder, mut sections) = (Folder::empty(), sections(input));
    // The file, and then the values of --column and --target-column.
    let Some((name, content)) = sections.next() else { return };
    let mut names = sections.map(|(name, _)| name.to_owned());
    let mut columns = Columns::default();
    (columns.prompt, columns.target) = (names.next(), names.next());
    folder.write(name, content);
    let records = read_records(&folder.path().join(name), &columns).unwrap_or_default();
    assert!(records.iter().all(|record| record.line > 0 && !record.prompt.trim().is_empty()));
    assert!(records.is_sorted_by_key(|record| record.line));
});
