//! Files of prompts and of training data: lines, JSON, CSV and TSV, in each encoding.
#![no_main]

use relume_data::{Columns, Rows};
use relume_fuzz::{Folder, sections};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (folder, mut sections) = (Folder::empty(), sections(input));
    // The file, and then the values of --column and --target-column.
    let Some((name, content)) = sections.next() else { return };
    let mut names = sections.map(|(name, _)| name.to_owned());
    let mut columns = Columns::default();
    (columns.prompt, columns.target) = (names.next(), names.next());
    folder.write(name, content);
    let rows = Rows::open(&folder.path().join(name), &columns);
    let records: Vec<_> = rows.into_iter().flatten().map_while(Result::ok).collect();
    assert!(records.iter().all(|record| record.line > 0 && !record.prompt.trim().is_empty()));
    assert!(records.is_sorted_by_key(|record| record.line));
});
