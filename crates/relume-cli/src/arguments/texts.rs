//! Prompts from the command line, a pipe or a file.

use std::io::{self, IsTerminal, stdin};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use clap::Args;
use relume::{Answer, Framing, Job, JobSummary, Model, RowResult, Work};
use serde::Serialize;
use serde_json::json;

use super::{RowFlags, UsageError};
use crate::commands::until_failure;
use crate::terminal;
use crate::wording::Flags;

/// One text, or a file of them.
#[derive(Args)]
#[command(mut_group("RowFlags", |flags| flags.requires("input")))]
pub struct Texts {
    /// The text [default: standard input, if that is not a terminal]
    #[arg(conflicts_with = "RowFlags")]
    prompt: Option<String>,
    /// A file of prompts: text with one a line, JSON Lines, CSV, TSV or Parquet; - is standard input
    #[arg(long, value_name = "FILE", conflicts_with = "prompt", help_heading = "Rows")]
    pub input: Option<PathBuf>,
    #[command(flatten)]
    rows: RowFlags,
    /// Replace an existing output
    #[arg(long, requires = "output", help_heading = "Rows")]
    force: bool,
    /// How many rows run together
    #[arg(long, value_name = "B", default_value = "16", help_heading = "Rows")]
    batch: NonZeroUsize,
}

/// A result, with the line of `--input` that it answers.
#[derive(Serialize)]
struct Numbered<'a> {
    line: usize,
    #[serde(flatten)]
    answer: &'a Answer,
}

impl Texts {
    /// The one text, where there is no file.
    pub fn prompt(&self) -> Result<String> {
        self.prompt.clone().map_or_else(piped_prompt, Ok)
    }

    /// Reads the file, if there is one.
    pub fn job(&self, work: Work, chat: Option<Framing>) -> Result<Option<Job>> {
        let options = self.rows.options(chat, self.batch, self.force);
        Ok(self.input.as_ref().map(|input| Job::open(input, work, &options)).transpose()?)
    }

    /// Prints each result as JSON, or else with `print` unless there is an output. `watch` sees them all.
    pub fn run(
        &self,
        job: &Job,
        model: &Model,
        json: bool,
        print: impl Fn(&Answer) -> io::Result<()>,
        mut watch: impl FnMut(&Answer),
    ) -> Result<JobSummary> {
        let show = |RowResult { line, answer, .. }: RowResult<'_>| match (answer, json) {
            (Ok(answer), true) => terminal::json_line(&Numbered { line, answer }),
            (Err(fault), true) => {
                terminal::json_line(&json!({"line": line, "error": fault.explanation().worded(&Flags)}))
            }
            (Ok(answer), false) => print(answer),
            // Answer N stays on line N.
            (Err(_), false) => terminal::line(""),
        };
        let (mut bar, mut written) = (None, Ok(()));
        let summary = job.run(&self.rows.stoppable(model), |row| {
            let shown =
                bar.get_or_insert_with(|| terminal::progress(job.rows(), "rows").with_position(row.index as u64));
            shown.inc(1);
            row.answer.into_iter().for_each(&mut watch);
            let outcome = if json || self.rows.output.is_none() { shown.suspend(|| show(row)) } else { Ok(()) };
            bar.take_if(|_| row.index + 1 == job.rows());
            until_failure(&mut written, outcome)
        });
        // A reader that has left ends a job quietly, unless that leaves an output unwritten.
        if self.rows.output.is_none() {
            written?;
        }
        let summary = summary?;
        self.rows.conclude(summary.rows, &summary.skipped, &summary.cut, &summary.columns);
        Ok(summary)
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

/// For the one text. A job does the same for its rows.
pub fn warn_of_unspellable(model: &Model, prompt: &str) {
    let lost = model.unspellable(prompt).unwrap_or_default();
    if !lost.is_empty() {
        let characters = relume::list_characters(&lost);
        terminal::warn(format!(
            "the vocabulary cannot spell {characters} in the prompt, so the model reads <unk> there"
        ));
    }
}
