//! Optimizers, and the running means that they keep.

mod adafactor;
mod adamw;

use relume_compute::learn::{Learner, Slab};
use relume_diagnostic::Result;
use relume_models::training::Master;
use serde::{Deserialize, Serialize};

pub use self::adafactor::Adafactor;
pub use self::adamw::AdamW;
use crate::options::OptimizerKind;
use crate::parameters::Layout;

/// The running means that a master may have, as T5X names them.
pub const SLOTS: [&str; 4] = ["m", "v", "v_col", "v_row"];

pub trait Optimizer {
    fn name(&self) -> &'static str;

    /// How it keeps the second moment of a master.
    fn factoring(&self, master: &Master) -> Factoring;

    /// Whether it keeps a first moment.
    fn has_momentum(&self) -> bool;

    /// Updates one master, and leaves its gradients as zeros. Returns whether all was finite.
    fn update(&self, learner: &mut Learner, update: Update<'_>) -> bool;
}

/// One master, at one step.
pub struct Update<'a> {
    /// The updates before this one.
    pub step: u64,
    pub rate: f64,
    pub columns: usize,
    pub gradients: &'a mut [f32],
    pub weights: &'a mut [f32],
    pub moments: Moments<'a>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OptimizerSettings {
    Adafactor(Adafactor),
    AdamW(AdamW),
}

impl OptimizerSettings {
    pub fn get(&self) -> &dyn Optimizer {
        match self {
            Self::Adafactor(own) => own,
            Self::AdamW(own) => own,
        }
    }

    pub fn kind(&self) -> OptimizerKind {
        match self {
            Self::Adafactor(_) => OptimizerKind::Adafactor,
            Self::AdamW(_) => OptimizerKind::AdamW,
        }
    }
}

/// How the mean of a gradient's squares is kept.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Factoring {
    /// One for each weight.
    Whole,
    /// One for each of the master's rows in `v_row`, and for each of its columns in `v_col`.
    RowsLead,
    /// The other way round.
    ColumnsLead,
}

impl Factoring {
    pub fn new(is_factored: bool, rows_lead: bool) -> Self {
        match (is_factored, rows_lead) {
            (false, _) => Self::Whole,
            (true, true) => Self::RowsLead,
            (true, false) => Self::ColumnsLead,
        }
    }
}

/// The [`SLOTS`] of one master. Those that it lacks are empty.
pub struct Moments<'a> {
    pub m: &'a mut [f32],
    pub v: &'a mut [f32],
    pub v_col: &'a mut [f32],
    pub v_row: &'a mut [f32],
    pub factoring: Factoring,
}

/// The moments of all masters.
pub struct OptimizerState {
    values: Slab,
    /// For each master, where each slot starts and where the last ends.
    places: Vec<([usize; SLOTS.len() + 1], Factoring)>,
}

impl OptimizerState {
    /// All zeros, which cost nothing until they are touched.
    pub fn new(layout: &Layout, has_momentum: bool, factoring: impl Fn(&Master) -> Factoring) -> Result<Self> {
        let (mut places, mut end) = (Vec::new(), 0);
        for (master, range) in &layout.masters {
            let (factoring, first) = (factoring(master), if has_momentum { range.len() } else { 0 });
            let lengths = match factoring {
                Factoring::Whole => [0, first, range.len(), 0, 0],
                Factoring::RowsLead => [0, first, 0, master.columns, master.rows],
                Factoring::ColumnsLead => [0, first, 0, master.rows, master.columns],
            };
            let bounds = lengths.map(|length| {
                end += length;
                end
            });
            places.push((bounds, factoring));
        }
        Ok(Self { values: Slab::new(end)?, places })
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&*self.values)
    }

    pub fn moments(&mut self, master: usize) -> Moments<'_> {
        let (bounds, factoring) = self.places[master];
        let mut rest = &mut self.values[bounds[0]..];
        let [m, v, v_col, v_row] = std::array::from_fn(|slot| {
            rest.split_off_mut(..bounds[slot + 1] - bounds[slot]).expect("the slots were counted")
        });
        Moments { m, v, v_col, v_row, factoring }
    }

    /// One of the [`SLOTS`] of a master.
    pub fn slot(&self, master: usize, slot: usize) -> &[f32] {
        let (bounds, _) = self.places[master];
        &self.values[bounds[slot]..bounds[slot + 1]]
    }

    pub fn slot_mut(&mut self, master: usize, slot: usize) -> &mut [f32] {
        let (bounds, _) = self.places[master];
        &mut self.values[bounds[slot]..bounds[slot + 1]]
    }
}
