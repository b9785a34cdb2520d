//! Convolutions large enough for every tile, tail and method, against their formula.

use relume_compute::Isa;

use crate::support::{Net, noise, outputs};

#[derive(Clone, Copy, Debug)]
struct Case {
    channels: usize,
    outputs: usize,
    groups: usize,
    size: [usize; 2],
    kernel: usize,
    stride: usize,
    dilation: usize,
    is_transposed: bool,
}

const PLAIN: Case = Case {
    channels: 1,
    outputs: 1,
    groups: 1,
    size: [13, 19],
    kernel: 3,
    stride: 1,
    dilation: 1,
    is_transposed: false,
};
const PAD: usize = 1;

impl Case {
    fn output_size(&self) -> [usize; 2] {
        let extent = self.dilation * (self.kernel - 1) + 1;
        self.size.map(|length| match self.is_transposed {
            true => (length - 1) * self.stride + extent - 2 * PAD,
            false => (length + 2 * PAD - extent) / self.stride + 1,
        })
    }

    /// Each pair of an input's and an output's position along an axis that a tap joins.
    fn joined(&self, axis: usize, tap: usize) -> Vec<(usize, usize)> {
        let (inputs, outputs) = (self.size[axis], self.output_size()[axis]);
        let pairs = (0..inputs).flat_map(|input| (0..outputs).map(move |output| (input, output)));
        let reaches = |coarse: usize, fine: usize| coarse * self.stride + tap * self.dilation == fine + PAD;
        pairs
            .filter(|&(input, output)| if self.is_transposed { reaches(input, output) } else { reaches(output, input) })
            .collect()
    }

    /// With a sigmoid after it.
    fn expected(&self, x: &[f32], weights: &[f32], bias: &[f32]) -> Vec<f32> {
        let ([height, width], taps, per_group) = (self.output_size(), self.kernel.pow(2), self.channels / self.groups);
        let mut sums: Vec<f64> = bias.iter().flat_map(|&bias| vec![bias.into(); height * width]).collect();
        for tap in 0..taps {
            let (rows, columns) = (self.joined(0, tap / self.kernel), self.joined(1, tap % self.kernel));
            for (pair, &weight) in weights.iter().skip(tap).step_by(taps).enumerate() {
                let output = pair / per_group;
                let channel = output / (self.outputs / self.groups) * per_group + pair % per_group;
                for &(from_row, row) in &rows {
                    for &(from_column, column) in &columns {
                        let value = x[(channel * self.size[0] + from_row) * self.size[1] + from_column];
                        sums[(output * height + row) * width + column] += f64::from(value) * f64::from(weight);
                    }
                }
            }
        }
        sums.into_iter().map(|sum| (1.0 + (-sum).exp()).recip() as f32).collect()
    }

    #[track_caller]
    fn check(self, method: &str) {
        let Self { channels, outputs: count, groups, size: [height, width], kernel, stride, dilation, .. } = self;
        let depth = channels / groups * kernel * kernel;
        let weights: Vec<_> = noise(count * depth, 1).iter().map(|weight| weight / (depth as f32).sqrt()).collect();
        let (x, bias) = (noise(channels * height * width, 2), noise(count, 3));
        let kind = if self.is_transposed { "DeconvolutionDepthWise" } else { "ConvolutionDepthWise" };
        let options =
            format!("0={count} 1={kernel} 2={dilation} 3={stride} 4={PAD} 5=1 6={} 7={groups}", weights.len());
        let net = Net::new(&[&format!("{kind} c 1 1 x y {options} 9=4")], &[&[0.0], &weights[..], &bias].concat());

        let expected = self.expected(&x, &weights, &bias);
        for isa in Isa::available() {
            let [alone, shared] = [1, 3].map(|threads| net.compile_for(&[channels, height, width], Some(isa), threads));
            assert!(alone.steps().any(|step| step.starts_with(method)), "{self:?} is not by {method}");
            let [got] = outputs(&alone, &x);
            assert_eq!(got.len(), expected.len());
            assert!(got.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 2e-6), "{self:?} on {isa}");
            assert!(outputs(&shared, &x) == [got], "the threads change {self:?} on {isa}");
        }
    }
}

#[test]
fn dense() {
    for (channels, outputs) in [(3, 24), (17, 7), (8, 100)] {
        Case { channels, outputs, stride: 2, ..PLAIN }.check("convolve");
        Case { channels, outputs, kernel: 1, ..PLAIN }.check("convolve");
        Case { channels, outputs, kernel: 4, dilation: 2, ..PLAIN }.check("convolve");
        Case { channels, outputs, size: [1, 2], ..PLAIN }.check("convolve");
    }
    Case { channels: 12, outputs: 51, groups: 3, stride: 3, ..PLAIN }.check("convolve");
}

#[test]
fn by_winograd() {
    for (channels, outputs, size) in [(48, 64, [16, 16]), (40, 90, [21, 18]), (64, 3, [50, 47])] {
        Case { channels, outputs, size, ..PLAIN }.check("winograd");
    }
}

#[test]
fn depthwise() {
    for (kernel, stride, dilation) in [(3, 1, 1), (3, 2, 1), (5, 1, 1), (5, 2, 1), (2, 1, 2)] {
        for (channels, outputs, width) in [(24, 24, 37), (5, 10, 9), (32, 32, 3)] {
            Case { channels, outputs, groups: channels, size: [9, width], kernel, stride, dilation, ..PLAIN }
                .check("depthwise");
        }
    }
}

#[test]
fn transposed() {
    for (kernel, stride, dilation) in [(2, 2, 1), (4, 2, 1), (3, 2, 2), (2, 3, 1)] {
        let case = Case { channels: 20, outputs: 20, kernel, stride, dilation, is_transposed: true, ..PLAIN };
        case.check("convolve");
        Case { groups: 2, ..case }.check("convolve");
        Case { groups: 20, ..case }.check("depthwise");
    }
}
