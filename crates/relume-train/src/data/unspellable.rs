//! Rows with characters that the vocabulary lacks. A model would learn to write `<unk>` for them.

use std::collections::BTreeSet;
use std::path::Path;

use relume_diagnostic::{Diagnostic, Result};
use relume_text::list_characters;

const SHOWN_LINES: usize = 5;

/// The characters that one text of a row loses.
pub struct Lost {
    characters: BTreeSet<char>,
    /// Whether these are most of the text.
    is_most: bool,
}

impl Lost {
    pub fn of(text: &str, characters: BTreeSet<char>) -> Option<Self> {
        let visible = || text.chars().filter(|c| !c.is_whitespace());
        let is_most = || 2 * visible().filter(|c| characters.contains(c)).count() > visible().count();
        let is_most = (!characters.is_empty()).then(is_most)?;
        Some(Self { characters, is_most })
    }
}

/// What one column loses.
#[derive(Default)]
struct Column {
    characters: BTreeSet<char>,
    first_lines: Vec<String>,
    rows: usize,
    ruined_rows: usize,
}

/// What a file loses.
#[derive(Default)]
pub struct Unspellable {
    /// Inputs, then targets.
    columns: [Column; 2],
    rows: usize,
}

impl Unspellable {
    pub fn add_row(&mut self, line: usize, [input, target]: [Option<Lost>; 2]) {
        self.rows += 1;
        // An input survives the odd emoji. A target does not, as the model learns to write what it is given.
        for (column, (lost, is_target)) in self.columns.iter_mut().zip([(input, false), (target, true)]) {
            let Some(lost) = lost else { continue };
            column.characters.extend(lost.characters);
            column.first_lines.extend((column.rows < SHOWN_LINES).then(|| line.to_string()));
            column.rows += 1;
            column.ruined_rows += usize::from(is_target || lost.is_most);
        }
    }

    /// A warning for each column that has any. If `is_strict`, more than one ruined row in a hundred is an error.
    pub fn report(&self, path: &Path, is_strict: bool) -> Result<Vec<Diagnostic>> {
        let mut warnings = Vec::new();
        for (column, name) in self.columns.iter().zip(["input", "target"]).rev().filter(|(column, _)| column.rows > 0) {
            let (characters, lines) = (list_characters(&column.characters), column.first_lines.join(", "));
            let (noun, more) =
                (if column.rows > 1 { "lines" } else { "line" }, if column.rows > SHOWN_LINES { ", …" } else { "" });
            let cause = format!(
                "the vocabulary cannot spell {characters}, in the {name} of {} of {} rows ({noun} {lines}{more})",
                column.rows, self.rows
            );
            let fault = Diagnostic::at(path, cause);
            if is_strict && 100 * column.ruined_rows > self.rows {
                return Err(fault.remedy("replace such characters, or start from a model whose vocabulary has them"));
            }
            warnings.push(Diagnostic::warning(fault).remedy("each becomes <unk>"));
        }
        Ok(warnings)
    }
}
