//! Namings read backwards: from a family's [`Parameters`] to the tensors and side files of any of its containers.

use std::any::Any;
use std::collections::HashMap;
use std::ops::Deref;

use relume_diagnostic::{Diagnostic, Result, command, config_field, message, setting};
use relume_formats::gin::Gin;
use relume_formats::write::Entry;
use relume_formats::{Checkpoint, Format, Settings};
use relume_tensor::{DType, Tensor};
use serde_json::Value;

use super::config::{Fields, Overrides};
use super::family::{Info, Spec};
use super::layout::Step;
pub use super::naming::Role;
use super::naming::{Naming, Parameter};
pub use super::output::{Extras, SideFile, Target};
pub use super::reader::ParameterReader;
use super::recognised::{Model, Recognised};

/// The fields of a config that have no bearing on the logits, or whose effect shows in the parameters.
const NOT_MATHS: [&str; 4] = ["context", "end_tokens", "extra_ids", "tied"];

/// A config, and a way to fetch each of its parameters.
pub struct Parameters<'a> {
    /// Their family.
    pub info: &'static Info,
    pub(crate) spec: Box<dyn Spec>,
    reader: ParameterReader<'a>,
    is_sound: bool,
    recognise: fn(&mut Checkpoint, &Overrides) -> Option<Recognised>,
}

impl<'a> Deref for Parameters<'a> {
    type Target = ParameterReader<'a>;

    fn deref(&self) -> &Self::Target {
        &self.reader
    }
}

/// One stored tensor of an output.
#[derive(Clone, Debug)]
pub struct Planned {
    /// As the container's framework names it.
    pub name: String,
    /// As the container stores it.
    pub shape: Vec<usize>,
    /// A type that holds its values exactly.
    pub dtype: DType,
    /// What it is to the model.
    pub role: Role,
    pub(crate) parts: Vec<Parameter>,
}

/// A model, laid out for one container.
pub struct Export<'a> {
    /// Its parameters' tensors, in the order in which they are best written.
    pub tensors: Vec<Planned>,
    pub(crate) parameters: Parameters<'a>,
}

impl<'a> Parameters<'a> {
    /// A checkpoint's parameters. An error is the first thing that keeps its family from running it.
    pub fn stored(recognised: &Recognised, source: &'a Checkpoint) -> Result<Self> {
        Ok(Self::of(recognised.sound()?, recognised, source))
    }

    /// The same for comparing, which needs only a whole config: some may be missing or misshapen.
    pub fn as_found(recognised: &Recognised, source: &'a Checkpoint) -> Option<Self> {
        Some(Self::of(recognised.model.as_ref()?, recognised, source))
    }

    /// Freshly initialised ones, for what [`describe`](crate::describe) made of `source`.
    pub fn fresh(described: &Recognised, source: &'a Checkpoint, seed: u64) -> Self {
        let mut fresh = Self::as_found(described, source).expect("a description has a config");
        let spec = fresh.spec.clone();
        fresh.reader.draw_with(seed, move |parameter| spec.initialiser(source, parameter));
        fresh
    }

    /// The same model with other values, such as trained ones. They are f32, by the family's own names and shapes.
    pub fn with_values(mut self, values: impl Fn(&str) -> Tensor + 'a) -> Self {
        self.reader.given = Some(Box::new(values));
        self
    }

    fn of(model: &Model, recognised: &Recognised, source: &'a Checkpoint) -> Self {
        Self {
            info: recognised.info,
            spec: model.spec.clone(),
            reader: ParameterReader::new(model.naming.clone(), source),
            is_sound: recognised.problems.is_empty(),
            recognise: recognised.recognise,
        }
    }

    /// The fields of the config that decide the logits, in one spelling whatever the container.
    pub fn maths(&self) -> Fields {
        let mut fields = self.spec.maths();
        fields.retain(|field, _| !NOT_MATHS.contains(&&**field));
        fields
    }

    /// Folds into these what `other` has folded in, and pads what it has padded, so that the two can be compared.
    pub fn align_with(&mut self, other: &Parameters<'_>) {
        if self.is_sound {
            self.spec.align(&mut self.reader, &*other.spec as &dyn Any, &other.reader);
        }
    }

    /// Lays them out for a container. An error says what that cannot hold.
    pub fn export(mut self, target: Target<'_>) -> Result<(Export<'a>, Extras)> {
        let mut extras = Extras::default();
        let naming = self.spec.lay_out(&mut self.reader, target, &mut extras)?;
        let mut tensors = self.group(naming);
        let is_stacked = |parameter: &Parameter| matches!(parameter.stored.steps[..], [Step::Select { .. }, ..]);
        if self.naming.parameters.iter().any(is_stacked) {
            // So that a stack of layers is decoded once, and not for each layer.
            tensors.sort_by_cached_key(|tensor| self.stored_name(&tensor.parts[0].name).to_owned());
        }
        Ok((Export { tensors, parameters: self }, extras))
    }

