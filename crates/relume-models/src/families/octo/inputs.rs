//! What the network reads, and the checks that keep its maths from failing. All numbers here are normalised.

use std::collections::{BTreeMap, BTreeSet};

use relume_diagnostic::{Diagnostic, Result};
use relume_tensor::{DType, Tensor};

use super::config::Config;
use super::tokenizer::{Input, Tokenizer};

/// By name. Pixels are from 0 to 255.
pub type Arrays = BTreeMap<String, Tensor>;

/// T5's end token, after which an instruction is padded with zeros.
const END: u32 = 1;

/// What the robot is to do.
#[derive(Clone)]
pub struct Task {
    /// Without one, there are no language tokens.
    pub instruction: Option<Instruction>,
    /// One that is absent is black.
    pub goals: Arrays,
}

/// A text, as the language encoder reads it.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Instruction {
    /// With the end token and the padding.
    pub ids: Vec<u32>,
    /// How many come before the padding.
    pub length: usize,
    /// False if it only stands in for an instruction.
    pub is_real: bool,
}

impl Instruction {
    /// Cut or padded to so many `tokens`, with the end token. Without ids it only stands in for one, as in training.
    pub(super) fn padded(mut ids: Vec<u32>, tokens: usize) -> Self {
        let is_real = !ids.is_empty();
        ids.truncate(tokens - 1);
        ids.push(END);
        let length = ids.len();
        ids.resize(tokens, 0);
        Self { ids, length, is_real }
    }
}

/// The observations of one moment.
#[derive(Clone)]
pub struct Frame {
    /// Such as `image_primary` and `proprio`.
    pub inputs: Arrays,
    /// Its entry in `timestep_pad_mask`.
    pub is_real: bool,
    /// The images that are false in `pad_mask_dict`.
    pub masked: BTreeSet<String>,
}

impl Frame {
    /// Whether the tokens that a tokenizer makes of it are real, if it makes any.
    pub(super) fn is_real_to(&self, tokenizer: &Tokenizer) -> Option<bool> {
        let is_masked =
            tokenizer.reads_images() && tokenizer.inputs.iter().all(|input| self.masked.contains(&input.name));
        self.inputs.contains_key(&tokenizer.inputs[0].name).then_some(self.is_real && !is_masked)
    }
}

fn check(holds: bool, otherwise: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(Diagnostic::input(otherwise())) }
}

pub fn check_instruction(c: &Config, Instruction { ids, length, .. }: &Instruction) -> Result<()> {
    let last = c.language.as_ref().map_or(0, |language| language.encoder.vocabulary - 1);
    let id = ids.iter().copied().max().unwrap_or(0);
    check(*length > 0, || "the instruction is all padding".into())?;
    check(id as usize <= last, || {
        format!(
            "the instruction has the id {id}, and the model's vocabulary ends at {last}; is the tokenizer this model's?"
        )
    })
}

pub fn check_goals(c: &Config, goals: &Arrays) -> Result<()> {
    c.observations.iter().flat_map(|tokenizer| &tokenizer.goals).try_for_each(|goal| check_array(goal, goals))
}

pub fn check_window<'a>(c: &Config, window: impl ExactSizeIterator<Item = &'a Frame>) -> Result<()> {
    let (count, most) = (window.len(), c.max_window);
    check((1..=most).contains(&count), || format!("the window has {count} frames, and the model takes 1 to {most}"))?;
    for frame in window {
        let has = |input: &&Input| frame.inputs.contains_key(&input.name);
        for Tokenizer { inputs, .. } in &c.observations {
            if let Some((given, absent)) = inputs.iter().find(has).zip(inputs.iter().find(|input| !has(input))) {
                let fault = format!("{} is missing, and the model reads it together with {}", absent.name, given.name);
                return Err(Diagnostic::input(fault));
            }
            inputs.iter().try_for_each(|input| check_array(input, &frame.inputs))?;
        }
        check(c.inputs().iter().any(has), || format!("nothing is observed; the model takes {}", c.input_names()))?;
    }
    Ok(())
}

fn check_array(Input { name, shape }: &Input, given: &Arrays) -> Result<()> {
    let Some(array) = given.get(name) else { return Ok(()) };
    check(array.shape() == shape, || format!("{name} is {:?}, and the model was trained on {shape:?}", array.shape()))?;
    let is_finite = array.dtype() == DType::U8 || array.to_f32().iter().all(|value| value.is_finite());
    check(is_finite, || format!("{name} holds NaN or infinity"))
}

pub fn nothing_to_read(c: &Config) -> Diagnostic {
    Diagnostic::input(format!("the head reads {}, and the last frame has no such token that is real", c.readout_key))
}
