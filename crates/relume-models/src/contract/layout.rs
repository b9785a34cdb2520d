//! How a parameter lies in a stored tensor, as steps that can be taken in both directions.

use std::ops::Range;

use relume_tensor::Tensor;

/// Where a parameter is.
#[derive(Clone, Debug, Default)]
pub struct Stored {
    pub name: String,
    pub shape: Vec<usize>,
    /// From the stored tensor towards the parameter. The result is then reshaped.
    pub steps: Vec<Step>,
    /// Whether that result is `[inputs, outputs]`. It is no step, as backends pack a matrix either way round.
    pub transposed: bool,
}

/// One step from a stored tensor to a parameter.
#[derive(Clone, Debug)]
pub enum Step {
    /// One index along an axis, such as a layer of a stack.
    Select { axis: usize, index: usize },
    /// Some rows of a fused tensor.
    Rows(Range<usize>),
    /// Separates the halves of heads of this size, whose rows alternate.
    Deinterleave(usize),
    /// Transposes each of a stack of matrices.
    SwapLastAxes,
    /// Takes this from every value.
    Subtract(f32),
    /// From PyTorch's `[outputs, channels, rows, columns]` to `[outputs, rows · columns, channels]`.
    ChannelsLast,
    /// Puts a stack of matrices along the diagonal of one. It is for LoRA's factors, which are never written.
    BlockDiagonal,
    /// Adds a stack of matrices up. It is for LoRA's factors too.
    Sum,
}

/// LoRA's factors: a matrix gains `scale · b · a`.
#[derive(Clone, Debug)]
pub struct LowRank {
    /// Gives `[rank, inputs]`.
    pub a: Stored,
    /// Gives `[outputs, rank]`.
    pub b: Stored,
    pub rank: usize,
    pub scale: f32,
    /// `[outputs, inputs]`, which is less than the matrix has if that was padded with zeros.
    pub shape: [usize; 2],
}

impl Stored {
    pub fn plain(name: impl Into<String>, shape: &[usize]) -> Self {
        Self { name: name.into(), shape: shape.to_vec(), ..Self::default() }
    }

    pub fn transposed(name: impl Into<String>, shape: &[usize]) -> Self {
        Self { name: name.into(), shape: shape.iter().rev().copied().collect(), transposed: true, ..Self::default() }
    }

    /// The same, with further steps.
    pub fn then(mut self, steps: impl IntoIterator<Item = Step>) -> Self {
        self.steps.extend(steps);
        self
    }

    /// The same, as layer `index` of `count` along a new axis.
    pub fn stacked(mut self, axis: usize, index: usize, count: usize) -> Self {
        let axis = axis.min(self.shape.len());
        self.shape.insert(axis, count);
        self.steps.insert(0, Step::Select { axis, index });
        self
    }

    /// If this is only a part of its tensor, the axis along which the parts are joined.
    pub fn joined_along(&self) -> Option<usize> {
        match self.steps.first()? {
            Step::Select { axis, .. } => Some(*axis),
            Step::Rows(_) => Some(0),
            _ => None,
        }
    }

    /// The tensor's name, and which part of it this is, as NumPy would index it.
    pub fn label(&self) -> String {
        let index = |step: &Step| match step {
            Step::Select { axis, index } => Some(format!("[{}{index}]", ":,".repeat(*axis))),
            Step::Rows(rows) => Some(format!("[{}:{}]", rows.start, rows.end)),
            _ => None,
        };
        [self.name.clone()].into_iter().chain(self.steps.iter().map_while(index)).collect()
    }

    /// If it is one of a stack along the first axis, its index, and how it lies in that slice.
    pub fn within_slice(&self) -> Option<(usize, Self)> {
        let [Step::Select { axis: 0, index }, rest @ ..] = &self.steps[..] else { return None };
        Some((*index, Self { shape: self.shape[1..].to_vec(), steps: rest.to_vec(), ..self.clone() }))
    }

    /// Cuts a parameter of `shape` out of the stored tensor. It is left transposed if it was stored so.
    pub fn extract(&self, whole: &Tensor, shape: &[usize]) -> Tensor {
        let tensor = self.steps.iter().fold(whole.clone(), |tensor, step| step.apply(&tensor));
        let mut shape = shape.to_vec();
        if self.transposed {
            shape.reverse();
        }
        tensor.reshape(&shape).expect("a naming's shapes agree")
    }

