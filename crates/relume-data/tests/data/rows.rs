use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use relume_data::Columns;
use relume_diagnostic::Result;

use crate::support::*;

fn columns(prompt: &str, target: &str) -> Columns {
    let given = |name: &str| (!name.is_empty()).then(|| name.to_owned());
    let mut columns = Columns::default();
    (columns.prompt, columns.target) = (given(prompt), given(target));
    columns
}

/// Each record as `line:prompt>target`.
fn read_with(name: &str, content: impl AsRef<[u8]>, columns: &Columns) -> Result<Vec<String>> {
    let (records, _) = open(name, content, columns)?;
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
        ("a.csv", "Exported,today\n\nprompt,target\na,b\n", &["4:a>b"]),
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
    assert_eq!(read_with("a.csv", "id,2020\n1,a\n", &columns("2020", "")).unwrap(), ["2:a>"]);
    assert_eq!(read_with("a.jsonl", r#"{"en": "a"}"#, &columns("en", "")).unwrap(), ["1:a>"]);
    assert_says(read_with("a.csv", "en,de\na,b\n", &columns("fr", "")), &["\"fr\"", "\"en\", \"de\"", "`column`"]);
    assert_says(read_with("a.tsv", "a\tb\n", &columns("1", "3")), &["column 3"]);
}

#[test]
fn doubt_and_bad_rows_are_reported() {
    let cases: [(&str, &str, &[&str]); 17] = [
        ("a.csv", "input;text\na;b\n", &["\"input\", \"text\"", "`column`"]),
        ("a.csv", "input,answer,output\na,b,c\n", &["`target_column`"]),
        ("a.csv", "Title\nen;de\na;b\n", &["\"en\", \"de\"", "`column`"]),
        ("a.csv", "en,de\na,b\ntext,Text\nc,d\n", &["line 3", "lines 1 to 2", "`column`"]),
        ("a.csv", "prompt,target\na,b\n\n ,c\n", &["line 4", "empty"]),
        ("a.csv", "prompt,target\na, b,c\n", &["line 2", "3 cells"]),
        ("a.csv", "prompt,target\na,b\n\"c,d\ne,f\n", &["line 3", "quote"]),
        ("a.jsonl", "\"a\"\n{\"prompt\": \"b\"\n\"c\"\n", &["line 2", "JSON"]),
        ("a.jsonl", "\"a\"\n\"\"\n", &["line 2", "empty"]),
        ("a.jsonl", "{\"prompt\": [1]}\n", &["line 1", "not text"]),
        ("a.jsonl", "{\"en\": \"a\"}\n", &["line 1", "\"en\"", "`column`"]),
        ("a.json", "[\"a\",\n3]", &["line 2", "neither"]),
        ("a.jsonl", "\"a\"\n\u{a0}\n", &["line 2", "not valid JSON"]),
        ("a.txt", "\n \n", &["no prompts"]),
        ("a.csv", "id, prompt\n1, \"a, b\"\n", &["line 2", "space before"]),
        ("a.xlsx", "PK\x03\x04\0", &["as CSV"]),
        ("a.jsonl.gz", "\x1f\0", &["unpack"]),
    ];
    for (name, content, words) in cases {
        assert_says(read(name, content), &[&[name], words].concat());
    }
}

#[test]
fn two_stray_quotes_swallow_no_rows() {
    let table = "prompt\ttarget\n\"Wait, he said\tA\nsecond\tB\nIt is 27\"\tC\nlast\tD\n";
    assert_eq!(read("a.tsv", table).unwrap(), ["2:\"Wait, he said>A", "3:second>B", "4:It is 27\">C", "5:last>D"]);
    assert!(open("a.tsv", table, &Columns::default()).unwrap().1.contains("lines 2 to 4"));
    let headless = table.split_once('\n').unwrap().1;
    assert_eq!(read_with("a.tsv", headless, &columns("1", "2")).unwrap().len(), 4);
    assert_eq!(read("a.tsv", "prompt\ttarget\n\"a\tb\"\n").unwrap(), ["2:\"a>b\""]);
    assert_eq!(read("a.tsv", "prompt\ttarget\n\"Yes.\"\tb\nc\td").unwrap(), ["2:\"Yes.\">b", "3:c>d"]);
    assert_eq!(read("a.tsv", "\"prompt\"\ttarget\n\"Yes.\"\tb\n").unwrap(), ["2:Yes.>b"]);
    assert_says(read("a.tsv", table.replace("second\tB", "x\tX\nsecond")), &["line 4", "1 cells"]);
    assert_says(read("a.tsv", "prompt\n\"Wait\nsecond\n27\"\n"), &["lines 2 to 4"]);

    // CSV has a standard, so its quotes are never taken for text.
    let commas = table.replace('\t', ",");
    assert_says(read("a.csv", &commas), &["lines 2 to 4", "header's names"]);
    assert_eq!(read("a.csv", commas.replacen("prompt,target", "\"prompt\",\"target\"", 1)).unwrap().len(), 2);
}

#[test]
fn cells_of_several_lines_stay_whole() {
    assert_eq!(read("a.tsv", "prompt\ttarget\n\"a\r\n\nb\"\tc\nd\te").unwrap(), ["2:a\n\nb>c", "5:d>e"]);
    assert_eq!(read("a.csv", "prompt,target\n\"Dear Al, hi\nyours, Bo\",c\n").unwrap(), ["2:Dear Al, hi\nyours, Bo>c"]);
    assert_eq!(read("a.csv", "prompt\n\"a\nb\"\n").unwrap(), ["2:a\nb>"]);
    let (records, said) = open("a.csv", "prompt,target\n\"f(a,b)\nc\",d\n\"e, f\",g\n", &Columns::default()).unwrap();
    assert!(records.len() == 2 && said.contains("one row of lines 2 to 3"), "{said}");
}

#[test]
fn a_row_is_not_taken_for_a_header() {
    let labelled = "Who wrote it?,question\nIt rains.,statement\nWhy?,question\n";
    for table in [labelled, "Who wrote it?,question\nIt rains.,statement\n", "hi,text\nho,code\nhu,text\n"] {
        assert_says(read("a.csv", table), &["line 1 may be a header", "`column` = 1"]);
    }
    assert_eq!(read_with("a.csv", labelled, &columns("1", "2")).unwrap().len(), 3);
    assert_eq!(read_with("a.csv", labelled, &columns("question", "")).unwrap().len(), 2);
    assert_says(read("a.csv", "first\nsecond\ntext\nlast\n"), &["line 3", "lines 1 to 2"]);
    assert_says(read("a.csv", "hello,world\nquestion,answer\nyes,no\n"), &["line 2", "line 1"]);
    assert_says(read("a.csv", "prompt,target\na,b\nprompt,target\nc,d\n"), &["line 3 repeats the header"]);
    assert_eq!(read("a.csv", "Your name?,text\nAl,It rains.\n").unwrap(), ["2:It rains.>"]);
}

#[test]
fn the_columns_that_are_read_are_named() {
    let said = |name, content| open(name, content, &Columns::default()).unwrap().1;
    let table = said("a.csv", "May\nid,Text,answer\n1,a,b\n");
    assert!(table.contains("in the column \"Text\", and targets in the column \"answer\""), "{table}");
    assert!(table.contains("the title on line 1 is skipped"), "{table}");
    assert!(said("a.jsonl", "{\"id\": 1, \"input\": \"a\"}").contains("prompts are in the key \"input\""));
    assert_eq!(said("a.txt", "a"), "");
}

#[test]
fn json_numbers_keep_their_spelling() {
    for number in ["1.50", "1e3", "-0", "12345678901234567890123", "1E400", "true"] {
        let rows = read("a.jsonl", format!("{{\"prompt\": {number}, \"target\": {number} }}"));
        assert_eq!(rows.unwrap(), [format!("1:{number}>{number}")]);
    }
}

#[test]
fn arrays_on_lines_are_not_read_as_prompts() {
    assert_says(read("a.jsonl", "[\"a\", \"b\"]\n[\"c\", \"d\"]\n"), &["line 2"]);
    assert_says(read("a.jsonl", "\"a\"\n[\"c\", \"d\"]\n"), &["line 2"]);
}

#[test]
fn an_empty_target_differs_from_none() {
    let target = |name, content| open(name, content, &Columns::default()).unwrap().0.remove(0).target;
    assert_eq!(target("a.csv", "prompt\na\n"), None);
    for (name, content) in [
        ("a.csv", "prompt,target\na,\n"),
        ("a.csv", "prompt,target\na\n"),
        ("a.jsonl", r#"{"prompt": "a", "target": null}"#),
    ] {
        assert_eq!(target(name, content).as_deref(), Some(""), "{content}");
    }
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

    #[test]
    fn no_file_panics(content in r#"(prompt|target|"text":|[\[\]{}",;\t\r\n aé1]){0,24}"#) {
        for name in ["a.csv", "a.tsv", "a.json", "a"] {
            let _ = read(name, &content);
            let _ = read_with(name, &content, &columns("2", "1"));
        }
    }

    #[test]
    fn quoted_cells_come_back(cell in "a[,;\t\n\" é]{0,8}", separator in "[,;\t]") {
        let table = |header: &str| format!("{header}{separator}target\n\"{}\"{separator}b\n", cell.replace('"', "\"\""));
        prop_assert_eq!(read("a.csv", table("\"prompt\"")).unwrap(), [format!("2:{cell}>b")]);
        // Under a bare header, only a cell whose lines look like rows is in doubt.
        if !(cell.contains('\n') && cell.contains(&separator)) {
            prop_assert_eq!(read("a.csv", table("prompt")).unwrap(), [format!("2:{cell}>b")]);
        }
    }
}
