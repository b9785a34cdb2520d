//! The kernels of training: products with weights that change or are frozen, gradients, the loss and the optimizer's sweeps.
//!
//! Every sum is cut into pieces by the operands' shapes alone, and the pieces are added in order, so that no result
//! depends on the number of threads. Kernels panic on operands that do not fit together.

mod activation;
mod adam;
mod attention;
mod columns;
mod elements;
mod frozen;
mod images;
mod loss;
mod product;
mod rows;
mod state;
mod sweeps;
mod thin;
mod view;
mod wkv;

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

pub use self::adam::AdamStep;
pub use self::attention::{Attended, QueryKeyRanges, Visible};
pub use self::columns::GroupNorm;
pub use self::loss::{Loss, Scored};
pub use self::rows::Masks;
pub use self::sweeps::Factors;
pub use self::view::MatrixView;
pub use self::wkv::Recurrence;
use super::Cpu;
use super::memory::{Buffer, Pages, Scratch};
use super::simd::Simd;
use crate::Result;

/// The rows whose part of a sum over all rows is one task's.
const BLOCK: usize = 32;

/// Probabilities below this count as zero. They would add nothing to a sum, but their products are subnormal numbers,
/// on which some processors are a hundred times slower.
const NEGLIGIBLE: f32 = 1e-24;

/// `probability · factor`, or zero if that is negligible.
#[inline(always)]
fn share<S: Simd>(s: S, probability: S::F, factor: S::F) -> S::F {
    s.max(s.splat(0.0), s.mul_add(probability, factor, s.splat(-NEGLIGIBLE)))
}

/// A [`Cpu`], with the working memory of training.
pub struct Learner {
    cpu: Arc<Cpu>,
    /// The left operand of a product, if it came transposed or is to be rounded.
    upright: Scratch,
    /// Each task's share of a sum.
    partial: Scratch,
    /// What the way back through a frozen matrix has made of one operand.
    widened: Scratch,
    /// Those of a WKV, with a row for each sequence.
    states: Buffer,
    /// Those of a few images, for a convolution.
    patches: Activations,
}

impl Learner {
    /// Allocates nothing until a kernel needs it.
    pub fn new(cpu: Cpu) -> Self {
        let (upright, partial, widened, states, patches) = Default::default();
        Self { cpu: Arc::new(cpu), upright, partial, widened, states, patches }
    }

    /// The backend that packs frozen matrices for it.
    pub fn cpu(&self) -> &Arc<Cpu> {
        &self.cpu
    }

    /// The threads in use, the caller's included.
    pub fn threads(&self) -> usize {
        self.cpu.threads()
    }
}

/// Activations or their gradients, `[rows, width]`. Its memory only grows.
#[derive(Default)]
pub struct Activations(Buffer, usize);

impl Activations {
    /// Gives it a shape, and no particular content.
    pub fn reshape(&mut self, rows: usize, width: usize) -> &mut [f32] {
        self.1 = self.1.max(rows * width * size_of::<f32>());
        self.0.reshape(rows, width)
    }

    /// One for each token.
    pub fn rows(&self) -> usize {
        self.0.rows
    }

    /// The values in a row.
    pub fn width(&self) -> usize {
        self.0.width
    }

    /// `[rows, width]`.
    pub fn shape(&self) -> [usize; 2] {
        [self.0.rows, self.0.width]
    }

    /// The bytes of the largest shape that it has had.
    pub fn capacity(&self) -> usize {
        self.1
    }

    /// Row by row.
    pub fn values(&self) -> &[f32] {
        self.0.values()
    }

    /// Row by row.
    pub fn values_mut(&mut self) -> &mut [f32] {
        self.0.values_mut()
    }

    /// As an operand of a product.
    pub fn grid(&self) -> MatrixView<'_> {
        MatrixView::new(self.values(), self.width())
    }
}

/// Many floats that live long, such as all of a model's weights, on huge pages. They start as zeros.
pub struct Slab(Pages);

impl Slab {
    /// Costs nothing until it is touched.
    pub fn new(count: usize) -> Result<Self> {
        Pages::new(count.saturating_mul(size_of::<f32>()), true).map(Self)
    }
}

impl Deref for Slab {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        self.0.get()
    }
}

impl DerefMut for Slab {
    fn deref_mut(&mut self) -> &mut [f32] {
        self.0.get_mut()
    }
}

/// Adds to `total` each of the `shares`, which are as long as it, in order.
fn add_shares(shares: &[f32], total: &mut [f32]) {
    for share in shares.chunks_exact(total.len()) {
        total.iter_mut().zip(share).for_each(|(total, share)| *total += share);
    }
}
