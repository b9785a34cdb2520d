//! IPEX-LLM's low-bit folders: PyTorch or safetensors files whose matrices are flat runs of quantised blocks.

mod order;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use relume_diagnostic::{At, Diagnostic, Result, message, setting};
use relume_tensor::{BlockType, DType};

use super::{Container, Manifest, pytorch, safetensors};
use crate::encodings::low_bit::LowBit;
use crate::encodings::{json, tree};
use crate::files::folder::{FileHeader, Folder};
use crate::files::paths::{self, is_present};
use crate::stored::Source;
use crate::{Checkpoint, Format, OpenOptions, StoredTensor, check_side_file};

pub(super) const CONTAINER: Container = Container {
    format: Format::IpexLowBit,
    has_signature: |_| false,
    claims: |file| inner_container(file).is_some() && is_low_bit(&paths::parent(&file.path)),
    find,
    open,
    manifest: Some(Manifest { name: LOAD_KEYS, is_in: |text| text.contains(KEYS), open: open_manifest }),
};

/// IPEX-LLM writes and loads only the first, so safetensors beside it are of the model before quantising.
static INNER_CONTAINERS: [Container; 2] = [pytorch::CONTAINER, safetensors::CONTAINER];

const TYPE_KEY: &str = "bigdl_transformers_low_bit";
const OWN_CONFIG: &str = "bigdl_config.json";
const LOAD_KEYS: &str = "load_keys.json";
const KEYS: &str = "\"all_checkpoint_keys\"";
const NO_DATA: &str = "it lists an IPEX-LLM model's tensors but holds no weights; \
                       running needs the folder's pytorch_model.bin (or its shards) and config.json";

fn inner_container(file: &FileHeader) -> Option<&'static Container> {
    INNER_CONTAINERS.iter().find(|container| (container.claims)(file))
}

fn is_low_bit(folder: &Path) -> bool {
    [OWN_CONFIG, LOAD_KEYS].iter().any(|name| is_present(&folder.join(name)))
        || json::read_object(&folder.join("config.json")).is_ok_and(|config| config.contains_key(TYPE_KEY))
}

fn find(folder: &Folder) -> Vec<PathBuf> {
    let found = INNER_CONTAINERS.iter().map(|container| (container.find)(folder)).find(|paths| !paths.is_empty());
    found.filter(|_| is_low_bit(&folder.path)).unwrap_or_default()
}

fn open(path: &Path, options: &OpenOptions) -> Result<Checkpoint> {
    let inner = inner_container(&FileHeader::of(path))
        .ok_or_else(|| Diagnostic::at(path, "it is neither PyTorch nor safetensors"))?;
    let mut checkpoint = (inner.open)(path, options)?;
    checkpoint.format = Format::IpexLowBit;
    let folder = paths::parent(path);
    let stated = low_bit(&checkpoint, &folder);
    let low_bit = match stated.and_then(|stated| stated.ok_or_else(|| why_unstated(&folder, inner.format))) {
        Ok(low_bit) => low_bit,
        Err(fault) => return Ok(without_type(checkpoint, &fault)),
    };
    checkpoint.variant = match &*checkpoint.variant {
        "" => low_bit.name.into(),
        shards => format!("{}, {shards}", low_bit.name),
    };
    for tensor in &mut checkpoint.tensors {
        if let Source::Whole(bytes) = &tensor.source
            && is_quantised(tensor, low_bit.blocks == Some(BlockType::Nf4))
        {
            let source = Source::Unshaped(bytes.clone(), LowBit { is_planar: tensor.was_on_xpu, ..low_bit });
            *tensor = StoredTensor::named(tensor.name.clone(), &tensor.path, source);
        }
    }
    if low_bit.blocks == Some(BlockType::SymInt4) {
        restore_order(&mut checkpoint);
    }
    Ok(checkpoint)
}

/// Has the codes read in the order that the weights show. Where they show none, `woq_int4` that was still on the GPU
/// has been shuffled once, and the rest is taken as stored.
fn restore_order(checkpoint: &mut Checkpoint) {
    let shown = order::count_saves(checkpoint);
    for tensor in &mut checkpoint.tensors {
        if let Source::Unshaped(_, low_bit) = &mut tensor.source {
            low_bit.saves = shown.unwrap_or(usize::from(low_bit.is_planar && low_bit.name == "woq_int4"));
        }
    }
    if let Some(saves @ 1..) = shown {
        let times = if saves == 1 { "once".into() } else { format!("{saves} times") };
        let note =
            format!("The weights show that an Intel GPU shuffled them {times}; they are read in their right order.");
        checkpoint.notes.push(Diagnostic::note(note));
    }
}

