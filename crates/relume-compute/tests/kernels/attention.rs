use proptest::prelude::*;
use proptest::sample::select;
use relume_compute::{Attention, Backend, CacheShape, Capacity, Mask, PositionBias, Span};

use crate::support::*;

/// Sequences that are fed together, `step` rows of each at a time.
#[derive(Clone, Debug)]
struct Sequences {
    lengths: Vec<usize>,
    step: usize,
    shape: CacheShape,
    group: usize,
    mask: Mask,
    reach: Option<usize>,
    scale: f32,
    soft_cap: Option<f32>,
}

impl Scenario for Sequences {
    fn run<B: Backend>(&self, b: &B) -> Vec<f32> {
        let (heads, size) = (self.group * self.shape.heads, self.shape.head_size);
        let (width, count) = ((heads + 2 * self.shape.heads) * size, self.lengths.len());
        let bias = self.reach.map(|reach| PositionBias { table: b.vector(noise(7, heads * (2 * reach + 1))), reach });
        let attention = Attention {
            heads,
            scale: self.scale,
            soft_cap: self.soft_cap,
            mask: self.mask,
            bias: bias.as_ref(),
            dropout: None,
        };
        let (mut cache, mut out, mut results) = (b.cache(self.shape), B::Buffer::default(), vec![Vec::new(); count]);

        for (turn, position) in (0..*self.lengths.iter().max().unwrap()).step_by(self.step).enumerate() {
            let (mut spans, mut x) = (Vec::new(), Vec::new());
            for (sequence, &length) in self.lengths.iter().enumerate().filter(|&(_, &length)| length > position) {
                // Each turn moves a sequence to its other slot, and then grows that.
                let (slot, keys) = (2 * sequence + turn % 2, length.min(position + self.step));
                let room = Capacity { held: position, certain: position, possible: position };
                if turn > 0 {
                    b.fork_slot(&mut cache, slot ^ 1, slot, room).unwrap();
                }
                b.reserve(&mut cache, slot, Capacity { held: position, certain: keys, possible: keys }).unwrap();
                spans.push(Span { rows: keys - position, position, slot, keys });
                x.extend_from_slice(&noise(sequence as u64, keys * width)[position * width..]);
            }
            let x = buffer(b, &x, width);
            b.append_kv(&x, &spans, &mut cache, 1);
            b.attend(&attention, &x, &spans, &cache, 1, &mut out);
            let mut rows = values(b, &out).into_iter();
            spans.iter().for_each(|span| results[span.slot / 2].extend(rows.by_ref().take(span.rows * heads * size)));
        }
        results.concat()
    }
}

fn sequences(masks: impl Strategy<Value = Mask>) -> impl Strategy<Value = Sequences> {
    let shape = (1..3usize, select(&[2usize, 8, 24, 64, 80][..]), any::<bool>());
    let shape = shape.prop_map(|(heads, head_size, compact)| CacheShape { layers: 2, heads, head_size, compact });
    let lengths = prop::collection::vec(1..70usize, 1..4);
    (
        lengths,
        1..70usize,
        shape,
        select(&[1usize, 3, 14][..]),
        masks,
        prop::option::of(1..40usize),
        prop::option::of(0.5..4f32),
    )
        .prop_map(|(lengths, step, shape, group, mask, reach, soft_cap)| Sequences {
            lengths,
            step,
            shape,
            group,
            mask,
            reach,
            scale: 0.7,
            soft_cap,
        })
}

/// Four slots that grow, go back and fork one another at random, by lengths at which they share their memory.
#[derive(Clone, Debug)]
struct Forks {
    seed: u64,
    shape: CacheShape,
    mask: Mask,
    /// If not, a slot that would fork another is fed the same rows.
    shares: bool,
}

