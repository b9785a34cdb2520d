//! Covers a product with register tiles.
//!
//! Weights are packed in *panels* of sixteen outputs, one to a lane. Activations are broadcast, so no sum ever
//! crosses lanes, and the same layout serves one token and many. A tile is `P` panels by `T` tokens.

use std::ops::Range;

use super::fetch::{Ahead, Fetch, Region};
use super::simd::{LANES, Simd, kernel};

/// The sums of one panel for one token.
pub type Sums = [f32; LANES];

/// The panels of the widest tile.
pub const GROUP_PANELS: usize = 4;

/// A micro-kernel and its operands.
pub trait Product<S: Simd>: Copy {
    /// For tiles of 1, 2, … tokens, how many panels fit in the registers: 1, 2 or 4.
    const FITTING: &'static [usize];
    /// The tiles that are used. Larger ones would spill where registers are cramped, and take long to compile.
    const PANELS: &'static [usize] = if S::CRAMPED { &[1, 1] } else { Self::FITTING };

    /// How often the inner loop prefetches.
    fn turns(self) -> usize;

    /// Adds to `sums` the tile that starts at this panel and token.
    fn tile<const P: usize, const T: usize>(self, s: S, at: [usize; 2], ahead: &mut Ahead, sums: &mut [[S::F; P]; T]);
}

/// The panels or the rows of a tile: `length` items of each, from the one numbered `first` on.
#[inline(always)]
pub fn runs<T, const N: usize>(all: &[T], first: usize, stride: usize, length: usize) -> [&[T]; N] {
    let mut runs = [&all[..length]; N];
    for n in 0..N {
        runs[n] = &all[(first + n) * stride..][..length];
    }
    runs
}

/// The `TURN` items of each run that one turn of an inner loop takes.
#[inline(always)]
pub fn turn_of<T, const N: usize, const TURN: usize>(mut runs: [&[T]; N], turn: usize) -> [&[T]; N] {
    for n in 0..N {
        runs[n] = &runs[n].as_chunks::<TURN>().0[turn];
    }
    runs
}

/// One sweep of tiles over a stretch of the inputs.
#[derive(Clone, Copy)]
pub struct Pass {
    /// Whether it goes on from the sums of the stretch before. That gives the same bits as one long sweep.
    pub resumes: bool,
    pub fetch: Fetch,
}

impl Pass {
    pub const IN_CACHE: Self = Self { resumes: false, fetch: Fetch::Nothing };

    /// The only pass of so many tokens, over `panels` panels that start at `own` and are followed by more.
    pub fn whole<S: Simd, K: Product<S>>(own: Region, panels: usize, tokens: usize) -> Self {
        let fetch =
            if tokens <= K::PANELS.len() { Fetch::Along(own.stride) } else { Fetch::Next(own.skip_panels(panels)) };
        Self { resumes: false, fetch }
    }

    /// In inputs. For a few tokens memory sets the pace, and short stretches keep it busy from the start. For many,
    /// a stretch and the next must fit in L2 beside the activations.
    pub fn longest_stretch(tokens: usize) -> usize {
        if tokens <= 24 { 256 } else { 1024 }
    }

    /// Cuts the `depth` of such panels into equal stretches of at most `most`, which can stay in cache while many
    /// tokens pass. Each fetches the next.
    pub fn stretches(
        own: Region,
        panels: usize,
        depth: usize,
        most: usize,
    ) -> impl Iterator<Item = (Range<usize>, Self)> {
        let (length, unit) = (depth.div_ceil(depth.div_ceil(most)).next_multiple_of(4), own.bytes / depth);
        (0..depth).step_by(length).map(move |first| {
            let end = depth.min(first + length);
            let (next, left) = match depth - end {
                0 => (own.skip_panels(panels), depth),
                left => (Region { start: own.start + end * unit, ..own }, left),
            };
            let fetch = Fetch::Next(Region { bytes: left.min(length) * unit, ..next });
            (first..end, Self { resumes: first > 0, fetch })
        })
    }
}

