use proptest::prelude::*;
use proptest::sample::select;
use relume_compute::{Activation, Backend, LerpWeights, Norm, Span, Weights, Wkv6, Wkv7, Wkv7Inputs};
use relume_tensor::{DType, Quantization};

use crate::support::*;

/// Sequences that are fed `step` rows at a time, into slots that hold leftovers.
#[derive(Clone, Debug)]
struct Sequences {
    lengths: Vec<usize>,
    step: usize,
    head_size: usize,
    clamps_keys: bool,
    /// Of the decay, whose exponential may overflow.
    magnitude: f32,
}

impl Scenario for Sequences {
    fn run<B: Backend>(&self, b: &B) -> Vec<f32> {
        let (&Self { step, head_size, clamps_keys, .. }, slots) = (self, 2 * self.lengths.len());
        let (width, row) = (3 * head_size, 12 * head_size + 5);
        let norm = Norm {
            scale: b.vector(noise(1, width)),
            bias: Some(b.vector(noise(2, width))),
            centred: true,
            epsilon: 0.01,
        };
        let recurrence = Wkv6 { head_size, bonus: b.vector(noise(3, width)), clamps_keys, norm };
        let [mut state, mut carried] = [width * head_size, row].map(|width| buffer(b, &noise(4, slots * width), width));
        let [mut before, mut fixed, mut mixed, mut out]: [B::Buffer; 4] = Default::default();
        let mut results = vec![Vec::new(); self.lengths.len()];

        for (turn, position) in (0..*self.lengths.iter().max().unwrap()).step_by(step).enumerate() {
            let (mut spans, mut x, mut decay) = (Vec::new(), Vec::new(), Vec::new());
            for (sequence, &length) in self.lengths.iter().enumerate().filter(|&(_, &length)| length > position) {
                let (slot, keys) = (2 * sequence + turn % 2, length.min(position + step));
                [&mut state, &mut carried].into_iter().for_each(|rows| b.copy_row(slot ^ 1, slot, rows));
                spans.push(Span { rows: keys - position, position, slot, keys });
                x.extend_from_slice(&noise(sequence as u64, keys * row)[position * row..]);
                decay.extend(noise(9, keys * width)[position * width..].iter().map(|z| z * self.magnitude));
            }
            let x = buffer(b, &x, row);
            b.shift(&x, &spans, &mut carried, &mut before);
            b.lerp(&x, &before, LerpWeights::Fixed(&b.vector(noise(5, 2 * row))), &mut fixed);
            b.lerp(&x, &before, LerpWeights::Rows(&fixed), &mut mixed);
            b.wkv6(&recurrence, &mixed, &buffer(b, &decay, width), &spans, &mut state, &mut out);
            let mut rows = values(b, &out).into_iter();
            spans.iter().for_each(|span| results[span.slot / 2].extend(rows.by_ref().take(span.rows * width)));
        }
        results.concat()
    }
}

/// RWKV-7's WKV over sequences that are fed `step` rows at a time, into slots that hold leftovers.
#[derive(Clone, Debug)]
struct DeltaRule {
    lengths: Vec<usize>,
    step: usize,
    head_size: usize,
    /// Of the keys, whose length divides them. It may be zero.
    magnitude: f32,
}