impl Scenario for Forks {
    fn run<B: Backend>(&self, b: &B) -> Vec<f32> {
        let (heads, size) = (2 * self.shape.heads, self.shape.head_size);
        let attention = Attention { heads, scale: 0.7, soft_cap: None, mask: self.mask, bias: None, dropout: None };
        let (width, mut random) = (2 * heads * size, oorandom::Rand32::new(self.seed));
        let (mut cache, mut out, mut results) = (b.cache(self.shape), B::Buffer::default(), Vec::new());
        let mut draw = |below: usize| random.rand_range(0..below as u32) as usize;
        let mut fed = vec![Vec::<f32>::new(); 4];
        for turn in 0..12 {
            let (from, to) = (draw(4), draw(4));
            let held = (fed[from].len() / width).saturating_sub([0, 0, 5, 100][draw(4)]);
            let (keys, is_fork) = (held + [1, 3, 150][if held == 0 { 2 } else { draw(3) }], from != to && held > 0);
            fed[to] = [&fed[from][..held * width], &noise(turn, (keys - held) * width)].concat();
            let position = if is_fork && !self.shares { 0 } else { held };
            let room = Capacity { held: position, certain: keys, possible: keys + draw(200) };
            if is_fork && self.shares {
                b.fork_slot(&mut cache, from, to, room).unwrap();
            } else {
                b.reserve(&mut cache, to, room).unwrap();
            }
            let (x, spans) = (
                buffer(b, &fed[to][position * width..], width),
                [Span { rows: keys - position, position, slot: to, keys }],
            );
            b.append_kv(&x, &spans, &mut cache, 1);
            b.attend(&attention, &x, &spans, &cache, 1, &mut out);
            results.extend(values(b, &out).iter().rev().take(heads * size));
        }
        results
    }
}

fn causal() -> impl Strategy<Value = Mask> {
    prop_oneof![Just(Mask::Causal), (1..40usize).prop_map(Mask::Window)]
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn any_mask_bias_and_sharing(scenario in sequences(prop_oneof![Just(Mask::None), causal()])) {
        agree(&scenario, false, if scenario.shape.compact { 2e-3 } else { 4e-6 });
        agree(&scenario, true, 4e-6);
    }

    #[test]
    fn a_prompt_gives_the_bits_of_single_steps(scenario in sequences(causal())) {
        for [cpu, _] in processors(false) {
            let stepped = Sequences { step: 1, ..scenario.clone() };
 prop_assert!(scenario.run(cpu) == stepped.run(cpu));
        }
    }
}

#[test]
fn forks_that_share_memory_give_the_bits_of_sequences_that_do_not() {
    for seed in 0..8 {
        let shape = CacheShape { layers: 2, heads: 1, head_size: [8, 24][seed as usize % 2], compact: seed % 4 < 2 };
        let shared = Forks { seed, shape, mask: if seed < 5 { Mask::Causal } else { Mask::Window(70) }, shares: true };
        agree(&shared, true, 4e-6);
        for [cpu, _] in processors(false) {
            assert!(shared.run(cpu) == Forks { shares: false, ..shared.clone() }.run(cpu), "{}: {seed}", name(cpu));
        }
    }
}

#[test]
fn long_sequences_cross_blocks_and_forks() {
    for (compact, mask) in [(false, Mask::Causal), (true, Mask::Causal), (true, Mask::Window(270))] {
        let shape = CacheShape { layers: 2, heads: 1, head_size: 24, compact };
        let (lengths, reach) = (vec![601], Some(20));
        let scenario = Sequences { lengths, step: 173, shape, group: 2, mask, reach, scale: 0.7, soft_cap: None };
        agree(&scenario, false, if compact { 5e-4 } else { 4e-6 });
        for [cpu, _] in processors(false) {
            assert!(scenario.run(cpu) == Sequences { step: 601, ..scenario.clone() }.run(cpu));
        }
    }
}

#[test]
fn scores_beyond_f16_do_not_overflow() {
    let shape = CacheShape { layers: 2, heads: 1, head_size: 80, compact: true };
    let scenario = Sequences {
        lengths: vec![9],
        step: 9,
        shape,
        group: 1,
        mask: Mask::Causal,
        reach: None,
        scale: 1e6,
        soft_cap: None,
    };
    agree(&scenario, false, 1e-3);
}
