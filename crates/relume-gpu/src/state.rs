//! Refused allocations and a recurrent state, which has a row for each sequence and outlives any step. A refusal
//! spoils only the rows of the sequences that it met, until those start again.

use relume_compute::Span;

use crate::Gpu;
use crate::buffer::Buffer;

impl Gpu {
    /// Whether the spans can be run from `inputs` and `state`. If not, their rows of the state and `out` are spoilt.
    pub(crate) fn can_carry(&self, inputs: &[&Buffer], spans: &[Span], state: &mut Buffer, out: &Buffer) -> bool {
        if let Some(bytes) = state.refused() {
            self.reshape(state, state.shape());
            state.spoilt_rows = (0..state.rows).map(|row| (row, bytes)).collect();
        }
        spans.iter().filter(|span| span.position == 0).for_each(|span| _ = state.spoilt_rows.remove(&span.slot));
        let refused = inputs.iter().chain([&&*state, &out]).find_map(|buffer| buffer.refused());
        let Some(bytes) = refused.or_else(|| spans.iter().find_map(|span| state.spoilt_rows.get(&span.slot).copied()))
        else {
            return true;
        };
        state.spoilt_rows.extend(spans.iter().map(|span| (span.slot, bytes)));
        out.spoil(bytes);
        false
    }
}
