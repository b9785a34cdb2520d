//! The order of the frames: a new permutation in each epoch.
//!
//! The episodes are shuffled and dealt into blocks, and the frames of each block are shuffled. A dataset that fits one
//! block is so shuffled whole, and a larger one needs only a block's pictures at a time, as with a shuffle buffer.

use std::sync::{Mutex, PoisonError};

use crate::random::{Purpose, Random};

pub struct Order {
    /// Each with its length.
    episodes: Vec<(usize, usize)>,
    frames: usize,
    blocks: usize,
    seed: u64,
    latest: Mutex<Option<Epoch>>,
}

struct Epoch {
    number: u64,
    /// Each an episode and a frame of it.
    frames: Vec<[u32; 2]>,
}

impl Order {
    /// A block has about `block` frames, or fewer.
    pub fn new(episodes: Vec<(usize, usize)>, block: usize, seed: u64) -> Self {
        let frames: usize = episodes.iter().map(|(_, length)| length).sum();
        Self { episodes, frames, blocks: frames.div_ceil(block.max(1)), seed, latest: Mutex::new(None) }
    }

    pub fn frames(&self) -> usize {
        self.frames
    }

    /// The episode and the frame of example `index`.
    pub fn at(&self, index: u64) -> (usize, usize) {
        let (number, place) = (index / self.frames as u64, (index % self.frames as u64) as usize);
        let mut latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        latest.take_if(|epoch| epoch.number != number);
        let [episode, frame] = latest.get_or_insert_with(|| self.epoch(number)).frames[place];
        (episode as usize, frame as usize)
    }

    fn epoch(&self, number: u64) -> Epoch {
        let (mut random, mut episodes) = (Random::new(Purpose::Order, self.seed).fork(number), self.episodes.clone());
        random.shuffle(&mut episodes);
        let (mut frames, mut start) = (Vec::with_capacity(self.frames), 0);
        let block = |frame: usize| frame as u64 * self.blocks as u64 / self.frames as u64;
        for (episode, length) in episodes {
            frames.extend((0..length).map(|frame| [episode as u32, frame as u32]));
            if block(frames.len()) > block(start) {
                random.shuffle(&mut frames[start..]);
                start = frames.len();
            }
        }
        Epoch { number, frames }
    }
}
