//! What `inspect` says, and the way to `relume-report`.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use relume_models::AdapterReport;
use serde::Serialize;
use serde_json::{Map, Value};

use crate::vocabulary::Source;
use crate::{
    Actions, Checkpoint, GraphReport, Library, Optimizer, PolicyInterface, Statistics, TensorInfo, Wording, graph,
};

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
    /// The LoRA adapter that changes it.
    pub adapter: Option<AdapterReport>,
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
    /// For a policy, what must still be said before it drives a robot.
    pub robot_problem: Option<String>,
    /// What keeps it from running, as sentences.
    pub problems: Vec<String>,
}

fn lossily<S: serde::Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&path.display())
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
            Source::Bytes => Ok("UTF-8 bytes".into()),
            Source::Embedded => crate::Result::Ok(stored.path.display().to_string()),
        });
        Report {
            path: stored.path.clone(),
            format: stored.format.name(),
            variant: stored.variant.clone(),
            family,
            member: recognised.map(|model| model.title.clone()).unwrap_or_default(),
            tensors: stored.parameters().count(),
            parameters: stored.parameter_count(),
            runnable: problems.is_empty(),
            config: recognised.map_or_else(
                || self.interpreted().map(|graph| graph.config()).unwrap_or_default(),
                |model| model.config.clone(),
            ),
            assumptions: recognised.iter().flat_map(|model| &model.assumptions).map(|it| it.worded(wording)).collect(),
            graph: GraphReport::of(stored, recognised.is_none()),
            policy,
            adapter: AdapterReport::of(stored),
            step: stored.step,
            steps: stored.steps.clone(),
            optimizer: relume_report::optimizer(stored),
            tokenizer_problem: tokenizer.as_ref().and_then(|found| found.as_ref().err()).map(|it| it.worded(wording)),
            tokenizer: tokenizer.and_then(Result::ok),
            robot_problem: self.check_robot().err().map(|it| it.worded(wording)),
            problems: problems.iter().map(|problem| problem.worded(wording)).collect(),
        }
    }

    /// Every stored tensor, optimizer state included, in the container's order.
    pub fn tensors(&self) -> Vec<TensorInfo> {
        relume_report::tensors(&self.stored)
    }

    /// Reads and summarises one tensor. `None` if it has no data here, or no shape.
    pub fn statistics(&self, name: &str) -> crate::Result<Option<Statistics>> {
        Statistics::read(self.listed(name)?)
    }

    /// Reads every tensor, and writes a page with the architecture, a treemap, and each tensor's histogram.
    ///
    /// `progress` is given how many tensors are done and how many there are, and may break off. `force` replaces an
    /// earlier page.
    pub fn write_html(
        &self,
        out: &Path,
        force: bool,
        progress: impl FnMut(usize, usize) -> ControlFlow<()>,
    ) -> crate::Result<()> {
        relume_report::write_html(
            &self.stored,
            self.recognised.as_ref(),
            &serde_json::json!(self.report()),
            out,
            force,
            progress,
        )
    }
}

/// Draws the steps of an episode to an SVG file: a panel for each number of an action, with what was carried out
/// and what each chunk foresaw.
pub fn plot_actions(steps: &[Actions], path: &Path, force: bool) -> crate::Result<()> {
    let steps = steps.iter().map(|step| relume_report::Actions { next: &step.next, chunk: &step.chunk });
    relume_report::plot_actions(&steps.collect::<Vec<_>>(), path, force)
}
