//! Loading, and what every use of a loaded model needs: text to ids, and checks on those ids.

use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::thread;

use relume_compute::{Cpu, CpuOptions};
use relume_generate::{GenerationConfig, Generator, LazyVocabulary, Speculation, StatedRules, check_id, check_ids};
use relume_models::{Cancellation, Facts, Kind, LanguageModel, Network, Session};
use relume_text::Tokenizer;

use crate::engine::Engine;
use crate::vocabulary::size_warning;
use crate::{Checkpoint, Device, Error, ErrorKind, Event, Quantize, Result, message, setting};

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

/// A loaded model. Clones and threads share its weights; their operations take turns on its pool.
#[derive(Clone)]
pub struct Model {
    pub(crate) network: Arc<dyn LanguageModel>,
    /// Or why there is none.
    tokenizer: Result<Arc<Tokenizer>>,
    cancellation: Cancellation,
    /// Or why it cannot be obeyed, which keeps a model from generating but not from scoring or embedding.
    generation_config: Result<Arc<GenerationConfig>>,
    constraint_vocabulary: Arc<LazyVocabulary>,
    pub(crate) speculation: Option<Speculation>,
    pub(crate) engine: Engine,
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
            return Err(Error::input(
                self.about("it is a robot policy, which gives actions and not text; use `relume act`"),
            ));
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
        };
        self.warnings(&model, options).iter().for_each(|note| self.options.tell(Event::Note(note)));
        Ok(model)
    }

    fn warnings(&self, model: &Model, &LoadOptions { quantize, bf16, .. }: &LoadOptions) -> Vec<Error> {
        let Facts { kind, vocabulary, float_matrices, .. } = *model.network.facts();
        let mut warnings: Vec<_> = self.assumption_notes().collect();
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

impl Model {
    /// The ids of a prompt, with the start or end token that the model was trained with.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.whole_prompt(&self.encode_bare(text)?)
    }

    /// The characters of `text` that the vocabulary lacks, in whose place the model reads `<unk>`.
    pub fn unspellable(&self, text: &str) -> Result<BTreeSet<char>> {
        let tokenizer = self.tokenizer()?;
        let ids = if tokenizer.may_lose_characters() { self.encode_bare(text)? } else { Vec::new() };
        Ok(tokenizer.unspellable(text, &ids))
    }

    pub(crate) fn encode_bare(&self, text: &str) -> Result<Vec<u32>> {
        let tokenizer = self.tokenizer()?;
        tokenizer.refuse_oversized(text, self.context())?;
        tokenizer.encode_bare(text).map_err(as_input)
    }

    /// Adds the start or end token to a text's ids, and checks them.
    pub(crate) fn whole_prompt(&self, bare: &[u32]) -> Result<Vec<u32>> {
        let ids = if bare.is_empty() { Vec::new() } else { self.tokenizer()?.with_special_tokens(bare) };
        self.check("the prompt", &ids).map(|()| ids)
    }

    /// The text of some ids.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        let tokenizer = self.tokenizer()?;
        for &id in ids.iter().filter(|&&id| id as usize >= tokenizer.len()) {
            check_id(self.facts(), "what is to be decoded", id.into())?;
        }
        Ok(tokenizer.decode(ids))
    }

    /// Whether ids can be a prompt. Every call checks that too, but cannot say which of a batch is at fault.
    pub fn check_prompt(&self, ids: &[u32]) -> Result<()> {
        self.check("the prompt", ids)
    }

    /// Ids as a tokenizer gives them for a batch, without the padding around them, which the framework would mask.
    /// A model with an encoder pads with 0. Others have no id that is only padding, and keep all.
    pub fn without_padding<'a>(&self, mut ids: &'a [u32]) -> &'a [u32] {
        while let ([0, rest @ ..] | [rest @ .., 0], true) = (ids, self.has_encoder()) {
            ids = rest;
        }
        ids
    }

    /// Whether prompts go to an encoder, as T5's do.
    pub fn has_encoder(&self) -> bool {
        self.facts().kind != Kind::Decoder
    }

    /// What an id stands for within a text, which may be part of a character. A special token gives its name.
    pub fn token_bytes(&self, id: u32) -> Result<Vec<u8>> {
        Ok(self.tokenizer()?.bytes(id))
    }

    /// The same model, whose calls fail with [`ErrorKind::Interrupted`](crate::ErrorKind::Interrupted) once `gives_up` says so. That is asked on the
    /// calling thread before each pass, so within a long prompt too.
    ///
    /// ```
    /// # let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/t5-x-scanned/model");
    /// # let model = relume::Checkpoint::open(folder, &Default::default())?.load(&Default::default())?;
    /// let deadline = std::time::Instant::now();
    /// let hurried = model.interruptible(move || std::time::Instant::now() >= deadline);
    /// let error = hurried.embed(&[&[17, 48, 1]], relume::Pooling::Mean).unwrap_err();
    /// assert_eq!(error.kind(), relume::ErrorKind::Interrupted);
    /// # Ok::<(), relume::Error>(())
    /// ```
    pub fn interruptible(&self, gives_up: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self { cancellation: Cancellation(Some(Arc::new(gives_up))), ..self.clone() }
    }

    pub(crate) fn session(&self) -> Box<dyn Session + '_> {
        self.network.session(self.cancellation.clone())
    }

    pub(crate) fn generator(&self) -> Generator<'_> {
        Generator {
            network: &*self.network,
            tokenizer: self.tokenizer.as_deref(),
            config: self.generation_config.as_deref(),
            chat_stop: self.chat_stop(),
            constraint_vocabulary: &self.constraint_vocabulary,
            speculation: self.speculation.as_ref(),
            cancellation: &self.cancellation,
        }
    }

    /// Fails if its GPU was lost, after which nothing runs until it is loaded again.
    pub fn check_device(&self) -> Result<()> {
        self.engine.check()
    }

    /// The most tokens in a sequence. With an encoder, prompt and answer may each have as many.
    pub fn context(&self) -> usize {
        self.facts().context
    }

    pub(crate) fn facts(&self) -> &Facts {
        self.network.facts()
    }

    pub(crate) fn tokenizer(&self) -> Result<&Tokenizer> {
        self.tokenizer.as_deref().map_err(Error::clone)
    }

    /// Whether `ids`, called `what`, can be one sequence.
    pub(crate) fn check(&self, what: &str, ids: &[u32]) -> Result<()> {
        check_ids(self.facts(), what, ids)
    }
}

/// A tokenizer blames its file, but to the caller it is the text that cannot be used.
pub(crate) fn as_input(error: Error) -> Error {
    if error.kind() == ErrorKind::ContextFull { error } else { Error::input(error) }
}
