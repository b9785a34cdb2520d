//! How a run's steps are stored: as T5X's, or as a model of another framework with the state beside it.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use relume_diagnostic::{Diagnostic, Result};
use relume_formats::write::{self, Entry, t5x};
use relume_models::Peft;
use relume_models::fine_tune::FineTune;
use relume_tensor::{DType, Tensor};

use crate::folder::{STEP, T5X_STEP, TREE};
use crate::job::ModelWriter;
use crate::optimizer::SLOTS;
use crate::parameters::is_finite;
use crate::state::TrainState;
use crate::t5x::Arrays;
use crate::tape::Trainer;

/// The optimizer's moments, and the masters too: a framework's layout need not give those back bit for bit.
pub const STATE: &str = "optimizer.safetensors";

pub enum Store {
    T5x(Arrays),
    /// The side files are the run's, as Octo's loader wants them.
    Octo(Arc<FineTune>),
    /// The `files`, such as the tokenizer's, go with each step, so that any step is a model by itself.
    Framework {
        model: Model,
        files: Vec<(String, Vec<u8>)>,
    },
}

pub enum Model {
    Whole(Box<dyn ModelWriter>),
    Adapter(Peft),
}

impl Store {
    pub fn step_name(&self, step: u64) -> String {
        match self {
            Self::T5x(_) => format!("{T5X_STEP}{step}"),
            Self::Octo(_) => step.to_string(),
            Self::Framework { .. } => format!("{STEP}{step}"),
        }
    }

    /// Fills the empty folder of a step.
    pub fn save(&self, state: &TrainState, folder: &Path) -> Result<()> {
        let Trainer { layout, weights, .. } = &state.trainer;
        match self {
            Self::T5x(arrays) => {
                return t5x::fill_step(folder, &arrays.variables, &mut |index| Ok(arrays.tensor(index, state)));
            }
            Self::Octo(model) => {
                let leaves = model.leaves();
                relume_formats::write_orbax(&folder.join(TREE), &leaves, |index| {
                    let trained = layout.arrays.iter().position(|((name, ..), _)| name == leaves[index]);
                    trained.map_or_else(|| model.leaf(leaves[index]), |array| Ok(layout.tensor(array, weights)))
                })?;
            }
            Self::Framework { model, files } => {
                let values = |name: &str| layout.named(name, weights);
                match model {
                    Model::Whole(writer) => writer.write(&values, folder)?,
                    Model::Adapter(peft) => peft.write(&values, folder)?,
                }
                files.iter().try_for_each(|(name, content)| write::file(&folder.join(name), content))?;
            }
        }
        let (entries, places): (Vec<_>, Vec<_>) = state_tensors(state).into_iter().unzip();
        relume_formats::write_safetensors(&folder.join(STATE), false, &entries, |index| {
            let values = match places[index] {
                (master, Some(slot)) => state.optimizer.slot(master, slot),
                (master, None) => &weights[layout.masters[master].1.clone()],
            };
            Ok(Tensor::from_f32(vec![values.len()], values.to_vec()))
        })
    }
}

/// Each with its master, and its slot unless it is the master's own values.
fn state_tensors(state: &TrainState) -> Vec<(Entry, (usize, Option<usize>))> {
    let mut tensors = Vec::new();
    for (index, (master, range)) in state.trainer.layout.masters.iter().enumerate() {
        let slots = (0..SLOTS.len()).map(|slot| (SLOTS[slot], Some(slot), state.optimizer.slot(index, slot).len()));
        for (name, slot, len) in [("master", None, range.len())].into_iter().chain(slots).filter(|(.., len)| *len > 0) {
            tensors.push(((format!("{}/{name}", master.name), DType::F32, vec![len]), (index, slot)));
        }
    }
    tensors
}

/// Reads the masters and the moments from the folder of a step that is not T5X's.
pub fn restore(state: &mut TrainState, folder: &Path) -> Result<()> {
    let path = folder.join(STATE);
    let damaged =
        |fault: String| Diagnostic::at(&path, fault).remedy("remove this step's folder to go on from the one before");
    let stored: HashMap<_, _> = relume_formats::read_safetensors(&path)?.into_iter().collect();
    for ((name, dtype, shape), place) in state_tensors(state) {
        let tensor = stored.get(&name).filter(|tensor| (tensor.dtype(), tensor.shape()) == (dtype, &shape));
        let tensor = tensor.ok_or_else(|| damaged(format!("it has no {name} of {} floats", shape[0])))?;
        let values = match place {
            (master, Some(slot)) => state.optimizer.slot_mut(master, slot),
            (master, None) => &mut state.trainer.weights[state.trainer.layout.masters[master].1.clone()],
        };
        dtype.decode(tensor.bytes(), values);
        tensor.bytes().release();
        if !is_finite(values) {
            return Err(damaged(format!("{name} holds values that are not finite")));
        }
    }
    Ok(())
}
