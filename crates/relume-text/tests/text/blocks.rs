//! Files that are streamed a block at a time.

use std::path::Path;

use relume_diagnostic::Result;
use relume_text::{Columns, Record, read_records, stream_records};

use crate::support::*;

fn blocks(path: &Path) -> Result<Vec<Vec<Record>>> {
    let mut blocks = Vec::new();
    let mut take = |block| {
        blocks.push(block);
        Ok(())
    };
    stream_records(path, &Columns::default(), &mut take).map(|()| blocks)
}

#[test]
fn a_large_file_streams_as_it_reads_whole_and_faults_keep_their_lines() {
    let filler = "x".repeat(3000);
    let files = [
        ("a.jsonl", "\u{FEFF}", format!("{{\"input\": \"{filler}\", \"target\": \"b\"}}\r\n\r\n"), "{\"input\"\n"),
        ("a.csv", "Title\n\ninput,target\n", format!("\"{filler}\n\"\"a\"\"\n\",5\" disk\n"), "a,b,c\n"),
        ("a.tsv", "input\ttarget\n", format!("{filler}\tb\n"), "\tb\n"),
    ];
    for (name, header, row, bad_row) in files {
        let text = header.to_owned() + &row.repeat(3000);
        let folder = Folder::with(name, &text);
        let streamed = blocks(&folder.path(name)).unwrap();
        assert_eq!(streamed.len(), 3, "{name}");
        assert!(streamed.concat() == read_records(&folder.path(name), &Columns::default()).unwrap(), "{name}");

        let error = blocks(&Folder::with(name, text.clone() + bad_row).path(name)).unwrap_err().to_string();
        assert!(error.contains(&format!("line {} ", text.lines().count() + 1)), "{error}");
    }
}

#[cfg(not(feature = "parquet"))]
#[test]
fn parquet_says_which_feature_it_needs() {
    let error = blocks(&Folder::with("a.parquet", "PAR1").path("a.parquet")).unwrap_err();
    assert!(error.to_string().contains("--features parquet"), "{error}");
}

#[cfg(feature = "parquet")]
#[test]
fn parquet_gives_its_two_columns() {
    use parquet::data_type::{ByteArray, ByteArrayType};
    use parquet::file::writer::SerializedFileWriter;

    let schema = "message rows { required binary target (UTF8); required binary id; required binary input (UTF8); }";
    let schema = parquet::schema::parser::parse_message_type(schema).unwrap().into();
    let mut writer = SerializedFileWriter::new(Vec::new(), schema, Default::default()).unwrap();
    let mut group = writer.next_row_group().unwrap();
    for cells in [["yes", "no"], ["1", "2"], ["one", "two"]] {
        let mut column = group.next_column().unwrap().unwrap();
        column.typed::<ByteArrayType>().write_batch(&cells.map(ByteArray::from), None, None).unwrap();
        column.close().unwrap();
    }
    group.close().unwrap();
    let bytes = writer.into_inner().unwrap();

    let records = blocks(&Folder::with("a.parquet", &bytes).path("a.parquet")).unwrap().concat();
    let rows: Vec<_> = records.iter().map(|row| (row.line, &*row.prompt, row.target.as_deref())).collect();
    assert_eq!(rows, [(1, "one", Some("yes")), (2, "two", Some("no"))]);
    let error = blocks(&Folder::with("a.parquet", &bytes[..bytes.len() - 9]).path("a.parquet")).unwrap_err();
    assert!(error.to_string().contains("cannot be read as Parquet"), "{error}");
}
