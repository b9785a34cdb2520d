//! Asks for weights before they are needed, so that memory works while the multipliers do.
//!
//! Addresses here are only ever prefetched, so a wrong or stale one costs time and nothing else.

use super::memory::LINE;
use super::simd::prefetch;

/// How far ahead of itself a lone tile reads, in bytes.
const STREAM_AHEAD: usize = 3072;
/// The most that a waiting thread fetches: it must still be in L2 when its turn comes.
const MOST_FORESEEN: usize = 384 << 10;
/// What a waiting thread fetches between two looks for work.
const LINES_BETWEEN_LOOKS: usize = 8;
/// Several times the products in a step of a large model.
const SUCCESSORS: usize = 2048;

/// The same stretch of consecutive panels.
#[derive(Clone, Copy)]
pub struct Region {
    pub start: usize,
    /// From one panel to the next.
    pub stride: usize,
    /// In each panel.
    pub bytes: usize,
}

impl Region {
    /// Whole panels of so many `T`s each, from the start of `panels`.
    pub fn of<T>(panels: &[T], length: usize) -> Self {
        Self { start: panels.as_ptr().addr(), stride: length * size_of::<T>(), bytes: length * size_of::<T>() }
    }

    pub fn skip_panels(self, panels: usize) -> Self {
        Self { start: self.start + panels * self.stride, ..self }
    }
}

/// What the tiles of a product prefetch.
#[derive(Clone, Copy)]
pub enum Fetch {
    /// The weights are in cache.
    Nothing,
    /// There is one row of tiles, and each reads ahead of itself in its own panels, which are so many bytes apart.
    Along(usize),
    /// The tiles share out what will be multiplied next: this stretch of as many panels as they have.
    Next(Region),
}

/// How far the prefetching of a product has come. It is asked at every turn of an inner loop, so it must be brief.
#[derive(Clone, Copy, Default)]
pub struct Ahead {
    is_along: bool,
    stride: usize,
    /// The panels take turns: so many bytes from `at + panel`, where `panel` goes up by `stride` to `panels`.
    step: usize,
    at: usize,
    panel: usize,
    panels: usize,
}

impl Ahead {
    /// For tiles over so many `panels`, whose loops have so many `turns` in all.
    pub fn new(fetch: Fetch, panels: usize, turns: usize) -> Self {
        match fetch {
            Fetch::Nothing => Self::default(),
            Fetch::Along(stride) => Self { is_along: true, stride, ..Self::default() },
            Fetch::Next(Region { start, stride, bytes }) => {
                let step = (bytes * panels).div_ceil(turns.max(1));
                Self { is_along: false, stride, step, at: start, panel: 0, panels: panels * stride }
            }
        }
    }

    /// At a `turn` that reads so many `bytes` of each of `panels`.
    #[inline(always)]
    pub fn fetch<T, const P: usize>(&mut self, panels: [&[T]; P], turn: usize, bytes: usize) {
        if self.is_along { self.along(panels, turn, bytes) } else { self.next() }
    }

    /// Where the caller knows that it is [`Fetch::Along`].
    #[inline(always)]
    pub fn along<T, const P: usize>(&self, panels: [&[T]; P], turn: usize, bytes: usize) {
        // At its end, a stream goes on in its own panel of the next tile, and not in its neighbour.
        let at = STREAM_AHEAD.min(self.stride) + turn * bytes;
        let at = if at < self.stride { at } else { at + (P - 1) * self.stride };
        for line in 0..bytes.div_ceil(LINE) {
            for panel in panels {
                prefetch(panel.as_ptr().addr() + at + line * LINE);
            }
        }
    }

    /// Where the caller knows that it is not.
    #[inline(always)]
    pub fn next(&mut self) {
        let mut line = self.at + self.panel;
        let end = line + self.step;
        while line < end {
            prefetch(line);
            line += LINE;
        }
        self.panel += self.stride;
        if self.panel == self.panels {
            (self.at, self.panel) = (self.at + self.step, 0);
        }
    }
}

/// A thread meets the same weights in the same order at every token. This learns the order, so that the thread can
/// fetch its share of the next product while it waits for the others. A small model waits for a quarter of its time.
#[derive(Default)]
pub struct Foresight {
    /// What followed an operation, under a hash of where the thread's share of that began.
    successors: Vec<Stretch>,
    /// The entries that the last two operations lead to.
    previous: usize,
    current: usize,
    is_within_operation: bool,
    unfetched: Stretch,
}

#[derive(Clone, Copy, Default)]
struct Stretch {
    start: usize,
    end: usize,
}

impl Foresight {
    pub fn begin_operation(&mut self) {
        self.is_within_operation = false;
    }

    /// Notes that the thread is about to read so many `bytes`.
    pub fn read(&mut self, start: usize, bytes: usize) {
        if std::mem::replace(&mut self.is_within_operation, true) {
            let share = &mut self.successors[self.previous];
            share.end += if share.end == start { bytes } else { 0 };
            return;
        }
        self.successors.resize(SUCCESSORS, Stretch::default());
        self.successors[self.current] = Stretch { start, end: start + bytes };
        let hash = (start as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - SUCCESSORS.ilog2());
        (self.previous, self.current) = (self.current, hash as usize);
        let Stretch { start, end } = self.successors[self.current];
        self.unfetched = Stretch { start, end: end.min(start + MOST_FORESEEN) };
    }

    /// Fetches a little of what is likely to come next. False if nothing is left.
    pub fn fetch(&mut self) -> bool {
        let Stretch { start, end } = self.unfetched;
        self.unfetched.start = end.min(start + LINES_BETWEEN_LOOKS * LINE);
        (start..self.unfetched.start).step_by(LINE).for_each(prefetch);
        start < end
    }
}
