//! A policy's examples: the windows of a dataset, or the rows of a ready batch.

use std::iter::repeat_n;
use std::path::Path;
use std::thread;

use relume_diagnostic::{At, Diagnostic, Result};
use relume_models::fine_tune::{Draws, FineTune, Frame, Inputs, Instruction, Labels, Settings, Task};
use relume_tensor::{Bytes, DType, Tensor};
use relume_text::Tokenizer;

use crate::demonstrations::{Modality, Observations, Targets, Window, Windows};
use crate::random::Fingerprint;

/// The most held-out windows that an evaluation scores.
const EVALUATED: usize = 256;

/// Equal ones have equal inputs.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Id {
    Row(usize),
    Window(Window),
}

pub enum Examples {
    Ready { rows: Vec<(Inputs, Labels)>, fingerprint: String },
    Recorded(Box<Recorded>),
}

pub struct Recorded {
    windows: Windows,
    /// Those of the dataset, if any is used.
    instructions: Vec<Instruction>,
    /// What stands in for one, if the model reads any.
    no_instruction: Option<Instruction>,
    has_proprio: bool,
}

impl Examples {
    pub fn ready(path: &Path, model: &mut FineTune, settings: &Settings, note: &dyn Fn(&Diagnostic)) -> Result<Self> {
        let (tensors, mut fingerprint) = (relume_formats::read_safetensors(path)?, Fingerprint::new());
        tensors.iter().for_each(|(_, tensor)| tensor.for_each_run(|run| fingerprint.add(bytemuck::cast_slice(run))));
        let rows = model.read_batch(&tensors, settings, &|remark| note(&remark)).at(path)?;
        Ok(Self::Ready { rows, fingerprint: fingerprint.text() })
    }

    /// `tokenizer` is asked for only if an instruction is to be read.
    pub fn recorded(
        windows: Windows,
        model: &FineTune,
        tokenizer: std::result::Result<&Tokenizer, &Diagnostic>,
        note: &dyn Fn(&Diagnostic),
    ) -> Result<Self> {
        let (interface, mut instructions, mut cut) = (model.interface(), Vec::new(), Vec::new());
        if let Some(tokens) = interface.instruction_tokens.filter(|_| windows.sampling().modality != Modality::Image) {
            for text in windows.data().instructions() {
                let ids = tokenizer?.encode_bare(relume_text::enough_for(text, tokens)).map_err(Diagnostic::input)?;
                cut.extend((ids.len() >= tokens).then_some(text));
                instructions.extend(model.instruction(ids)?);
            }
            if let Some(first) = cut.first() {
                let (count, first, most) = (cut.len(), first.chars().take(100).collect::<String>(), tokens - 1);
                let cause = format!(
                    "the policy reads {most} tokens, which cuts {count} of the instructions, such as {first:?}"
                );
                note(&Diagnostic::warning(cause));
            }
        }
        let (no_instruction, has_proprio) = (model.instruction(Vec::new())?, interface.proprio > 0);
        Ok(Self::Recorded(Box::new(Recorded { windows, instructions, no_instruction, has_proprio })))
    }

    /// Those of an epoch.
    pub fn count(&self) -> usize {
        match self {
            Self::Ready { rows, .. } => rows.len(),
            Self::Recorded(own) => own.windows.training_windows(),
        }
    }

    /// Of the data, and of the ids that its instructions have.
    pub fn fingerprint(&self) -> String {
        match self {
            Self::Ready { fingerprint, .. } => fingerprint.clone(),
            Self::Recorded(own) => {
                let mut ids = Fingerprint::new();
                own.instructions.iter().for_each(|instruction| ids.add(&instruction.ids));
                own.windows.data().fingerprint() + &ids.text()
            }
        }
    }

    /// All that any example may have, some more than once.
    pub fn instructions(&self) -> Vec<&Instruction> {
        match self {
            Self::Ready { rows, .. } => {
                rows.iter().filter_map(|(inputs, _)| inputs.task.instruction.as_ref()).collect()
            }
            Self::Recorded(own) => own.instructions.iter().chain(&own.no_instruction).collect(),
        }
    }

    /// The batch of `size` that follows so many `taken` examples. A ready batch is the same each time.
    pub fn batch(&self, taken: u64, size: usize) -> Vec<Id> {
        match self {
            Self::Ready { rows, .. } => (0..rows.len()).map(Id::Row).collect(),
            Self::Recorded(own) => {
                (taken..taken + size as u64).map(|index| Id::Window(own.windows.draw(index))).collect()
            }
        }
    }

