//! A loaded language model, and what every use of one needs: text to ids, and checks on those ids.

mod load;

use std::collections::BTreeSet;
use std::sync::Arc;

use relume_formats::OwnFiles;
use relume_generate::{GenerationConfig, Generator, LazyVocabulary, Speculation, check_id, check_ids};
use relume_models::{Cancellation, Facts, Kind, LanguageModel, Session};
use relume_text::Tokenizer;

pub use self::load::{LoadOptions, TokenizerUse};
use crate::engine::Engine;
use crate::{Error, ErrorKind, Result};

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
    /// A job's output must not replace one.
    pub(crate) files: Arc<OwnFiles>,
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
