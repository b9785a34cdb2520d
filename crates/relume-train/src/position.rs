//! What a run needs to go on that its checkpoints do not hold. It lies in each step's folder.

use std::num::{NonZeroU64, NonZeroUsize};
use std::path::Path;

use relume_diagnostic::{At, Diagnostic, Message, Result, message, setting};
use serde::{Deserialize, Serialize};

use crate::random::Fingerprint;
use crate::recipe::Recipe;

pub const FILE: &str = "relume-position.json";
/// Stands for these fields, and for the order and the noise that a seed gives. Version 1 is of T5X runs alone, and
/// lacks `recipe`, `best`, the two periods, `lora`, `quantize` and `overrides`.
const VERSION: u64 = 2;
const USUAL_KEEP: NonZeroUsize = NonZeroUsize::new(2).unwrap();

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Position {
    version: u64,
    pub identity: Identity,
    /// The examples consumed since the run began.
    pub examples_taken: u64,
    /// The step at which the run started its optimizer afresh, if it did.
    pub optimizer_reset_at: Option<u64>,
    /// How many checkpoints the run keeps.
    pub keep: NonZeroUsize,
    /// The steps between checkpoints, if a command has said.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub save_every: Option<NonZeroU64>,
    /// The steps between evaluations, if a command has said.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub evaluate_every: Option<NonZeroU64>,
    /// A T5X run has its own in `config.gin`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recipe: Option<Recipe>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub best: Option<Best>,
}

/// The step with the lowest held-out loss, whose checkpoint is kept.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Best {
    pub step: u64,
    pub mean_loss: f64,
    /// Losses on other held-out data cannot be compared with it.
    pub data_fingerprint: String,
}

/// What must stay the same for a position to mean the same.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Identity {
    pub model_step: u64,
    pub model_fingerprint: String,
    pub data_fingerprint: String,
    pub corrupted_piece: Option<usize>,
    pub seed: u64,
    pub shuffle: bool,
    /// The rank of an adapter's first factor.
    pub lora: Option<usize>,
    /// The block type that the frozen matrices were turned into.
    pub quantize: Option<String>,
    /// As `field=value`. A T5X run has them in `config.gin` instead.
    #[serde(default)]
    pub overrides: Vec<String>,
}

impl Position {
    pub fn new(identity: Identity) -> Self {
        Self {
            version: VERSION,
            identity,
            examples_taken: 0,
            optimizer_reset_at: None,
            keep: USUAL_KEEP,
            save_every: None,
            evaluate_every: None,
            recipe: None,
            best: None,
        }
    }

    pub fn read(step: &Path) -> Result<Self> {
        let path = step.join(FILE);
        let fields = relume_formats::read_json(&path)?;
        if fields.get("version").and_then(|version| version.as_u64()).is_some_and(|version| version > VERSION) {
            return Err(Diagnostic::at(&path, "a later release of relume wrote it; go on with that one"));
        }
        let damaged =
            |cause| format!("it is damaged ({cause}); remove this step's folder to go on from the one before");
        let position: Self =
            serde_json::from_value(fields.into()).map_err(|cause| damaged(cause.to_string())).at(&path)?;
        if i64::try_from(position.examples_taken).is_err() {
            return Err(Diagnostic::at(&path, damaged("no run takes so many examples".into())));
        } else if position.recipe.as_ref().is_some_and(|recipe| !recipe.is_sound()) {
            return Err(Diagnostic::at(&path, damaged("its recipe has a number out of range".into())));
        }
        Ok(Self { version: VERSION, ..position })
    }

    pub fn text(&self) -> String {
        serde_json::to_string_pretty(self).expect("it is plain data") + "\n"
    }
}

impl Identity {
    pub fn new(model: Fingerprint, data_fingerprint: String, recipe: &Recipe) -> Self {
        Self {
            model_step: recipe.first_step,
            model_fingerprint: model.text(),
            data_fingerprint,
            corrupted_piece: None,
            seed: recipe.seed,
            shuffle: recipe.shuffles,
            lora: None,
            quantize: None,
            overrides: Vec::new(),
        }
    }

    pub fn fingerprint(&self) -> String {
        let mut fingerprint = Fingerprint::new();
        let text = serde_json::to_string(self).expect("it is plain data");
        fingerprint.add(&Vec::from_iter(text.chars().map(u32::from)));
        fingerprint.text()
    }

    /// The first thing in which they differ.
    pub fn difference(&self, other: &Self) -> Option<Message> {
        let another = |name| message!("another {}", setting(name));
        let differences = [
            (self.lora != other.lora, another("lora")),
            (self.quantize != other.quantize, another("quantize")),
            (self.overrides != other.overrides, another("overrides")),
            (
                (self.model_step, &self.model_fingerprint) != (other.model_step, &other.model_fingerprint),
                "another model".into(),
            ),
            (
                self.data_fingerprint != other.data_fingerprint,
                "other data, or another tokenizer or length for it".into(),
            ),
            (self.corrupted_piece != other.corrupted_piece, another("input_length")),
            (self.seed != other.seed, another("seed")),
            (self.shuffle != other.shuffle, another("shuffle")),
        ];
        differences.into_iter().find(|(differs, _)| *differs).map(|(_, what)| what)
    }
}
