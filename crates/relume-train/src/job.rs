//! What a run is made of.

use std::path::Path;
use std::sync::Arc;

use relume_diagnostic::{Diagnostic, Message, Result, message};
use relume_formats::{Checkpoint, Format};
use relume_models::Recognised;
use relume_tensor::Tensor;
use relume_text::{Tokenizer, TokenizerFiles};

use crate::data::EncodeChat;
use crate::folder::another_out;
use crate::options::TrainOptions;

/// Writes a whole model as its framework stores one.
pub trait ModelWriter: Send {
    /// Finds a format that can hold the model, and returns what its output is called.
    fn choose_format(&mut self) -> Result<&'static str>;

    /// Fills an empty folder with the model, in f32 and without a tokenizer. `values` gives each parameter by its name.
    fn write(&self, values: &dyn Fn(&str) -> Tensor, folder: &Path) -> Result<()>;
}

/// What a run is made of.
pub struct Job<'a> {
    /// The model that it begins with.
    pub checkpoint: &'a Checkpoint,
    /// The model's family and config.
    pub recognised: &'a Recognised,
    /// The path or hub name by which an adapter finds the model again, and a hub model's revision.
    pub base: (&'a str, Option<&'a str>),
    /// The fields of the config that the user has set.
    pub overrides: &'a [(String, String)],
    /// Whether the user has overruled what the model's own files say of its network or its vocabulary.
    pub is_overridden: bool,
    /// Needed for text data and for instructions. Or why there is none.
    pub tokenizer: std::result::Result<&'a Arc<Tokenizer>, &'a Diagnostic>,
    /// Are copied to the output.
    pub tokenizer_files: &'a TokenizerFiles,
    /// Writes a conversation as the model is later asked.
    pub encode_chat: &'a EncodeChat<'a>,
    /// The file of examples, or a robot dataset.
    pub data: &'a Path,
    /// The run's folder. If it has checkpoints, the run goes on from the newest.
    pub out: &'a Path,
    /// The hyperparameters, and how the run is saved.
    pub options: &'a TrainOptions,
    /// Is told of choices and warnings.
    pub note: &'a dyn Fn(&Diagnostic),
}

impl Job<'_> {
    /// Whether an adapter is trained, and not the model's own weights.
    pub(crate) fn is_adapter(&self) -> bool {
        self.options.lora.is_some() || self.checkpoint.adapter.is_some()
    }

    /// Whether T5X is the family's framework. It is also the one family with an encoder.
    pub(crate) fn is_t5(&self) -> bool {
        self.recognised.info.formats.contains(&Format::T5x)
    }

    pub(crate) fn not_the_same(&self, difference: Message) -> Diagnostic {
        Diagnostic::at(self.out, message!("the run in it was made with {}", difference))
            .remedy(message!("give the same again to go on, or {}", another_out()))
    }
}
