//! From a plan to a program: drops what no output needs, computes what no input changes, and packs the weights.

use std::collections::HashMap;
use std::sync::Arc;

use relume_compute::array::{Array, ChannelFilters, Filters, Int8Filters, Runner, View, Window};
use relume_compute::{Backend, Cpu, Error, Linear, Part, Result, Weights};
use relume_tensor::{DType, Quantization, Tensor};

use super::operation::{Instruction, Operation};
use super::{Program, memory};
use crate::plan::{Buffer, Kernel, Origin, Plan, Step, Value};

impl Plan {
    /// Reads and packs the weights. `quantize` applies to constant matrices, and not to convolutions.
    pub fn compile(self, cpu: Arc<Cpu>, quantize: Option<Quantization>) -> relume_diagnostic::Result<Program> {
        let mut stored = HashMap::new();
        for (index, buffer) in self.buffers.iter().enumerate() {
            if let Origin::Stored(tensor) = &buffer.origin {
                stored.insert(index, tensor.read()?);
            }
        }
        Ok(self.pack(stored, cpu, quantize)?)
    }

    fn pack(self, stored: HashMap<usize, Tensor>, cpu: Arc<Cpu>, quantize: Option<Quantization>) -> Result<Program> {
        let Self { buffers, steps, mut inputs, mut outputs, lists } = self;
        let is_list = outputs.iter().map(|output| lists.contains(output)).collect();
        let steps = needed(steps, &outputs, buffers.len());
        let is_computed = |buffer: &&Buffer| !buffer.is_variable && matches!(buffer.origin, Origin::Steps(_));
        memory::check_available(buffers.iter().filter(is_computed).map(|buffer| buffer.elements).sum())?;

        let mut compiler = Compiler {
            cpu: &cpu,
            quantize,
            buffers: &buffers,
            stored,
            constants: HashMap::new(),
            linears: HashMap::new(),
            int8_filters: HashMap::new(),
        };
        let mut instructions = Vec::new();
        for step in steps {
            let instruction = compiler.instruction(step)?;
            match buffers[instruction.result.buffer].is_variable {
                true => instructions.push(instruction),
                false => compiler.fold(&instruction)?,
            }
        }
        outputs.iter().try_for_each(|output| compiler.load(output.buffer))?;

        let folded = compiler.constants;
        let (sizes, constants) = memory::assign(&buffers, folded, &mut instructions, &mut inputs, &mut outputs);
        Ok(Program { cpu, instructions, sizes, constants, inputs, outputs, is_list })
    }
}

/// The steps that the outputs depend on.
fn needed(steps: Vec<Option<Step>>, outputs: &[Value], buffers: usize) -> Vec<Step> {
    let mut is_needed = vec![false; buffers];
    outputs.iter().for_each(|output| is_needed[output.buffer] = true);
    let mut needed = Vec::new();
    for step in steps.into_iter().flatten().rev() {
        if is_needed[step.result.buffer] {
            step.operands.iter().for_each(|operand| is_needed[operand.buffer] = true);
            needed.push(step);
        }
    }
    needed.reverse();
    needed
}

struct Compiler<'a> {
    cpu: &'a Cpu,
    quantize: Option<Quantization>,
    buffers: &'a [Buffer],
    /// By buffer, as views of the file.
    stored: HashMap<usize, Tensor>,
    /// The content of the constant buffers that have been read or computed.
    constants: HashMap<usize, Array>,
    /// By their weights and bias.
    linears: HashMap<Vec<Value>, Arc<Linear<Cpu>>>,
    int8_filters: HashMap<Vec<Value>, Arc<Int8Filters>>,
}

