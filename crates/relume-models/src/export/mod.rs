//! Namings read backwards: from a family's [`Parameters`] to the tensors and side files of any of its containers.

mod parameters;
pub mod training;

use std::collections::HashMap;
use std::path::PathBuf;

use relume_diagnostic::Diagnostic;
use relume_formats::gin::Gin;
use relume_formats::write::Entry;
use relume_formats::{Checkpoint, Format, Settings};
use relume_tensor::{DType, Tensor};
use serde_json::{Map, Value};

pub(crate) use self::parameters::Change;
pub use self::parameters::Parameters;
pub use crate::causal::export::sort_as_modules;
use crate::draft::{Result, check};
use crate::family::{Architecture, recognise};
pub use crate::naming::Role;
use crate::naming::{Naming, Parameter};
use crate::{causal, octo, rwkv, t5};

/// The containers that each family can be written as, its framework's own first.
pub const PAIRS: [(&str, &[Format]); 5] = [
    ("t5", &[Format::T5x, Format::Safetensors, Format::Orbax]),
    ("phi", &[Format::Safetensors, Format::Gguf, Format::IpexLowBit]),
    ("llama", &[Format::Safetensors, Format::Gguf, Format::IpexLowBit]),
    ("rwkv6", &[Format::Ncnn, Format::Pytorch, Format::Safetensors]),
    ("octo", &[Format::Orbax]),
];

/// What to write.
#[derive(Clone, Copy, Debug)]
pub struct Target<'a> {
    /// One of the family's [`PAIRS`].
    pub format: Format,
    /// The vocabulary file that will lie beside the weights, and how many sentinels follow its pieces.
    pub vocabulary: Option<(&'a str, usize)>,
    /// Whether the user has overruled the source's side files, so that a plain copy would be wrong.
    pub is_overridden: bool,
}

/// A file that belongs beside the weights.
#[derive(Clone, Debug)]
pub enum SideFile {
    /// Settings.
    Json(Value),
    /// Settings of another kind.
    Text(String),
    /// A tree of arrays, by their paths.
    Arrays(Vec<(String, Tensor)>),
    /// One of the source's, as it is.
    Copy(PathBuf),
}

/// What a container holds besides the parameters.
#[derive(Clone, Debug, Default)]
pub struct Extras {
    /// By name.
    pub files: Vec<(&'static str, SideFile)>,
    /// The keys of a GGUF header, without the tokenizer's.
    pub header: Map<String, Value>,
    /// The text of an ncnn graph.
    pub graph: Option<String>,
    /// Tensors that are not among the family's parameters.
    pub tensors: Vec<(String, Tensor)>,
    /// What the user should know about the result. Sentences.
    pub notes: Vec<Diagnostic>,
}

/// One stored tensor of an output.
#[derive(Clone, Debug)]
pub struct Planned {
    /// As the container's framework names it.
    pub name: String,
    /// As that stores it.
    pub shape: Vec<usize>,
    /// A type that holds its values exactly.
    pub dtype: DType,
    /// What it is to the model.
    pub role: Role,
    parts: Vec<Parameter>,
}

/// A model, laid out for one container.
pub struct Export<'a> {
    /// Its parameters' tensors, in the order in which they are best written.
    pub tensors: Vec<Planned>,
    parameters: Parameters<'a>,
}

