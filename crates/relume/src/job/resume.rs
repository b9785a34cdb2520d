//! Whether the progress beside an output is this job's. Rows of two different jobs must never meet in one file.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use relume_data::Journal;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Job, Work};
use crate::{Candidates, Continuation, Error, Model, Pooling, Result, message, setting};

/// Another processor's kernels may round differently, and a job may move to one.
const TOLERANCE: f64 = 1e-5;

#[derive(Serialize, Deserialize)]
struct Identity {
    rows: u64,
    options: u64,
    /// What the model makes of fixed ids, which shows its weights, adapter and precision wherever they came from.
    probes: Vec<f64>,
}

/// `answers.csv.progress`, and for a second model `answers.csv.2.progress`.
fn path_beside(output: &Path, number: usize) -> PathBuf {
    output.with_added_extension(if number == 0 { "progress".into() } else { format!("{}.progress", number + 1) })
}

impl Job {
    /// The progress of the model with this number, which is empty unless the job was begun before.
    pub(super) fn journal(&self, output: &Path, number: usize, model: &Model, rows: &[Candidates]) -> Result<Journal> {
        let path = path_beside(output, number);
        let (mut journal, own) = (Journal::open(&path)?, self.identity(model, rows)?);
        let is_close = |(a, b): (&f64, &f64)| (a - b).abs() <= TOLERANCE * a.abs().max(b.abs());
        let difference = match Identity::deserialize(journal.job()) {
            Ok(saved) if saved.rows != own.rows || journal.rows() > rows.len() => "other prompts",
            Ok(saved) if saved.options != own.options => "other options, or by another version",
            Ok(saved) if saved.probes.iter().zip(&own.probes).all(is_close) => return Ok(journal),
            _ => "another model",
        };
        if journal.rows() > 0 && !self.options.force {
            let cause = format!("it has {} rows of a job that was begun with {difference}", journal.rows());
            let remedy = message!("repeat that job to finish it, or start again with {}", setting("force"));
            return Err(Error::input(Error::at(path, cause)).remedy(remedy));
        }
        journal.restart(json!(own)).map(|()| journal)
    }

    fn identity(&self, model: &Model, rows: &[Candidates]) -> Result<Identity> {
        let options = format!("{:?}", (&self.work, model.generator().config.ok(), model.context()));
        let (vocabulary, length) = (model.facts().vocabulary as u32, (model.context() as u32 / 2).clamp(1, 4));
        let ids = |start: u32| Vec::from_iter((start..start + length).map(|at| at * 7919 % vocabulary));
        let probes: Vec<f64> = if let Work::Embed { .. } = self.work {
            let vector = model.embed(&[&ids(1)], Pooling::Mean)?.concat();
            vector.chunks(vector.len().div_ceil(4)).map(|part| part.iter().map(|x| f64::from(x.abs())).sum()).collect()
        } else {
            let probes = [1, 9, 17, 25].map(|start| Continuation { prompt: ids(start), target: ids(start + 4) });
            model.score(&probes)?.iter().map(|score| score.log_likelihood).collect()
        };
        // JSON has only finite numbers.
        let probes = probes.into_iter().map(|probe| if probe.is_finite() { probe } else { 0.0 }).collect();
        Ok(Identity { rows: hash(rows), options: hash((options, env!("CARGO_PKG_VERSION"))), probes })
    }
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
