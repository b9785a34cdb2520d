//! The tape as a [`Graph`], for a loss that is written over a whole batch with its parameters' names.

use std::ops::Range;

use relume_compute::{Activation, Convolution, Linear, Mask, Norm, Part};
use relume_models::ParameterStore;
use relume_models::graph::{AttentionMask, Graph, NormedConvolution};

use super::backend::Tape;
use super::graph::{Attention, GroupNorm, Node, Operation, Rows, Value};
use super::record::Recording;
use super::store::Vector;
use crate::random::Random;

pub struct ByName<'a> {
    tape: &'a Tape,
    recording: Recording,
    /// The stream of the step's dropout.
    random: Random,
    /// The sites of dropout so far.
    sites: u64,
}

impl<'a> ByName<'a> {
    pub fn new(tape: &'a Tape, random: Random) -> Self {
        Self { tape, recording: Recording::default(), random, sites: 0 }
    }

    /// The graph that leads to `output`.
    pub fn finish(mut self, output: Value) -> Vec<Node> {
        self.recording.derive(Operation::Loss, vec![output], 0);
        self.recording.nodes
    }

    fn shape(&self, x: Value) -> [usize; 2] {
        self.recording.nodes[x].shape
    }

    fn vector(&self, name: &str) -> Vector {
        self.tape.lend_vector(&[name], None, 0.0)
    }

    fn bias(&self, layer: &str) -> Option<Vector> {
        let name = format!("{layer}.bias");
        self.tape.values(&name).map(|_| self.vector(&name))
    }

    fn rows_from(&mut self, operation: Operation, inputs: Vec<Value>, shape: [usize; 2]) -> Value {
        self.recording.source(operation, inputs, shape, Rows::Tokens(0))
    }

    /// A value with a row for each place of the window in each of the images, which are its first input.
    fn slide(&mut self, operation: Operation, inputs: Vec<Value>, window: &Convolution, width: usize) -> Value {
        let images = self.shape(inputs[0])[0] / window.size.iter().product::<usize>();
        let pixels = window.output_size().iter().product();
        self.recording.source(operation, inputs, [images * pixels, width], Rows::Pixels(pixels))
    }

    fn patch_width(&self, window: &Convolution, images: Value) -> usize {
        window.slides[0].kernel * window.slides[1].kernel * self.shape(images)[1]
    }
}