    /// Undoes [`extract`](Self::extract), up to joining the parts. Only the first step may take a part.
    pub fn restore(&self, parameter: Tensor) -> Tensor {
        self.steps.iter().rev().fold(parameter, |tensor, step| step.undo(tensor, &self.shape))
    }
}

impl Step {
    fn apply(&self, tensor: &Tensor) -> Tensor {
        match self {
            &Self::Select { axis, index } => tensor.select(axis, index),
            Self::Rows(rows) => tensor.rows(rows.clone()),
            Self::SwapLastAxes => swap_last_axes(tensor),
            &Self::Subtract(offset) => shifted(tensor, -offset),
            Self::ChannelsLast => swap_last_axes(&as_stack(tensor, tensor.shape()[1])),
            Self::BlockDiagonal => block_diagonal(tensor),
            Self::Sum => sum(tensor),
            &Self::Deinterleave(size) => reorder(tensor, size, |row| 2 * (row % (size / 2)) + row / (size / 2)),
        }
    }

    fn undo(&self, tensor: Tensor, stored_shape: &[usize]) -> Tensor {
        match *self {
            Self::Select { .. } | Self::Rows(_) => tensor,
            Self::SwapLastAxes => {
                let [.., rows, columns] = *stored_shape else { panic!("only matrices have axes to swap") };
                let stack = tensor.reshape(&[tensor.elements() / (rows * columns), columns, rows]);
                swap_last_axes(&stack.expect("a naming's shapes agree"))
            }
            Self::Subtract(offset) => shifted(&tensor, offset),
            Self::ChannelsLast => swap_last_axes(&as_stack(&tensor, stored_shape[2..].iter().product())),
            Self::BlockDiagonal | Self::Sum => unreachable!("factors are merged before they are written"),
            Self::Deinterleave(size) => reorder(&tensor, size, |row| row % 2 * (size / 2) + row / 2),
        }
    }
}

/// Reorders the rows within each head.
fn reorder(tensor: &Tensor, head_size: usize, source: impl Fn(usize) -> usize) -> Tensor {
    tensor.gather_rows((0..tensor.shape()[0]).map(|row| row - row % head_size + source(row % head_size)))
}

fn swap_last_axes(stack: &Tensor) -> Tensor {
    let &[count, rows, columns] = stack.shape() else { panic!("it is a stack of matrices") };
    let turned: Vec<_> = (0..count).map(|index| stack.select(0, index).turned()).collect();
    Tensor::joined(&turned, 0, &[count, columns, rows])
}

/// Each step of the first axis as a matrix of so many `rows`.
fn as_stack(tensor: &Tensor, rows: usize) -> Tensor {
    let count = tensor.shape()[0];
    tensor.reshape(&[count, rows, tensor.elements() / (count * rows)]).expect("a naming's shapes agree")
}

fn block_diagonal(stack: &Tensor) -> Tensor {
    let &[count, rows, columns] = stack.shape() else { panic!("it is a stack of matrices") };
    let mut values = vec![0.0; count * rows * count * columns];
    for (row, (to, from)) in values.chunks_mut(count * columns).zip(stack.to_f32().chunks(columns)).enumerate() {
        to[row / rows * columns..][..columns].copy_from_slice(from);
    }
    Tensor::from_f32(vec![count * rows, count * columns], values)
}

fn sum(stack: &Tensor) -> Tensor {
    let mut sums = vec![0.0; stack.elements() / stack.shape()[0]];
    for matrix in stack.to_f32().chunks(sums.len()) {
        sums.iter_mut().zip(matrix).for_each(|(sum, value)| *sum += value);
    }
    Tensor::from_f32(stack.shape()[1..].to_vec(), sums)
}

fn shifted(tensor: &Tensor, offset: f32) -> Tensor {
    Tensor::from_f32(tensor.shape().to_vec(), tensor.to_f32().into_iter().map(|value| value + offset).collect())
}

/// A vector or a matrix in f32, with zeros after each row and after the last.
pub fn padded(tensor: &Tensor, shape: &[usize]) -> Tensor {
    let (values, mut padded) = (tensor.to_f32(), vec![0.0; shape.iter().product()]);
    let [width, wider] = [tensor.shape(), shape].map(|shape| shape[shape.len() - 1]);
    padded.chunks_mut(wider).zip(values.chunks(width)).for_each(|(to, from)| to[..width].copy_from_slice(from));
    Tensor::from_f32(shape.to_vec(), padded)
}
