//! What a family provides.

use std::any::Any;
use std::fmt::Debug;
use std::sync::Arc;

use dyn_clone::DynClone;
use relume_compute::Backend;
use relume_diagnostic::Result;
use relume_formats::{Checkpoint, Format};

use super::config::{ConfigBuilder, Fields};
use super::initialiser::Initialiser;
use super::language::LanguageModel;
use super::naming::{Naming, Parameter};
use super::outline::Outline;
use super::output::{Extras, Target};
use super::policy::{self, PolicyModel};
use super::reader::ParameterReader;
use super::weights::Weights;

/// What is true of every member of a family, and so is known even of a broken checkpoint.
#[derive(Debug)]
pub struct Info {
    /// As `inspect` reports it.
    pub name: &'static str,
    /// What people call its members.
    pub members: &'static str,
    /// Its kind of tokenizer.
    pub vocabulary: Vocabulary,
    /// Whether it gives actions, and not text.
    pub is_policy: bool,
    /// The key of `config.json` that gives the rate of the dropout in its layers, if they have any.
    pub dropout_key: Option<&'static str>,
    /// The files beside the weights that only this family reads.
    pub side_files: &'static [&'static str],
    /// The containers that it can be written as, its own framework's first.
    pub formats: &'static [Format],
}

impl Info {
    /// The usual values, for a family to start from.
    pub(crate) const LANGUAGE_MODEL: Self = Self {
        name: "",
        members: "",
        vocabulary: Vocabulary::PLAIN,
        is_policy: false,
        dropout_key: None,
        side_files: &[],
        formats: &[Format::Safetensors, Format::Gguf, Format::IpexLowBit],
    };
}

/// What a family needs of a tokenizer, beyond what that one's own files say.
#[derive(Clone, Copy, Debug)]
pub struct Vocabulary {
    /// Whether it is SentencePiece with an end token after every text, and sentinels.
    pub has_sentinels: bool,
    /// The id and the name of a start token that the family writes itself, and that its tokenizer must therefore have.
    pub start_token: Option<(u32, &'static str)>,
    /// What to give where a checkpoint has none, in words.
    pub usual_file: &'static str,
    /// In Jinja, for a tokenizer that has no template of its own.
    pub chat_template: Option<&'static str>,
    /// The text that ends a turn of that template, where no token does.
    pub chat_stop: Option<&'static str>,
}

impl Vocabulary {
    /// One whose files say everything.
    pub const PLAIN: Self = Self {
        has_sentinels: false,
        start_token: None,
        usual_file: "the original model's tokenizer.json or its hub name",
        chat_template: None,
        chat_stop: None,
    };
}

/// A model with its weights.
pub enum Network {
    /// It continues text.
    Language(Box<dyn LanguageModel>),
    /// It gives actions.
    Policy(Arc<dyn PolicyModel>),
}

/// A checkpoint's config, and where that checkpoint stores each parameter.
pub struct Member<F> {
    pub spec: F,
    pub naming: Naming,
    /// What people call this member of the family.
    pub title: String,
}

/// Implemented by a family's checked config.
pub trait Family: Spec + Clone {
    const INFO: Info;

    /// `None` if the checkpoint is of another family. A broken one of this family gives an error.
    fn recognise(checkpoint: &Checkpoint, config: &mut ConfigBuilder<'_>) -> Option<Result<Member<Self>>>;

    /// From settings without tensors, for a family whose [`recognise`](Self::recognise) needs their shapes.
    fn from_settings(_source: &Checkpoint, _config: &mut ConfigBuilder<'_>) -> Option<Result<Self>> {
        None
    }

    /// The parameters of a fresh model, as its own framework names them, if that differs from how they were found.
    fn fresh_naming(&mut self) -> Result<Option<Naming>> {
        Ok(None)
    }

    fn bind<B: Backend>(&self, weights: Weights<B>) -> Result<Network>;
}

/// What is asked of a checked config, whatever its family.
pub trait Spec: Any + Debug + DynClone + Send + Sync {
    /// The fields that decide the result, in one spelling whatever the container.
    fn maths(&self) -> Fields;

    /// Names the parameters for a container and adds its side files, or says what the container cannot hold.
    /// Where the container wants the same function in another form, the config and `from` change together.
    fn lay_out(&mut self, from: &mut ParameterReader<'_>, target: Target<'_>, extras: &mut Extras) -> Result<Naming>;

    /// Takes the form that the `other` of this family has, so that their parameters can be compared.
    fn align(&mut self, _own: &mut ParameterReader<'_>, _other: &dyn Any, _its: &ParameterReader<'_>) {}

    /// The ways in which an adapter for transformers, or for GGUF, may name the parameters. None if it takes no adapter.
    fn adapter_namings(&self, _format: Format, _source: &Checkpoint) -> Vec<Naming> {
        Vec::new()
    }

    /// Gives the head weights of its own, as an adapter has made it differ from the embedding.
    fn untie(&mut self) {}

    /// How its framework draws a parameter.
    fn initialiser(&self, source: &Checkpoint, parameter: &Parameter) -> Initialiser;

    /// Fails, with the reason, if this member of a language family cannot be trained.
    fn check_trainable(&self) -> Result<()> {
        Ok(())
    }

    /// The diagram of the page.
    fn outline(&self) -> Outline;

    /// What it takes and gives, if it is a policy.
    fn policy(&self) -> Option<policy::Facts> {
        None
    }
}

dyn_clone::clone_trait_object!(Spec);
