//! Covers a product with register tiles.
//!
//! Weights are packed in *panels* of sixteen outputs, one to a lane. Activations are broadcast, so no sum ever
//! crosses lanes, and the same layout serves one token and many. A tile is `P` panels by `T` tokens.

use std::ops::Range;

use super::simd::{LANES, Simd, kernel};

/// The sums of one panel for one token.
pub type Sums = [f32; LANES];

/// The panels of the widest tile.
pub const GROUP_PANELS: usize = 4;

/// How far ahead a lone tile reads, in bytes.
const STREAM_AHEAD: usize = 1536;

/// A micro-kernel and its operands.
pub trait Product<S: Simd>: Copy {
    /// For tiles of 1, 2, … tokens, how many panels fit in the registers: 1, 2 or 4.
    const PANELS: &'static [usize];

    /// The bytes of a panel's weights, and of what one turn of the inner loop reads of them.
    fn bytes(self) -> (usize, usize);

    /// The tile that starts at this panel and token.
    fn tile<const P: usize, const T: usize>(self, s: S, panel: usize, token: usize, ahead: Ahead) -> [[S::F; P]; T];
}

/// What a tile prefetches: at turn `i`, `step` bytes from `offset + i * step` in each of its panels.
#[derive(Clone, Copy)]
pub struct Ahead {
    offset: usize,
    step: usize,
    /// Past this many bytes, a stream goes on in its own panel of the next tile, and not in its neighbour.
    end: usize,
}

impl Ahead {
    /// A turn reads `bytes` of each panel.
    #[inline(always)]
    pub fn fetch<S: Simd, T, const P: usize>(self, s: S, panels: [&[T]; P], turn: usize, bytes: usize) {
        let at = self.offset + turn * self.step;
        let at = if at < self.end { at } else { at + (P - 1) * self.end };
        for panel in panels {
            s.prefetch(panel.as_ptr().cast::<u8>().wrapping_add(at));
        }
        if self.step > 64 {
            for panel in panels {
                for line in 1..bytes.div_ceil(64) {
                    s.prefetch(panel.as_ptr().cast::<u8>().wrapping_add(at + 64 * line));
                }
            }
        }
    }
}

/// Fills `out`, which is `[tokens, panels]`.
pub fn multiply<S: Simd, K: Product<S>>(
    s: S,
    product: K,
    panels: Range<usize>,
    tokens: Range<usize>,
    out: &mut [Sums],
) {
    let tiles = tokens.len().div_ceil(K::PANELS.len());
    let (panel_bytes, turn_bytes) = product.bytes();
    let mut token = tokens.start;
    for tile in 0..tiles {
        let ahead = match tiles {
            1 => Ahead { offset: STREAM_AHEAD.min(panel_bytes), step: turn_bytes, end: panel_bytes },
            // Each tile fetches its share of the next panels, so that memory is busy while all of them compute.
            _ => Ahead {
                offset: panel_bytes * panels.len() + panel_bytes * tile / tiles,
                step: turn_bytes.div_ceil(tiles),
                end: usize::MAX,
            },
        };
        // Equal tiles: 6 + 5 + 5 keeps the multipliers busier than 6 + 6 + 4.
        let count = (tokens.end - token).div_ceil(tiles - tile);
        let strip = Strip { panels: panels.clone(), token, ahead };
        let out = &mut out[(token - tokens.start) * panels.len()..];
        match count {
            1 => strip.cover::<S, K, 1>(s, product, out),
            2 => strip.cover::<S, K, 2>(s, product, out),
            3 => strip.cover::<S, K, 3>(s, product, out),
            4 => strip.cover::<S, K, 4>(s, product, out),
            5 => strip.cover::<S, K, 5>(s, product, out),
            _ => strip.cover::<S, K, 6>(s, product, out),
        }
        token += count;
    }
}

/// A row of tiles.
struct Strip {
    panels: Range<usize>,
    token: usize,
    ahead: Ahead,
}

impl Strip {
    fn cover<S: Simd, K: Product<S>, const T: usize>(&self, s: S, product: K, out: &mut [Sums]) {
        // Constant conditions keep the tiles that cannot occur from being compiled.
        if const { T <= K::PANELS.len() } {
            let mut done = 0;
            if const { T <= K::PANELS.len() && K::PANELS[T - 1] == 4 } {
                done = self.whole_tiles::<S, K, 4, T>(s, product, done, out);
            }
            if const { T <= K::PANELS.len() && (T == 1 || K::PANELS[T - 1] == 2) } && done + 2 <= self.panels.len() {
                done = self.whole_tiles::<S, K, 2, T>(s, product, done, out);
            }
            if done < self.panels.len() {
                self.whole_tiles::<S, K, 1, T>(s, product, done, out);
            }
        }
    }

    /// Goes on from `done` panels as far as tiles of `P` reach, and returns how far that is.
    fn whole_tiles<S: Simd, K: Product<S>, const P: usize, const T: usize>(
        &self,
        s: S,
        product: K,
        mut done: usize,
        out: &mut [Sums],
    ) -> usize {
        kernel!(s, {
            let width = self.panels.len();
            while done + P <= width {
                let sums = product.tile::<P, T>(s, self.panels.start + done, self.token, self.ahead);
                for t in 0..T {
                    let out = &mut out[t * width + done..][..P];
                    for p in 0..P {
                        s.store(sums[t][p], &mut out[p]);
                    }
                }
                done += P;
            }
            done
        })
    }
}
