//! ncnn graphs that are interpreted: one pass over any blobs, or a language model that carries its state.

mod bench;
mod inputs;
mod language;
mod plain;
mod report;

use std::sync::Arc;

pub use inputs::{Channels, ForwardInputs};
pub use plain::Graph;
use relume_compute::Cpu;
use relume_formats::ncnn;
use relume_graph::{Interpreter, Plan, Program};
use relume_models::LanguageModel;
use relume_tensor::Quantization;
pub use report::{Blob, GraphReport};
use serde_json::{Map, Value};

use self::language::Wiring;
use crate::{Checkpoint, Error, ErrorKind, Result};

/// The family of whatever is interpreted.
pub(crate) const FAMILY: &str = "graph";
const END_TOKENS: &str = "end_tokens";

impl Checkpoint {
    /// Whether it is a graph and no language model, and so loads as a [`Graph`], and not as a [`Model`](crate::Model).
    pub fn is_plain_graph(&self) -> bool {
        self.interpreted().is_some_and(|graph| Wiring::of(graph).is_none())
    }

    /// Its graph, unless it has none or that was lifted to a family.
    pub(crate) fn interpreted(&self) -> Option<&ncnn::Graph> {
        self.stored.graph.as_ref().filter(|_| self.recognised.is_none())
    }

    /// What keeps an interpreted graph from running, beyond the faults of its files.
    pub(crate) fn graph_problems(&self) -> Vec<Error> {
        let Some(graph) = self.interpreted() else { return Vec::new() };
        let mut problems = match (Interpreter::new(&self.stored), Wiring::of(graph)) {
            (Err(unsupported), _) => unsupported,
            (Ok(interpreter), Some(wiring)) => wiring.plan(graph, &interpreter).err().into_iter().collect(),
            (Ok(_), None) => Vec::new(),
        };
        problems.extend(self.end_tokens().err());
        problems.into_iter().map(Error::from).collect()
    }

    /// The one field of an interpreted language model's config.
    pub(crate) fn graph_config(&self) -> Map<String, Value> {
        let ids = self.end_tokens().ok().filter(|_| self.interpreted().is_some() && !self.is_plain_graph());
        ids.map(|ids| (END_TOKENS.into(), ids.into())).into_iter().collect()
    }

    fn end_tokens(&self) -> std::result::Result<Vec<u32>, String> {
        self.options.overrides.iter().try_fold(vec![0], |_, (field, value)| {
            if field != END_TOKENS || self.is_plain_graph() {
                return Err(format!("an interpreted graph has no field {field} to set; edit its .param instead"));
            }
            let ids = value.trim_matches(['[', ']']).split_terminator(',').map(|id| id.trim().parse().ok());
            ids.collect::<Option<_>>().ok_or_else(|| format!("{END_TOKENS} must be ids and commas, and not {value:?}"))
        })
    }

    /// Fails with everything that is wrong at once, so that nobody mends a graph one layer at a time.
    fn interpreter(&self) -> Result<(&ncnn::Graph, Interpreter<'_>)> {
        let Some(graph) = self.interpreted() else {
            return Err(Error::input(self.about("it is not a graph that is interpreted")));
        };
        let own = self.graph_problems();
        let own = (!own.is_empty()).then(|| self.about(crate::Message::join(own, "; ")));
        match self.stored.problems.iter().cloned().chain(own).collect::<Vec<_>>() {
            problems if problems.is_empty() => Ok((graph, Interpreter::new(&self.stored).expect("it has no problems"))),
            problems => Err(Error::file(crate::Message::join(problems, "; and "))),
        }
    }

    /// Fails unless an interpreted graph can be loaded as a language model.
    pub(crate) fn check_language_graph(&self) -> Result<()> {
        self.interpreter()?;
        let remedy = "it is a graph without token, logits and state blobs, so no language model; use `relume forward`";
        if self.is_plain_graph() { Err(Error::input(self.about(remedy))) } else { Ok(()) }
    }

    /// After [`Self::check_language_graph`], which has planned it once already to find its faults.
    pub(crate) fn load_language_graph(
        &self,
        cpu: Arc<Cpu>,
        to: Option<Quantization>,
    ) -> Result<Box<dyn LanguageModel>> {
        let graph = self.interpreted().expect("it was checked");
        let interpreter = Interpreter::new(&self.stored).expect("it has no problems");
        let wiring = Wiring::of(graph).expect("it was checked");
        let plan = wiring.plan(graph, &interpreter).expect("it has no problems");
        let shapes = plan.output_shapes();
        let end_tokens = self.end_tokens().expect("it has no problems");
        Ok(Box::new(wiring.bind(compile(plan, cpu, to)?, &shapes, end_tokens)))
    }
}

fn compile(plan: Plan, cpu: Arc<Cpu>, quantize: Option<Quantization>) -> Result<Program> {
    plan.compile(cpu, quantize)
        .map_err(|error| if error.kind() == ErrorKind::Compute { out_of_memory(error) } else { error })
}

fn out_of_memory(error: impl Into<Error>) -> Error {
    error.into().remedy("give the graph a smaller input")
}
