//! Results as CSV, TSV and JSON.

use std::borrow::Cow;
use std::io::Write;

use csv::{QuoteStyle, WriterBuilder};
use relume_diagnostic::Result;

use super::unwritable;
use crate::rows::{Cell, InputTable};

/// Returns how many cells were kept from being formulas.
pub(super) fn write_table(
    out: &mut impl Write,
    separator: u8,
    has_line_ends: bool,
    table: &InputTable,
    names: &[String],
    results: &mut dyn Iterator<Item = Result<Vec<Cell>>>,
) -> Result<usize> {
    let mut escaped = 0;
    let mut write = |writer: &mut csv::Writer<&mut dyn Write>, cells: &[&str]| {
        let cells = cells.iter().map(|&cell| match is_formula(cell) {
            true => {
                escaped += 1;
                Cow::Owned(format!("'{cell}").into_bytes())
            }
            false => Cow::Borrowed(cell.as_bytes()),
        });
        writer.write_record(cells).map_err(unwritable)
    };
    if table.has_byte_order_mark {
        out.write_all("\u{feff}".as_bytes()).map_err(unwritable)?;
    }
    // Quotes around the names tell relume's own reader that a quoted cell of several lines is meant.
    let style = if has_line_ends { QuoteStyle::Always } else { QuoteStyle::Necessary };
    let mut header =
        WriterBuilder::new().delimiter(separator).quote_style(style).from_writer(&mut *out as &mut dyn Write);
    write(&mut header, &Vec::from_iter(names.iter().map(String::as_str)))?;
    header.flush().map_err(unwritable)?;
    drop(header);

    let mut body = WriterBuilder::new().delimiter(separator).from_writer(out as &mut dyn Write);
    for (row, added) in table.rows.iter().zip(results) {
        let (added, mut cells) = (added?, vec![""; table.names.len()]);
        row.cells.iter().for_each(|(place, cell)| cells[*place] = cell.as_str());
        cells.extend(added.iter().map(Cell::as_str));
        write(&mut body, &cells)?;
    }
    body.flush().map_err(unwritable)?;
    Ok(escaped)
}

/// Whether a spreadsheet would compute it. A signed number is only a number, and a lone sign only text.
fn is_formula(cell: &str) -> bool {
    let text = cell.trim();
    let is_number = || text.trim_end_matches('%').replace(',', "").parse().is_ok_and(f64::is_finite);
    match text.chars().next() {
        Some('=' | '@' | '＝' | '＠' | '＋' | '－') => true,
        Some('+' | '-') => text.len() > 1 && !is_number(),
        _ => false,
    }
}

/// A row keeps its own keys, in their order.
pub(super) fn write_json(
    out: &mut impl Write,
    is_array: bool,
    table: &InputTable,
    names: &[String],
    results: &mut dyn Iterator<Item = Result<Vec<Cell>>>,
) -> Result<()> {
    let keys: Vec<_> = names.iter().map(|name| Cell::Text(name.clone()).to_json().into_owned()).collect();
    let [mut before, between, end] = if is_array { ["[\n", ",\n", "\n]\n"] } else { ["", "\n", "\n"] };
    for (row, added) in table.rows.iter().zip(results) {
        let added = added?;
        let cells = row.cells.iter().map(|(place, cell)| (*place, cell)).chain((table.names.len()..).zip(&added));
        let members: Vec<_> = cells.map(|(place, cell)| format!("{}:{}", keys[place], cell.to_json())).collect();
        write!(out, "{before}{{{}}}", members.join(",")).map_err(unwritable)?;
        before = between;
    }
    out.write_all(end.as_bytes()).map_err(unwritable)
}
