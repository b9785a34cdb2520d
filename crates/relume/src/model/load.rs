//! From a checkpoint to a model, with what the user should know of the result.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::thread;

use relume_compute::{Cpu, CpuOptions};
use relume_formats::OwnFiles;
use relume_generate::{GenerationConfig, StatedRules};
use relume_models::{Cancellation, Facts, Kind, Network};

use super::Model;
use crate::vocabulary::size_warning;
use crate::{Checkpoint, Device, Error, Event, Quantize, Result, command, message, setting};

/// How much the caller needs a tokenizer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum TokenizerUse {
    /// Loading fails without one, before any weight is read.
    Required,
    /// Without one, the model works on ids alone.
    #[default]
    IfPresent,
    /// None is loaded.
    Never,
}

/// How a model is to run.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct LoadOptions {
    /// By default, the processor.
    pub device: Device,
    /// By default, the physical cores that this process may use.
    pub threads: Option<NonZeroUsize>,
    /// By default, weights keep their stored precision.
    pub quantize: Option<Quantize>,
    /// Keeps activations in f32 even where weights are quantised. Much slower there.
    pub exact: bool,
    /// Rounds float matrices, and the activations that they multiply, to bf16. Sums stay in f32.
    pub bf16: bool,
    /// How much a tokenizer is needed.
    pub tokenizer: TokenizerUse,
    /// Leaves the embedding in its mapped file, which starts sooner. The file must then not change while the model
    /// lives: that would change its answers, or end the process. By default a loaded model needs none of its files.
    pub keep_mapped: bool,
}

impl LoadOptions {
    pub(crate) fn cpu(&self) -> Result<Arc<Cpu>> {
        let isa = std::env::var("RELUME_ISA").ok().filter(|name| !name.is_empty());
        let isa =
            isa.map(|name| name.parse()).transpose().map_err(|error| Error::input(format!("RELUME_ISA: {error}")))?;
        if self.exact && self.bf16 {
            return Err(Error::input(message!(
                "{} keeps activations in f32, and {} rounds them; choose one",
                setting("exact"),
                setting("bf16")
            )));
        }
        Cpu::new(CpuOptions { threads: self.threads, isa, exact: self.exact, bf16: self.bf16 })
            .map(Arc::new)
            .map_err(Error::from)
    }
}

/// Below this, four bits cost a model much of its quality.
const SMALL_MODEL: u64 = 1_000_000_000;

impl Checkpoint {
    /// Reads and packs the weights. `RELUME_ISA` in the environment caps the instruction set.
    pub fn load(&self, options: &LoadOptions) -> Result<Model> {
        self.load_beside(None, options)
    }

    /// Two models that take turns share their threads, or those of one would spin while the other works.
    pub(crate) fn load_beside(&self, other: Option<&Model>, options: &LoadOptions) -> Result<Model> {
        if let Some(graph) = self.interpreted() {
            graph.check_language_model()?;
        } else if let Some(problem) = self.problems().first() {
            return Err(problem.clone());
        }
        if self.policy_facts().is_some() {
            return Err(Error::input(self.about("it is a robot policy, which gives actions and not text"))
                .remedy(message!("use {}", command("act"))));
        }
        let is_required = options.tokenizer == TokenizerUse::Required || self.options.tokenizer.is_some();
        let source = match options.tokenizer {
            TokenizerUse::Never => Err(Error::input("this model was loaded without its tokenizer")),
            _ if is_required => Ok(self.find_tokenizer(true)?),
            _ => self.find_tokenizer(false),
        };

        let engine = other.map_or_else(|| self.engine(options), |other| Ok(other.engine.clone()))?;
        let (network, tokenizer) = thread::scope(|scope| {
            let tokenizer = source.as_ref().map(|source| scope.spawn(|| self.read_tokenizer(source)));
            let network = self.load_network(&engine, options);
            (network, tokenizer.map(|thread| thread.join().expect("the tokenizer's reader does not panic")))
        });
        let Network::Language(network) = network? else { unreachable!("a policy was refused") };
        let tokenizer = match tokenizer {
            Ok(Err(error)) if is_required => return Err(error),
            Ok(read) => read.inspect_err(|error| self.options.note(format!("there will be no text: {error}"))),
            Err(absent) => Err(absent.clone()),
        };
        let generation_config =
            GenerationConfig::new(&StatedRules::new(&self.stored.settings), network.facts().vocabulary);
        let generation_config = generation_config.map(Arc::new).map_err(|cause| self.about(cause));
        let (network, tokenizer) = (network.into(), tokenizer.map(Arc::new));
        let model = Model {
            network,
            tokenizer,
            generation_config,
            cancellation: Cancellation::default(),
            constraint_vocabulary: Arc::default(),
            speculation: None,
            engine,
            files: Arc::new(OwnFiles::of(&self.stored)),
        };
        self.warnings(&model, options).iter().for_each(|note| self.options.tell(Event::Note(note)));
        Ok(model)
    }

    fn warnings(&self, model: &Model, &LoadOptions { quantize, bf16, .. }: &LoadOptions) -> Vec<Error> {
        let Facts { kind, vocabulary, float_matrices, .. } = *model.network.facts();
        let mut warnings: Vec<_> = self.assumption_notes().collect();
        warnings.extend(relume_train::quantized_base_note(&self.stored, quantize));
        let blocks = self.stored.parameters().filter_map(|tensor| Some(tensor.dtype?.unit())).filter(|unit| unit.0 > 1);
        let fewest_bits = blocks.map(|(weights, bytes)| 8 * bytes / weights).min();
        if quantize.is_some() && fewest_bits.is_some() {
            warnings.push(Error::note(message!(
                "the model is quantised already, so {} changes only matrices that have more bits",
                setting("quantize")
            )));
        }
        if bf16 && (quantize.is_some() || fewest_bits.is_some()) {
            warnings
                .push(Error::note(message!("{} changes only the matrices that are not quantised", setting("bf16"))));
        }
        if quantize == Some(Quantize::Q4)
            && fewest_bits.is_none_or(|bits| bits > 4)
            && self.stored.parameter_count().is_some_and(|count| count < SMALL_MODEL)
        {
            let harm =
                if kind == Kind::Decoder { "makes a model this small much worse" } else { "ruins a T5 this small" };
            warnings.push(Error::warning(message!(
                "{} {harm}; q8 stays close to the original",
                setting("quantize").to("q4")
            )));
        }
        if quantize.is_some() && float_matrices > 0 {
            warnings.push(Error::note(format!(
                "{float_matrices} matrices stay in floats, as 32 does not divide their rows"
            )));
        }
        warnings.extend(model.tokenizer().ok().and_then(|tokenizer| size_warning(tokenizer, vocabulary)));
        warnings
    }
}
