//! RWKV's WKV. A task takes one head of one sequence through all its rows, while its state stays in L1.
//!
//! A head's state has a row for each key and a column for each value. Columns change independently, so both versions
//! vectorise along them, and need no sums across lanes.

mod v6;
mod v7;

pub use self::v6::wkv6;
pub use self::v7::wkv7;
use super::Workers;
use super::memory::Buffer;
use super::pool::Disjoint;
use crate::Span;

/// One token of one head.
struct Token<'a> {
    row: usize,
    /// The head's first.
    column: usize,
    state: &'a mut [f32],
    out: &'a mut [f32],
    scratch: &'a mut [f32],
}

/// The sizes of a call.
#[derive(Clone, Copy)]
struct Heads {
    width: usize,
    head_size: usize,
    /// The multiplications for each element of the state, with each token.
    products: usize,
    /// How many vectors of a head's size a token needs as scratch.
    scratch: usize,
}

impl Heads {
    fn each_token(
        self,
        workers: &mut Workers,
        spans: &[Span],
        (state, out): (&mut Buffer, &mut Buffer),
        step: impl Fn(Token<'_>) + Sync,
    ) {
        let (Self { width, head_size: size, .. }, rows) = (self, spans.iter().map(|span| span.rows).sum::<usize>());
        let heads = width / size;
        assert!(state.width == width * size);
        assert!(spans.iter().enumerate().all(|(i, span)| spans[..i].iter().all(|other| other.slot != span.slot)));
        let (state, out) = (Disjoint::new(state.values_mut()), Disjoint::new(out.reshape(rows, width)));

        workers.run(spans.len() * heads, self.products * rows * width * size, |task, local| {
            let (span, column) = (&spans[task / heads], task % heads * size);
            let first_row: usize = spans[..task / heads].iter().map(|span| span.rows).sum();
            let start = (span.slot * width + column) * size;
            // SAFETY: the slots differ, and each task has one head of one of them.
            let state = unsafe { state.slice(start..start + size * size) };
            if span.position == 0 {
                state.fill(0.0);
            }
            let scratch = local.widened.take(self.scratch * size);
            for row in first_row..first_row + span.rows {
                // SAFETY: no other task has this head of this row.
                let out = unsafe { out.slice(row * width + column..row * width + column + size) };
                step(Token { row, column, state, out, scratch });
            }
        });
    }
}
