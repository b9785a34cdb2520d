//! Files of prompts, with or without targets, read a row at a time.

mod cell;
mod chat;
mod columns;
mod header;
mod input;
mod json;
mod lines;
#[cfg(feature = "parquet")]
mod parquet;
mod quotes;
mod table;
mod template;

use std::ops::Range;
use std::path::{Path, PathBuf};

use relume_diagnostic::{Diagnostic, Result};

pub use self::cell::Cell;
pub use self::columns::Columns;
use self::columns::References;
pub use self::input::{InputRow, InputTable};
use self::lines::{Lines, Source};

/// One prompt of a file.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Record {
    /// The line that it starts on, from 1. In Parquet, its row.
    pub line: usize,
    /// Never blank.
    pub prompt: String,
    /// The wanted answer. It is empty for an empty cell, and `None` if the row has no such column.
    pub target: Option<String>,
    /// The role and the content of each message, if the row is a chat. The prompt is then their JSON.
    pub messages: Vec<(String, String)>,
    /// Where the longest cell lies in the prompt, which a template may have built.
    longest: Range<usize>,
}

impl Record {
    fn new(line: usize, prompt: &str, target: Option<&str>) -> Result<Self> {
        if prompt.trim().is_empty() {
            let cause = format!("line {line} has an empty prompt");
            return Err(Diagnostic::file(cause).remedy("fill it in or remove the row"));
        }
        let (target, longest) = (target.map(str::to_owned), 0..prompt.len());
        Ok(Self { line, prompt: prompt.to_owned(), target, messages: Vec::new(), longest })
    }
}

/// A row as its reader gives it. A bad row is one too, as long as the rows after it can still be told apart.
struct Entry {
    line: usize,
    record: Result<Record>,
    /// Empty unless cells are kept. Those of JSON have their keys, and others are in the order of the layout's names.
    cells: Vec<(Option<String>, Cell)>,
}

/// A file's rows. An error ends them.
type Entries = Box<dyn Iterator<Item = Result<Entry>>>;

/// What a row that is only a text is called, in a template and in an output.
const LONE_NAME: &str = "text";

/// What a reader decided about a file.
#[derive(Default)]
struct Layout {
    /// As they are named in a note, such as `the column "text"`.
    prompt_column: Option<String>,
    target_column: Option<String>,
    /// Whether the prompts have a name other than `text`, and other columns beside them.
    may_have_targets: bool,
    has_chats: bool,
    /// The names of all the columns, if the rows share them.
    names: Vec<String>,
    remarks: Vec<Diagnostic>,
}

/// The rows of a file, in order. It ends after the first error.
pub struct Rows {
    name: PathBuf,
    layout: Layout,
    entries: Option<Entries>,
}

impl Rows {
    /// Opens plain text (a prompt a line), JSON Lines, a JSON array, CSV, TSV or Parquet. The path `-` is standard input.
    ///
    /// The extension tells the format, and the file is streamed. A pipe, or a file without a known extension, is read
    /// whole and told by its content.
    pub fn open(path: &Path, columns: &Columns) -> Result<Self> {
        let mut rows = Self::start(path, columns)?;
        let first = rows.next().expect("there is a row")?;
        let first = Entry { line: first.line, record: Ok(first), cells: Vec::new() };
        rows.entries = Some(Box::new([Ok(first)].into_iter().chain(rows.entries.take().into_iter().flatten())));
        Ok(rows)
    }

    /// The first row may be bad.
    fn start(path: &Path, columns: &Columns) -> Result<Self> {
        let name = if path == Path::new("-") { Path::new("standard input") } else { path };
        let columns = columns.checked()?;
        let opened = read(path, name, &columns).and_then(|(mut layout, mut entries)| {
            let empty = || Diagnostic::file("there are no prompts").remedy("write one on each line");
            let first = entries.next().ok_or_else(empty)??;
            layout.remarks.extend(columns.backslash_warning());
            Ok(Self { name: name.into(), layout, entries: Some(Box::new([Ok(first)].into_iter().chain(entries))) })
        });
        opened.map_err(|error| fault(name, error))
    }

    /// As [`open`](Self::open), but a row of JSON or Parquet may also be a chat: a list under the key `messages`.
    /// Where `texts_stand_alone`, a column such as `label` is no target of one called `text`.
    pub fn open_examples(path: &Path, columns: &Columns, texts_stand_alone: bool) -> Result<Self> {
        let references = if texts_stand_alone { References::ButNotOfTexts } else { References::Always };
        Self::open(path, &Columns { reads_chats: true, references, ..columns.clone() })
    }

