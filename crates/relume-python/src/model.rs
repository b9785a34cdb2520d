//! A loaded model of any kind, and the calls that give a whole result.

use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};
use relume::{Continuation, Device, Pooling, TokenizerUse};

use crate::arrays::{self, Array, Packed};
use crate::checkpoint::Checkpoint;
use crate::failure::{Failure, Outcome};
use crate::keywords::extract;
use crate::options::Loading;
use crate::work::{self, Notes, ProcessLocal};
use crate::{json, options};

#[derive(Clone)]
enum Loaded {
    Language(Box<relume::Model>),
    Policy(relume::Policy),
    Graph(Arc<relume::Graph>),
}

impl Loaded {
    fn new(checkpoint: &relume::Checkpoint, Loading { options, draft, lookup }: Loading) -> Outcome<Self> {
        let (is_graph, is_policy) = (checkpoint.is_plain_graph(), checkpoint.policy_interface().is_some());
        Ok(match (draft, lookup) {
            (None, false) if is_graph => Self::Graph(Arc::new(checkpoint.load_graph(&options)?)),
            (None, false) if is_policy => Self::Policy(checkpoint.load_policy(&options)?),
            _ if is_graph || is_policy => return Err(Failure::input("draft and lookup are for language models")),
            (Some(_), true) => {
                return Err(Failure::input("guesses come from a draft or from lookup; give one of them"));
            }
            (Some(draft), false) => Self::Language(checkpoint.load(&options)?.with_draft(&draft, &options)?.into()),
            (None, true) => Self::Language(checkpoint.load(&options)?.with_lookup().into()),
            (None, false) => Self::Language(checkpoint.load(&options)?.into()),
        })
    }
}

pub enum Prompt {
    Text(String),
    Ids(Vec<u32>),
}

impl Prompt {
    pub fn new(given: &Bound<'_, PyAny>) -> PyResult<Self> {
        match given.is_instance_of::<PyString>() {
            true => given.extract().map(Self::Text),
            false => extract("a token id", given).map(Self::Ids),
        }
    }

    fn all(given: &[Bound<'_, PyAny>]) -> PyResult<Vec<Self>> {
        given.iter().map(Self::new).collect()
    }

    pub fn ids(self, model: &relume::Model) -> Outcome<Vec<u32>> {
        match self {
            Self::Text(text) => Ok(model.encode(&text)?),
            Self::Ids(ids) => {
                let ids = model.without_padding(&ids);
                Ok(model.check_prompt(ids).map(|()| ids.to_vec())?)
            }
        }
    }
}

pub fn pooling(name: &str) -> Outcome<Pooling> {
    match name {
        "mean" => Ok(Pooling::Mean),
        "last" => Ok(Pooling::Last),
        other => Err(Failure::input(format!("pooling is \"mean\" or \"last\", and not {other:?}"))),
    }
}

/// Prepares every item before any runs, so that a bad one costs no time.
pub fn each<I, T>(items: Vec<I>, prepare: impl Fn(I) -> Outcome<T>) -> Outcome<Vec<T>> {
    let count = items.len();
    items.into_iter().enumerate().map(|(index, item)| prepare(item).map_err(|error| error.at(index, count))).collect()
}

#[pyclass(frozen, module = "relume._native")]
pub struct Model {
    loaded: ProcessLocal<Loaded>,
    pub notes: Notes,
}

impl Model {
    pub fn language(&self) -> Outcome<&relume::Model> {
        match self.loaded.get()? {
            Loaded::Language(model) => Ok(model),
            Loaded::Policy(_) => Err(Failure::input("this is a robot policy, which has no text; use act or episode")),
            Loaded::Graph(_) => Err(Failure::input("this is a graph and no language model; use forward")),
        }
    }

    pub fn policy(&self) -> Outcome<&relume::Policy> {
        match self.loaded.get()? {
            Loaded::Policy(policy) => Ok(policy),
            _ => Err(Failure::input("this is not a robot policy; its report says what it is")),
        }
    }

    /// Runs `work` on its own thread, with a language model that Ctrl-C interrupts.
    pub fn run<T: Send + 'static>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&relume::Model) -> Outcome<T> + Send + 'static,
    ) -> PyResult<T> {
        let model = self.language()?.clone();
        work::run(py, &self.notes, move |stop| work(&stop.interruptible(&model)))
    }
}

#[pymethods]
impl Model {
    #[new]
    fn new(py: Python<'_>, checkpoint: &Checkpoint, reads_text: bool, options: &Bound<'_, PyDict>) -> PyResult<Self> {
        let mut loading = options::load(options)?;
        loading.options.tokenizer = if reads_text { TokenizerUse::IfPresent } else { TokenizerUse::Never };
        if loading.options.device != Device::Cpu {
            work::claim_gpus()?;
        }
        let loaded = checkpoint.run(py, move |checkpoint, _| Loaded::new(checkpoint, loading))?;
        Ok(Self { loaded: ProcessLocal::new(loaded), notes: checkpoint.notes.clone() })
    }

    fn context(&self) -> PyResult<usize> {
        Ok(self.language()?.context())
    }

    fn policy_interface(&self) -> PyResult<String> {
        Ok(crate::json(self.policy()?.interface()))
    }

    fn encode(&self, py: Python<'_>, text: String) -> PyResult<Vec<u32>> {
        self.run(py, move |model| Ok(model.encode(&text)?))
    }

