//! The text files in which frameworks list a checkpoint's tensors.

use relume_diagnostic::{Diagnostic, Result, message, setting};
use relume_formats::Format;
use relume_formats::write::{self, t5x};
use relume_models::export::Parameters;
use relume_models::{sort_as_modules, t5x_state};
use relume_tensor::DType;

use crate::plan::Plan;
use crate::writers::Writer;
use crate::{ConvertOptions, Source};

/// A framework's list of a checkpoint's tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Manifest {
    /// T5X's `model-info.txt`.
    ModelInfo,
    /// IPEX-LLM's `load_keys.json`.
    LoadKeys,
}

/// The text of a manifest: of these tensors if they are that framework's, and else of what converting would write.
pub fn manifest(source: &Source<'_>, manifest: Manifest) -> Result<String> {
    let (format, file) = match manifest {
        Manifest::ModelInfo => (Format::T5x, "model-info.txt lists a T5"),
        Manifest::LoadKeys => (Format::IpexLowBit, "load_keys.json lists a model that IPEX-LLM runs"),
    };
    let stored = source.stored;
    let layout = match source.recognised.filter(|recognised| recognised.info.formats.contains(&format)) {
        // Neither manifest lists types, and only one lists shapes.
        _ if stored.format == format => {
            stored.tensors.iter().map(|t| (t.name.clone(), DType::F32, t.shape.clone().unwrap_or_default())).collect()
        }
        Some(recognised) => {
            let parameters = Parameters::stored(recognised, stored).map_err(|cause| source.about(cause))?;
            Plan::new(source, parameters, Writer::of(format), &ConvertOptions::default(), Default::default())?.layout
        }
        None => {
            return Err(Diagnostic::input(
                source.about(message!("{file}, and this is not one; try {}", setting("tensors"))),
            ));
        }
    };
    if manifest == Manifest::LoadKeys {
        let mut names: Vec<_> = layout.iter().map(|(name, ..)| &**name).collect();
        sort_as_modules(&mut names, |name| name);
        return Ok(write::load_keys(names.into_iter()));
    }
    let gin = stored.settings.gin.as_ref();
    Ok(t5x::model_info(&t5x_state::variables(&layout, t5x_state::scan_axis(gin)), t5x::Partitioning::of(gin)))
}