impl Graph for ByName<'_> {
    fn constant(&mut self, values: Vec<f32>, width: usize) -> Value {
        self.recording.constant(values, width)
    }

    fn look_up(&mut self, table: &str, ids: Vec<u32>) -> Value {
        let table = self.tape.lend_table(table);
        let shape = [ids.len(), table.inputs];
        self.rows_from(Operation::Gather { table, ids }, Vec::new(), shape)
    }

    fn select(&mut self, x: Value, rows: Vec<u32>) -> Value {
        let ([count, width], wanted) = (self.shape(x), rows.len());
        if rows.iter().copied().eq(0..count as u32) {
            return x;
        }
        self.rows_from(Operation::Select(rows), vec![x], [wanted, width])
    }

    fn concatenate(&mut self, parts: &[Value]) -> Value {
        let shape = [parts.iter().map(|&part| self.shape(part)[0]).sum(), self.shape(parts[0])[1]];
        self.rows_from(Operation::Concatenate, parts.to_vec(), shape)
    }

    fn mean(&mut self, x: Value, runs: &[Range<usize>]) -> Value {
        if runs.iter().all(|run| run.len() == 1) {
            return self.select(x, runs.iter().map(|run| run.start as u32).collect());
        }
        self.rows_from(Operation::Mean(runs.to_vec()), vec![x], [runs.len(), self.shape(x)[1]])
    }

    fn add(&mut self, x: Value, y: Value) -> Value {
        self.recording.mix(1.0, None, x, Some(y))
    }

    fn scale(&mut self, factor: f32, x: Value) -> Value {
        self.recording.mix(factor, None, x, None)
    }

    fn activate(&mut self, activation: Activation, x: Value) -> Value {
        self.recording.activate(&[activation], None, x)
    }

    fn dropout(&mut self, rate: f32, keys: &[u64], x: Value) -> Value {
        if rate == 0.0 {
            return x;
        }
        self.sites += 1;
        let streams = keys.iter().map(|&key| self.random.fork(key)).collect();
        self.recording.map(Operation::Drop { rate, streams, site: self.sites }, vec![x])
    }

    fn linear(&mut self, layers: &[&str], x: Value) -> Value {
        let part = |&name: &&str| Part::<Tape> {
            name: name.into(),
            matrix: self.tape.lend_matrix(name),
            bias: self.bias(name),
            low_rank: None,
        };
        let linear = Linear { parts: layers.iter().map(part).collect(), dropout: None };
        self.recording.product(&linear, x, false)
    }

    fn layer_norm(&mut self, layer: &str, epsilon: f32, x: Value) -> Value {
        let (norm, width) =
            (Norm { scale: self.vector(layer), bias: self.bias(layer), centred: true, epsilon }, self.shape(x)[1]);
        self.recording.norm(&norm, 0..width, x)
    }

    fn attend(&mut self, heads: usize, queries: Value, memory: Value, mask: AttentionMask) -> Value {
        let (AttentionMask { sequences, visible }, head_size) = (mask, self.shape(queries)[1] / heads);
        let attention = Attention {
            sequences,
            heads,
            key_value_heads: heads,
            head_size,
            scale: (head_size as f32).sqrt().recip(),
            soft_cap: None,
            mask: Mask::None,
            visible,
            dropout: None,
        };
        self.recording.map(Operation::Attend(attention), vec![queries, memory])
    }

    fn fourier_features(&mut self, frequencies: &str, times: Vec<f32>) -> Value {
        let frequencies = self.vector(frequencies);
        let (inputs, shape) = (self.recording.with(&[], [&frequencies]), [times.len(), 2 * frequencies.places.len()]);
        self.rows_from(Operation::Fourier(times), inputs, shape)
    }

    fn patches(&mut self, window: Convolution, images: Value) -> Value {
        if window.slides.iter().all(|slide| (slide.kernel, slide.stride, slide.padding) == (1, 1, [0, 0])) {
            return images;
        }
        self.slide(Operation::Patches(window), vec![images], &window, self.patch_width(&window, images))
    }

    fn max_pool(&mut self, window: Convolution, images: Value) -> Value {
        self.slide(Operation::MaxPool(window), vec![images], &window, self.shape(images)[1])
    }

    fn normed_convolution(&mut self, layer: &NormedConvolution<'_>, images: Value) -> Value {
        let &NormedConvolution { scope, window, kernel_epsilon, groups, epsilon, rectifies } = layer;
        let (range, is_trained) = self.tape.values(&format!("{scope}.kernel")).expect("the naming has a kernel");
        let depth = self.patch_width(&window, images);
        let (start, outputs) = (range.start, range.len() / depth);
        let stored = Operation::Parameter { start, is_trained };
        let stored = self.recording.source(stored, Vec::new(), [depth, outputs], Rows::Kernel(depth));
        let kernel = self.recording.map(Operation::Standardise(kernel_epsilon), vec![stored]);
        let convolved = self.slide(Operation::Convolve(window), vec![images, kernel], &window, outputs);

        let norm = format!("{scope}.norm");
        let vectors = [Some(self.vector(&norm)), self.bias(&norm), self.bias(scope)];
        let inputs = self.recording.with(&[convolved], vectors.iter().flatten());
        let pixels = window.output_size().iter().product();
        self.recording.map(Operation::GroupNorm(GroupNorm { pixels, groups, epsilon, rectifies }), inputs)
    }
}
