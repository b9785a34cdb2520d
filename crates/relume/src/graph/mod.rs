//! ncnn graphs that are interpreted: one pass over any blobs, or a language model that carries its state.

mod bench;
mod findings;
mod inputs;
mod language;
mod passes;
mod pictures;
mod plain;
mod report;
mod shapes;

use std::sync::Arc;

pub use findings::{Class, Detection, Finding};
pub use inputs::{Channels, ForwardInputs};
pub use passes::Pass;
pub use plain::Graph;
use relume_compute::Cpu;
use relume_formats::ncnn;
use relume_graph::{Interpreter, Plan, Program};
use relume_models::LanguageModel;
use relume_tensor::Quantization;
pub use report::{Blob, GraphReport};
use serde_json::{Map, Value};

use self::language::Wiring;
use crate::{Checkpoint, Device, Error, ErrorKind, LoadOptions, Message, Result, command, message, setting};

/// The family of whatever is interpreted.
pub(crate) const FAMILY: &str = "graph";
const END_TOKENS: &str = "end_tokens";

impl Checkpoint {
    /// Whether it is a graph and no language model, and so loads as a [`Graph`], and not as a [`Model`](crate::Model).
    pub fn is_plain_graph(&self) -> bool {
        self.interpreted().is_some_and(|it| Wiring::of(it.graph).is_none())
    }

    /// Checks that every layer of a [plain graph](Self::is_plain_graph) can run.
    pub fn load_graph(&self, options: &LoadOptions) -> Result<Graph> {
        self.graph()?.interpreter()?;
        Graph::new(self.graph()?, options)
    }

    /// Its graph, unless it has none or that was lifted to a family.
    pub(crate) fn interpreted(&self) -> Option<Interpreted<'_>> {
        Interpreted::new(&self.stored, &self.options.overrides).filter(|_| self.recognised.is_none())
    }

    pub(crate) fn graph(&self) -> Result<Interpreted<'_>> {
        self.interpreted().ok_or_else(|| Error::input(self.about("it is not a graph that is interpreted")))
    }
}

/// A graph that runs layer by layer.
#[derive(Clone, Copy)]
pub(crate) struct Interpreted<'a> {
    stored: &'a relume_formats::Checkpoint,
    graph: &'a ncnn::Graph,
    overrides: &'a [(String, String)],
}

impl<'a> Interpreted<'a> {
    fn new(stored: &'a relume_formats::Checkpoint, overrides: &'a [(String, String)]) -> Option<Self> {
        Some(Self { stored, graph: stored.graph.as_ref()?, overrides })
    }

    /// What keeps it from running, beyond the faults of its files.
    pub fn problems(&self) -> Vec<Error> {
        let mut problems = match (Interpreter::new(self.stored), Wiring::of(self.graph)) {
            (Err(unsupported), _) => unsupported,
            (Ok(interpreter), Some(wiring)) => wiring.plan(&interpreter).err().into_iter().collect(),
            (Ok(_), None) => Vec::new(),
        };
        problems.extend(self.end_tokens().err());
        problems.into_iter().map(Error::from).collect()
    }

    /// A language model has one field, and any other graph none.
    pub fn config(&self) -> Map<String, Value> {
        let ids = self.end_tokens().ok().filter(|_| Wiring::of(self.graph).is_some());
        ids.map(|ids| (END_TOKENS.into(), ids.into())).into_iter().collect()
    }

    fn end_tokens(&self) -> std::result::Result<Vec<u32>, String> {
        self.overrides.iter().try_fold(vec![0], |_, (field, value)| {
            if field != END_TOKENS || Wiring::of(self.graph).is_none() {
                return Err(format!("an interpreted graph has no field {field} to set; edit its .param instead"));
            }
            let ids = value.trim_matches(['[', ']']).split_terminator(',').map(|id| id.trim().parse().ok());
            ids.collect::<Option<_>>().ok_or_else(|| format!("{END_TOKENS} must be ids and commas, and not {value:?}"))
        })
    }

    /// Fails with everything that is wrong at once, so that nobody mends a graph one layer at a time.
    fn interpreter(&self) -> Result<Interpreter<'a>> {
        let own = self.problems();
        let own = (!own.is_empty()).then(|| Error::at(&self.stored.path, Message::join(own, "; ")));
        match self.stored.problems.iter().cloned().chain(own).collect::<Vec<_>>() {
            problems if problems.is_empty() => Ok(Interpreter::new(self.stored).expect("it has no problems")),
            problems => Err(Error::file(Message::join(problems, "; and "))),
        }
    }

    /// The same for only the layers that lie between these blobs.
    fn part(&self, given: &[&str], wanted: &[&str]) -> Result<Interpreter<'a>> {
        self.end_tokens().map_err(|cause| self.misuse(cause))?;
        match (Interpreter::between(self.stored, given, wanted), self.stored.problems.first()) {
            (_, Some(problem)) => Err(Error::file(problem)),
            (Err(causes), _) => Err(self.misuse(Message::join(causes, "; "))),
            (Ok(interpreter), _) => Ok(interpreter),
        }
    }

    pub fn cpu(&self, options: &LoadOptions) -> Result<Arc<Cpu>> {
        if options.bf16 {
            return Err(self.misuse(message!(
                "it is an interpreted ncnn graph, which runs in f32; leave out {}",
                setting("bf16")
            )));
        }
        if options.device == Device::Cpu { options.cpu() } else { Err(self.needs_cpu()) }
    }

    pub fn needs_cpu(&self) -> Error {
        self.misuse("it is an interpreted ncnn graph, and those do not run on a GPU")
            .remedy(message!("use {}", setting("device").to("cpu")))
    }

    pub fn check_language_model(&self) -> Result<()> {
        self.interpreter()?;
        let cause = "it is a graph without token, logits and state blobs, so no language model";
        Wiring::of(self.graph)
            .map(drop)
            .ok_or_else(|| self.misuse(cause).remedy(message!("use {}", command("forward"))))
    }

    /// After [`Self::check_language_model`], which has planned it once already to find its faults.
    pub fn language_model(&self, cpu: Arc<Cpu>, to: Option<Quantization>) -> Result<Box<dyn LanguageModel>> {
        let interpreter = Interpreter::new(self.stored).expect("it has no problems");
        let wiring = Wiring::of(self.graph).expect("it was checked");
        let plan = wiring.plan(&interpreter).expect("it has no problems");
        let (shapes, end_tokens) = (plan.output_shapes(), self.end_tokens().expect("it has no problems"));
        Ok(Box::new(wiring.bind(compile(plan, cpu, to)?, &shapes, end_tokens)))
    }

    fn misuse(&self, cause: impl Into<Error>) -> Error {
        Error::input(Error::at(&self.stored.path, cause))
    }
}

fn compile(plan: Plan, cpu: Arc<Cpu>, quantize: Option<Quantization>) -> Result<Program> {
    plan.compile(cpu, quantize)
        .map_err(|error| if error.kind() == ErrorKind::Compute { out_of_memory(error) } else { error })
}

fn out_of_memory(error: impl Into<Error>) -> Error {
    error.into().remedy("give the graph a smaller input")
}
