//! Everything about an output that is decided before a byte of it is written.

use std::collections::HashSet;

use relume_diagnostic::{Diagnostic, Result, message, setting};
use relume_formats::ncnn::Graph;
use relume_formats::write::{Entry, shard_count};
use relume_formats::{Format, StoredTensor};
use relume_models::export::{Export, Extras, Parameters, Role, Target};
use relume_models::t5x_state;
use relume_tensor::{Bytes, DType, Tensor};

use crate::precision::Precision;
use crate::tokenizer::OutputTokenizer;
use crate::writers::Writer;
use crate::{ConvertOptions, Source};

/// Where a tensor of the output comes from.
enum Origin<'a> {
    /// The export's tensor at this index.
    Assembled(usize),
    Given(Tensor),
    Carried(&'a StoredTensor),
    Zeros,
}

pub struct Plan<'a> {
    pub source: &'a Source<'a>,
    pub writer: &'static Writer,
    pub precision: Precision,
    pub layout: Vec<Entry>,
    pub extras: Extras,
    pub tokenizer: OutputTokenizer,
    /// The training step that names the output's folder, where it has one.
    pub step: u64,
    /// The most bytes of weights in one file.
    pub shard_bytes: u64,
    pub force: bool,
    /// A graph that is of no family has none.
    pub export: Option<Export<'a>>,
    origins: Vec<Origin<'a>>,
}

impl<'a> Plan<'a> {
    pub fn with_tokenizer(
        source: &'a Source<'a>,
        parameters: Parameters<'a>,
        writer: &'static Writer,
        options: &ConvertOptions,
    ) -> Result<Self> {
        // A mistyped option should not have to wait for a download.
        Precision::new(writer, parameters.info.formats, options, &[])?;
        Self::new(source, parameters, writer, options, OutputTokenizer::of(source, writer.tokenizer)?)
    }

    pub fn new(
        source: &'a Source<'a>,
        parameters: Parameters<'a>,
        writer: &'static Writer,
        options: &ConvertOptions,
        tokenizer: OutputTokenizer,
    ) -> Result<Self> {
        let (format, name, is_fresh) = (writer.format, writer.name, parameters.is_fresh());
        let refusal =
            |cause: Diagnostic| Diagnostic::input(source.about(message!("it cannot be written as {name}: {}", cause)));
        let target =
            Target { format, vocabulary: tokenizer.files.sentencepiece(), is_overridden: source.is_overridden };
        let formats = parameters.info.formats;
        let (export, extras) = parameters.export(target).map_err(refusal)?;
        let precision = Precision::new(writer, formats, options, &export.tensors)?;
        let mut plan = Self::empty(source, precision, options, extras, tokenizer)?;
        // The output states these as facts, so this is the last time that they show as guesses.
        let assumptions = source.recognised.iter().flat_map(|recognised| &recognised.assumptions);
        plan.extras.notes.splice(0..0, assumptions.map(|guess| Diagnostic::note(message!("assuming {}", guess))));
        plan.step = source.stored.step.filter(|_| !is_fresh).unwrap_or(0);

        plan.add_parameters(&export).map_err(refusal)?;
        let of_matrices =
            plan.layout[export.tensors.iter().position(|tensor| tensor.role == Role::Matrix).unwrap_or(0)].1;
        (writer.add_settings)(&mut plan, of_matrices);
        plan.add_extra_tensors().map_err(refusal)?;
        let warning = export.dry_run(format, &plan.layout, &plan.extras).map_err(refusal)?;
        plan.extras.notes.extend(warning);
        if plan.extras.is_t5x_run {
            plan.add_training_state(!is_fresh, options.params_only).map_err(refusal)?;
        }
        Ok(Self { export: Some(export), ..plan })
    }

    /// A copy of an interpreted graph, with its weights perhaps in another type.
    pub fn of_graph(source: &'a Source<'a>, writer: &'static Writer, options: &ConvertOptions) -> Result<Self> {
        let graph = source.stored.graph.as_ref().expect("it is interpreted");
        let (extras, untagged) = (Extras { graph: Some(graph.to_string()), ..Extras::default() }, untagged(graph));
        let precision = Precision::new(writer, &[], options, &[])?;
        let mut plan = Self::empty(source, precision, options, extras, OutputTokenizer::of(source, writer.tokenizer)?)?;
        for tensor in &source.stored.tensors {
            let (name, own, shape) = entry_of(tensor).ok_or_else(|| tensor.read().expect_err("it has no type"))?;
            let dtype = if untagged.contains(&name) || !own.is_real() { own } else { plan.precision.of_floats(own) };
            plan.add((name, dtype, shape), Origin::Carried(tensor));
        }
        Ok(plan)
    }

    fn empty(
        source: &'a Source<'a>,
        precision: Precision,
        options: &ConvertOptions,
        extras: Extras,
        tokenizer: OutputTokenizer,
    ) -> Result<Self> {
        let writer = precision.writer;
        if options.shard_bytes.is_some() && writer.shard_bytes.is_none() {
            return Err(Diagnostic::input(message!(
                "{} has no shards; leave out {}",
                writer.name,
                setting("shard_bytes")
            )));
        }
        Ok(Self {
            source,
            writer,
            precision,
            layout: Vec::new(),
            extras,
            tokenizer,
            step: 0,
            shard_bytes: options.shard_bytes.or(writer.shard_bytes).unwrap_or(u64::MAX),
            force: options.force,
            export: None,
            origins: Vec::new(),
        })
    }