    fn group(&self, naming: Naming) -> Vec<Planned> {
        let (mut tensors, mut places) = (Vec::<Planned>::new(), HashMap::new());
        for part in naming.parameters {
            let (stored, role, dtype) = (part.stored.clone(), part.role, self.dtype(&part));
            let place = *places.entry(stored.name.clone()).or_insert(tensors.len());
            match tensors.get_mut(place) {
                None => {
                    tensors.push(Planned { name: stored.name, shape: stored.shape, dtype, role, parts: vec![part] })
                }
                // A tied head.
                Some(_) if stored.joined_along().is_none() => {}
                Some(whole) => {
                    whole.dtype = if whole.dtype == dtype { dtype } else { DType::F32 };
                    whole.parts.push(part);
                }
            }
        }
        tensors
    }
}

impl Export<'_> {
    /// Makes the tensor at `index`, in `dtype`.
    pub fn assemble(&self, index: usize, dtype: DType) -> Result<Tensor> {
        let Planned { shape, parts, .. } = &self.tensors[index];
        let piece = |part: &Parameter| {
            let tensor = self.parameters.shaped(&part.name, &part.shape, part.stored.transposed)?;
            part.stored.restore(tensor).recoded(dtype).map_err(|cause| {
                let name = self.parameters.stored_name(&part.name);
                Diagnostic::at(&self.parameters.source.path, format!("{name} cannot become {dtype}: {cause}"))
                    .remedy(message!("{} with {} shows them", command("inspect"), setting("stats")))
            })
        };
        let pieces = parts.iter().map(piece).collect::<Result<Vec<_>>>()?;
        Ok(Tensor::joined(&pieces, parts[0].stored.joined_along().unwrap_or(0), shape))
    }

    /// Recognises the output before it exists, so that a setting which its container cannot record is refused at once.
    /// End tokens leave the logits alone, so their loss is only the warning that this returns.
    pub fn dry_run(&self, format: Format, layout: &[Entry], extras: &Extras) -> Result<Option<Diagnostic>> {
        let Extras { files, header, graph, tensors, .. } = extras;
        let mut settings = match extras.keeps_settings {
            true => self.parameters.source.settings.clone(),
            false => Settings { header: (format == Format::Gguf).then(|| header.clone()), ..Settings::default() },
        };
        for file in files {
            match file {
                ("config.json", SideFile::Json(Value::Object(config))) => settings.config = Some(config.clone()),
                ("config.gin", SideFile::Text(text)) => settings.gin = Some(Gin::parse(text)?),
                ("config.gin", _) => settings.gin.clone_from(&self.parameters.source.settings.gin),
                _ => {}
            }
        }
        let mut listing = Checkpoint::of_settings(&self.parameters.source.path, format, settings);
        let source = self.parameters.source;
        listing.folders =
            if extras.keeps_settings && !source.tensors.is_empty() { source.folders.clone() } else { Vec::new() };
        listing.graph = graph.as_deref().map(relume_formats::ncnn::Graph::parse).transpose()?;
        for entry in layout.iter().filter(|(name, ..)| !name.starts_with("state/")) {
            listing.announce(entry, tensors.iter().find(|(name, _)| *name == entry.0).map(|(_, tensor)| tensor));
        }
        let found = self.recognise(&mut listing)?.config.shift_remove("end_tokens");
        // A GGUF keeps them among its tokenizer's keys, which the listing lacks.
        let ends =
            self.parameters.spec.maths().shift_remove("end_tokens").zip(found).filter(|_| format != Format::Gguf);
        Ok(ends.filter(|(own, found)| own != found).map(|(own, found)| {
            Diagnostic::warning(format!("{format} cannot record end_tokens = {own}, so the output's are {found}"))
        }))
    }

    /// Whether `output` is recognised as the same maths. Its unshaped tensors get their shapes.
    pub fn check(&self, output: &mut Checkpoint) -> Result<()> {
        self.recognise(output).map(drop)
    }

    fn recognise(&self, output: &mut Checkpoint) -> Result<Recognised> {
        let recognised = (self.parameters.recognise)(output, &[]).ok_or("it would not be recognised as this family")?;
        // A size that was not recorded also makes tensors misfit, so the config is compared first.
        if let Some(found) = Parameters::as_found(&recognised, output).map(|found| found.maths()) {
            for (field, value) in &self.parameters.maths() {
                let would_be = found.get(field).unwrap_or(&Value::Null);
                if would_be != value {
                    return Err(unrecorded(field, value, would_be, &recognised));
                }
            }
        }
        recognised.sound()?;
        Ok(recognised)
    }
}

fn unrecorded(field: &str, value: &Value, would_be: &Value, output: &Recognised) -> Diagnostic {
    let refusal = Diagnostic::file(format!("it cannot record {field} = {value}, and would compute with {would_be}"));
    if output.config.get(field) != Some(would_be) || would_be.is_object() {
        return refusal;
    }
    let other_way = if output.info.formats.len() > 1 { "choose another format" } else { "change its config.json" };
    // Without quotes and brackets, which a shell would take.
    let plain = would_be.to_string().replace(['"', '[', ']'], "");
    refusal.remedy(message!("{other_way}, or accept that with {}", config_field(field, plain)))
}
