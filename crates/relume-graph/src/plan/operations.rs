//! The arithmetic that layers are lowered to. Images are `[height, width, channels]` here.

use relume_compute::array::{Fold, Function, Normalisation, Operator, Reduce, Taps, Window};

use super::{Kernel, Plan, Routine, Step, Value, check_size};
use crate::Checked;

impl Plan {
    /// Applies a chain of functions, and uses `x` up.
    pub(crate) fn apply(&mut self, x: Value, functions: &[Function]) -> Checked<Value> {
        let is_identity = |function: &Function| matches!(function, Function::Affine(1.0, 0.0));
        let functions: Vec<_> = functions.iter().copied().filter(|function| !is_identity(function)).collect();
        if functions.is_empty() || self.fuse_functions(x, &functions) { Ok(x) } else { self.map(x, &functions) }
    }

    /// Applies a chain of functions into a new buffer, and leaves `x` as it is.
    pub(crate) fn map(&mut self, x: Value, functions: &[Function]) -> Checked<Value> {
        let result = self.fresh(x.shape(), x.order().into_iter())?;
        Ok(self.push(Step { kernel: Kernel::Copy, operands: vec![x], result, functions: functions.to_vec() }))
    }

    /// Of equal ranks; axes of size 1 stretch. If `b` is a constant, this uses `a` up.
    pub(crate) fn combine(&mut self, operator: Operator, a: Value, b: Value) -> Checked<Value> {
        let shape = broadcast(a.shape(), b.shape())?;
        if self.fuse_constant(operator, a, b)? {
            return Ok(a);
        }
        let order = if b.elements() > a.elements() || self.is_constant(a) { b.order() } else { a.order() };
        let order = if [a, b].iter().any(|x| x.shape() == shape) { order } else { (0..shape.len()).collect() };
        let (result, operands) =
            (self.fresh(&shape, order.into_iter())?, vec![a.stretched(&shape), b.stretched(&shape)]);
        Ok(self.push(Step { kernel: Kernel::Combine(operator), operands, result, functions: Vec::new() }))
    }

    /// [`Self::combine`] with one value for each position of the outermost axis.
    pub(crate) fn per_channel(&mut self, operator: Operator, x: Value, values: Value) -> Checked<Value> {
        if values.elements() != x.shape()[0] {
            return Err(format!("it has values for {} channels, and not {}", values.elements(), x.shape()[0]));
        }
        let values = self.flatten(values)?.extended(x.rank());
        self.combine(operator, x, values)
    }

    /// The rows of a stored `table` that `ids` pick.
    pub(crate) fn gather(&mut self, ids: Value, table: Value) -> Checked<Value> {
        let ids = self.dense(ids)?;
        self.compute(Kernel::Gather, vec![ids, table], &[ids.elements(), table.width()])
    }

    /// `x · weightsᵀ + bias`, of matrices. The weights and the bias are constants.
    pub(crate) fn linear(&mut self, x: Value, weights: Value, bias: Option<Value>) -> Checked<Value> {
        if x.rank() != 2 || x.width() != weights.width() {
            return Err(format!("it wants rows of {}, and not {:?}", weights.width(), x.shape()));
        }
        let operands = [x, weights].into_iter().chain(bias).collect();
        self.compute(Kernel::Linear, operands, &[x.shape()[0], weights.shape()[0]])
    }

    /// Multiplies matrices along the last two axes of equal ranks. Other axes of size 1 stretch.
    pub(crate) fn multiply(&mut self, a: Value, b: Value) -> Checked<Value> {
        let axis = a.rank() - 2;
        let ((rows, depth), columns) = ((a.shape()[axis], a.width()), b.width());
        if b.shape()[axis] != depth {
            return Err(format!("rows of {depth} cannot be multiplied with columns of {}", b.shape()[axis]));
        }
        let batch = broadcast(&a.shape()[..axis], &b.shape()[..axis])?;
        let batched = |matrix: [usize; 2]| [&batch[..], &matrix].concat();
        if self.is_constant(b) && b.elements() == depth * columns {
            let all_rows = self.reshape(a, &[a.elements() / depth, depth])?;
            let product = self.linear(all_rows, b.viewed(&[depth, columns]).transposed(), None)?;
            return Ok(product.viewed(&batched([rows, columns])));
        }
        let operands = vec![
            self.adjacent(a)?.stretched(&batched([rows, depth])),
            self.adjacent(b)?.stretched(&batched([depth, columns])),
        ];
        self.compute(Kernel::Multiply, operands, &batched([rows, columns]))
    }

    /// With constant `weights` of `[outputs, channels / groups, kernel rows, kernel columns]`.
    pub(crate) fn convolve(
        &mut self,
        x: Value,
        (weights, bias): (Value, Option<Value>),
        groups: usize,
        window: Window,
    ) -> Checked<Value> {
        let constants: Vec<_> = [weights].into_iter().chain(bias).collect();
        let is_depthwise = groups > 1 && weights.shape()[1] == 1;
        let kernel = || if is_depthwise { Kernel::ConvolveChannels(window) } else { Kernel::Convolve(window) };
        self.by_groups(x, &constants, groups, window, kernel)
    }

    /// [`Self::convolve`] of whole numbers. `constants` are the weights, and perhaps gains and then a bias. It uses
    /// `x` up, and quantises it by `scale`, unless it is quantised already.
    pub(crate) fn convolve_int8(
        &mut self,
        (x, scale): (Value, Option<f32>),
        constants: &[Value],
        groups: usize,
        window: Window,
    ) -> Checked<Value> {
        if groups > 1 && constants[0].shape()[1] == 1 {
            let x = self.apply(x, scale.map(Function::Quantise).as_slice())?;
            return self.by_groups(x, constants, groups, window, || Kernel::ConvolveChannelsInt8(window));
        }
        // The kernel writes the padding out.
        let padded = |axis: usize| x.shape()[axis] + window.slides[axis].padding.iter().sum::<usize>();
        check_size(&[padded(0), padded(1), x.width()])?;
        self.by_groups(x, constants, groups, window, || Kernel::ConvolveInt8(window, scale.unwrap_or(1.0)))
    }