/// Fills `out`, which is `[tokens, panels]`.
pub fn multiply<S: Simd, K: Product<S>>(
    s: S,
    product: K,
    panels: Range<usize>,
    tokens: Range<usize>,
    pass: Pass,
    out: &mut [Sums],
) {
    let strips = tokens.len().div_ceil(K::PANELS.len());
    // Equal tiles: 6 + 5 + 5 keeps the multipliers busier than 6 + 6 + 4.
    let (short, longer) = (tokens.len() / strips.max(1), tokens.len() % strips.max(1));
    let tiles =
        |count: usize, height: usize| count * panels.len().div_ceil(K::PANELS[height.clamp(1, K::PANELS.len()) - 1]);
    let turns = (tiles(longer, short + 1) + tiles(strips - longer, short)) * product.turns();
    let ahead = Ahead::new(pass.fetch, panels.len(), turns);
    let mut run = Strips { panels, token: tokens.start, count: longer, ahead, resumes: pass.resumes };
    let (first, rest) = out.split_at_mut(longer * (short + 1) * run.panels.len());
    run.cover(s, product, short + 1, first);
    (run.token, run.count) = (run.token + longer * (short + 1), strips - longer);
    run.cover(s, product, short, rest);
}

/// Rows of tiles that are all as tall.
struct Strips {
    panels: Range<usize>,
    token: usize,
    count: usize,
    ahead: Ahead,
    resumes: bool,
}

impl Strips {
    fn cover<S: Simd, K: Product<S>>(&mut self, s: S, product: K, height: usize, out: &mut [Sums]) {
        match height {
            _ if self.count == 0 => {}
            1 => self.of_height::<S, K, 1>(s, product, out),
            2 => self.of_height::<S, K, 2>(s, product, out),
            3 => self.of_height::<S, K, 3>(s, product, out),
            4 => self.of_height::<S, K, 4>(s, product, out),
            5 => self.of_height::<S, K, 5>(s, product, out),
            _ => self.of_height::<S, K, 6>(s, product, out),
        }
    }

    fn of_height<S: Simd, K: Product<S>, const T: usize>(&mut self, s: S, product: K, out: &mut [Sums]) {
        // Constant conditions keep the tiles that cannot occur from being compiled.
        if const { T <= K::PANELS.len() } {
            let mut done = 0;
            if const { T <= K::PANELS.len() && K::PANELS[T - 1] == 4 } {
                done = self.whole_tiles::<S, K, 4, T>(s, product, done, out);
            }
            if const { T <= K::PANELS.len() && (K::PANELS[T - 1] == 2 || K::PANELS[T - 1] == 4) } {
                done = self.whole_tiles::<S, K, 2, T>(s, product, done, out);
            }
            self.whole_tiles::<S, K, 1, T>(s, product, done, out);
        }
    }

    /// Goes on from `done` panels as far as tiles of `P` reach, and returns how far that is.
    fn whole_tiles<S: Simd, K: Product<S>, const P: usize, const T: usize>(
        &mut self,
        s: S,
        product: K,
        done: usize,
        out: &mut [Sums],
    ) -> usize {
        let width = self.panels.len();
        let end = width - (width - done) % P;
        if done == end {
            return end;
        }
        let Self { panels: Range { start: first, .. }, token, count, mut ahead, resumes } = *self;
        self.ahead = kernel!(s, {
            for (strip, out) in out.chunks_exact_mut(T * width).take(count).enumerate() {
                for panel in (done..end).step_by(P) {
                    let mut sums = [[s.splat(0.0); P]; T];
                    if resumes {
                        for t in 0..T {
                            let out = &out[t * width + panel..][..P];
                            for p in 0..P {
                                sums[t][p] = s.load(&out[p]);
                            }
                        }
                    }
                    let at = [first + panel, token + strip * T];
                    product.tile::<P, T>(s, at, &mut ahead, &mut sums);
                    for t in 0..T {
                        let out = &mut out[t * width + panel..][..P];
                        for p in 0..P {
                            s.store(sums[t][p], &mut out[p]);
                        }
                    }
                }
            }
            ahead
        });
        end
    }
}
