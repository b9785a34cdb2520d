mod dataset;
mod fold;
mod page;

use std::path::PathBuf;

use anyhow::{Result, bail};
use relume::{Checkpoint, Dataset, Keys, Manifest, Report, Statistics, TensorInfo};
use serde::Serialize;

use crate::arguments::{DatasetKeys, Source, UsageError};
use crate::terminal;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    source: Source,
    /// List every tensor, optimizer state included
    #[arg(long)]
    tensors: bool,
    /// Read the weights, and report tensors that hold NaN or infinity or are all zero
    #[arg(long)]
    stats: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Write a page with the architecture, a treemap and each tensor's histogram, which works offline
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Replace an earlier page
    #[arg(long, requires = "html")]
    force: bool,
    /// Print a framework's list of the tensors
    #[arg(long, conflicts_with_all = ["tensors", "stats", "json", "html"])]
    format: Option<Listing>,
    #[command(flatten)]
    keys: DatasetKeys,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Listing {
    /// T5X's model-info.txt
    ModelInfo,
    /// IPEX-LLM's load_keys.json
    LoadKeys,
}

/// A tensor, with its statistics if they were asked for and it has data.
#[derive(Serialize)]
struct Entry {
    #[serde(flatten)]
    info: TensorInfo,
    #[serde(skip_serializing_if = "Option::is_none")]
    stats: Option<Statistics>,
}

#[derive(Serialize)]
struct Inspection {
    #[serde(flatten)]
    report: Report,
    /// What `--stats` found.
    #[serde(skip_serializing_if = "Option::is_none")]
    findings: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tensor_list: Vec<Entry>,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let checkpoint = match self.source.open() {
            // A model's folder may hold its training data too.
            Err(_) if relume::is_dataset(&self.source.model) => return self.describe_dataset(),
            opened => opened?,
        };
        if self.keys.keys()? != Keys::default() {
            bail!(UsageError(format!("{} is a checkpoint, and has no dataset's keys", self.source.model.display())));
        }
        if let Some(listing) = self.format {
            let manifest = if listing == Listing::ModelInfo { Manifest::ModelInfo } else { Manifest::LoadKeys };
            return Ok(terminal::text(&checkpoint.manifest(manifest)?)?);
        }
        if let Some(page) = &self.html {
            checkpoint.write_html(page, self.force, terminal::interruptible("tensors"))?;
            terminal::wrote(page, "the page");
        }
        let tensor_list = checkpoint.tensors().into_iter().map(|info| Entry { info, stats: None }).collect();
        let mut inspection =
            Inspection { report: checkpoint.report_in(&crate::wording::Flags), findings: None, tensor_list };
        if self.stats {
            checkpoint.download()?;
            inspection.read_values(&checkpoint);
        }
        if !self.json {
            return Ok(page::lines(&inspection, self.tensors).iter().try_for_each(|line| terminal::line(line))?);
        }
        if !self.tensors {
            inspection.tensor_list.clear();
        }
        Ok(terminal::json_line(&inspection)?)
    }

    fn describe_dataset(&self) -> Result<()> {
        if self.tensors || self.stats || self.html.is_some() || self.format.is_some() {
            let cause =
                "--tensors, --stats, --html and --format are for checkpoints; --json has a dataset's statistics";
            bail!(UsageError(cause.into()));
        }
        let report = Dataset::open(&self.source.model)?.report_in(&self.keys.keys()?, &crate::wording::Flags)?;
        if self.json {
            return Ok(terminal::json_line(&report)?);
        }
        Ok(dataset::lines(&report).iter().try_for_each(|line| terminal::line(line))?)
    }
}

impl Inspection {
    fn read_values(&mut self, checkpoint: &Checkpoint) {
        let (bar, findings) = (terminal::progress(self.tensor_list.len(), "tensors"), self.findings.insert(Vec::new()));
        for Entry { info, stats } in bar.wrap_iter(self.tensor_list.iter_mut()) {
            match checkpoint.statistics(&info.name) {
                Ok(read) => *stats = read,
                Err(error) => {
                    findings.push(format!("{} cannot be read: {}", info.name, error.worded(&crate::wording::Flags)));
                    self.report.runnable &= info.is_state;
                }
            }
            let Some(Statistics { nan, infinite, all_zero, .. }) = *stats else { continue };
            findings.extend((nan > 0).then(|| format!("{} has {nan} NaN", info.name)));
            findings.extend((infinite > 0).then(|| format!("{} has {infinite} infinite", info.name)));
            // Optimizers start from zeros, and keep zeros in the slots that they do not use.
            findings.extend((all_zero && !info.is_state).then(|| format!("{} is all zero", info.name)));
        }
    }
}