    /// Those that an evaluation scores. With both ways to tell a task, each way has half.
    pub fn held_out(&self) -> Vec<Id> {
        let Self::Recorded(own) = self else { return self.batch(0, 0) };
        let with_goal = match own.windows.sampling().modality {
            Modality::Language => &[false][..],
            Modality::Image => &[true],
            Modality::Multimodal => &[false, true],
        };
        with_goal
            .iter()
            .flat_map(|&goal| own.windows.held_out(EVALUATED / with_goal.len(), goal))
            .map(Id::Window)
            .collect()
    }

    /// The `seed` decides a diffusion's draws, unless a ready batch has them.
    pub fn labels(&self, id: Id, seed: u64) -> Labels {
        match (self, id) {
            (Self::Ready { rows, .. }, Id::Row(row)) => match &rows[row].1 {
                own @ Labels { draws: Draws::Seeded(_), .. } => Labels { draws: Draws::Seeded(seed), ..own.clone() },
                own => own.clone(),
            },
            (Self::Recorded(own), Id::Window(window)) => {
                let Targets { action, action_pad_mask, timestep_pad_mask } = own.windows.targets(&window);
                let (horizon, numbers) = (own.windows.sampling().horizon, action.len() / action_pad_mask.len());
                let counts =
                    |(at, is_real): (usize, bool)| repeat_n(is_real && timestep_pad_mask[at / horizon], numbers);
                let mask = action_pad_mask.into_iter().enumerate().flat_map(counts).collect();
                Labels { actions: action, mask, draws: Draws::Seeded(seed) }
            }
            _ => unreachable!("an id is of the examples that gave it"),
        }
    }

    /// Reads and augments them on so many `threads`.
    pub fn inputs(&self, ids: &[Id], threads: usize) -> Result<Vec<Inputs>> {
        let one = |&id: &Id| match (self, id) {
            (Self::Ready { rows, .. }, Id::Row(row)) => Ok(rows[row].0.clone()),
            (Self::Recorded(own), Id::Window(window)) => own.inputs(&window),
            _ => unreachable!("an id is of the examples that gave it"),
        };
        let read = |ids: &[Id]| ids.iter().map(one).collect::<Result<Vec<_>>>();
        let (own, rest) = ids.split_at(ids.len().div_ceil(threads));
        thread::scope(|scope| {
            let others: Vec<_> = rest.chunks(own.len().max(1)).map(|ids| scope.spawn(|| read(ids))).collect();
            let mut all = read(own)?;
            for other in others {
                all.extend(other.join().expect("reading examples does not panic")?);
            }
            Ok(all)
        })
    }
}

impl Recorded {
    fn inputs(&self, window: &Window) -> Result<Inputs> {
        let (Observations { cameras, proprio }, sampling) =
            (self.windows.observations(window)?, self.windows.sampling());
        let frame = |slot: usize| Frame {
            inputs: Default::default(),
            is_real: window.frame + slot + 1 >= sampling.window,
            masked: Default::default(),
        };
        let instruction = window.instruction.and_then(|index| self.instructions.get(index));
        let mut task =
            Task { instruction: instruction.or(self.no_instruction.as_ref()).cloned(), goals: Default::default() };
        let mut frames: Vec<_> = (0..sampling.window).map(frame).collect();
        for ((camera, [height, width]), own) in sampling.cameras.iter().zip(cameras) {
            let (name, shape) = (format!("image_{camera}"), [*height, *width, 3]);
            let tensor = |shape: Vec<usize>, rgb: Vec<u8>| {
                Tensor::new(DType::U8, shape, Bytes::new(rgb)).expect("it was resized")
            };
            let pictures = tensor([&[sampling.window][..], &shape].concat(), own.rgb);
            for (slot, (frame, is_present)) in frames.iter_mut().zip(own.pad_mask).enumerate() {
                frame
                    .inputs
                    .insert(name.clone(), pictures.rows(slot..slot + 1).reshape(&shape).expect("it is one picture"));
                frame.masked.extend((!is_present).then(|| name.clone()));
            }
            task.goals.extend(own.goal.map(|rgb| (name, tensor(shape.into(), rgb))));
        }
        if self.has_proprio {
            for (frame, own) in frames.iter_mut().zip(proprio.chunks(proprio.len() / sampling.window)) {
                frame.inputs.insert("proprio".into(), Tensor::from_f32(vec![own.len()], own.to_vec()));
            }
        }
        Ok(Inputs { task, frames })
    }
}
