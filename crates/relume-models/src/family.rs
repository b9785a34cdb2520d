//! From a checkpoint to a family, its config and its naming; and from there to a model.

use std::sync::Arc;

use relume_compute::Backend;
use relume_diagnostic::Diagnostic;
use relume_formats::Checkpoint;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::draft::{Draft, Result};
use crate::language::LanguageModel;
use crate::naming::Naming;
use crate::policy::{self, PolicyModel};
use crate::weights::{LoadOptions, Weights};
use crate::{causal, llama, octo, phi, rwkv, t5};

type Recogniser = fn(&mut Checkpoint, &[(String, String)]) -> Option<Recognised>;

const FAMILIES: [Recogniser; 5] = [
    examine::<octo::Origin>,
    examine::<rwkv::Origin>,
    examine::<t5::Origin>,
    examine::<causal::Origin<phi::Phi>>,
    examine::<causal::Origin<llama::Llama>>,
];

/// A checked config.
#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
pub enum Architecture {
    T5(t5::Config),
    Phi(causal::Config),
    Llama(causal::Config),
    Rwkv(rwkv::Config),
    Octo(octo::Config),
}

impl Architecture {
    /// What is known of any member of its family.
    pub fn family(&self) -> Recognised {
        match self {
            Self::T5(_) => Recognised::of::<t5::Origin>(),
            Self::Phi(_) => Recognised::of::<causal::Origin<phi::Phi>>(),
            Self::Llama(_) => Recognised::of::<causal::Origin<llama::Llama>>(),
            Self::Rwkv(_) => Recognised::of::<rwkv::Origin>(),
            Self::Octo(_) => Recognised::of::<octo::Origin>(),
        }
    }

    pub fn fields(&self) -> Map<String, Value> {
        // By way of text, so that 1e-5 does not show as 9.999999747378752e-6.
        let text = serde_json::to_string(self).expect("configs are plain data");
        serde_json::from_str(&text).expect("a struct is an object")
    }
}

/// The tradition that a family's vocabulary comes from, which decides its special tokens and its usual file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vocabulary {
    /// SentencePiece, with an end token after every text, and sentinels.
    T5,
    /// Whatever its tokenizer's file says.
    Causal,
    /// A list of byte strings.
    Rwkv,
}

/// A family, as one origin stores it.
pub trait Family: Sized {
    const NAME: &'static str;
    const VOCABULARY: Vocabulary;
    /// Whether it gives actions, and not text.
    const IS_POLICY: bool = false;
    type Config: DeserializeOwned;

    /// Whether the checkpoint is of this family, broken or not.
    fn detect(checkpoint: &Checkpoint) -> Option<Self>;
    /// An error is something that no override can mend.
    fn infer(&self, checkpoint: &Checkpoint, draft: &mut Draft) -> Result<()>;
    fn check(config: &Self::Config) -> Result<()>;
    fn naming(&self, config: &Self::Config, checkpoint: &Checkpoint) -> Naming;
    /// What people call this member of the family.
    fn title(&self, config: &Self::Config) -> String;
    fn architecture(config: Self::Config) -> Architecture;
}

/// What a checkpoint is, as far as that can be told, and what keeps it from running.
#[derive(Clone, Debug)]
pub struct Recognised {
    /// The family's name.
    pub family: &'static str,
    /// The family's, like the next, and so known even if the config is not whole.
    pub vocabulary: Vocabulary,
    /// Whether it gives actions, and not text.
    pub is_policy: bool,
    /// The member of the family, in a few words. Empty if the config is not whole.
    pub title: String,
    /// Every field that can be overridden. What is unknown is null.
    pub config: Map<String, Value>,
    /// The fields that had to be guessed, as sentences.
    pub assumptions: Vec<String>,
    /// It can be loaded if there are none, here or in the checkpoint.
    pub problems: Vec<Diagnostic>,
    pub(crate) plan: Option<(Architecture, Naming)>,
}

/// Finds the checkpoint's family, and gives unshaped tensors their shapes. `overrides` are fields of the config.
pub fn recognise(checkpoint: &mut Checkpoint, overrides: &[(String, String)]) -> Option<Recognised> {
    FAMILIES.iter().find_map(|examine| examine(checkpoint, overrides))
}