    fn encode_chat(&self, messages: &Bound<'_, PyAny>, options: &Bound<'_, PyDict>) -> PyResult<Vec<u32>> {
        let conversation = crate::constraints::conversation(messages, options)?;
        self.run(messages.py(), move |model| Ok(model.encode_conversation(&conversation)?))
    }

    fn decode(&self, py: Python<'_>, ids: &Bound<'_, PyAny>) -> PyResult<String> {
        let ids: Vec<u32> = extract("a token id", ids)?;
        self.run(py, move |model| Ok(model.decode(&ids)?))
    }

    fn generate(
        &self,
        prompts: Vec<Bound<'_, PyAny>>,
        is_chat: bool,
        batch: &Bound<'_, PyAny>,
        options: &Bound<'_, PyDict>,
    ) -> PyResult<String> {
        let (py, prompts, mut options) = (options.py(), Prompt::all(&prompts)?, options::generate(options)?);
        let batch = extract("batch", batch)?;
        options.chat = is_chat;
        self.run(py, move |model| {
            let (prompts, mut answers) = (each(prompts, |prompt| prompt.ids(model))?, Vec::new());
            model.generate_all(&prompts, &options, batch, |answer| {
                answers.push(answer);
                ControlFlow::Continue(())
            })?;
            Ok(json(&answers))
        })
    }

    /// The log-likelihood, the count of tokens and the perplexity of each.
    fn score(
        &self,
        pairs: Vec<(Bound<'_, PyAny>, Option<Bound<'_, PyAny>>)>,
        batch: &Bound<'_, PyAny>,
    ) -> PyResult<Vec<(f64, usize, f64)>> {
        let pair =
            |(text, target): &(_, Option<_>)| Ok((Prompt::new(text)?, target.as_ref().map(Prompt::new).transpose()?));
        let (pairs, size) =
            (pairs.iter().map(pair).collect::<PyResult<_>>()?, extract::<NonZeroUsize>("batch", batch)?);
        self.run(batch.py(), move |model| {
            let continuations = each(pairs, |pair| match pair {
                (Prompt::Text(text), None) => Ok(model.continuation(&text, None)?),
                (Prompt::Text(text), Some(Prompt::Text(target))) => Ok(model.continuation(&text, Some(&target))?),
                (prompt @ Prompt::Ids(_), Some(target @ Prompt::Ids(_))) => {
                    Ok(Continuation { prompt: prompt.ids(model)?, target: target.ids(model)? })
                }
                (Prompt::Ids(mut prompt), None) if prompt.len() > 1 && !model.has_encoder() => {
                    model.check_prompt(&prompt)?;
                    Ok(Continuation { target: prompt.split_off(1), prompt })
                }
                (Prompt::Ids(_), None) => {
                    Err(Failure::input("these ids need a target: T5 always does, and a first token is never scored"))
                }
                _ => Err(Failure::input("give the text and its target both as text, or both as ids")),
            })?;
            let mut scores = Vec::new();
            for batch in continuations.chunks(size.get()) {
                scores.extend(model.score(batch)?.iter().map(|it| (it.log_likelihood, it.tokens, it.perplexity)));
            }
            Ok(scores)
        })
    }

    fn embed(&self, prompts: Vec<Bound<'_, PyAny>>, pooling: &str, batch: &Bound<'_, PyAny>) -> PyResult<Array> {
        let pooling = self::pooling(pooling)?;
        let (prompts, size) = (Prompt::all(&prompts)?, extract::<NonZeroUsize>("batch", batch)?);
        self.run(batch.py(), move |model| {
            let mut rows = Vec::new();
            let encode = |prompt| match prompt {
                Prompt::Text(text) => Ok(model.encode_for_embedding(&text)?),
                ids => Prompt::ids(ids, model),
            };
            for batch in each(prompts, encode)?.chunks(size.get()) {
                rows.extend(model.embed(&Vec::from_iter(batch.iter().map(Vec::as_slice)), pooling)?);
            }
            Ok(Array::of_rows(&rows))
        })
    }

    fn forward(
        &self,
        py: Python<'_>,
        inputs: Vec<(String, Packed<'_>)>,
        dataset: Option<String>,
        blobs: Vec<String>,
    ) -> PyResult<Vec<(String, Array)>> {
        let tensors = inputs.iter().map(|(name, array)| Ok((name.clone(), arrays::tensor(name, array)?)));
        let (tensors, loaded) = (tensors.collect::<PyResult<Vec<_>>>()?, self.loaded.get()?.clone());
        work::run(py, &self.notes, move |stop| {
            let inputs = Vec::from_iter(tensors.iter().map(|(name, tensor)| (&**name, tensor.clone())));
            let outputs = match (loaded, dataset) {
                (Loaded::Graph(graph), None) => graph.extract(&inputs, &blobs),
                (Loaded::Policy(_) | Loaded::Language(_), _) if !blobs.is_empty() => {
                    return Err(Failure::input("blobs is for ncnn graphs; leave it out"));
                }
                (Loaded::Policy(policy), dataset) => policy.forward(&inputs, dataset.as_deref()),
                (_, Some(_)) => return Err(Failure::input("dataset is for robot policies; leave it out")),
                (Loaded::Language(model), None) => stop.interruptible(&model).forward(&inputs),
            };
            outputs?.into_iter().map(|(name, tensor)| Ok((name, Array::of(&tensor)?))).collect()
        })
    }
}
