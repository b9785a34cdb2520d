//! Plays a tape backwards.

use std::mem;

use relume_compute::learn::{Activations, Learner};

use super::dropout::OwnedMasks;
use super::{Attention, Matrix, Operation, Recording, Value};

/// The gradients of the results that are still waiting for their operation.
struct Waiting<'a> {
    by_value: Vec<Option<Activations>>,
    spare: &'a mut Vec<Activations>,
    sheets: &'a [Activations],
}

impl Waiting<'_> {
    fn take(&mut self, value: Value) -> Activations {
        self.by_value[value.0].take().expect("every result leads to the loss")
    }

    /// Memory for the gradient of `value`. Reusing it at one width keeps a narrow sheet from taking a wide one's room.
    fn blank(&mut self, value: Value) -> Activations {
        let like = &self.sheets[value.0];
        let found = self.spare.iter().rposition(|sheet| sheet.width() == like.width());
        let mut sheet = found.map(|at| self.spare.remove(at)).unwrap_or_default();
        sheet.reshape(like.rows(), like.width());
        sheet
    }

    /// The gradient of `value` so far, and whether there is any.
    fn so_far(&mut self, value: Value) -> (&mut Activations, bool) {
        let has_begun = self.by_value[value.0].is_some();
        let sheet = if has_begun { self.take(value) } else { self.blank(value) };
        (self.by_value[value.0].insert(sheet), has_begun)
    }

    fn set(&mut self, value: Value, gradient: Activations) {
        assert!(self.by_value[value.0].replace(gradient).is_none(), "only a product or a norm adds to a gradient");
    }
}

struct Player<'a> {
    learner: &'a mut Learner,
    weights: &'a [f32],
    gradients: &'a mut [f32],
    waiting: Waiting<'a>,
}

impl Recording {
    /// Adds to the weights' `gradients`. The pass must end in a product, whose sheet now holds its gradient.
    pub fn backward(&mut self, gradients: &mut [f32]) {
        let Self { learner, weights, sheets, used, operations, spare, .. } = self;
        let waiting = Waiting { by_value: (0..*used).map(|_| None).collect(), spare, sheets };
        let mut player = Player { learner, weights, gradients, waiting };
        let Some(Operation::Product { parts, x, out }) = operations.pop() else { panic!("a pass ends with its head") };
        player.product(&parts, x, &sheets[out.0]);
        for operation in mem::take(operations).into_iter().rev() {
            player.play(operation);
        }
    }
}

impl Player<'_> {
    fn play(&mut self, operation: Operation) {
        let sheets = self.waiting.sheets;
        let spent = match operation {
            Operation::Gather { table, ids, out } => {
                let (dy, rows) = (self.waiting.take(out), &mut self.gradients[table.range]);
                for (dy, id) in dy.values().chunks_exact(table.columns).zip(ids) {
                    rows[id as usize * table.columns..].iter_mut().zip(dy).for_each(|(sum, dy)| *sum += dy);
                }
                dy
            }
            Operation::Norm { scale, epsilon, x, out } => {
                let (dy, (dx, has_begun)) = (self.waiting.take(out), self.waiting.so_far(x));
                if !has_begun {
                    dx.values_mut().fill(0.0);
                }
                let mut dscale = vec![0.0; dy.width()];
                self.learner.norm_back((&scale.read(self.weights), epsilon), &sheets[x.0], &dy, dx, &mut dscale);
                scale.add_to(self.gradients, &dscale);
                dy
            }
            Operation::Product { parts, x, out } => {
                let dy = self.waiting.take(out);
                self.product(&parts, x, &dy);
                dy
            }
            Operation::Activate { activations, masks, x, out } => {
                let (dy, mut dx) = (self.waiting.take(out), self.waiting.blank(x));
                let masks = masks.as_ref().map(OwnedMasks::lend);
                self.learner.activate_back(&activations, masks, &sheets[x.0], &dy, &mut dx);
                self.waiting.set(x, dx);
                dy
            }
            Operation::Attend { attention, out } => {
                let dy = self.waiting.take(out);
                self.attend(&attention, &dy);
                dy
            }
            Operation::Mix { factor, masks, addend, x } => {
                let (dy, mut dx) = (self.waiting.take(x), self.waiting.blank(x));
                self.learner.mix(Some(&dy), factor, masks.as_ref().map(OwnedMasks::lend), None, &mut dx);
                self.waiting.set(x, dx);
                match addend {
                    Some(addend) => return self.waiting.set(addend, dy),
                    None => dy,
                }
            }
        };
        self.waiting.spare.push(spent);
    }

    fn product(&mut self, parts: &[Matrix], x: Value, dy: &Activations) {
        let (input, (dx, has_begun)) = (self.waiting.sheets[x.0].grid(), self.waiting.so_far(x));
        let (mut column, width) = (0, dx.width());
        for part in parts {
            let dy = dy.grid().columns(column..column + part.outputs());
            let (a, b) = if part.is_turned { (dy, input) } else { (input, dy) };
            self.learner.multiply(a.turned(), b, &mut self.gradients[part.range.clone()], part.columns, true);
            let adds = has_begun || column > 0;
            self.learner.multiply(dy, part.grid(self.weights).turned(), dx.values_mut(), width, adds);
            column += part.outputs();
        }
    }

    fn attend(&mut self, attention: &Attention, dy: &Activations) {
        let Attention { queries, memory, bias, .. } = attention;
        let mut dqueries = self.waiting.blank(*queries);
        let mut dmemory = (memory != queries).then(|| self.waiting.blank(*memory));
        let mut dbias = bias.as_ref().map(|(_, table)| vec![0.0; table.len()]);
        let operands = attention.operands(self.waiting.sheets);
        self.learner.attend_back(operands, dy, &mut dqueries, dmemory.as_mut(), dbias.as_deref_mut());
        self.waiting.set(*queries, dqueries);
        if let Some(dmemory) = dmemory {
            self.waiting.set(*memory, dmemory);
        }
        if let (Some((places, _)), Some(dbias)) = (bias, dbias) {
            places.add_to(self.gradients, &dbias);
        }
    }
}
