//! RWKV-7, from PyTorch's tensors or from an ncnn graph that is exactly this model.

mod config;
mod export;
mod fresh;
mod infer;
mod lowering;
mod model;
mod naming;

use std::any::Any;

use relume_compute::Backend;
use relume_diagnostic::{Diagnostic, Result};
use relume_formats::{Checkpoint, Format};

pub use self::config::Config;
use self::config::KEY_EPSILON;
use self::model::Layer;
use super::rwkv::model::Rwkv;
use super::rwkv::naming::{Names, Origin, TRAINER, in_tensors};
use super::rwkv::{WORLD, outline};
use crate::contract::outline::Outline;
use crate::contract::{
    ConfigBuilder, Extras, Family, Fields, Info, Initialiser, Member, Naming, Network, Parameter, ParameterReader,
    SettingsFile, Spec, Target, Weights, fields_of, model_type, no_tensors,
};

impl Family for Config {
    const INFO: Info = Info {
        name: "rwkv7",
        members: "RWKV-7",
        vocabulary: WORLD,
        formats: &[Format::Ncnn, Format::Pytorch],
        ..Info::LANGUAGE_MODEL
    };

    fn recognise(checkpoint: &Checkpoint, builder: &mut ConfigBuilder<'_>) -> Option<Result<Member<Self>>> {
        let (origin, inferred) = if let Some(graph) = &checkpoint.graph {
            let (config, lifted) = lowering::lift(graph, checkpoint)?;
            (Origin::Graph(lifted), Ok(config))
        } else if let Some(names) = Names::having(checkpoint, &["r_k"]) {
            (Origin::Tensors(names), infer::from_shapes(&names, checkpoint))
        } else {
            let cause = "it is an RWKV-7 whose tensors are not named as RWKV-LM names them";
            let refusal = || Err(Diagnostic::file(cause).remedy("use the model's .pth"));
            return (model_type(checkpoint) == Some("rwkv7")).then(refusal);
        };
        let config = inferred.inspect(|config| builder.set_all(config)).and_then(|_| Self::finish(builder));
        Some(config.map(|c| {
            let title = if checkpoint.graph.is_some() { "RWKV-7, lifted from the graph" } else { "RWKV-7" };
            Member { naming: naming::enumerate(&origin, &c, checkpoint), title: title.into(), spec: c }
        }))
    }

    fn from_settings(source: &Checkpoint, builder: &mut ConfigBuilder<'_>) -> Option<Result<Self>> {
        let json = SettingsFile::new("the config", source.settings.config.as_ref());
        (model_type(source) == Some("rwkv7")).then(|| fresh::config(json, builder))
    }

    fn fresh_naming(&mut self) -> Result<Option<Naming>> {
        // A graph's config becomes that of the model it was made from, which is what the initialisers are for.
        if !self.embedding_norm {
            (self.stack.embedding_norm, self.key_epsilon) = (true, KEY_EPSILON);
        }
        Ok(Some(naming::enumerate(&Origin::Tensors(TRAINER), self, &no_tensors(Format::Pytorch))))
    }

    fn bind<B: Backend>(&self, weights: Weights<B>) -> Result<Network> {
        Rwkv::bind(self.stack, &self.end_tokens, weights, |weights, index| Layer::bind(self, weights, index))
    }
}

impl Spec for Config {
    fn check_trainable(&self) -> Result<()> {
        self.stack.check_trainable()
    }

    fn maths(&self) -> Fields {
        let mut fields = fields_of(self);
        // A single layer has no value residual, and so no container records its rank.
        fields.retain(|field, _| field != "value_rank" || self.layers > 1);
        fields
    }

    fn lay_out(&mut self, from: &mut ParameterReader<'_>, target: Target<'_>, extras: &mut Extras) -> Result<Naming> {
        export::lay_out(self, from, target.format, extras)
    }

    fn align(&mut self, own: &mut ParameterReader<'_>, other: &dyn Any, _: &ParameterReader<'_>) {
        if other.downcast_ref::<Self>().is_some_and(|its| !its.embedding_norm) {
            export::fold(self, own);
        }
    }

    fn adapter_namings(&self, _: Format, _: &Checkpoint) -> Vec<Naming> {
        in_tensors(|origin, blank| naming::enumerate(origin, self, blank))
    }

    fn initialiser(&self, _: &Checkpoint, parameter: &Parameter) -> Initialiser {
        fresh::initialiser(self, parameter)
    }

    fn outline(&self) -> Outline {
        outline::of(self.stack, "delta rule")
    }
}
