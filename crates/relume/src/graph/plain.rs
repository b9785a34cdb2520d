//! A graph that is no language model: blobs in, blobs out.

use std::collections::HashSet;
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

/// A blob that is given, with its name if it has one.
pub(super) type Given = (Option<String>, Tensor);

/// A program, with what it takes and gives.
struct Compiled {
    program: Program,
    given: Vec<(Option<String>, Vec<usize>)>,
    wanted: Vec<String>,
    /// For each of its inputs, which of the given ones that is. An empty cache is none.
    places: Vec<Option<usize>>,
    outputs: Vec<(String, Vec<usize>)>,
}

impl Graph {
    pub(super) fn new(graph: Interpreted<'_>, options: &LoadOptions) -> Result<Self> {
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
    ///
    /// A KV cache that is left out is empty. A detector's list of boxes has as many rows as were found.
    pub fn forward(&self, inputs: &[(&str, crate::Tensor)]) -> Result<Vec<(String, crate::Tensor)>> {
        self.extract(inputs, &[])
    }

    /// [`Self::forward`] to these blobs, which may be inner ones, as the inputs may be. Only the layers between run.
    pub fn extract(&self, inputs: &[(&str, crate::Tensor)], blobs: &[String]) -> Result<Vec<(String, crate::Tensor)>> {
        let given: Vec<_> = unwrapped(inputs)?.into_iter().map(|(name, tensor)| (Some(name), tensor)).collect();
        self.run(&given, blobs, false)
    }

    /// One tensor may come without a name. If none is `wanted`, the graph's outputs are.
    pub(super) fn run(&self, given: &[Given], wanted: &[String], of_pictures: bool) -> Result<Outputs> {
        let compiled = self.compiled(given, wanted, of_pictures)?;
        let mut run = compiled.program.start().map_err(out_of_memory)?;
        for (index, place) in compiled.places.iter().enumerate() {
            if let Some((_, tensor)) = place.map(|place| &given[place]).filter(|(_, tensor)| tensor.elements() > 0) {
                tensor.dtype().decode(tensor.bytes(), run.input(index));
            }
        }
        run.execute();
        let outputs = compiled.outputs.iter().enumerate().map(|(index, (name, shape))| {
            (name, Tensor::from_f32([&[run.output_rows(index)], &shape[1..]].concat(), run.output(index).to_vec()))
        });
        Ok(wrapped(outputs.collect()))
    }

    fn compiled(&self, given: &[Given], wanted: &[String], of_pictures: bool) -> Result<Arc<Compiled>> {
        let given: Vec<_> = given.iter().map(|(name, tensor)| (name.clone(), tensor.shape().to_vec())).collect();
        let mut latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(compiled) = latest.as_ref().filter(|compiled| compiled.given == given && compiled.wanted == wanted)
        {
            return Ok(compiled.clone());
        }
        let (graph, names) = (self.interpreted(), Vec::from_iter(given.iter().map(|(name, _)| name.as_deref())));
        let mut blobs =
            if wanted.is_empty() { graph.graph.outputs() } else { wanted.iter().map(String::as_str).collect() };
        let mut seen = HashSet::new();
        blobs.retain(|&blob| seen.insert(blob));
        let interpreter = graph.part(&Vec::from_iter(names.iter().flatten().copied()), &blobs)?;
        let places = in_order(graph.graph, interpreter.inputs(), &names).map_err(|cause| graph.misuse(cause))?;
        let shapes = interpreter.inputs().iter().zip(&places).map(|(input, place)| match place {
            Some(place) => Ok(given[*place].1.clone()),
            None if input.is_cache => Ok(vec![0]),
            None => Err(graph.misuse(format!(
                "{} wants the input {:?}, which is not given",
                input.layer.title(),
                input.blob
            ))),
        });
        let plan = graph.plan(&interpreter, &shapes.collect::<Result<Vec<_>>>()?, of_pictures)?;
        let outputs = blobs.into_iter().map(String::from).zip(plan.output_shapes()).collect();
        // The old weights go before the new ones come.
        *latest = None;
        let program = compile(plan, self.cpu.clone(), self.quantize)?;
        Ok(latest.insert(Arc::new(Compiled { program, given, wanted: wanted.to_vec(), places, outputs })).clone())
    }
}
