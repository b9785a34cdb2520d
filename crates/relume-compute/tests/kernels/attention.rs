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
                b.reserve(&mut cache, slot, Capacity { held: 0, certain: position, possible: position }).unwrap();
                if turn > 0 {
                    b.copy_slot(&mut cache, slot ^ 1, slot, position);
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
