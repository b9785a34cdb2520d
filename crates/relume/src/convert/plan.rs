//! Everything about an output that is decided before a byte of it is written.

use std::collections::HashSet;

use relume_formats::ncnn::Graph;
use relume_formats::write::Entry;
use relume_formats::{Format, StoredTensor};
use relume_generate::{GGUF_SUPPRESS_TOKENS, StatedRules};
use relume_models::export::{Export, Extras, Parameters, Role, SideFile, Target};
use relume_models::t5x_state;
use relume_tensor::{Bytes, DType, Tensor};
use serde_json::Value;

use super::precision::{Precision, gguf_file_type};
use super::text::Text;
use super::{ConvertOptions, flag_name};
use crate::{Checkpoint, Error, Result, message};

/// Where a tensor of the output comes from.
enum Origin<'a> {
    /// The export's tensor at this index.
    Assembled(usize),
    Given(Tensor),
    Carried(&'a StoredTensor),
    Zeros,
}

pub struct Plan<'a> {
    pub source: &'a Checkpoint,
    pub format: Format,
    pub layout: Vec<Entry>,
    pub extras: Extras,
    pub text: Text,
    /// The training step that names the output's folder, where it has one.
    pub step: u64,
    /// A graph that is of no family has none.
    pub export: Option<Export<'a>>,
    origins: Vec<Origin<'a>>,
}

impl<'a> Plan<'a> {
    pub fn with_tokenizer(
        source: &'a Checkpoint,
        parameters: Parameters<'a>,
        format: Format,
        options: &ConvertOptions,
    ) -> Result<Self> {
        // A mistyped option should not have to wait for a download.
        Precision::new(format, options, &[])?;
        Self::new(source, parameters, format, options, Text::of(source, format)?)
    }

    pub fn new(
        source: &'a Checkpoint,
        parameters: Parameters<'a>,
        format: Format,
        options: &ConvertOptions,
        text: Text,
    ) -> Result<Self> {
        let refusal = |cause: Error| {
            Error::input(source.about(message!("it cannot be written as {}: {}", flag_name(format), cause)))
        };
        let is_fresh = parameters.is_fresh();
        let target =
            Target { format, vocabulary: text.files.sentencepiece(), is_overridden: source.options.is_overridden() };
        let (export, extras) = parameters.export(target).map_err(refusal)?;
        let precision = Precision::new(format, options, &export.tensors)?;
        let mut plan = Self::empty(source, format, extras, text);
        // The output states these as facts, so this is the last time that they show as guesses.
        plan.extras.notes.splice(0..0, source.assumption_notes());
        plan.carry_generation_rules();
        plan.step = source.stored.step.filter(|_| !is_fresh).unwrap_or(0);

        let graph =
            plan.extras.graph.as_deref().map(Graph::parse).transpose().map_err(|cause| refusal(cause.into()))?;
        let untagged = graph.as_ref().map(untagged).unwrap_or_default();
        for (index, tensor) in export.tensors.iter().enumerate() {
            let dtype = precision.of(tensor, |dtype| export.assemble(index, dtype).is_ok());
            let dtype = if untagged.contains(&tensor.name) { DType::F32 } else { dtype };
            let remark = precision.remark(tensor, dtype).filter(|remark| !plan.extras.notes.contains(remark));
            plan.extras.notes.extend(remark);
            plan.add((tensor.name.clone(), dtype, tensor.shape.clone()), Origin::Assembled(index));
        }
        let matrix = export.tensors.iter().position(|tensor| tensor.role == Role::Matrix).unwrap_or(0);
        plan.record_types(plan.layout[matrix].1, &precision);
        for (name, tensor) in plan.extras.tensors.clone() {
            plan.add((name, tensor.dtype(), tensor.shape().to_vec()), Origin::Given(tensor));
        }
        export.rehearse(format, &plan.layout, &plan.extras).map_err(refusal)?;
        if plan.extras.is_t5x_run {
            plan.add_training_state(!is_fresh, options.params_only).map_err(refusal)?;
        }
        Ok(Self { export: Some(export), ..plan })
    }

    /// The same graph, with its weights perhaps in another type.
    pub fn of_graph(source: &'a Checkpoint, options: &ConvertOptions) -> Result<Self> {
        let graph = source.stored.graph.as_ref().expect("it is interpreted");
        let (precision, untagged) = (Precision::new(Format::Ncnn, options, &[])?, untagged(graph));
        let extras = Extras { graph: Some(graph.to_string()), ..Extras::default() };
        let mut plan = Self::empty(source, Format::Ncnn, extras, Text::of(source, Format::Ncnn)?);
        for tensor in &source.stored.tensors {
            let (name, own, shape) = entry_of(tensor).ok_or_else(|| unreadable(tensor))?;
            let dtype = if untagged.contains(&name) || !own.is_real() { own } else { precision.of_floats(own) };
            plan.add((name, dtype, shape), Origin::Carried(tensor));
        }
        Ok(plan)
    }

