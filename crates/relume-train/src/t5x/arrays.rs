//! The masters and Adafactor's state, as the arrays of a T5X checkpoint.

use relume_diagnostic::{Diagnostic, Message, Result, message, setting};
use relume_formats::Checkpoint;
use relume_formats::write::Entry;
use relume_formats::write::t5x::Variable;
use relume_models::t5x_state;
use relume_models::training::Master;
use relume_tensor::{DType, Tensor};

use crate::optimizer::{Adafactor, Factoring, OptimizerState, SLOTS};
use crate::parameters::{Layout, is_finite, stack, unstack};
use crate::state::TrainState;

/// One of T5X's arrays of state.
struct Array {
    entry: Entry,
    /// Which of the [`SLOTS`].
    slot: usize,
    /// Its masters, and the elements before their axis.
    layers: Vec<usize>,
    outer: usize,
}

pub struct Arrays {
    /// The parameters, the optimizer's state and the step.
    pub variables: Vec<Variable>,
    of_state: Vec<Array>,
}

/// The names of the axes of a master's array.
fn axes(master: &Master, scan_axis: usize) -> Vec<&'static str> {
    t5x_state::variables(std::slice::from_ref(&master.array), scan_axis).remove(0).axes.unwrap_or_default()
}

/// The shapes of `v_row` and `v_col`, if the array is factored.
fn factors(master: &Master, axes: &[&'static str], optimizer: &Adafactor) -> Option<[Vec<usize>; 2]> {
    t5x_state::factors(&master.array.2, axes, optimizer.min_dim_size_to_factor?)
}

pub fn factoring(master: &Master, scan_axis: usize, optimizer: &Adafactor) -> Factoring {
    let axes = axes(master, scan_axis);
    // A plain matrix goes by size. Otherwise `v_row` has the axis `embed`, which is the first or the last.
    let rows_lead = match (master.array.2.len(), master.layer_axis) {
        (2, None) => master.rows <= master.columns,
        _ => axes.iter().position(|&axis| axis == "embed") == axes.iter().position(|&axis| axis != "layers"),
    };
    Factoring::new(factors(master, &axes, optimizer).is_some(), rows_lead)
}

impl Arrays {
    pub fn new(layout: &Layout, scan_axis: usize, optimizer: &Adafactor) -> Self {
        let mut of_state = Vec::new();
        for ((name, _, shape), layers) in &layout.arrays {
            let (master, _) = &layout.masters[layers[0]];
            let axes = axes(master, scan_axis);
            let embed = axes.iter().position(|&axis| axis == "embed");
            let outer: usize = master.layer_axis.map_or(1, |axis| shape[..axis].iter().product());
            let row_outer = embed.filter(|&embed| Some(embed) < master.layer_axis).map_or(1, |embed| shape[embed]);
            let [v_row, v_col] = factors(master, &axes, optimizer).map_or([None, None], |shapes| shapes.map(Some));
            let slots = [
                (optimizer.momentum.map(|_| shape.clone()), outer),
                (v_row.is_none().then(|| shape.clone()), outer),
                (v_col, outer / row_outer),
                (v_row, row_outer),
            ];
            let scope = name.replacen("target/", "state/param_states/", 1);
            of_state.extend(slots.into_iter().enumerate().map(|(slot, (shape, outer))| {
                let entry = (format!("{scope}/{}", SLOTS[slot]), DType::F32, shape.unwrap_or_else(|| vec![1]));
                Array { entry, slot, layers: layers.clone(), outer }
            }));
        }
        let step: Entry = (t5x_state::STEP.into(), DType::I32, Vec::new());
        let parameters = layout.arrays.iter().map(|(entry, _)| entry);
        let entries: Vec<_> =
            parameters.chain(of_state.iter().map(|array| &array.entry)).chain([&step]).cloned().collect();
        Self { variables: t5x_state::variables(&entries, scan_axis), of_state }
    }

    /// One of the `variables`.
    pub fn tensor(&self, index: usize, state: &TrainState) -> Tensor {
        let layout = &state.trainer.layout;
        match index.checked_sub(layout.arrays.len()).map(|index| self.of_state.get(index)) {
            None => layout.tensor(index, &state.trainer.weights),
            Some(Some(Array { entry: (_, _, shape), slot, layers, outer })) => {
                let layers: Vec<_> = layers.iter().map(|&layer| state.optimizer.slot(layer, *slot)).collect();
                Tensor::from_f32(shape.clone(), if layers[0].is_empty() { vec![0.0] } else { stack(&layers, *outer) })
            }
            Some(None) => t5x_state::step_tensor(state.step).expect("the last step was checked"),
        }
    }

    /// Reads a checkpoint's state. Returns whether it has any: a converted model has none, or zeros.
    pub fn restore(&self, checkpoint: &Checkpoint, state: &mut OptimizerState) -> Result<bool> {
        if !checkpoint.tensors.iter().any(|tensor| tensor.name.starts_with("state/param_states/")) {
            return Ok(false);
        }
        let mut has_any = false;
        let refusal = |fault: Message| {
            let remedy = message!("start the optimizer afresh with {}", setting("reset_optimizer"));
            Diagnostic::at(&checkpoint.path, fault).remedy(remedy)
        };
        for Array { entry: (name, _, shape), slot, layers, outer } in &self.of_state {
            let missing =
                || refusal(message!("its optimizer state has no {name}, so it is not a whole one of Adafactor"));
            let stored = checkpoint.get(name).ok_or_else(missing)?;
            if stored.shape.as_ref() != Some(shape) {
                let found = stored.shape.as_deref().unwrap_or_default();
                return Err(refusal(message!("{name} is {found:?}, but the settings of Adafactor give {shape:?}")));
            }
            let values =
                stored.read().map_err(|error| refusal(message!("its optimizer state is unreadable ({})", error)))?;
            let values = values.to_f32();
            if !is_finite(&values) || (SLOTS[*slot] != "m" && values.iter().any(|&value| value < 0.0)) {
                return Err(refusal(message!("{name} holds values that are negative or not finite")));
            }
            has_any |= values.iter().any(|&value| value != 0.0);
            for (index, &layer) in layers.iter().enumerate() {
                if let own @ [_, ..] = state.slot_mut(layer, *slot) {
                    own.copy_from_slice(&unstack(&values, *outer, index, layers.len()));
                }
            }
        }
        Ok(has_any)
    }
}
