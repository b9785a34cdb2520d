//! From each operation to its dispatches. A `#[repr(C)]` struct here mirrors the kernel's parameters of the same name.

mod attention;
mod elements;
mod moves;
mod norms;
mod product;
mod recurrence;
mod results;

use std::ops::Range;

use relume_compute::Span;

/// The spans cut to `rows` of their batch, each with its first row among those.
fn spans_within(spans: &[Span], rows: Range<usize>) -> impl Iterator<Item = (usize, Span)> + Clone {
    let placed = spans.iter().scan(0, |next, span| Some((std::mem::replace(next, *next + span.rows), span)));
    placed.filter_map(move |(first, span)| {
        let own = first.max(rows.start)..rows.end.min(first + span.rows);
        let cut = Span { rows: own.len(), position: span.position + own.start - first, ..*span };
        (!own.is_empty()).then(|| (own.start - rows.start, cut))
    })
}
