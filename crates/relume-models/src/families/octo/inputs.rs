//! Checks a task and a window against the config, so that the maths cannot fail.

use std::sync::Arc;

use relume_diagnostic::Result;
use relume_tensor::DType;

use super::config::Config;
use super::tokenizer::{Encoder, Tokenizer};
use super::tokens::Arrays;
use crate::contract::check;
use crate::contract::policy::{Frame, Input, Instruction};

pub fn check_instruction(c: &Config, Instruction { ids, length, .. }: &Instruction) -> Result<()> {
    let Some(language) = &c.language else { return Ok(()) };
    let (tokens, vocabulary) = (language.tokens, language.encoder.vocabulary);
    check(ids.len() == tokens, format!("the instruction has {} ids, and the model takes {tokens}", ids.len()))?;
    check((1..=tokens).contains(length), "the instruction is all padding")?;
    match ids.iter().find(|&&id| id as usize >= vocabulary) {
        Some(id) => Err(format!(
            "the instruction has the id {id}, and the model's vocabulary ends at {}; is the tokenizer this model's?",
            vocabulary - 1
        )
        .into()),
        None => Ok(()),
    }
}

pub fn check_goals(c: &Config, goals: &Arrays) -> Result<()> {
    c.observations.iter().flat_map(|tokenizer| &tokenizer.goals).try_for_each(|goal| check_array(goal, goals))
}

pub fn check_window(c: &Config, window: &[Arc<Frame>]) -> Result<()> {
    let (count, most) = (window.len(), c.max_window);
    check((1..=most).contains(&count), format!("the window has {count} frames, and the model takes 1 to {most}"))?;
    for frame in window {
        let has = |input: &&Input| frame.inputs.contains_key(&input.name);
        for Tokenizer { inputs, .. } in &c.observations {
            if let Some((given, absent)) = inputs.iter().find(has).zip(inputs.iter().find(|input| !has(input))) {
                return Err(
                    format!("{} is missing, and the model reads it together with {}", absent.name, given.name).into()
                );
            }
            inputs.iter().try_for_each(|input| check_array(input, &frame.inputs))?;
        }
        let mut inputs = c.observations.iter().flat_map(|tokenizer| &tokenizer.inputs);
        let names: Vec<_> = inputs.clone().map(|input| &*input.name).collect();
        check(inputs.any(|input| has(&input)), format!("nothing is observed; the model takes {}", names.join(", ")))?;
    }
    Ok(())
}

fn check_array(Input { name, shape }: &Input, given: &Arrays) -> Result<()> {
    let Some(array) = given.get(name) else { return Ok(()) };
    check(array.shape() == shape, format!("{name} is {:?}, and the model was trained on {shape:?}", array.shape()))?;
    let is_finite = array.dtype() == DType::U8 || array.to_f32().iter().all(|value| value.is_finite());
    check(is_finite, format!("{name} holds NaN or infinity"))
}

/// Whether a tokenizer's tokens of a frame are real, if it has any.
pub fn is_real(tokenizer: &Tokenizer, frame: &Frame) -> Option<bool> {
    let is_image = matches!(tokenizer.encoder, Encoder::Stem(_));
    let is_masked = is_image && tokenizer.inputs.iter().all(|input| frame.masked.contains(&input.name));
    frame.inputs.contains_key(&tokenizer.inputs[0].name).then_some(frame.is_real && !is_masked)
}
