//! Each kernel alone, beside this machine's roofline: `cargo bench -p relume-compute [-- WORD…]`.
//!
//! A case runs if its name holds every word. `RELUME_ISA` caps the instruction set.

use std::time::{Duration, Instant};

use half::f16;
use relume_compute::profile::Limits;
use relume_compute::{
    Activation, Attention, Backend, CacheShape, Capacity, Cpu, CpuOptions, Epilogue, Linear, Mask, Part, Span, Weights,
};
use relume_tensor::{Bytes, DType, Quantization, Tensor};

/// A case cycles through about so many bytes of weights or caches, so that they come from memory as a model's do.
const CYCLE_BYTES: usize = 160 << 20;
const TIME: Duration = Duration::from_millis(250);

type Buffer = <Cpu as Backend>::Buffer;

struct Bench {
    cpu: Cpu,
    limits: Limits,
    words: Vec<String>,
}

fn main() {
    let isa = std::env::var("RELUME_ISA").ok().map(|name| name.parse().expect("an instruction set"));
    let cpu = Cpu::new(CpuOptions { isa, ..CpuOptions::default() }).unwrap();
    let limits = cpu.limits().unwrap();
    let [memory, floats, integers] =
        [limits.bytes, limits.float_operations, limits.integer_operations].map(|r| r / 1e9);
    println!("{} threads, {}: {memory:.1} GB/s, {floats:.0} GFLOP/s, {integers:.0} GOP/s", cpu.threads(), cpu.isa());

    let bench = Bench { cpu, limits, words: std::env::args().skip(1).filter(|word| word != "--bench").collect() };
    for precision in ["f32", "f16", "q8", "q4"] {
        for shape in [[384, 1536], [768, 768], [2048, 2048], [8192, 2048]] {
            bench.linear(precision, shape);
        }
    }
    for compact in [false, true] {
        for (rows, keys) in [(1, 128), (1, 2048), (128, 128), (544, 544), (96, 7000)] {
            bench.attention(compact, rows, keys);
        }
    }
}

fn noise(count: usize) -> Vec<f32> {
    let mut random = oorandom::Rand32::new(0);
    (0..count).map(|_| random.rand_float() - 0.5).collect()
}

impl Bench {
    fn wants(&self, name: &str) -> bool {
        self.words.iter().all(|word| name.contains(word))
    }

    /// Calls `job` with the indices below `cycle` in turn, and prints the best of some rounds of that.
    fn report(&self, name: &str, cycle: usize, mut job: impl FnMut(usize)) {
        let (start, mut index, mut rounds) = (Instant::now(), 0, Vec::new());
        while rounds.len() < 3 || start.elapsed() < TIME {
            let round = Instant::now();
            let ((), totals) = self.cpu.profile(|| {
                while round.elapsed() < TIME / 8 {
                    job(index % cycle);
                    index += 1;
                }
            });
            rounds.extend(totals.into_values());
        }
        let best = rounds.into_iter().min_by_key(|total| total.time / total.calls as u32).unwrap();
        let (seconds, [arithmetic, memory]) = (best.time.as_secs_f64(), self.limits.seconds(best.cost));
        let operations = (best.cost.float_operations + best.cost.integer_operations) / seconds / 1e9;
        let (limit, share) = if arithmetic > memory { ("arithmetic", arithmetic) } else { ("memory", memory) };
        println!(
            "{name:36} {:9.1} µs {operations:6.0} GOP/s {:5.1} GB/s {:4.0}% of the {limit} limit",
            1e6 * seconds / best.calls as f64,
            best.cost.bytes / seconds / 1e9,
            100.0 * share / seconds
        );
    }

    fn buffer(&self, rows: usize, width: usize) -> Buffer {
        let mut buffer = Buffer::default();
        self.cpu.write(&noise(rows * width), width, &mut buffer);
        buffer
    }

    fn linear(&self, precision: &str, [inputs, outputs]: [usize; 2]) {
        let cases = [1, 4, 16, 528].map(|rows| (format!("linear {precision} {inputs}→{outputs} rows={rows}"), rows));
        if !cases.iter().any(|(name, _)| self.wants(name)) {
            return;
        }
        let (values, shape) = (noise(inputs * outputs), vec![outputs, inputs]);
        let halves = Bytes::new(Vec::from_iter(values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes())));
        let (tensor, quantize, bits) = match precision {
            "f32" => (Tensor::from_f32(shape, values), None, 32),
            "f16" => (Tensor::new(DType::F16, shape, halves).unwrap(), None, 16),
            "q8" => (Tensor::from_f32(shape, values), Some(Quantization::Q8), 8),
            _ => (Tensor::from_f32(shape, values), Some(Quantization::Q4), 4),
        };
        let layer = |_| {
            let matrix = self.cpu.matrix(&Weights { tensor: &tensor, transposed: false, quantize, is_head: false });
            Linear {
                parts: vec![Part { name: String::new(), low_rank: None, matrix: matrix.unwrap(), bias: None }],
                dropout: None,
            }
        };
        let layers = Vec::from_iter((0..(8 * CYCLE_BYTES).div_ceil(bits * inputs * outputs)).map(layer));
        for (name, rows) in cases.iter().filter(|(name, _)| self.wants(name)) {
            let (x, mut out) = (self.buffer(*rows, inputs), Buffer::default());
            self.report(name, layers.len(), |index| {
                self.cpu.linear(&layers[index], &x, Epilogue::Apply(&[Activation::Identity], &mut out));
            });
        }
    }

    fn attention(&self, compact: bool, rows: usize, keys: usize) {
        let name = format!("attention {} rows={rows} keys={keys}", if compact { "i16" } else { "f32" });
        if !self.wants(&name) {
            return;
        }
        let (heads, head_size) = (12, 64);
        let layers = CYCLE_BYTES.div_ceil(2 * heads * head_size * keys * if compact { 2 } else { 4 });
        let mut cache = self.cpu.cache(CacheShape { layers, heads, head_size, compact });
        self.cpu.reserve(&mut cache, 0, Capacity { held: 0, certain: keys, possible: keys }).unwrap();
        let (span, remembered) =
            (|rows| [Span { rows, position: 0, slot: 0, keys }], self.buffer(keys, 2 * heads * head_size));
        (0..layers).for_each(|layer| self.cpu.append_kv(&remembered, &span(keys), &mut cache, layer));

        let attention = Attention { heads, scale: 0.125, soft_cap: None, mask: Mask::None, bias: None, dropout: None };
        let (x, mut out) = (self.buffer(rows, heads * head_size), Buffer::default());
        self.report(&name, layers, |layer| self.cpu.attend(&attention, &x, &span(rows), &cache, layer, &mut out));
    }
}