    /// Whether the output is one file, and not a folder.
    pub fn is_file(&self) -> bool {
        !self.writer.extensions.is_empty() && shard_count(&self.layout, self.shard_bytes) == 1
    }

    fn add(&mut self, entry: Entry, origin: Origin<'a>) {
        self.layout.push(entry);
        self.origins.push(origin);
    }

    fn add_parameters(&mut self, export: &Export<'_>) -> Result<()> {
        let graph = self.extras.graph.as_deref().map(Graph::parse).transpose()?;
        let untagged = graph.as_ref().map(untagged).unwrap_or_default();
        for (index, tensor) in export.tensors.iter().enumerate() {
            let dtype = (self.writer.dtype)(&self.precision, tensor, &|dtype| export.assemble(index, dtype).is_ok());
            let dtype = if untagged.contains(&tensor.name) { DType::F32 } else { dtype };
            let note = self.precision.note(tensor, dtype).filter(|note| !self.extras.notes.contains(note));
            self.extras.notes.extend(note);
            self.add((tensor.name.clone(), dtype, tensor.shape.clone()), Origin::Assembled(index));
        }
        Ok(())
    }

    fn add_extra_tensors(&mut self) -> Result<()> {
        for (name, tensor) in self.extras.tensors.clone() {
            // A graph's constants and a GGUF's rope factors must stay in f32.
            let is_weight = self.writer.format == Format::Safetensors
                && matches!(tensor.dtype(), DType::F32 | DType::F16 | DType::BF16);
            let dtype = if is_weight { self.precision.of_floats(tensor.dtype()) } else { tensor.dtype() };
            let tensor = tensor.recoded(dtype).map_err(|cause| format!("{name}: {cause}"))?;
            self.add((name, dtype, tensor.shape().to_vec()), Origin::Given(tensor));
        }
        Ok(())
    }

    /// A T5X source's own state goes along. Any other model starts as T5X starts one: at step 0, with zero moments.
    fn add_training_state(&mut self, may_carry: bool, params_only: bool) -> Result<()> {
        let stored = self.source.stored;
        let is_run = may_carry && stored.parameters().any(|tensor| tensor.name.starts_with("target/"));
        let own: Vec<_> = stored.tensors.iter().filter(|t| t.is_state && t.name != t5x_state::STEP).collect();
        let absent = own.iter().filter(|tensor| !tensor.has_data()).count();
        if !is_run {
            self.step = 0;
        }
        if is_run && !params_only && absent > 0 {
            self.extras.notes.push(Diagnostic::note(format!(
                "{absent} optimizer tensors are not on disk, so the state is left out"
            )));
        } else if is_run && !params_only {
            for (entry, tensor) in own.into_iter().filter_map(|tensor| Some((entry_of(tensor)?, tensor))) {
                self.add(entry, Origin::Carried(tensor));
            }
        } else if !params_only {
            let moments = t5x_state::adafactor(&self.layout, t5x_state::scan_axis(None));
            moments
                .into_iter()
                .filter(|(name, ..)| name != t5x_state::STEP)
                .for_each(|entry| self.add(entry, Origin::Zeros));
        }
        let step = t5x_state::step_tensor(self.step).ok_or("its step does not fit in 32 bits")?;
        self.add((t5x_state::STEP.into(), step.dtype(), Vec::new()), Origin::Given(step));
        Ok(())
    }

    /// The tensor at `index` of the layout.
    pub fn tensor(&self, index: usize) -> Result<Tensor> {
        let (name, dtype, shape) = &self.layout[index];
        match &self.origins[index] {
            Origin::Assembled(index) => self.export.as_ref().expect("it gave the index").assemble(*index, *dtype),
            Origin::Given(tensor) => Ok(tensor.clone()),
            Origin::Carried(stored) => stored.read()?.recoded(*dtype).map_err(|cause| {
                Diagnostic::at(&self.source.stored.path, format!("{name} cannot become {dtype}: {cause}"))
            }),
            Origin::Zeros => {
                let bytes = vec![0u8; dtype.byte_count(shape).expect("it is no larger than its parameter")];
                Ok(Tensor::new(*dtype, shape.clone(), Bytes::new(bytes)).expect("the bytes were counted"))
            }
        }
    }
}

/// `None` if its type or its shape is not known.
pub fn entry_of(tensor: &StoredTensor) -> Option<Entry> {
    Some((tensor.name.clone(), tensor.dtype?, tensor.shape.clone()?))
}

/// The tensors that ncnn reads as f32 without asking.
fn untagged(graph: &Graph) -> HashSet<String> {
    let arrays = graph
        .layers
        .iter()
        .flat_map(|layer| layer.tensors.iter().zip(layer.arrays().ok().flatten().unwrap_or_default()));
    arrays.filter(|(_, array)| !array.is_tagged).map(|(name, _)| name.clone()).collect()
}
