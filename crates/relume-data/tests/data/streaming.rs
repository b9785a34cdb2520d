//! Files that are larger than any buffer, and Parquet.

use relume_data::{Columns, Record};
use relume_diagnostic::Result;

use crate::support::*;

fn read(name: &str, content: impl AsRef<[u8]>) -> Result<Vec<Record>> {
    open(name, content, &Columns::default()).map(|(records, _)| records)
}

#[test]
fn rows_and_faults_keep_their_lines() {
    let filler = "x".repeat(9000);
    let files = [
        ("a.jsonl", "\u{FEFF}", format!("{{\"input\": \"{filler}\", \"target\": \"b\"}}\r\n\r\n"), "{\"input\"\n"),
        ("a.csv", "Title\n\ninput,target\n", format!("\"{filler}\n\"\"a\"\"\n\",5\" disk\n"), "a,b,c\n"),
        ("a.tsv", "input\ttarget\n", format!("{filler}\tb\n"), "\tb\n"),
    ];
    for (name, header, row, bad_row) in files {
        let text = header.to_owned() + &row.repeat(300);
        let lines: Vec<_> = read(name, &text).unwrap().iter().map(|record| record.line).collect();
        let first = header.matches('\n').count() + 1;
        assert_eq!(lines, Vec::from_iter((0..300).map(|index| first + index * row.lines().count())), "{name}");

        let next_line = format!("line {} ", text.lines().count() + 1);
        assert_says(read(name, text.clone() + bad_row), &[&next_line]);
        assert_says(read(name, [text.as_bytes(), b"caf\xe9"].concat()), &[&next_line, "UTF-8"]);
    }
}

#[cfg(not(feature = "parquet"))]
#[test]
fn parquet_says_which_feature_it_needs() {
    assert_says(read("a.parquet", "PAR1"), &["feature `parquet`"]);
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

    let records = read("a.parquet", &bytes).unwrap();
    let rows: Vec<_> = records.iter().map(|row| (row.line, &*row.prompt, row.target.as_deref())).collect();
    assert_eq!(rows, [(1, "one", Some("yes")), (2, "two", Some("no"))]);
    assert_says(read("a.parquet", &bytes[..bytes.len() - 9]), &["cannot be read as Parquet"]);
}

#[cfg(feature = "parquet")]
#[test]
fn parquet_gives_chats() {
    use parquet::data_type::{ByteArray, ByteArrayType};
    use parquet::file::writer::SerializedFileWriter;

    let message = "required group element { required binary role (UTF8); required binary content (UTF8); }";
    let schema = format!("message rows {{ required group messages (LIST) {{ repeated group list {{ {message} }} }} }}");
    let schema = parquet::schema::parser::parse_message_type(&schema).unwrap().into();
    let file = tempfile::Builder::new().suffix(".parquet").tempfile().unwrap();
    let mut writer = SerializedFileWriter::new(file.as_file(), schema, Default::default()).unwrap();
    let mut group = writer.next_row_group().unwrap();
    for cells in [["user", "assistant"], ["Hi", "Hello"]] {
        let (mut column, cells) = (group.next_column().unwrap().unwrap(), cells.map(ByteArray::from));
        column.typed::<ByteArrayType>().write_batch(&cells, Some(&[1, 1]), Some(&[0, 1])).unwrap();
        column.close().unwrap();
    }
    group.close().unwrap();
    writer.close().unwrap();

    let rows = relume_data::Rows::open_examples(file.path(), &Columns::default(), true).unwrap();
    let chats: Vec<_> = rows.map(|row| row.unwrap().messages).collect();
    assert_eq!(chats, [[("user".to_owned(), "Hi".to_owned()), ("assistant".into(), "Hello".into())]]);
}