    fn by_groups(
        &mut self,
        x: Value,
        constants: &[Value],
        groups: usize,
        Window { slides: [down, across], .. }: Window,
        kernel: impl Fn() -> Kernel,
    ) -> Checked<Value> {
        let outputs = constants[0].shape()[0];
        let shape = |outputs| [down.outputs(x.shape()[0]), across.outputs(x.shape()[1]), outputs];
        if let Kernel::ConvolveChannels(_) | Kernel::ConvolveChannelsInt8(_) = kernel() {
            let repeated = self.repeat(x, 2, 1, outputs / groups)?;
            let operands = [&[self.adjacent(repeated)?], constants].concat();
            return self.compute(kernel(), operands, &shape(outputs));
        }
        let x = self.adjacent(x)?;
        let group = |group| {
            let constants = constants.iter().map(|all| all.part(0, group, groups));
            let operands = [x.part(2, group, groups)].into_iter().chain(constants).collect();
            self.compute(kernel(), operands, &shape(outputs / groups))
        };
        let pieces = (0..groups).map(group).collect::<Checked<Vec<_>>>()?;
        self.concatenate(&pieces, 2)
    }

    /// Runs plain code on the operands, each in C order. Without any that varies, it runs once, as the plan is compiled.
    pub(crate) fn routine(
        &mut self,
        name: &'static str,
        operands: &[Value],
        shape: &[usize],
        run: impl Fn(&[&[f32]], &mut [f32]) + Send + Sync + 'static,
    ) -> Checked<Value> {
        let operands = operands.iter().map(|&operand| self.dense(operand)).collect::<Checked<_>>()?;
        self.compute(Kernel::Routine(Routine { name, run: Box::new(run) }), operands, shape)
    }

    /// A routine that finds up to `most` rows. Their columns are dealt out to lists with rows of these shapes.
    pub(crate) fn lists<const WIDTH: usize>(
        &mut self,
        name: &'static str,
        operands: &[Value],
        (most, row_shapes): (usize, &'static [&'static [usize]]),
        find: impl Fn(&[&[f32]]) -> Vec<[f32; WIDTH]> + Send + Sync + 'static,
    ) -> Checked<Vec<Value>> {
        check_size(&[most, WIDTH])?;
        let widths = move || row_shapes.iter().map(|shape| shape.iter().product::<usize>());
        let all = self.routine(name, operands, &[row_shapes.len() + most * WIDTH], move |operands, mut out| {
            let (rows, mut first) = (find(operands), 0);
            out.fill(0.0);
            for width in widths() {
                let list = out.split_off_mut(..1 + most * width).expect("the lists were counted");
                list[0] = f32::from_bits(rows.len().min(most) as u32);
                for (place, row) in list[1..].chunks_exact_mut(width).zip(&rows) {
                    place.copy_from_slice(&row[first..][..width]);
                }
                first += width;
            }
        })?;
        let (mut lists, mut end) = (Vec::new(), 0);
        for (&shape, width) in row_shapes.iter().zip(widths()) {
            let start = end + 1;
            end = start + most * width;
            lists.push(all.sliced(0, start..end).viewed(&[&[most], shape].concat()));
        }
        self.lists.extend(&lists);
        Ok(lists)
    }

    /// [`Self::resample`] along one axis of any blob.
    pub(crate) fn resample_axis(&mut self, x: Value, axis: usize, reduce: Reduce, taps: Taps) -> Checked<Value> {
        let (before, shape) = (x.shape()[..axis].iter().product::<usize>(), x.shape_with(axis, taps.outputs()));
        let image = self.reshape(x, &[before, x.shape()[axis], x.shape()[axis + 1..].iter().product()])?;
        let mut rows = Taps::default();
        (0..before).for_each(|row| rows.push([(row, 1.0)]));
        Ok(self.resample(image, reduce, [rows, taps])?.viewed(&shape))
    }

    pub(crate) fn resample(&mut self, x: Value, reduce: Reduce, taps: [Taps; 2]) -> Checked<Value> {
        let (shape, x) = ([taps[0].outputs(), taps[1].outputs(), x.width()], self.adjacent(x)?);
        self.compute(Kernel::Resample(reduce, Box::new(taps)), vec![x], &shape)
    }

    /// Normalises each run of `length` elements, in C order.
    pub(crate) fn normalise(&mut self, x: Value, length: usize, to: Normalisation) -> Checked<Value> {
        let rows = self.dense(x)?.viewed(&[x.elements() / length, length]);
        Ok(self.compute(Kernel::Normalise(to), vec![rows], rows.shape())?.viewed(x.shape()))
    }

    /// Folds each row of a matrix, and gives a column.
    pub(crate) fn fold(&mut self, rows: Value, fold: Fold) -> Checked<Value> {
        let rows = self.dense(rows)?;
        self.compute(Kernel::Fold(fold), vec![rows], &[rows.shape()[0], 1])
    }
}

fn broadcast(a: &[usize], b: &[usize]) -> Checked<Vec<usize>> {
    let sizes = a.iter().zip(b).map(|(&a, &b)| (a == b || a == 1 || b == 1).then_some(a.max(b)));
    let shape = sizes.collect::<Option<Vec<_>>>().filter(|_| a.len() == b.len());
    shape.ok_or_else(|| format!("{a:?} and {b:?} do not stretch to one shape"))
}
