//! Finds a table's separator and its header, without taking a row of data for one.

use std::cmp::Reverse;

use relume_diagnostic::{Diagnostic, Result, message, setting};

use super::columns::Choice;
use super::lines::Source;
use super::quotes::{lines, survey};
use super::table::{Dialect, Row, rows};
use super::{Columns, Layout};

/// How many rows may stand above the header.
const MAX_TITLE_ROWS: usize = 10;
/// How many rows are looked at to tell a header from data.
const SAMPLE_ROWS: usize = 200;

pub(super) struct Table {
    pub separator: u8,
    pub header: Option<Row>,
    /// The most cells in a row.
    pub width: usize,
    pub choice: Choice,
}

impl Table {
    /// 0 if there is no header.
    pub(super) fn header_line(&self) -> usize {
        self.header.as_ref().map_or(0, |header| header.line)
    }

    /// The cells of a whole row. A header may end in a separator that the rows lack.
    pub(super) fn least_width(&self) -> usize {
        self.header.as_ref().map_or(self.width, Row::width)
    }
}

/// Whether text of unknown format opens with a header of several short names, one of them usual for prompts.
pub(super) fn starts(text: &str) -> bool {
    let first = text.split(['\r', '\n']).find(|line| !line.trim().is_empty()).unwrap_or_default();
    ['\t', ',', ';'].into_iter().any(|separator| {
        let names: Vec<_> = first.split(separator).map(|name| name.trim_matches('"')).collect();
        // In a sentence, a space follows the comma.
        let header_like = names.len() > 1 && names.iter().all(|name| !name.starts_with(' ') && name.len() <= 40);
        header_like && names.iter().any(|name| Columns::default().names_prompt(name))
    })
}

/// A file's first rows, in one dialect.
struct Sample {
    separator: u8,
    rows: Vec<Row>,
}

/// `None` for a file without rows.
pub(super) fn find(source: &Source, separators: [u8; 3], columns: &Columns) -> Result<Option<(Table, Layout)>> {
    let mut samples = Vec::new();
    for separator in separators {
        for quoting in [true].into_iter().chain((separator == b'\t').then_some(false)) {
            let rows = rows(source, Dialect { separator, quoting })?.take(SAMPLE_ROWS).collect::<Result<_>>()?;
            samples.push(Sample { separator, rows });
        }
    }
    if let Some(choice) = columns.by_number() {
        // A number beyond the last column may be the name of one, such as a year.
        let mut first_cells = samples.iter().filter_map(|sample| sample.rows.first()).flat_map(|row| &row.cells);
        let table = numbered(&samples, choice);
        if table.is_ok() || !first_cells.any(|name| columns.names_prompt(name)) {
            return table;
        }
    }
    let mut headed = Vec::new();
    for sample in &samples {
        let names_prompt = |row: &Row| row.cells.iter().any(|name| columns.names_prompt(name));
        if let Some(at) = sample.rows.iter().take(MAX_TITLE_ROWS + 1).position(names_prompt) {
            let header = &sample.rows[at];
            // A lone column shows no separator, so one that leaves its rows whole is taken.
            let lone = (header.width() == 1).then(|| survey(source, sample.separator, header.line, 1)).transpose()?;
            let breaks_rows = lone.is_some_and(|survey| survey.malformed.is_some() || survey.overflows);
            headed.push(((header.line, Reverse(header.width()), breaks_rows), sample, at));
        }
    }
    match headed.into_iter().min_by_key(|(rank, ..)| *rank) {
        Some((_, sample, at)) => sample.headed_at(at, columns).map(Some),
        None => {
            // The widest early row gives the names to list in the error.
            let early = samples.iter().flat_map(|sample| sample.rows.iter().take(2));
            let widest = early.min_by_key(|row| (row.width() == 1, row.line, Reverse(row.width())));
            widest.map_or(Ok(None), |row| columns.choose(&row.cells.iter().collect::<Vec<_>>()).map(|_| None))
        }
    }
}

fn numbered(samples: &[Sample], choice: Choice) -> Result<Option<(Table, Layout)>> {
    let firsts = || samples.iter().filter_map(|sample| Some((sample.separator, sample.rows.first()?)));
    let Some((separator, first)) = firsts().find(|(_, row)| row.width() > 1).or(firsts().next()) else {
        return Ok(None);
    };
    let width = first.cells.len();
    if let Some(at) = choice.positions().find(|&at| at >= width) {
        let cause = format!("there is no column {}, as the first row has {width}", at + 1);
        return Err(Diagnostic::file(cause).remedy("give a lower number"));
    }
    let layout = Layout {
        names: (1..=width).map(|number| format!("column_{number}")).collect(),
        remarks: vec![Diagnostic::note(format!("line {} is read as a row, and not as a header", first.line))],
        ..choice.described(|at| format!("column {}", at + 1))
    };
    Ok(Some((Table { separator, header: None, width, choice }, layout)))
}

impl Sample {
    fn headed_at(&self, at: usize, columns: &Columns) -> Result<(Table, Layout)> {
        let (titles, header, below) = (&self.rows[..at], &self.rows[at], &self.rows[at + 1..]);
        let names: Vec<_> = header.cells.iter().collect();
        let title_lines =
            titles.first().zip(titles.last()).map(|(first, last)| lines(&[first.line..=last.last_line()]));
        let column = names.iter().position(|name| columns.names_prompt(name)).expect("it was found by that name");
        let is_set_off = titles.last().is_none_or(|last| header.line > last.last_line() + 1);
        let is_below_rows = !is_set_off && titles.iter().any(|row| row.width() >= header.width() && !is_hint(row));
        let names_both = names.iter().any(|name| columns.names_target(name));
        if !columns.has_given_prompt() && (is_below_rows || (!names_both && is_label(&names, column, below))) {
            let (line, name) = (header.line, names[column].trim());
            let cause = match title_lines {
                Some(above) => format!("line {line} may be a header with a title on {above}, or all may be rows"),
                None => format!("line {line} may be a header, or a row that happens to say {name:?}"),
            };
            return Err(Diagnostic::file(cause).remedy(message!(
                "for a header give {}, and for rows the number of the prompts' column, such as {}",
                setting("column").to(name),
                setting("column").to(1)
            )));
        }
        let choice = columns.choose(&names)?;
        let mut layout = choice.layout("column", &names);
        layout.remarks.extend(title_lines.map(|above| Diagnostic::note(format!("the title on {above} is skipped"))));
        Ok((Table { separator: self.separator, header: Some(header.clone()), width: names.len(), choice }, layout))
    }
}

/// Excel's `sep=;`.
fn is_hint(row: &Row) -> bool {
    row.raw.trim().len() <= "sep=;".len() && row.raw.starts_with("sep=")
}

/// Whether the usual name in `column` looks like one of that column's values, as `question` does among labels.
fn is_label(names: &[&str], column: usize, below: &[Row]) -> bool {
    let values = || below.iter().filter_map(|row| row.cells.get(column)).map(str::trim);
    let is_word = |text: &str| text.chars().all(|c| c.is_ascii_alphabetic() || "_-".contains(c));
    let is_name = |text: &&str| {
        let text = text.trim();
        !text.starts_with(|c: char| c.is_ascii_digit())
            && text.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c))
    };
    let are_labels = names.len() > 1 && values().all(is_word);
    let recurs = values().any(|value| value == names[column].trim());
    recurs || (are_labels && !names.iter().all(is_name))
}