impl<'a> Parameters<'a> {
    /// Lays them out for a container. An error says what that cannot hold.
    pub fn export(mut self, target: Target<'_>) -> Result<(Export<'a>, Extras)> {
        let mut extras = Extras::default();
        let naming = match self.architecture.clone() {
            Architecture::T5(config) => t5::export::lay_out(config, &mut self, target, &mut extras)?,
            Architecture::Phi(config) | Architecture::Llama(config) => {
                causal::export::lay_out(config, &mut self, target.format, &mut extras)?
            }
            Architecture::Rwkv(config) => rwkv::export::lay_out(config, &mut self, target.format, &mut extras)?,
            Architecture::Octo(config) => octo::export::lay_out(&config, &self, &mut extras)?,
        };
        let mut tensors = self.group(naming);
        if target.format == Format::IpexLowBit {
            sort_as_modules(&mut tensors, |tensor| &tensor.name);
        } else if self.naming.parameters.iter().any(|parameter| parameter.stored.layer.is_some()) {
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
                Some(_) if stored.rows.is_none() && stored.layer.is_none() => {}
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
    /// Makes the tensor at `index`, in `dtype`. It undoes [`Parameter::extract`] step by step.
    pub fn assemble(&self, index: usize, dtype: DType) -> relume_diagnostic::Result<Tensor> {
        let Planned { shape, parts, .. } = &self.tensors[index];
        let piece = |part: &Parameter| {
            let mut tensor = self.parameters.shaped(&part.name, &part.shape, part.stored.transposed)?;
            if let Some(size) = part.stored.interleaved {
                let own_row = |row: usize| row - row % size + row % 2 * (size / 2) + row % size / 2;
                tensor = tensor.gather_rows((0..part.shape[0]).map(own_row));
            }
            tensor.recoded(dtype).map_err(|cause| {
                let (name, remedy) = (self.parameters.stored_name(&part.name), "`relume inspect --stats` shows them");
                Diagnostic::at(&self.parameters.source.path, format!("{name} cannot become {dtype}: {cause}; {remedy}"))
            })
        };
        let pieces = parts.iter().map(piece).collect::<relume_diagnostic::Result<Vec<_>>>()?;
        Ok(Tensor::joined(&pieces, parts[0].stored.layer.map_or(0, |(axis, _)| axis), shape))
    }

    /// Recognises the output before it exists, so that a setting which its container cannot record is refused at once.
    pub fn rehearse(&self, format: Format, layout: &[Entry], extras: &Extras) -> Result<()> {
        let Extras { files, header, graph, tensors, .. } = extras;
        let mut settings = match self.parameters.architecture {
            Architecture::Octo(_) => self.parameters.source.settings.clone(),
            _ => Settings { header: (format == Format::Gguf).then(|| header.clone()), ..Settings::default() },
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
        listing.graph = graph.as_deref().map(relume_formats::ncnn::Graph::parse).transpose()?;
        for entry in layout.iter().filter(|(name, ..)| !name.starts_with("state/")) {
            listing.announce(entry, tensors.iter().find(|(name, _)| *name == entry.0).map(|(_, tensor)| tensor));
        }
        self.check(&mut listing)
    }

    /// Whether `output` is recognised as the same maths. Its unshaped tensors get their shapes.
    pub fn check(&self, output: &mut Checkpoint) -> Result<()> {
        let recognised = recognise(output, &[]).ok_or("it would not be recognised as this family")?;
        let found = Parameters::stored(&recognised, output)?.maths();
        self.parameters.maths().iter().try_for_each(|(field, value)| {
            let would_be = found.get(field).unwrap_or(&Value::Null);
            check(would_be == value, format!("it cannot record {field} = {value}, and would compute with {would_be}"))
        })
    }
}

/// The source's file of this name, if it has one.
pub(crate) fn beside(source: &Checkpoint, name: &str) -> Option<SideFile> {
    source.folders.iter().map(|folder| folder.join(name)).find(|path| path.is_file()).map(SideFile::Copy)
}

/// Adds transformers' two files, with what the source's said that has no bearing on the maths.
pub(crate) fn add_transformers_files(mut config: Value, end_tokens: &[u32], source: &Checkpoint, extras: &mut Extras) {
    const KEPT: [&str; 5] =
        ["_name_or_path", "bos_token_id", "pad_token_id", "initializer_range", "task_specific_params"];
    let Settings { config: own, generation, header, .. } = &source.settings;
    if let Some(start) = header.as_ref().and_then(|header| header.get("tokenizer.ggml.bos_token_id")) {
        config["bos_token_id"] = start.clone();
    }
    for (key, value) in own.iter().flatten() {
        if KEPT.contains(&&**key) || key.contains("dropout") || key.ends_with("_pdrop") {
            config[key] = value.clone();
        }
    }
    let end = match end_tokens {
        [] => Value::Null,
        [only] => (*only).into(),
        several => several.into(),
    };
    config["eos_token_id"] = end.clone();
    config.sort_all_objects();
    extras.files.push(("config.json", SideFile::Json(config)));
    if let Some(mut generation) = generation.clone() {
        generation.insert("eos_token_id".into(), end);
        extras.files.push(("generation_config.json", SideFile::Json(generation.into())));
    }
}

/// As JSON, by way of its shortest decimal form, so that 1e-5 does not show as 9.999999747378752e-6.
pub(crate) fn decimal(value: f32) -> f64 {
    value.to_string().parse().expect("a float's text is a float")
}