impl Compiler<'_> {
    fn instruction(&mut self, step: Step) -> Result<Instruction> {
        let Step { kernel, mut operands, result, functions } = step;
        let packed = operands.split_off(match kernel {
            Kernel::Routine(_) => operands.len(),
            Kernel::Combine(_) | Kernel::Multiply => 2,
            _ => 1,
        });
        operands.iter().try_for_each(|operand| self.load(operand.buffer))?;
        let size = |window: &Window| window.slides.map(|slide| slide.kernel);
        let operation = match kernel {
            Kernel::Copy => Operation::Copy,
            Kernel::Combine(operator) => Operation::Combine(operator),
            Kernel::Multiply => Operation::Multiply,
            Kernel::Resample(reduce, taps) => Operation::Resample(reduce, taps),
            Kernel::Normalise(normalisation) => Operation::Normalise(normalisation),
            Kernel::Fold(fold) => Operation::Fold(fold),
            Kernel::Gather => {
                let table = self.tensor(packed[0])?;
                Operation::Gather(table.owned().map_err(|_| Error::OutOfMemory(table.bytes().len()))?)
            }
            Kernel::Linear => Operation::Linear(self.linear(packed)?),
            Kernel::Convolve(window) => {
                let (weights, bias) = self.filters(&packed)?;
                let filters = Filters::new(self.cpu, &weights, size(&window), &bias)?;
                let uses_winograd = filters.gains_by_transform(&window, [result.shape()[0], result.shape()[1]]);
                Operation::Convolve(if uses_winograd { filters.transformed()? } else { filters }, window)
            }
            Kernel::ConvolveChannels(window) => {
                let (weights, bias) = self.filters(&packed)?;
                let filters = ChannelFilters::new(&weights, size(&window), &bias)?;
                Operation::ConvolveChannels(filters, window)
            }
            Kernel::ConvolveInt8(window, scale) => {
                Operation::ConvolveInt8(self.int8_filters(packed, size(&window), scale)?, window)
            }
            Kernel::ConvolveChannelsInt8(window) => {
                let (weights, [gains, bias]) = (self.tensor(packed[0])?.to_f32(), self.rescaling(&packed)?);
                let filters = ChannelFilters::rescaled(&weights, size(&window), &gains, &bias)?;
                Operation::ConvolveChannels(filters, window)
            }
            Kernel::Routine(routine) => Operation::Routine(routine),
        };
        Ok(Instruction { operation, operands, result, functions })
    }

    fn fold(&mut self, instruction: &Instruction) -> Result<()> {
        let buffer = instruction.result.buffer;
        let mut result =
            self.constants.remove(&buffer).map_or_else(|| Array::zeroed(self.buffers[buffer].elements), Ok)?;
        instruction.execute(&mut Runner::new(self.cpu), |buffer| &self.constants[&buffer], &mut result);
        self.constants.insert(buffer, result);
        Ok(())
    }

    /// Makes sure that a buffer which no step writes is among the constants.
    fn load(&mut self, buffer: usize) -> Result<()> {
        let array = match &self.buffers[buffer].origin {
            _ if self.constants.contains_key(&buffer) => return Ok(()),
            Origin::Input | Origin::Steps(_) => return Ok(()),
            &Origin::Scalar(value) => Array::of(&[value])?,
            Origin::Stored(_) => {
                let (tensor, mut array) = (&self.stored[&buffer], Array::zeroed(self.buffers[buffer].elements)?);
                tensor.dtype().decode(tensor.bytes(), array.values_mut());
                tensor.bytes().release();
                array
            }
        };
        self.constants.insert(buffer, array);
        Ok(())
    }

    /// A constant in C order: the file's own bytes, if they are that.
    fn tensor(&mut self, Value { buffer, view }: Value) -> Result<Tensor> {
        if let Some(whole) = self.stored.get(&buffer)
            && view.is_dense()
        {
            let flat = whole.reshape(&[whole.elements()]).expect("the elements are the same");
            let part = flat.rows(view.offset()..view.offset() + view.elements());
            return Ok(part.reshape(view.shape()).expect("the elements are the same"));
        }
        self.load(buffer)?;
        let (mut copy, dense) = (Array::zeroed(view.elements())?, View::dense(view.shape()));
        Runner::new(self.cpu).copy(self.constants[&buffer].source(&view), copy.target(&dense, &[]));
        Ok(Tensor::from_f32(view.shape().to_vec(), copy.values().to_vec()))
    }

    fn filters(&mut self, packed: &[Value]) -> Result<(Vec<f32>, Vec<f32>)> {
        let bias = self.bias(packed)?.unwrap_or_else(|| vec![0.0; packed[0].shape()[0]]);
        let weights = self.tensor(packed[0])?;
        let values = weights.to_f32();
        weights.bytes().release();
        Ok((values, bias))
    }

    /// The gains and the bias of an int8 convolution.
    fn rescaling(&mut self, packed: &[Value]) -> Result<[Vec<f32>; 2]> {
        let mut vector = |index: usize, default: f32| match packed.get(index) {
            Some(&given) => self.tensor(given).map(|tensor| tensor.to_f32()),
            None => Ok(vec![default; packed[0].shape()[0]]),
        };
        Ok([vector(1, 1.0)?, vector(2, 0.0)?])
    }

    fn int8_filters(&mut self, packed: Vec<Value>, kernel: [usize; 2], scale: f32) -> Result<Arc<Int8Filters>> {
        if let Some(filters) = self.int8_filters.get(&packed) {
            return Ok(filters.clone());
        }
        let (tensor, [gains, bias]) = (self.tensor(packed[0])?, self.rescaling(&packed)?);
        let weights: Vec<_> = match tensor.dtype() {
            DType::I8 => tensor.bytes().iter().map(|byte| byte.cast_signed()).collect(),
            _ => tensor.to_f32().into_iter().map(|whole| whole as i8).collect(),
        };
        tensor.bytes().release();
        let filters = Int8Filters::new(self.cpu, &weights, kernel, scale, [&gains, &bias])?;
        Ok(self.int8_filters.entry(packed).or_insert(Arc::new(filters)).clone())
    }

    fn bias(&mut self, packed: &[Value]) -> Result<Option<Vec<f32>>> {
        packed.get(1).map(|&bias| Ok(self.tensor(bias)?.to_f32())).transpose()
    }

    fn linear(&mut self, packed: Vec<Value>) -> Result<Arc<Linear<Cpu>>> {
        if let Some(linear) = self.linears.get(&packed) {
            return Ok(linear.clone());
        }
        let transposed = !packed[0].view.is_dense();
        let tensor = &self.tensor(if transposed { packed[0].transposed() } else { packed[0] })?;
        let quantize = self.quantize.filter(|_| tensor.dtype().is_real());
        let matrix = self.cpu.matrix(&Weights { tensor, transposed, quantize, is_head: false })?;
        tensor.bytes().release();
        let parts = vec![Part { name: String::new(), low_rank: None, matrix, bias: self.bias(&packed)? }];
        Ok(self.linears.entry(packed).or_insert(Arc::new(Linear { parts, dropout: None })).clone())
    }
}
