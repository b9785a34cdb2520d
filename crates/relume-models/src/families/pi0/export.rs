//! For openpi's own loaders, in JAX and in PyTorch: LoRA is merged, and the statistics and the settings go along.

use relume_diagnostic::{Diagnostic, Result};
use relume_formats::Format;
use relume_tensor::{Bytes, DType, Tensor};

use super::config::Pi0;
use super::infer::SETTINGS;
use super::naming::{self, Layout, port};
use super::statistics::{self, Statistics};
use crate::contract::{Extras, Fields, Naming, ParameterReader, SideFile, fields_of};

pub fn lay_out(c: &mut Pi0, from: &ParameterReader<'_>, format: Format, extras: &mut Extras) -> Result<Naming> {
    c.drop_lora();
    let statistics = if from.is_fresh() { Statistics::identity(c.action_dim) } else { c.statistics.clone() }.files()?;
    if statistics.is_empty() {
        let warning = format!("there is no {}, so the output has no units either", statistics::FILE);
        extras.notes.push(Diagnostic::warning(warning));
    } else {
        extras.files.push((statistics::FOLDER, SideFile::Folder(statistics)));
    }

    // A default is not written, so that the output still asks for what nobody has said.
    let fields = fields_of(c);
    let stated = SETTINGS.into_iter().filter(|(field, _)| c.stated.contains(field) && !fields[*field].is_null());
    let mut config = Fields::from_iter(stated.map(|(field, key)| (key.to_owned(), fields[field].clone())));
    let layout = if format == Format::Orbax {
        extras.lone_tree = Some("params");
        Layout::ORBAX
    } else {
        config
            .extend(["action_dim", "vision_heads", "head_size"].map(|field| (field.to_owned(), fields[field].clone())));
        let shape = vec![c.vocabulary, c.expert_width];
        let zeros = Bytes::new(vec![0u8; DType::BF16.byte_count(&shape).ok_or("its vocabulary is too large")?]);
        let head = Tensor::new(DType::BF16, shape, zeros).expect("the bytes were counted");
        extras.tensors.push((port::EXPERT_HEAD.into(), head));
        Layout::Pytorch
    };
    extras.files.extend((!config.is_empty()).then(|| ("config.json", SideFile::Json(config.into()))));
    Ok(naming::enumerate(c, layout))
}
