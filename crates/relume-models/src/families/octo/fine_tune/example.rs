//! What a loss is of, and a ready batch of that.

use relume_diagnostic::{Diagnostic, Result};
use relume_tensor::{Bytes, DType, Tensor};

use super::settings::Settings;
use crate::contract::check;
use crate::contract::policy::Tensors;
use crate::families::octo::batch::Batch;
use crate::families::octo::config::Config;
use crate::families::octo::inputs::{self, Arrays, Frame, Instruction, Task};
use crate::families::octo::tokenizer::Input;

const ACTION: &str = "action";
const MASK: &str = "action_pad_mask";
const TIME: &str = "diffusion/time";
const NOISE: &str = "diffusion/noise";

/// What a policy is given.
#[derive(Clone)]
pub struct Inputs {
    /// What it is to do.
    pub task: Task,
    /// The oldest first.
    pub frames: Vec<Frame>,
}

/// What it should give.
#[derive(Clone)]
pub struct Labels {
    /// `[window, horizon, action_dim]`, normalised.
    pub actions: Vec<f32>,
    /// Which of them count. None does in a frame that is padding.
    pub mask: Vec<bool>,
    /// For a diffusion head.
    pub draws: Draws,
}

/// The times and the noise that a diffusion head learns from.
#[derive(Clone)]
pub enum Draws {
    /// They follow from this seed.
    Seeded(u64),
    /// A batch came with them.
    Given {
        /// `[samples, window]`.
        times: Vec<usize>,
        /// `[samples, window, horizon · action_dim]`.
        noise: Vec<f32>,
    },
}

impl Labels {
    /// How many numbers count.
    pub fn labelled(&self) -> usize {
        self.mask.iter().filter(|&&counts| counts).count()
    }
}

pub fn blank(c: &Config) -> (Inputs, Labels) {
    let black = |Input { name, shape }: &Input| {
        let bytes = Bytes::new(vec![0u8; shape.iter().product()]);
        (name.clone(), Tensor::new(DType::U8, shape.clone(), bytes).expect("the bytes were counted"))
    };
    let frame =
        Frame { inputs: c.inputs().into_iter().map(black).collect(), is_real: true, masked: Default::default() };
    let instruction = c.language.as_ref().map(|language| Instruction::padded(vec![0], language.tokens));
    let numbers = c.window * c.horizon * c.action_dim;
    (
        Inputs { task: Task { instruction, goals: Arrays::new() }, frames: vec![frame; c.window] },
        Labels { actions: vec![0.0; numbers], mask: vec![true; numbers], draws: Draws::Seeded(0) },
    )
}

/// Rows in which nothing counts are left out, and one at least remains.
pub fn read_batch(
    c: &Config,
    settings: &Settings,
    tensors: &Tensors,
    tell: &dyn Fn(Diagnostic),
) -> Result<Vec<(Inputs, Labels)>> {
    let (labels, given): (Vec<_>, Vec<_>) =
        tensors.iter().cloned().partition(|(name, _)| [ACTION, MASK, TIME, NOISE].contains(&&**name));
    let batch = Batch::new(&given, c, tell)?;
    let (rows, window, numbers) = (batch.rows, batch.window, c.horizon * c.action_dim);
    let read = |name: &str, shape: &[usize]| -> Result<Option<Vec<f32>>> {
        let Some((_, tensor)) = labels.iter().find(|(own, _)| own == name) else { return Ok(None) };
        check(tensor.shape() == shape, format!("{name} is {:?}, and must be {shape:?}", tensor.shape()))?;
        let values = tensor.to_f32();
        check(values.iter().all(|value| value.is_finite()), format!("{name} holds NaN or infinity"))?;
        Ok(Some(values))
    };
    let shape = [rows, window, c.horizon, c.action_dim];
    let actions =
        read(ACTION, &shape)?.ok_or_else(|| format!("it has no {ACTION}; add it, normalised, as {shape:?}"))?;
    let mask = read(MASK, &shape)?.unwrap_or_else(|| vec![1.0; actions.len()]);
    let times = read(TIME, &[settings.samples, rows, window, 1])?;
    let noise = read(NOISE, &[settings.samples, rows, window, numbers])?;
    check(times.is_some() == noise.is_some(), format!("it has one of {TIME} and {NOISE}; give both or neither"))?;
    if let Some(times) = &times {
        let steps = c.diffusion.ok_or_else(|| format!("it has {TIME}, and the model has no diffusion head"))?.steps;
        let is_step = |&time: &f32| time.fract() == 0.0 && (0.0..steps as f32).contains(&time);
        check(times.iter().all(is_step), format!("{TIME} must be whole numbers from 0 to {}", steps - 1))?;
    }

    let mut examples = Vec::new();
    for row in 0..rows {
        let frames = (0..window).map(|timestep| batch.frame(row, timestep)).collect::<Result<Vec<_>>>()?;
        let task = batch.task(row)?;
        inputs::check_window(c, frames.iter())?;
        inputs::check_goals(c, &task.goals)?;
        task.instruction.iter().filter(|it| it.is_real).try_for_each(|it| inputs::check_instruction(c, it))?;
        let own = |all: &[f32], each: usize| -> Vec<f32> {
            all.chunks(window * each).skip(row).step_by(rows).flatten().copied().collect()
        };
        let draws = times.as_ref().zip(noise.as_ref()).map_or(Draws::Seeded(0), |(times, noise)| Draws::Given {
            times: own(times, 1).into_iter().map(|time| time as usize).collect(),
            noise: own(noise, numbers),
        });
        let counts = |(index, bit): (usize, f32)| bit != 0.0 && frames[index / numbers].is_real;
        let mask = own(&mask, numbers).into_iter().enumerate().map(counts).collect();
        examples.push((Inputs { task, frames }, Labels { actions: own(&actions, numbers), mask, draws }));
    }
    examples.retain(|(_, labels)| labels.labelled() > 0);
    check(!examples.is_empty(), "all its actions are masked; unmask some").map(|()| examples)
}
