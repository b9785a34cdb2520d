use proptest::prelude::*;
use relume_diagnostic::Result;
use relume_text::{Columns, read_records};

use crate::support::*;

fn columns(prompt: &str, target: &str) -> Columns {
    let given = |name: &str| (!name.is_empty()).then(|| name.to_owned());
    let mut columns = Columns::default();
    (columns.prompt, columns.target) = (given(prompt), given(target));
    columns
}

/// Each record as `line:prompt>target`.
fn read_with(name: &str, content: impl AsRef<[u8]>, columns: &Columns) -> Result<Vec<String>> {
    let records = read_records(&Folder::with(name, content).path(name), columns)?;
    Ok(records.into_iter().map(|r| format!("{}:{}>{}", r.line, r.prompt, r.target.unwrap_or_default())).collect())
}

fn read(name: &str, content: impl AsRef<[u8]>) -> Result<Vec<String>> {
    read_with(name, content, &Columns::default())
}

#[test]
fn files_read_as_people_save_them() {
    let cases: [(&str, &str, &[&str]); 21] = [
        ("a.csv", "prompt,target\ra,b\rc,d", &["2:a>b", "3:c>d"]),
        ("a.csv", "May, 2024\n\nid,text\n1,a\n", &["4:a>"]),
        ("a.txt", "\u{FEFF}one, two\r\n\r\n {\"x\"}\r\n", &["1:one, two>", "3: {\"x\"}>"]),
        ("a.txt", "prompt,target\n", &["1:prompt,target>"]),
        ("a.jsonl", "\"one\"\n\n{\"Input\": \"t\\nwo\", \"answer\": 2, \"id\": []}\n", &["1:one>", "3:t\nwo>2"]),
        ("a.json", "[\n \"one\",\n {\"text\": \"two\",\n  \"target\": null}\n]", &["2:one>", "3:two>"]),
        ("a.csv", "id,Prompt,TARGET\n1,\"a, \"\"b\"\"\nc\",x\n\n,,\n2,d,\n", &["2:a, \"b\"\nc>x", "6:d>"]),
        ("a.CSV", "Questions, May;\r\n\r\nquestion;answer\r\na, b;c\r\n", &["4:a, b>c"]),
        ("a.csv", "sep=;\nprompt;target;\na;b;\n", &["3:a>b"]),
        ("a.csv", "Exported,today\nprompt,target\na,b\n", &["3:a>b"]),
        ("a.csv", "prompt\ttarget\na\tb", &["2:a>b"]),
        ("a.csv", "prompt\nhello, text\n", &["2:hello, text>"]),
        ("a.csv", "prompt\n\"a, b\"\n", &["2:a, b>"]),
        ("a.csv", "prompt, target\n5\" nail, b\n", &["2:5\" nail>b"]),
        ("a.tsv", "source\ttarget\n\"Go\" he said\t\"x\n", &["2:\"Go\" he said>\"x"]),
        ("a.tsv", "source\ttarget\n\"a\tb\"\tc\n", &["2:a\tb>c"]),
        ("piped", "{\"prompt\": \"a\"}\n", &["1:a>"]),
        ("piped", "prompt,target\na,b\n", &["2:a>b"]),
        ("piped", "\"Go\" he said\n", &["1:\"Go\" he said>"]),
        ("piped", "[1] is a footnote\n", &["1:[1] is a footnote>"]),
        ("piped", "Text, please\n", &["1:Text, please>"]),
    ];
    for (name, content, records) in cases {
        assert_eq!(read(name, content).unwrap(), records, "{content:?}");
    }
    let utf16: Vec<_> = "\u{FEFF}prompt\ttarget\r\né\tb\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(read("a.tsv", utf16).unwrap(), ["2:é>b"]);
}

#[test]
fn flags_name_or_number_the_columns() {
    assert_eq!(read_with("a.csv", "English,German\na,b\n", &columns("german", "English")).unwrap(), ["2:b>a"]);
    assert_eq!(read_with("a.csv", "input,text\na,b\n", &columns("", "text")).unwrap(), ["2:a>b"]);
    assert_eq!(read_with("a.csv", "input,output\na,b\n", &columns("output", "")).unwrap(), ["2:b>"]);
    assert_eq!(read_with("a.tsv", "a\tb\nc\td\n", &columns("1", "2")).unwrap(), ["1:a>b", "2:c>d"]);
    assert_eq!(read_with("a.jsonl", r#"{"en": "a"}"#, &columns("en", "")).unwrap(), ["1:a>"]);
    assert_says(read_with("a.csv", "en,de\na,b\n", &columns("fr", "")), &["\"fr\"", "\"en\", \"de\"", "--column"]);
    assert_says(read_with("a.tsv", "a\tb\n", &columns("1", "3")), &["column 3"]);
}

#[test]
fn doubt_and_bad_rows_are_reported() {
    let cases: [(&str, &str, &[&str]); 13] = [
        ("a.csv", "input;text\na;b\n", &["\"input\", \"text\"", "--column"]),
        ("a.csv", "input,answer,output\na,b,c\n", &["--target-column"]),
        ("a.csv", "Title\nen;de\na;b\n", &["\"en\", \"de\"", "--column"]),
        ("a.csv", "en,de\na,b\ntext,Text\nc,d\n", &["\"en\", \"de\"", "--column"]),
        ("a.csv", "prompt,target\na,b\n\n ,c\n", &["line 4", "empty"]),
        ("a.csv", "prompt,target\na, b,c\n", &["line 2", "3 cells"]),
        ("a.csv", "prompt,target\na,b\n\"c,d\ne,f\n", &["line 3", "quote"]),
        ("a.jsonl", "\"a\"\n{\"prompt\": \"b\"\n\"c\"\n", &["line 2", "JSON"]),
        ("a.jsonl", "\"a\"\n\"\"\n", &["line 2", "empty"]),
        ("a.jsonl", "{\"prompt\": [1]}\n", &["line 1", "not text"]),
        ("a.jsonl", "{\"en\": \"a\"}\n", &["line 1", "\"en\"", "--column"]),
        ("a.json", "[\"a\",\n3]", &["line 2", "neither"]),
        ("a.txt", "\n \n", &["no prompts"]),
    ];
    for (name, content, words) in cases {
        assert_says(read(name, content), &[&[name], words].concat());
    }
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn no_file_panics(content in r#"(prompt|target|"text":|[\[\]{}",;\t\r\n aé1]){0,24}"#) {
        for name in ["a.csv", "a.tsv", "a.json", "a"] {
            let _ = read(name, &content);
            let _ = read_with(name, &content, &columns("2", "1"));
        }
    }

    #[test]
    fn quoted_cells_come_back(cell in "a[,;\t\n\" é]{0,8}", separator in "[,;\t]") {
        let content = format!("prompt{separator}target\n\"{}\"{separator}b\n", cell.replace('"', "\"\""));
        prop_assert_eq!(read("a.csv", content).unwrap(), [format!("2:{cell}>b")]);
    }
}
