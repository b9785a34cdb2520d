//! Octo 1.0 and 1.5: a transformer over an instruction and a window of frames, with a head that gives actions.
//!
//! `model` is the maths, from top to bottom. `cache` is the same for a control loop, and `rollout` puts a robot's
//! pictures, units and history around that.

mod batch;
mod bins;
mod cache;
mod config;
mod encoders;
mod example;
mod export;
pub mod fine_tune;
mod fresh;
mod head;
mod infer;
mod inputs;
mod mask;
mod model;
mod naming;
mod outline;
mod resize;
mod rollout;
mod spec;
mod statistics;
mod tokenizer;
mod tokens;
mod training;
mod transformer;
mod vision;

use std::sync::Arc;

use relume_compute::Backend;
use relume_diagnostic::{Diagnostic, Result};
use relume_formats::{Checkpoint, Format};
use relume_tensor::Tensor;

pub use self::config::Config;
use self::example::EXAMPLE_BATCH;
use self::model::Octo;
pub use self::resize::resize_picture;
use self::rollout::OctoRollout;
use self::statistics::{STATISTICS, Statistics};
use self::training::FINETUNE_CONFIG;
use super::t5;
use crate::contract::outline::Outline;
use crate::contract::policy::{Facts, PolicyModel, Rollout, RolloutOptions, Tensors};
use crate::contract::{
    ConfigBuilder, Extras, Family, Fields, Info, Initialiser, Member, Naming, Network, Parameter, ParameterReader,
    Spec, Target, Weights, fields_of,
};

impl Family for Config {
    const INFO: Info = Info {
        name: "octo",
        members: "Octo",
        vocabulary: t5::Config::INFO.vocabulary,
        is_policy: true,
        dropout_key: None,
        side_files: &[FINETUNE_CONFIG, STATISTICS, EXAMPLE_BATCH],
        formats: &[Format::Orbax],
    };

    fn recognise(checkpoint: &Checkpoint, builder: &mut ConfigBuilder<'_>) -> Option<Result<Member<Self>>> {
        checkpoint.parameters().find(|tensor| tensor.name.split('/').next() == Some(naming::ROOT))?;
        Some(infer::from_checkpoint(checkpoint, builder).and_then(|()| {
            let c = Self { statistics: Statistics::of(checkpoint), ..builder.finish()? };
            c.check()?;
            // A model may have been trained with further heads, which nothing reads back from.
            let is_of_other_head =
                |name: &&String| name.starts_with("heads_") && name.split('/').next() != Some(naming::HEAD);
            let unused = checkpoint.parameters().map(|tensor| &tensor.name).filter(is_of_other_head).cloned().collect();
            Ok(Member { naming: Naming { unused, ..naming::enumerate(&c) }, title: title(&c), spec: c })
        }))
    }

    fn from_settings(source: &Checkpoint, builder: &mut ConfigBuilder<'_>) -> Option<Result<Self>> {
        fresh::config(source, builder)
    }

    fn fresh_naming(&mut self) -> Result<Option<Naming>> {
        fresh::naming(self).map(Some)
    }

    fn bind<B: Backend>(&self, weights: Weights<B>) -> Result<Network> {
        Ok(Network::Policy(Arc::new(Octo::bind(self, weights)?)))
    }
}

impl Spec for Config {
    fn maths(&self) -> Fields {
        fields_of(self)
    }

    fn lay_out(&mut self, from: &mut ParameterReader<'_>, _: Target<'_>, extras: &mut Extras) -> Result<Naming> {
        export::lay_out(self, from, extras)
    }

    fn initialiser(&self, _: &Checkpoint, parameter: &Parameter) -> Initialiser {
        fresh::initialiser(self, parameter)
    }

    fn outline(&self) -> Outline {
        outline::of(self)
    }

    fn policy(&self) -> Option<Facts> {
        Some(self.facts())
    }
}

impl<B: Backend> PolicyModel for Octo<B> {
    fn rollout(self: Arc<Self>, options: RolloutOptions) -> Result<Box<dyn Rollout>> {
        Ok(Box::new(OctoRollout::new(self, options)?))
    }

    fn forward(
        &self,
        batch: &Tensors,
        dataset: Option<&str>,
        tell: &dyn Fn(Diagnostic),
    ) -> Result<Vec<(String, Tensor)>> {
        batch::forward(self, batch, dataset, tell)
    }
}

fn title(c: &Config) -> String {
    let size = match (c.layers, c.width) {
        (12, 384) => " small",
        (12, 768) => " base",
        _ => "",
    };
    let head = match (c.diffusion, c.discrete) {
        (Some(_), _) => "diffusion",
        (_, Some(_)) => "discrete",
        _ => "regression",
    };
    format!("Octo {}{size}, {head} head", if c.correct_attention { "1.5" } else { "1.0" })
}