/// What the checkpoint says it is: the `model_type` of its config, or a GGUF's architecture.
pub fn model_type(checkpoint: &Checkpoint) -> Option<&str> {
    match &checkpoint.settings.header {
        Some(header) => header.get("general.architecture"),
        None => checkpoint.settings.config.as_ref()?.get("model_type"),
    }?
    .as_str()
}

fn examine<F: Family>(checkpoint: &mut Checkpoint, overrides: &[(String, String)]) -> Option<Recognised> {
    let family = F::detect(checkpoint)?;
    let mut draft = Draft::default();
    let config = family.infer(checkpoint, &mut draft).and_then(|()| {
        overrides.iter().try_for_each(|(field, value)| draft.overrule(field, value))?;
        draft.finish().and_then(|config| F::check(&config).map(|()| config))
    });
    let (title, problems, plan) = match config {
        Ok(config) => {
            let naming = family.naming(&config, checkpoint);
            (family.title(&config), naming.apply(checkpoint), Some((F::architecture(config), naming)))
        }
        Err(problem) => (String::new(), vec![problem], None),
    };
    let problems = problems.into_iter().map(Diagnostic::from).collect();
    let assumptions = draft.assumptions();
    Some(Recognised { title, assumptions, config: draft.fields, problems, plan, ..Recognised::of::<F>() })
}

impl Recognised {
    fn of<F: Family>() -> Self {
        let (title, config, assumptions, problems, plan) = Default::default();
        let (family, vocabulary, is_policy) = (F::NAME, F::VOCABULARY, F::IS_POLICY);
        Self { family, vocabulary, is_policy, title, config, assumptions, problems, plan }
    }

    /// Each of the family's parameters: its own name, its shape, and the tensor that holds it.
    pub fn parameters(&self) -> impl Iterator<Item = (&str, &[usize], &str)> {
        let parameters = self.plan.iter().flat_map(|(_, naming)| &naming.parameters);
        parameters.map(|parameter| (&*parameter.name, &*parameter.shape, &*parameter.stored.name))
    }

    /// Reads and packs the weights of the checkpoint that this was recognised from.
    pub fn load<B: Backend>(
        &self,
        checkpoint: &Checkpoint,
        backend: Arc<B>,
        options: &LoadOptions,
    ) -> std::result::Result<Box<dyn LanguageModel>, Diagnostic> {
        let (architecture, naming) = self.sound_plan(checkpoint)?;
        let weights = || Weights::load(checkpoint, naming, backend, options);
        Ok(match architecture {
            Architecture::T5(config) => Box::new(t5::bind(config, weights()?)),
            Architecture::Phi(config) => Box::new(causal::bind::<B, phi::Layer<B>>(config, weights()?)),
            Architecture::Llama(config) => Box::new(causal::bind::<B, llama::Layer<B>>(config, weights()?)),
            Architecture::Rwkv(config) => Box::new(rwkv::Rwkv::bind(config, weights()?)),
            Architecture::Octo(_) => {
                return Err(refusal(
                    checkpoint,
                    "it is a robot policy, which gives actions and not text; use `relume act`",
                ));
            }
        })
    }

    /// What it takes and gives, if it is a policy whose config is whole.
    pub fn policy(&self) -> Option<policy::Facts> {
        if let Some((Architecture::Octo(config), _)) = &self.plan { Some(config.facts()) } else { None }
    }

    /// As [`load`](Self::load), for a policy.
    pub fn load_policy<B: Backend>(
        &self,
        checkpoint: &Checkpoint,
        backend: Arc<B>,
        options: &LoadOptions,
    ) -> std::result::Result<Arc<dyn PolicyModel>, Diagnostic> {
        let (Architecture::Octo(config), naming) = self.sound_plan(checkpoint)? else {
            return Err(refusal(checkpoint, "it is not a robot policy"));
        };
        Ok(Arc::new(octo::bind(config, Weights::load(checkpoint, naming, backend, options)?, options.quantize)?))
    }

    fn sound_plan(&self, checkpoint: &Checkpoint) -> std::result::Result<&(Architecture, Naming), Diagnostic> {
        self.plan
            .as_ref()
            .filter(|_| self.problems.is_empty())
            .ok_or_else(|| Diagnostic::at(&checkpoint.path, self.problems[0].clone()))
    }
}

fn refusal(checkpoint: &Checkpoint, message: &str) -> Diagnostic {
    Diagnostic::at(&checkpoint.path, message)
}
