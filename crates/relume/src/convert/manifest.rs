//! The text files in which frameworks list a checkpoint's tensors.

use relume_formats::Format;
use relume_formats::write::{self, Entry, t5x};
use relume_models::export::Parameters;
use relume_models::{sort_as_modules, t5x_state};
use relume_tensor::DType;

use super::ConvertOptions;
use super::plan::Plan;
use super::text::Text;
use crate::{Checkpoint, Error, Result};

/// A framework's list of a checkpoint's tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Manifest {
    /// T5X's `model-info.txt`.
    ModelInfo,
    /// IPEX-LLM's `load_keys.json`.
    LoadKeys,
}

impl Checkpoint {
    /// The text of a manifest: of these tensors if they are that framework's, and else of what converting would write.
    pub fn manifest(&self, manifest: Manifest) -> Result<String> {
        let (format, file) = match manifest {
            Manifest::ModelInfo => (Format::T5x, "model-info.txt lists a T5"),
            Manifest::LoadKeys => (Format::IpexLowBit, "load_keys.json lists a model that IPEX-LLM runs"),
        };
        let layout = match self.recognised.as_ref().filter(|recognised| recognised.info.formats.contains(&format)) {
            _ if self.stored.format == format => self.own_layout(),
            Some(recognised) => {
                let parameters = Parameters::stored(recognised, &self.stored);
                let parameters = parameters.map_err(|cause| Error::file(self.about(&cause)))?;
                Plan::new(self, parameters, format, &ConvertOptions::default(), Text::default())?.layout
            }
            None => return Err(Error::input(self.about(format!("{file}, and this is not one; try --tensors")))),
        };
        if manifest == Manifest::LoadKeys {
            let mut names: Vec<_> = layout.iter().map(|(name, ..)| &**name).collect();
            sort_as_modules(&mut names, |name| name);
            return Ok(write::load_keys(names.into_iter()));
        }
        let gin = self.stored.settings.gin.as_ref();
        Ok(t5x::model_info(&t5x_state::variables(&layout, t5x_state::scan_axis(gin)), t5x::Partitioning::of(gin)))
    }

    /// Neither manifest lists types, and only one lists shapes.
    fn own_layout(&self) -> Vec<Entry> {
        self.stored.tensors.iter().map(|t| (t.name.clone(), DType::F32, t.shape.clone().unwrap_or_default())).collect()
    }
}
