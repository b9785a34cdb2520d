//! A graph that is no language model: blobs in, blobs out.

use std::sync::{Arc, Mutex, PoisonError};

use relume_compute::Cpu;
use relume_graph::Program;
use relume_tensor::{Quantization, Tensor};

use super::inputs::in_order;
use super::{Interpreted, compile, out_of_memory};
use crate::tensor::{Outputs, unwrapped, wrapped};
use crate::{LoadOptions, Result};

/// A loaded ncnn graph. Threads may share it.
///
/// It is planned and its weights are packed at the first pass, and again whenever the inputs' shapes change.
///
/// ```
/// # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/ncnn-pnnx-unet/model/unet.ncnn.param");
/// # let checkpoint = relume::Checkpoint::open(path, &Default::default())?;
/// let graph = checkpoint.load_graph(&Default::default())?;
/// let picture = relume::Tensor::from_f32(&[3, 16, 16], vec![0.5; 3 * 16 * 16])?;
/// let (name, upscaled) = graph.forward(&[("in0", picture)])?.remove(0);
/// assert_eq!((name.as_str(), upscaled.shape()), ("out0", &[3, 32, 32][..]));
/// # Ok::<(), relume::Error>(())
/// ```
pub struct Graph {
    stored: relume_formats::Checkpoint,
    cpu: Arc<Cpu>,
    quantize: Option<Quantization>,
    latest: Mutex<Option<Arc<Compiled>>>,
}

/// A program, with the shapes that it takes and gives.
struct Compiled {
    program: Program,
    inputs: Vec<Vec<usize>>,
    outputs: Vec<(String, Vec<usize>)>,
}

impl Graph {
    pub(super) fn new(graph: Interpreted<'_>, options: &LoadOptions) -> Result<Self> {
        graph.interpreter()?;
        let (cpu, mut stored) = (graph.cpu(options)?, graph.stored.clone());
        // They are packed again for each shape of the inputs.
        if !options.keep_mapped {
            stored.tensors = stored.tensors.iter().map(|tensor| tensor.owned()).collect::<Result<_>>()?;
        }
        Ok(Self { stored, cpu, quantize: options.quantize, latest: Mutex::default() })
    }

    fn interpreted(&self) -> Interpreted<'_> {
        Interpreted::new(&self.stored, &[]).expect("loading checked it")
    }

    /// One pass, from each input blob by name to each output blob, in f32. As in ncnn, there is no batch axis.
    pub fn forward(&self, inputs: &[(&str, crate::Tensor)]) -> Result<Vec<(String, crate::Tensor)>> {
        self.run(unwrapped(inputs)?.into_iter().map(|(name, tensor)| (Some(name), tensor)).collect())
    }

    /// One tensor may come without a name.
    pub(crate) fn run(&self, given: Vec<(Option<String>, Tensor)>) -> Result<Outputs> {
        let graph = self.interpreted().graph;
        let fault = |cause: String| self.interpreted().misuse(cause);
        let present = graph.inputs().zip(in_order(graph, given).map_err(fault)?).map(|(layer, tensor)| {
            tensor.ok_or_else(|| {
                fault(format!("{} wants the input {:?}, which is not given", layer.title(), layer.tops[0]))
            })
        });
        let tensors = present.collect::<Result<Vec<_>>>()?;

        let compiled = self.compiled(tensors.iter().map(|tensor| tensor.shape().to_vec()).collect())?;
        let mut run = compiled.program.start().map_err(out_of_memory)?;
        for (index, tensor) in tensors.iter().enumerate() {
            tensor.dtype().decode(tensor.bytes(), run.input(index));
        }
        run.execute();
        let outputs = compiled.outputs.iter().enumerate();
        Ok(wrapped(
            outputs
                .map(|(at, (name, shape))| (name, Tensor::from_f32(shape.clone(), run.output(at).to_vec())))
                .collect(),
        ))
    }

    fn compiled(&self, inputs: Vec<Vec<usize>>) -> Result<Arc<Compiled>> {
        let mut latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(compiled) = latest.as_ref().filter(|compiled| compiled.inputs == inputs) {
            return Ok(compiled.clone());
        }
        let (graph, plan) = (self.interpreted().graph, self.interpreted().plan(&inputs)?);
        let outputs = graph.outputs().into_iter().map(String::from).zip(plan.output_shapes()).collect();
        // The old weights go before the new ones come.
        *latest = None;
        let program = compile(plan, self.cpu.clone(), self.quantize)?;
        Ok(latest.insert(Arc::new(Compiled { program, inputs, outputs })).clone())
    }
}
