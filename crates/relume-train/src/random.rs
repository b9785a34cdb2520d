//! Random numbers that are a function of where they are used, so that a run has no generator to save.
//!
//! A stored data position means something only while these stay the same, which no library promises of its own.

/// What numbers are drawn for.
#[derive(Clone, Copy)]
pub enum Purpose {
    Order = 1,
    Noise = 2,
    Dropout = 3,
    Fingerprint = 4,
    Diffusion = 5,
}

/// SplitMix64.
#[derive(Clone, Copy)]
pub struct Random(u64);

impl Random {
    pub fn new(purpose: Purpose, seed: u64) -> Self {
        Self(purpose as u64).fork(seed)
    }

    /// Another stream, for each `key`.
    pub fn fork(mut self, key: u64) -> Self {
        Self(Self(self.bits() ^ key).bits())
    }

    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for count in (2..=items.len()).rev() {
            items.swap(count - 1, ((u128::from(self.bits()) * count as u128) >> 64) as usize);
        }
    }
}

/// Tells apart, by accident and not against a forger, runs of words.
#[derive(Clone, Copy)]
pub struct Fingerprint(Random);

impl Fingerprint {
    pub fn new() -> Self {
        Self(Random::new(Purpose::Fingerprint, 0))
    }

    pub fn add(&mut self, words: &[u32]) {
        self.0 = words.iter().fold(self.0.fork(words.len() as u64), |state, &word| state.fork(word.into()));
    }

    pub fn text(self) -> String {
        format!("{:016x}", self.0.0)
    }
}
