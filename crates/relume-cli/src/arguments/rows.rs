//! How a file of rows is read, and where its results go.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::{Args, ValueEnum};
use relume::{Framing, JobOptions, Model};

use crate::{interrupt, terminal};

#[derive(Args)]
pub struct RowFlags {
    /// The column or key that holds the prompts
    #[arg(long, value_name = "NAME", help_heading = "Rows")]
    column: Option<String>,
    /// Build each prompt from columns, as in "Classify: {Message}"
    #[arg(long, value_name = "TEXT", conflicts_with = "column", allow_hyphen_values = true, help_heading = "Rows")]
    template: Option<String>,
    /// The column or key that holds the targets of `score` and `eval`
    #[arg(long, value_name = "NAME", help_heading = "Rows")]
    target_column: Option<String>,
    /// Write the rows with their results, as .csv, .tsv, .jsonl, .json or .parquet; the same command resumes
    #[arg(long, value_name = "FILE", help_heading = "Rows")]
    pub output: Option<PathBuf>,
    /// What becomes of rows that cannot be used [default: stop]
    #[arg(long, value_name = "MODE", help_heading = "Rows")]
    bad_rows: Option<BadRows>,
}

#[derive(Clone, Copy, ValueEnum)]
enum BadRows {
    Stop,
    Skip,
    Cut,
}

impl RowFlags {
    pub fn options(&self, chat: Option<Framing>, batch: NonZeroUsize, force: bool) -> JobOptions {
        let mut options = JobOptions::default();
        options.columns.prompt.clone_from(&self.column);
        options.columns.template.clone_from(&self.template);
        options.columns.target.clone_from(&self.target_column);
        options.chat = chat;
        options.output.clone_from(&self.output);
        options.bad_rows = match self.bad_rows {
            None | Some(BadRows::Stop) => relume::BadRows::Stop,
            Some(BadRows::Skip) => relume::BadRows::Skip,
            Some(BadRows::Cut) => relume::BadRows::Cut,
        };
        (options.batch, options.force, options.observer) = (batch, force, Some(terminal::observer()));
        options
    }

    /// With an output, a signal stops the work in good order, so that the user learns how to go on.
    pub fn stoppable(&self, model: &Model) -> Model {
        if self.output.is_none() {
            return model.clone();
        }
        interrupt::catch();
        model.interruptible(interrupt::is_requested)
    }

    /// Says how many rows were not taken as they are, and what was written.
    pub fn conclude(&self, rows: usize, skipped: &[usize], cut: &[usize], columns: &[String]) {
        for (lines, fate) in [(skipped, "skipped"), (cut, "cut")].into_iter().filter(|(lines, _)| !lines.is_empty()) {
            terminal::note(format!("{fate} {} of the {rows} rows", lines.len()));
        }
        if let Some(path) = &self.output {
            let plural = if rows == 1 { "" } else { "s" };
            terminal::wrote(path, &format!("{rows} row{plural} with the new columns ({})", columns.join(", ")));
        }
    }
}

/// Labels with commas between them. `\,` is a comma within one.
#[derive(Clone)]
pub struct Labels(pub Vec<String>);

impl From<&str> for Labels {
    fn from(list: &str) -> Self {
        // No argument can hold a NUL.
        Self(list.replace("\\,", "\0").split(',').map(|label| label.trim().replace('\0', ",")).collect())
    }
}