    /// Whether the first row is a chat.
    pub fn has_chats(&self) -> bool {
        self.layout.has_chats
    }

    /// Whether the rows are texts that stand alone, and not prompts whose targets have an unusual name.
    pub fn has_only_text(&self, columns: &Columns) -> bool {
        let Layout { target_column, may_have_targets, has_chats, .. } = &self.layout;
        target_column.is_none() && !has_chats && (columns.has_given_prompt() || !may_have_targets)
    }

    /// The file's path, or `standard input`.
    pub fn name(&self) -> &Path {
        &self.name
    }

    /// What the user should be told: which columns are read, and any other choice that was made.
    pub fn remarks(&self, reads_targets: bool) -> Vec<Diagnostic> {
        let Layout { prompt_column, target_column, remarks, .. } = &self.layout;
        let columns = prompt_column.as_ref().map(|prompt| match target_column.as_ref().filter(|_| reads_targets) {
            Some(target) => Diagnostic::note(format!("prompts are in {prompt}, and targets in {target}")),
            None => Diagnostic::note(format!("prompts are in {prompt}")),
        });
        columns.into_iter().chain(remarks.iter().cloned()).map(|remark| Diagnostic::at(&self.name, remark)).collect()
    }
}

impl Iterator for Rows {
    type Item = Result<Record>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(self.entries.as_mut()?.next()?.and_then(|entry| entry.record).map_err(|error| {
            self.entries = None;
            fault(&self.name, error)
        }))
    }
}

/// The cause may quote the file.
fn fault(name: &Path, cause: Diagnostic) -> Diagnostic {
    Diagnostic::at(name, cause).sanitised()
}

pub(crate) fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

fn read(path: &Path, name: &Path, columns: &Columns) -> Result<(Layout, Entries)> {
    let names_a_column = columns.prompt.is_some() || columns.target.is_some() || columns.choose_lone().is_err();
    match &*extension(path) {
        "parquet" => read_parquet(path, columns),
        "json" | "jsonl" | "ndjson" => json::read(Source::open(path, name)?.lines()?, columns),
        "csv" => table::read(&Source::open(path, name)?, *b",;\t", columns),
        "tsv" | "tab" => table::read(&Source::open(path, name)?, *b"\t,;", columns),
        "xlsx" | "xls" | "ods" => Err(Diagnostic::file("a spreadsheet is not read").remedy("save it as CSV")),
        "gz" | "bz2" | "xz" | "zst" | "zip" => {
            Err(Diagnostic::file("a compressed file is not read").remedy("unpack it"))
        }
        "txt" if !names_a_column => read_plain(Source::open(path, name)?.lines()?, columns),
        _ => {
            let text = lines::read_whole(path, name)?;
            let (is_json, is_table) = (json::starts(&text), names_a_column || header::starts(&text));
            let source = Source::of_text(text, name);
            match (is_json, is_table) {
                (true, _) => json::read(source.lines()?, columns),
                (_, true) => table::read(&source, *b"\t,;", columns),
                _ => read_plain(source.lines()?, columns),
            }
        }
    }
}

fn read_plain(lines: Lines, columns: &Columns) -> Result<(Layout, Entries)> {
    let (choice, keeps_cells) = (columns.choose_lone()?, columns.keeps_cells);
    let entry = move |(line, text): (usize, String)| {
        let text = text.trim_end_matches('\n');
        let cells = Vec::from_iter(keeps_cells.then(|| (None, Cell::Text(text.into()))));
        Entry { line, record: choice.record(line, |_| Ok(text.into())), cells }
    };
    let filled = lines.filter(|line| line.as_ref().map_or(true, |(_, text)| !text.trim().is_empty()));
    let layout = Layout { names: vec![LONE_NAME.into()], ..Layout::default() };
    Ok((layout, Box::new(filled.map(move |line| line.map(&entry)))))
}

#[cfg(feature = "parquet")]
use self::parquet::read as read_parquet;

#[cfg(not(feature = "parquet"))]
fn read_parquet(_: &Path, _: &Columns) -> Result<(Layout, Entries)> {
    let remedy = "install relume with the cargo feature `parquet`, or save the data as JSON Lines";
    Err(Diagnostic::file("this build cannot read Parquet").remedy(remedy))
}
