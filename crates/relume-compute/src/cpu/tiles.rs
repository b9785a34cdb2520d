//! Covers a product with register tiles.
//!
//! Weights are packed in *panels* of sixteen outputs, one to a lane. Activations are broadcast, so no sum ever
//! crosses lanes, and the same layout serves one token and many. A tile is `P` panels by `T` tokens.

use std::ops::Range;

use super::simd::{LANES, Simd, kernel};

/// The sums of one panel for one token.
pub type Sums = [f32; LANES];

/// How far ahead a lone tile reads, in bytes.
const STREAM_AHEAD: usize = 1024;

/// A micro-kernel and its operands.
pub trait Product<S: Simd>: Copy {
    /// For tiles of 1, 2, … tokens, how many panels fit in the registers: 1, 2 or 4.
    const PANELS: &'static [usize];

    /// The bytes of a panel's weights, and of what one turn of the inner loop reads of them.
    fn bytes(self) -> (usize, usize);

    /// The tile that starts at this panel and token.
    fn tile<const P: usize, const T: usize>(self, s: S, panel: usize, token: usize, ahead: Ahead) -> [[S::F; P]; T];
}

/// What a tile prefetches: at turn `i`, the byte `offset + i * step` from the start of each of its panels.
#[derive(Clone, Copy)]
pub struct Ahead {
    pub offset: usize,
    pub step: usize,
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
            1 => Ahead { offset: STREAM_AHEAD, step: turn_bytes },
            // Each tile fetches its share of the next panels, so that memory is busy while all of them compute.
            _ => Ahead {
                offset: panel_bytes * panels.len() + panel_bytes * tile / tiles,
                step: turn_bytes.div_ceil(tiles),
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
