//! Adafactor's state for each master, and its way from and to T5X's arrays.

use relume_diagnostic::{Diagnostic, Message, Result, message, setting};
use relume_formats::Checkpoint;
use relume_formats::write::Entry;
use relume_models::t5x_state;
use relume_tensor::{DType, Tensor};

use crate::adafactor::Adafactor;
use crate::parameters::{Layout, is_finite, stack, unstack};

#[derive(Clone)]
pub struct Moment {
    pub first: Option<Vec<f32>>,
    pub second: SecondMoment,
}

/// The running mean of a gradient's squares.
#[derive(Clone)]
pub enum SecondMoment {
    Whole(Vec<f32>),
    /// One for each of the master's rows, and each of its columns. If `rows_lead`, the former are T5X's `v_row`.
    Factored {
        rows: Vec<f32>,
        columns: Vec<f32>,
        rows_lead: bool,
    },
}

#[derive(Clone, Copy)]
enum Slot {
    M,
    V,
    VCol,
    VRow,
}

impl Moment {
    fn slot(&mut self, slot: Slot) -> Option<&mut Vec<f32>> {
        match (slot, &mut self.second) {
            (Slot::M, _) => self.first.as_mut(),
            (Slot::V, SecondMoment::Whole(v)) => Some(v),
            (Slot::VRow, SecondMoment::Factored { rows, columns, rows_lead }) => {
                Some(if *rows_lead { rows } else { columns })
            }
            (Slot::VCol, SecondMoment::Factored { rows, columns, rows_lead }) => {
                Some(if *rows_lead { columns } else { rows })
            }
            _ => None,
        }
    }
}

/// One of T5X's arrays of state.
struct Array {
    entry: Entry,
    slot: Slot,
    /// Its masters, and the elements before their axis.
    layers: Vec<usize>,
    outer: usize,
}

pub struct Moments {
    /// One for each master.
    pub all: Vec<Moment>,
    arrays: Vec<Array>,
}

impl Moments {
    /// All zeros.
    pub fn new(layout: &Layout, scan_axis: usize, optimizer: &Adafactor) -> Self {
        let (mut all, mut arrays) = (vec![None; layout.masters.len()], Vec::new());
        for (entry @ (name, _, shape), layers) in &layout.arrays {
            let (master, range) = &layout.masters[layers[0]];
            let axes = t5x_state::variables(std::slice::from_ref(entry), scan_axis).remove(0).axes.unwrap_or_default();
            let factors =
                optimizer.min_dim_size_to_factor.and_then(|min_size| t5x_state::factors(shape, &axes, min_size));
            // A plain matrix goes by size. Otherwise `v_row` has the axis `embed`, which is the first or the last.
            let embed = axes.iter().position(|&axis| axis == "embed");
            let rows_lead = match (shape.len(), master.layer_axis) {
                (2, None) => master.rows <= master.columns,
                _ => embed == axes.iter().position(|&axis| axis != "layers"),
            };
            let second = match factors {
                Some(_) => SecondMoment::Factored {
                    rows: vec![0.0; master.rows],
                    columns: vec![0.0; master.columns],
                    rows_lead,
                },
                None => SecondMoment::Whole(vec![0.0; range.len()]),
            };
            let moment = Moment { first: optimizer.momentum.map(|_| vec![0.0; range.len()]), second };
            layers.iter().for_each(|&layer| all[layer] = Some(moment.clone()));

            let outer: usize = master.layer_axis.map_or(1, |axis| shape[..axis].iter().product());
            let row_outer = embed.filter(|&embed| Some(embed) < master.layer_axis).map_or(1, |embed| shape[embed]);
            let [v_row, v_col] = factors.map_or([None, None], |shapes| shapes.map(Some));
            let slots = [
                ("m", Slot::M, optimizer.momentum.map(|_| shape.clone()), outer),
                ("v", Slot::V, v_row.is_none().then(|| shape.clone()), outer),
                ("v_col", Slot::VCol, v_col, outer / row_outer),
                ("v_row", Slot::VRow, v_row, row_outer),
            ];
            let scope = name.replacen("target/", "state/param_states/", 1);
            arrays.extend(slots.map(|(name, slot, shape, outer)| {
                let entry = (format!("{scope}/{name}"), DType::F32, shape.unwrap_or_else(|| vec![1]));
                Array { entry, slot, layers: layers.clone(), outer }
            }));
        }
        Self { all: all.into_iter().flatten().collect(), arrays }
    }

    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.arrays.iter().map(|array| &array.entry)
    }

    /// One of the `entries`.
    pub fn tensor(&mut self, index: usize) -> Tensor {
        let Array { entry: (_, _, shape), slot, layers, outer } = &self.arrays[index];
        let values: Option<Vec<_>> = layers.iter().map(|&layer| self.all[layer].slot(*slot).cloned()).collect();
        let joined = values.map(|values| stack(&values.iter().map(Vec::as_slice).collect::<Vec<_>>(), *outer));
        Tensor::from_f32(shape.clone(), joined.unwrap_or_else(|| vec![0.0]))
    }

    /// Reads a checkpoint's state. Returns whether it has any: a converted model has none, or zeros.
    pub fn restore(&mut self, checkpoint: &Checkpoint) -> Result<bool> {
        if !checkpoint.tensors.iter().any(|tensor| tensor.name.starts_with("state/param_states/")) {
            return Ok(false);
        }
        let mut has_any = false;
        let refusal = |fault: Message| {
            let remedy = message!("start the optimizer afresh with {}", setting("reset_optimizer"));
            Diagnostic::at(&checkpoint.path, fault).remedy(remedy)
        };
        for Array { entry: (name, _, shape), slot, layers, outer } in &self.arrays {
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
            if !is_finite(&values) || (!matches!(slot, Slot::M) && values.iter().any(|&value| value < 0.0)) {
                return Err(refusal(message!("{name} holds values that are negative or not finite")));
            }
            has_any |= values.iter().any(|&value| value != 0.0);
            for (index, &layer) in layers.iter().enumerate() {
                if let Some(own) = self.all[layer].slot(*slot) {
                    *own = unstack(&values, *outer, index, layers.len());
                }
            }
        }
        Ok(has_any)
    }
}