    fn empty(source: &'a Checkpoint, format: Format, extras: Extras, text: Text) -> Self {
        Self { source, format, layout: Vec::new(), extras, text, step: 0, export: None, origins: Vec::new() }
    }

    fn add(&mut self, entry: Entry, origin: Origin<'a>) {
        self.layout.push(entry);
        self.origins.push(origin);
    }

    /// Rules that an older `config.json` holds move to `generation_config.json`, where transformers now wants them.
    fn carry_generation_rules(&mut self) {
        let (mut rules, files) = (StatedRules::new(&self.source.stored.settings).keys, &mut self.extras.files);
        if self.format == Format::Gguf {
            self.extras.header.extend(rules.remove("suppress_tokens").map(|ids| (GGUF_SUPPRESS_TOKENS.into(), ids)));
        }
        if rules.is_empty() || files.iter().any(|(name, _)| *name == "generation_config.json") {
            return;
        }
        let config = files.iter().find(|(name, _)| *name == "config.json").map(|(_, content)| content);
        match (self.format, config) {
            (Format::Safetensors | Format::IpexLowBit, Some(SideFile::Json(config))) => {
                let tokens = config.as_object().into_iter().flatten().filter(|(key, _)| key.ends_with("_token_id"));
                rules.extend(tokens.map(|(key, id)| (key.clone(), id.clone())));
                files.push(("generation_config.json", SideFile::Json(rules.into())));
            }
            (format, _) => {
                let names = rules.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
                let cause = format!("{format} cannot hold the rules {names}, so the output decodes without them");
                self.extras.notes.push(Error::warning(cause));
            }
        }
    }

    /// Adds the settings that tell a loader which types to expect.
    fn record_types(&mut self, of_matrices: DType, precision: &Precision) {
        if self.format == Format::Gguf {
            self.extras.header.insert("general.file_type".into(), gguf_file_type(of_matrices).into());
            self.extras.header.insert("general.quantization_version".into(), 2.into());
            return self.extras.header.extend(self.text.header.clone());
        }
        let is_uniform = self.layout.iter().all(|(_, dtype, _)| *dtype == of_matrices);
        let name = match of_matrices {
            DType::F16 if is_uniform => "float16",
            DType::BF16 if is_uniform => "bfloat16",
            _ => "float32",
        };
        for file in self.extras.files.iter_mut().filter(|_| self.format != Format::Orbax) {
            if let ("config.json", SideFile::Json(config)) = file {
                config["torch_dtype"] = name.into();
                if let Some(blocks) = precision.blocks {
                    config["bigdl_transformers_low_bit"] = Value::from(blocks.name());
                }
            }
        }
    }

    /// A T5X source's own state goes along. Any other model starts as T5X starts one: at step 0, with zero moments.
    fn add_training_state(&mut self, may_carry: bool, params_only: bool) -> Result<()> {
        let stored = &self.source.stored;
        let is_run = may_carry && stored.parameters().any(|tensor| tensor.name.starts_with("target/"));
        let own: Vec<_> = stored.tensors.iter().filter(|t| t.is_state && t.name != t5x_state::STEP).collect();
        let absent = own.iter().filter(|tensor| !tensor.has_data()).count();
        if !is_run {
            self.step = 0;
        }
        if is_run && !params_only && absent > 0 {
            self.extras
                .notes
                .push(Error::note(format!("{absent} optimizer tensors are not on disk, so the state is left out")));
        } else if is_run && !params_only {
            own.into_iter().for_each(|t| entry_of(t).into_iter().for_each(|entry| self.add(entry, Origin::Carried(t))));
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
            Origin::Carried(stored) => stored
                .read()?
                .recoded(*dtype)
                .map_err(|cause| Error::at(&self.source.stored.path, format!("{name} cannot become {dtype}: {cause}"))),
            Origin::Zeros => {
                let bytes = vec![0u8; dtype.byte_count(shape).expect("it is no larger than its parameter")];
                Ok(Tensor::new(*dtype, shape.clone(), Bytes::new(bytes)).expect("the bytes were counted"))
            }
        }
    }
}

fn entry_of(tensor: &StoredTensor) -> Option<Entry> {
    Some((tensor.name.clone(), tensor.dtype?, tensor.shape.clone()?))
}

fn unreadable(tensor: &StoredTensor) -> Error {
    Error::file(tensor.read().expect_err("it has no type"))
}

/// The tensors that ncnn reads as f32 without asking.
fn untagged(graph: &Graph) -> HashSet<String> {
    let arrays = graph
        .layers
        .iter()
        .flat_map(|layer| layer.tensors.iter().zip(layer.arrays().ok().flatten().unwrap_or_default()));
    arrays.filter(|(_, array)| !array.is_tagged).map(|(name, _)| name.clone()).collect()
}
