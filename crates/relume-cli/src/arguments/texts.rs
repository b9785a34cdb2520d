//! Prompts from the command line, a pipe or a file.

use std::io::{IsTerminal, read_to_string, stdin};
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use clap::Args;
use relume::Columns;

use super::UsageError;

/// One text, or a file of them.
#[derive(Args)]
pub struct Texts {
    /// The text [default: standard input, if that is not a terminal]
    prompt: Option<String>,
    /// A file of prompts: text with one a line, JSON Lines, CSV or TSV; - is standard input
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
    /// Line, prompt and target.
    rows: Vec<(usize, String, Option<String>)>,
}

impl Texts {
    pub fn read(&self) -> Result<Inputs> {
        let rows = match (&self.input, &self.prompt) {
            (Some(file), _) => {
                let mut columns = Columns::default();
                (columns.prompt, columns.target) = (self.column.clone(), self.target_column.clone());
                relume::read_records(file, &columns)?
                    .into_iter()
                    .map(|row| (row.line, row.prompt, row.target))
                    .collect()
            }
            (None, Some(prompt)) => vec![(1, prompt.clone(), None)],
            (None, None) => {
                let piped = if stdin().is_terminal() {
                    String::new()
                } else {
                    read_to_string(stdin()).context("standard input")?
                };
                if piped.is_empty() {
                    bail!(UsageError(
                        "there is no prompt; give one after the model, or a file of them with --input".into()
                    ));
                }
                // The line end that `echo` adds is not part of the prompt, but an empty last line is meant.
                let line = piped.strip_suffix('\n').map_or(&*piped, |line| line.strip_suffix('\r').unwrap_or(line));
                let line = if line.ends_with('\n') { &piped } else { line };
                vec![(1, line.trim_start_matches('\u{feff}').into(), None)]
            }
        };
        Ok(Inputs { file: self.input.clone(), rows })
    }
}

impl Inputs {
    /// Prepares every text before any runs, so that a bad row costs no time. `prepare` gets a prompt and its target.
    pub fn prepare<T>(&self, prepare: impl Fn(&str, Option<&str>) -> relume::Result<T>) -> Result<Vec<T>> {
        let row = |(line, prompt, target): &(usize, String, Option<String>)| match &self.file {
            Some(file) => {
                prepare(prompt, target.as_deref()).with_context(|| format!("{}, line {line}", file.display()))
            }
            None => Ok(prepare(prompt, None)?),
        };
        self.rows.iter().map(row).collect()
    }
}
