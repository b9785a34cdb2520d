//! What `inspect` says.

use std::path::PathBuf;

use relume_formats::StoredTensor;
use serde::Serialize;
use serde_json::{Map, Value};

use crate::vocabulary::Source;
use crate::{Checkpoint, GraphReport, Library, PolicyInterface, Wording, graph};

/// What a checkpoint is, and whether it can run.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The file or folder that holds the tensors.
    #[serde(serialize_with = "lossily")]
    pub path: PathBuf,
    /// The container.
    pub format: &'static str,
    /// A few words on the container's variant, or none.
    pub variant: String,
    /// The family of models, if it is a known one.
    pub family: Option<&'static str>,
    /// A few words on the member of that family, or none.
    pub member: String,
    /// How many tensors there are, without optimizer state.
    pub tensors: usize,
    /// How many elements they have, if their shapes are known.
    pub parameters: Option<u64>,
    /// Whether it can be loaded and run on ids.
    pub runnable: bool,
    /// Every field that can be overridden. What is unknown is null.
    pub config: Map<String, Value>,
    /// The fields that had to be guessed, as sentences.
    pub assumptions: Vec<String>,
    /// Its graph, where the container is one.
    pub graph: Option<GraphReport>,
    /// What it takes and gives, if it is a robot policy.
    pub policy: Option<PolicyInterface>,
    /// The training step of these weights.
    pub step: Option<u64>,
    /// Every finished step of the run.
    pub steps: Vec<u64>,
    /// The optimizer's state, if any is listed.
    pub optimizer: Option<Optimizer>,
    /// The file that the vocabulary is in, if there is one.
    pub tokenizer: Option<String>,
    /// If there is none, how to get one.
    pub tokenizer_problem: Option<String>,
    /// What keeps it from running, as sentences.
    pub problems: Vec<String>,
}

/// An optimizer's state.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Optimizer {
    /// Its name, if the layout of its state tells it.
    pub name: Option<&'static str>,
    /// How many tensors it has.
    pub tensors: usize,
    /// How many of them are listed without their data.
    pub absent: usize,
    /// How many elements they have, if their shapes are known.
    pub elements: Option<u64>,
}

/// One stored tensor.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TensorInfo {
    /// Its own name, with tree paths joined by `/`.
    pub name: String,
    /// The type of its elements, if known.
    pub dtype: Option<String>,
    /// Its logical shape, if known.
    pub shape: Option<Vec<usize>>,
    /// Its size without compression, if known.
    pub bytes: Option<usize>,
    /// Whether it is optimizer state.
    pub is_state: bool,
    /// The shape of the pieces that it is stored in.
    pub chunks: Option<Vec<usize>>,
    /// The mesh axis that each of its axes was partitioned over.
    pub partition: Option<Vec<Option<String>>>,
}

fn lossily<S: serde::Serializer>(path: &std::path::Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&path.display())
}

fn elements<'a>(mut tensors: impl Iterator<Item = &'a StoredTensor>) -> Option<u64> {
    tensors.try_fold(0u64, |sum, tensor| sum.checked_add(relume_tensor::element_count(tensor.shape.as_ref()?)? as u64))
}

impl Checkpoint {
    /// Describes it, broken or not, without reading its weights.
    pub fn report(&self) -> Report {
        self.report_in(&Library)
    }

    /// The same, with settings and paths spelled as a front spells them.
    pub fn report_in(&self, wording: &dyn Wording) -> Report {
        let (stored, recognised) = (&self.stored, self.recognised.as_ref());
        let problems = [stored.missing_data(), self.problems()].concat();
        let family = recognised.map(|model| model.info.name).or(self.interpreted().map(|_| graph::FAMILY));
        let policy = self.policy_interface();
        let reads_text = !self.is_plain_graph() && policy.as_ref().is_none_or(|it| it.instruction_tokens.is_some());
        let tokenizer = family.filter(|_| reads_text).map(|_| self.find_tokenizer(false)).map(|found| match found? {
            Source::File(path) => Ok(path.display().to_string()),
            Source::Embedded => crate::Result::Ok(stored.path.display().to_string()),
        });
        Report {
            path: stored.path.clone(),
            format: stored.format.name(),
            variant: stored.variant.clone(),
            family,
            member: recognised.map(|model| model.title.clone()).unwrap_or_default(),
            tensors: stored.parameters().count(),
            parameters: self.parameter_count(),
            runnable: problems.is_empty(),
            config: recognised.map_or_else(|| self.graph_config(), |model| model.config.clone()),
            assumptions: recognised.iter().flat_map(|model| &model.assumptions).map(|it| it.worded(wording)).collect(),
            graph: self.graph_report(),
            policy,
            step: stored.step,
            steps: stored.steps.clone(),
            optimizer: self.optimizer(),
            tokenizer_problem: tokenizer.as_ref().and_then(|found| found.as_ref().err()).map(|it| it.worded(wording)),
            tokenizer: tokenizer.and_then(Result::ok),
            problems: problems.iter().map(|problem| problem.worded(wording)).collect(),
        }
    }

    /// Every stored tensor, optimizer state included, in the container's order.
    pub fn tensors(&self) -> Vec<TensorInfo> {
        let describe = |tensor: &StoredTensor| TensorInfo {
            name: tensor.name.clone(),
            dtype: tensor.dtype.map(|dtype| dtype.to_string()),
            shape: tensor.shape.clone(),
            bytes: tensor.byte_count(),
            is_state: tensor.is_state,
            chunks: tensor.chunks.clone(),
            partition: tensor.partition.clone(),
        };
        self.stored.tensors.iter().map(describe).collect()
    }

    pub(crate) fn parameter_count(&self) -> Option<u64> {
        elements(self.stored.parameters())
    }

    fn optimizer(&self) -> Option<Optimizer> {
        let state = self.stored.tensors.iter().filter(|tensor| tensor.is_state && !tensor.name.ends_with("/step"));
        let has = |slot: &str| state.clone().any(|tensor| tensor.name.split('/').any(|part| part == slot));
        let kinds = [("v_row", "Adafactor"), ("grad_sq_ema", "Adam"), ("nu", "Adam")];
        state.clone().next().map(|_| Optimizer {
            name: kinds.into_iter().find(|(slot, _)| has(slot)).map(|(_, name)| name),
            tensors: state.clone().count(),
            absent: state.clone().filter(|tensor| !tensor.has_data()).count(),
            elements: elements(state.clone()),
        })
    }
}
