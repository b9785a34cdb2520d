//! Prompts from the command line, a pipe or a file.

use std::collections::BTreeSet;
use std::io::{self, IsTerminal, stdin};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::Args;
use relume::{Columns, Diagnostic, Model, Record, Rows};
use serde::Serialize;

use super::UsageError;
use crate::terminal;

/// One text, or a file of them.
#[derive(Args)]
pub struct Texts {
    /// The text [default: standard input, if that is not a terminal]
    prompt: Option<String>,
    /// A file of prompts: text with one a line, JSON Lines, CSV, TSV or Parquet; - is standard input
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    pub input: Option<PathBuf>,
    /// The column or key of --input that holds the prompts
    #[arg(long, value_name = "NAME", requires = "input")]
    column: Option<String>,
    /// The column or key of --input that holds the targets, which only `score` uses
    #[arg(long, value_name = "NAME", requires = "input")]
    target_column: Option<String>,
    /// How many prompts of --input run together
    #[arg(long, value_name = "B", default_value = "16")]
    pub batch: NonZeroUsize,
}

/// Texts that have been read, and can say where each came from.
pub struct Inputs {
    file: Option<PathBuf>,
    rows: Vec<Row>,
}

struct Row {
    line: usize,
    prompt: String,
    target: Option<String>,
}

/// A result, with the line of `--input` that it answers.
#[derive(Serialize)]
struct Numbered<'a, T> {
    #[serde(skip_serializing_if = "Option::is_none")]
    line: Option<usize>,
    #[serde(flatten)]
    result: &'a T,
}

impl Texts {
    /// The prompts, without any targets.
    pub fn read(&self) -> Result<Inputs> {
        self.read_rows(false)
    }

    /// With `reads_targets`, a file must have a target in every row or in none.
    pub fn read_rows(&self, reads_targets: bool) -> Result<Inputs> {
        let Some(file) = &self.input else {
            let prompt = self.prompt.clone().map_or_else(piped_prompt, Ok)?;
            return Ok(Inputs { file: None, rows: vec![Row { line: 1, prompt, target: None }] });
        };
        let mut columns = Columns::default();
        (columns.prompt, columns.target) = (self.column.clone(), self.target_column.clone());
        let records = Rows::open(file, &columns)?;
        records.remarks(reads_targets).iter().for_each(terminal::tell);
        let name = records.name().to_owned();
        let row = |Record { line, prompt, target, .. }| Row { line, prompt, target: target.filter(|_| reads_targets) };
        let rows = records.map(|record| record.map(row)).collect::<relume::Result<Vec<_>>>()?;
        if rows.iter().any(|row| row.target.is_some())
            && let Some(row) = rows.iter().find(|row| row.target.as_deref().is_none_or(str::is_empty))
        {
            bail!(
                Diagnostic::at(name, format!("line {} has no target", row.line)).remedy("fill it in or remove the row")
            );
        }
        Ok(Inputs { file: Some(name), rows })
    }
}

fn piped_prompt() -> Result<String> {
    let name = Path::new("standard input");
    let piped = if stdin().is_terminal() { String::new() } else { relume::read_text_from(stdin(), name)? };
    if piped.is_empty() {
        bail!(UsageError("there is no prompt; give one after the model, or a file of them with --input".into()));
    }
    // The line end that `echo` adds is not part of the prompt, but an empty last line is meant.
    let line = piped.strip_suffix('\n').map_or(&*piped, |line| line.strip_suffix('\r').unwrap_or(line));
    Ok(if line.ends_with('\n') { &piped } else { line }.into())
}

impl Inputs {
    /// Prepares every text before any runs, so that a bad row costs no time. `prepare` gets a prompt and its target.
    pub fn prepare<T>(
        &self,
        model: &Model,
        prepare: impl Fn(&str, Option<&str>) -> relume::Result<T>,
    ) -> Result<Vec<T>> {
        let row = |Row { line, prompt, target }: &Row| match &self.file {
            Some(file) => {
                prepare(prompt, target.as_deref()).with_context(|| format!("{}, line {line}", file.display()))
            }
            None => Ok(prepare(prompt, None)?),
        };
        let prepared = self.rows.iter().map(row).collect::<Result<_>>()?;
        self.warn_of_unspellable(model);
        Ok(prepared)
    }

    fn warn_of_unspellable(&self, model: &Model) {
        let (mut characters, mut lines) = (BTreeSet::new(), Vec::new());
        for row in &self.rows {
            let lost = model.unspellable(&row.prompt).unwrap_or_default();
            lines.extend((!lost.is_empty()).then_some(row.line));
            characters.extend(lost);
        }
        let Some(first) = lines.first() else { return };
        let place = match &self.file {
            Some(_) => format!("{} of the prompts, first on line {first}", lines.len()),
            None => "the prompt".into(),
        };
        let characters = relume::list_characters(&characters);
        terminal::warn(format!("the vocabulary cannot spell {characters} in {place}, so the model reads <unk> there"));
    }

    /// Prints the result for the text with this index.
    pub fn print_json(&self, index: usize, result: &impl Serialize) -> io::Result<()> {
        terminal::json_line(&Numbered { line: self.file.as_ref().map(|_| self.rows[index].line), result })
    }
}