impl Scenario for DeltaRule {
    fn run<B: Backend>(&self, b: &B) -> Vec<f32> {
        let (&Self { step, head_size, .. }, slots, width) = (self, 2 * self.lengths.len(), 3 * self.head_size);
        let [scale, bias, k_k, k_a, r_k] = [1, 2, 3, 4, 5].map(|seed| b.vector(noise(seed, width)));
        let norm = Norm { scale, bias: Some(bias), centred: true, epsilon: 0.01 };
        let with = Wkv7 { head_size, k_k, k_a, r_k, key_epsilon: 1e-12, norm };
        let mut state = buffer(b, &noise(6, slots * width * head_size), width * head_size);
        let (mut out, mut results) = (B::Buffer::default(), vec![Vec::new(); self.lengths.len()]);

        for (turn, position) in (0..*self.lengths.iter().max().unwrap()).step_by(step).enumerate() {
            let (mut spans, mut rk, mut v, mut wag) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
            for (sequence, &length) in self.lengths.iter().enumerate().filter(|&(_, &length)| length > position) {
                let (slot, keys) = (2 * sequence + turn % 2, length.min(position + step));
                b.copy_row(slot ^ 1, slot, &mut state);
                spans.push(Span { rows: keys - position, position, slot, keys });
                for seed in (position..keys).map(|token| 1000 * sequence as u64 + 10 * token as u64) {
                    rk.extend(noise(seed, 5 + width));
                    rk.extend(noise(seed + 1, width).iter().map(|k| k * self.magnitude));
                    v.extend(noise(seed + 2, width));
                    wag.extend(noise(seed + 3, 2 * width).iter().map(|x| 1.0 / (1.0 + (-4.0 * x).exp())));
                    wag.extend(noise(seed + 4, width));
                }
            }
            let [rk, v, wag] =
                [(rk, 5 + 2 * width), (v, width), (wag, 3 * width)].map(|(x, width)| buffer(b, &x, width));
            b.wkv7(&with, Wkv7Inputs { rk: &rk, v: &v, wag: &wag }, &spans, &mut state, &mut out);
            let mut rows = values(b, &out).into_iter();
            spans.iter().for_each(|span| results[span.slot / 2].extend(rows.by_ref().take(span.rows * width)));
        }
        results.concat()
    }
}

/// Parts of these `[outputs, inputs]`, which are quantised where they can be.
#[derive(Debug)]
struct Apart(Vec<[usize; 2]>, usize, Option<Quantization>);

impl Scenario for Apart {
    fn run<B: Backend>(&self, b: &B) -> Vec<f32> {
        let &Self(ref shapes, rows, quantize) = self;
        let tensors: Vec<_> =
            shapes.iter().map(|&[o, i]| floats(DType::F16, [o, i], &noise(o as u64, o * i))).collect();
        let parts: Vec<_> = tensors.iter().map(|tensor| Weights { quantize, ..plain(tensor) }).collect();
        let (width, mut out) = (shapes.iter().map(|shape| shape[1]).sum::<usize>() + 3, B::Buffer::default());
        let activations = [Activation::Identity, Activation::Tanh, Activation::Silu, Activation::Identity];
        b.linear_apart(&linear(b, &parts, Some(1)), &activations, &buffer(b, &noise(2, rows * width), width), &mut out);
        values(b, &out)
    }
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn time_mixing_in_any_steps(
        (lengths, step) in (prop::collection::vec(1..20usize, 1..4), 1..20usize),
        (head_size, magnitude) in (select(&[5usize, 32, 64, 72][..]), select(&[3.0f32, 200.0][..])),
        clamps_keys in any::<bool>(),
    ) {
        let scenario = Sequences { lengths, step, head_size, clamps_keys, magnitude };
        agree(&scenario, false, 2e-5);
        for [cpu, _] in processors(false) {
            let stepped = Sequences { step: 1, ..scenario.clone() };
            prop_assert!(scenario.run(cpu) == stepped.run(cpu));
        }
    }

    #[test]
    fn the_delta_rule_in_any_steps(
        (lengths, step) in (prop::collection::vec(1..20usize, 1..4), 1..20usize),
        (head_size, magnitude) in (select(&[5usize, 32, 64, 117][..]), select(&[0.0f32, 1e-3, 1.0, 50.0][..])),
    ) {
        let scenario = DeltaRule { lengths, step, head_size, magnitude };
        agree(&scenario, false, 2e-5);
        for [cpu, _] in processors(false) {
            let stepped = DeltaRule { step: 1, ..scenario.clone() };
            prop_assert!(scenario.run(cpu) == stepped.run(cpu));
        }
    }

    #[test]
    fn parts_with_inputs_of_their_own(
        shapes in prop::collection::vec((9..90usize, select(&[7usize, 32, 96][..])).prop_map(<[usize; 2]>::from), 1..5),
        rows in 1..20usize,
    ) {
        agree(&Apart(shapes.clone(), rows, None), false, 4e-6);
        agree(&Apart(shapes, rows, Some(Quantization::Q8)), false, 1.5e-2);
    }
}
