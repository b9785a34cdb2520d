//! Whether a table's quotes can be believed.
//!
//! The `csv` crate forgives a stray quote by dropping it, and two stray quotes look like one cell that holds all the
//! rows between them. So the whole file is surveyed before its first row is used.

use std::ops::RangeInclusive;

use relume_diagnostic::{Diagnostic, Result};

use super::header::Table;
use super::lines::Source;
use super::table::{Dialect, Row, rows};

/// How a file reads with quoting.
#[derive(Default)]
pub(super) struct Survey {
    /// The first line with a cell that does not end at its closing quote.
    pub malformed: Option<usize>,
    /// Whether some row is wider than the header.
    pub overflows: bool,
    /// The lines of each row that would be several rows, or a wider one, if its quotes were text.
    doubtful: Vec<RangeInclusive<usize>>,
    /// The other rows with a cell that needs its quotes, which shows that the file's writer knew the rules.
    well_quoted: usize,
    /// The first line with a quoted cell that needs no quotes, in a column whose other cells have none.
    needless: Option<usize>,
}

/// How one column is quoted, in the rows that need no quotes.
#[derive(Clone, Default)]
struct ColumnQuotes {
    first_quoted_line: Option<usize>,
    has_bare_cell: bool,
}

pub(super) fn survey(source: &Source, separator: u8, header_line: usize, width: usize) -> Result<Survey> {
    let (mut survey, mut columns) = (Survey::default(), vec![ColumnQuotes::default(); width]);
    for row in rows(source, Dialect { separator, quoting: true })? {
        let row = row?;
        match needs_its_quotes(&row, separator) {
            None => return Ok(Survey { malformed: Some(row.line), ..survey }),
            Some(_) if row.line <= header_line => continue,
            Some(true) if could_be_unquoted(&row, separator, width) => survey.doubtful.push(row.line..=row.last_line()),
            Some(true) => survey.well_quoted += usize::from(row.cells.len() == width),
            Some(false) => {
                for (seen, cell) in columns.iter_mut().zip(row.raw.trim_end().split(char::from(separator))) {
                    seen.first_quoted_line = seen.first_quoted_line.or(cell.starts_with('"').then_some(row.line));
                    seen.has_bare_cell |= !cell.is_empty() && !cell.starts_with('"');
                }
            }
        }
        survey.overflows |= row.width() > width;
    }
    let mixed = columns.into_iter().filter(|column| column.has_bare_cell);
    Ok(Survey { needless: mixed.filter_map(|column| column.first_quoted_line).min(), ..survey })
}

/// Whether to read the table with quoting, and what to say of that.
pub(super) fn decide(source: &Source, table: &Table) -> Result<(bool, Option<Diagnostic>)> {
    let header_line = table.header_line();
    let Survey { malformed, doubtful, well_quoted, needless, .. } =
        survey(source, table.separator, header_line, table.width)?;
    let quotes_header = table.header.as_ref().is_some_and(|header| header.raw.starts_with('"'));
    let is_tsv = table.separator == b'\t';
    let may_be_text = is_tsv && table.width > 1 && !quotes_header;
    match (malformed, &doubtful[..]) {
        (Some(line), _) if may_be_text => {
            Ok((false, Some(Diagnostic::note(format!("its quotes are read as text, as line {line} has a stray one")))))
        }
        (Some(line), _) => {
            Err(Diagnostic::file(format!("line {line} has a quoted cell that does not end at its closing quote"))
                .remedy("close it, and double any quote inside it"))
        }
        // A program would quote the whole column, so these are an author's quotation marks.
        (None, []) if may_be_text && well_quoted == 0 && header_line > 0 => {
            let note = needless.map(|line| Diagnostic::note(format!("its quotes are read as text, as on line {line}")));
            Ok((note.is_none(), note))
        }
        (None, []) => Ok((true, None)),
        _ if quotes_header => Ok((true, None)),
        // In a CSV of one column, every line of any cell could be a row.
        (None, spans) if well_quoted >= spans.len() || (table.width == 1 && !is_tsv) => {
            let cause = format!("quotes make one row of {}", lines(spans));
            Ok((true, Some(Diagnostic::warning(cause).remedy("if such a quote is text, double it and quote its cell"))))
        }
        (None, spans) if may_be_text => {
            let cause = format!("its quotes are read as text, as they would hide the cells of {}", lines(spans));
            Ok((
                false,
                Some(Diagnostic::warning(cause).remedy("if they do enclose cells, quote the header's names too")),
            ))
        }
        (None, spans) => {
            Err(Diagnostic::file(format!("{} can be read as one quoted row, or with quotes as text", lines(spans)))
                .remedy(
                    "for one row, quote the header's names too; for text, double the quote and put its cell in quotes",
                ))
        }
    }
}

/// `None` if writing the cells back does not give the row's text, which is how a stray quote shows.
fn needs_its_quotes(row: &Row, separator: u8) -> Option<bool> {
    let (mut rest, mut needs, separator) = (&*row.raw, false, char::from(separator));
    for cell in &row.cells {
        rest = match rest.strip_prefix('"') {
            Some(quoted) => {
                // Excel quotes a comma even between tabs.
                needs |= cell.contains([separator, ',', '"', '\n']);
                quoted.strip_prefix(&cell.replace('"', "\"\""))?.strip_prefix('"')?
            }
            None => rest.strip_prefix(cell)?,
        };
        rest = rest.strip_prefix([separator, '\n'])?;
    }
    Some(needs)
}

fn could_be_unquoted(row: &Row, separator: u8, width: usize) -> bool {
    // A comma that a space follows is prose.
    let separates = |after: &&str| separator == b'\t' || !after.starts_with(' ');
    let fits = |line: &&str| 1 + line.split(char::from(separator)).skip(1).filter(separates).count() == width;
    let lines = || row.raw.lines().filter(|line| !line.trim().is_empty());
    match (lines().filter(fits).count(), lines().count()) {
        (1, 1) => row.cells.len() < width,
        (fitting, all) => fitting >= 2 && 2 * fitting > all,
    }
}

/// Such as `lines 2 to 4, line 9`.
pub(super) fn lines(spans: &[RangeInclusive<usize>]) -> String {
    const SHOWN: usize = 5;
    let name = |span: &RangeInclusive<usize>| {
        let (first, last) = (span.start(), span.end());
        if first == last { format!("line {first}") } else { format!("lines {first} to {last}") }
    };
    let more = (spans.len() > SHOWN).then(|| format!("{} more places", spans.len() - SHOWN));
    spans.iter().take(SHOWN).map(name).chain(more).collect::<Vec<_>>().join(", ")
}