fn why_unstated(folder: &Path, inner: Format) -> Diagnostic {
    let config = folder.join("config.json");
    if !is_present(&config) {
        return Diagnostic::at(config, "it is missing, and only it gives the weights' type and shapes; restore it");
    }
    check_side_file(&config).and_then(|()| json::read_object(&config)).err().unwrap_or_else(|| {
        let remedy = message!("restore the config that IPEX-LLM saved, or pass {}", setting("format").to(inner));
        Diagnostic::at(config, format!("it lacks {TYPE_KEY}, the only record of the weights' type")).remedy(remedy)
    })
}

/// The tensors can still be listed, but the quantised ones cannot be read.
fn without_type(mut checkpoint: Checkpoint, fault: &Diagnostic) -> Checkpoint {
    let (path, source) = (Arc::from(fault.path().unwrap_or(&checkpoint.path)), Source::Absent(fault.explanation()));
    for tensor in checkpoint.tensors.iter_mut().filter(|tensor| is_quantised(tensor, true)) {
        *tensor = StoredTensor::named(tensor.name.clone(), &path, source.clone());
    }
    checkpoint.problems.retain(|problem| problem != fault);
    checkpoint.side_file_problems.retain(|problem| problem != fault);
    checkpoint.problems.insert(0, fault.clone());
    checkpoint
}

/// The type that the side files name, if they do.
fn low_bit(checkpoint: &Checkpoint, folder: &Path) -> Result<Option<LowBit>> {
    let mut path = folder.join("config.json");
    let mut name = checkpoint.settings.config.as_ref().and_then(|config| config.get(TYPE_KEY)).cloned();
    if name.is_none() && is_present(&folder.join(OWN_CONFIG)) {
        path = folder.join(OWN_CONFIG);
        check_side_file(&path)?;
        name = json::read_object(&path)?.get(TYPE_KEY).cloned();
    }
    name.map(|name| LowBit::named(name.as_str().unwrap_or(&name.to_string())).at(&path)).transpose()
}

fn is_quantised(tensor: &StoredTensor, may_be_nf4: bool) -> bool {
    let mut parts = tensor.name.rsplit('.');
    let is_flat_weight = matches!((parts.next(), tensor.shape.as_deref()), (Some("weight" | "qweight"), Some([_])));
    // `nf4` blocks pose as bfloat16, and only the name tells them from the scale of a bfloat16 norm.
    let is_norm = parts.next().is_some_and(|module| {
        module.to_lowercase().contains("norm")
            || module.split('_').any(|word| word.trim_end_matches(char::is_numeric) == "ln")
    });
    let poses_as_floats = tensor.dtype == Some(DType::BF16) && may_be_nf4 && !is_norm;
    is_flat_weight && (tensor.dtype == Some(DType::U8) || poses_as_floats)
}

fn open_manifest(path: &Path, text: &str) -> Result<Checkpoint> {
    json::check_size(text.as_bytes()).at(path)?;
    let list = text.split_once(KEYS).and_then(|(_, rest)| rest.trim_start().strip_prefix(':')).unwrap_or_default();
    // Reading one value off the front leaves alone whatever a web page put after it.
    let names = match serde_json::Deserializer::from_str(list).into_iter::<Vec<String>>().next() {
        Some(Ok(names)) => names,
        _ => return Err(Diagnostic::at(path, format!("its list {KEYS} is missing, cut short or damaged"))),
    };
    let folder = paths::parent(path);
    let mut checkpoint = Checkpoint::new(path, Format::IpexLowBit, vec![folder.clone()]);
    let (file, source) = (Arc::from(path), Source::Absent(NO_DATA.into()));
    for name in names {
        tree::push(&mut checkpoint.tensors, StoredTensor::named(name, &file, source.clone())).at(path)?;
    }
    checkpoint.mark_manifest(NO_DATA);
    checkpoint.load_json_settings();
    match low_bit(&checkpoint, &folder) {
        Ok(low_bit) => checkpoint.variant.extend(low_bit.map(|low_bit| low_bit.name)),
        Err(error) => checkpoint.problems.push(error),
    }
    Ok(checkpoint)
}
