//! A T5 that is trained as T5X lays it out.

use std::any::Any;

use relume_diagnostic::{Diagnostic, Result, message};
use relume_formats::Format;
use relume_tensor::DType;

use super::config::Config;
use super::state;
use crate::contract::check;
use crate::contract::export::{Extras, Parameters, SideFile, Target};
use crate::contract::training::Trainable;

impl<'a> Trainable<'a> {
    /// A whole T5 whose masters are T5X's arrays. `vocabulary` is as in a [`Target`]. An error says why it cannot be.
    pub fn t5x(parameters: Parameters<'a>, vocabulary: Option<(&str, usize)>) -> Result<Self> {
        let other_family = format!("it is of the family {}, and T5X has only T5", parameters.info.name);
        check((&*parameters.spec as &dyn Any).is::<Config>(), other_family)?;
        parameters.spec.check_trainable()?;
        let target = Target { format: Format::T5x, vocabulary, is_overridden: true };
        let (export, extras) = parameters.export(target).map_err(not_for_t5x)?;
        let Some((_, SideFile::Text(gin))) = extras.files.into_iter().find(|(name, _)| *name == "config.gin") else {
            unreachable!("a T5 is exported with a new gin file")
        };
        Ok(Self::laid_out(export, gin))
    }

    /// After [`t5x`](Self::t5x): a gin file that describes the network, and nothing of a run.
    pub fn gin(&self) -> &str {
        &self.description
    }

    /// After [`t5x`](Self::t5x): whether a T5X folder with this gin file would compute the same.
    pub fn check_gin(&self, gin: &str) -> Result<()> {
        let layout: Vec<_> =
            self.export.tensors.iter().map(|t| (t.name.clone(), DType::F32, t.shape.clone())).collect();
        let extras = Extras { files: vec![("config.gin", SideFile::Text(gin.into()))], ..Extras::default() };
        self.export.dry_run(Format::T5x, &layout, &extras).map(drop).map_err(not_for_t5x)
    }

    /// Where T5X's stacked layers have their axis.
    pub fn scan_axis(&self) -> usize {
        state::scan_axis(self.export.parameters.source.settings.gin.as_ref())
    }

    /// Of a T5: the most tokens of a sequence, and the id that ends one.
    pub fn limits(&self) -> (usize, Option<u32>) {
        let c = (&*self.export.parameters.spec as &dyn Any).downcast_ref::<Config>().expect("it is a T5");
        (c.context, c.end_tokens.first().copied().filter(|&id| (id as usize) < c.vocabulary))
    }
}

fn not_for_t5x(cause: Diagnostic) -> Diagnostic {
    message!("training writes T5X checkpoints, and this model cannot be one: {}", cause).into()
}
