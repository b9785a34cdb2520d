//! RWKV-6, from PyTorch's tensors or from an ncnn graph that is exactly this model.

mod config;
mod export;
mod fresh;
mod infer;
mod lowering;
mod model;
mod naming;

use std::any::Any;

use relume_compute::Backend;
use relume_diagnostic::Result;
use relume_formats::{Checkpoint, Format};

pub use self::config::Config;
use self::model::Layer;
use super::rwkv::model::Rwkv;
use super::rwkv::naming::{Names, Origin, TRAINER, in_tensors, refuse_lone_state};
use super::rwkv::stack::HEAD_EPSILON;
use super::rwkv::{WORLD, outline};
use crate::contract::outline::Outline;
use crate::contract::{
    ConfigBuilder, Extras, Family, Fields, Info, Initialiser, Member, Naming, Network, Parameter, ParameterReader,
    SettingsFile, Spec, Target, Weights, fields_of, model_type, no_tensors,
};

impl Family for Config {
    const INFO: Info = Info {
        name: "rwkv6",
        members: "RWKV-6",
        vocabulary: WORLD,
        formats: &[Format::Ncnn, Format::Pytorch, Format::Safetensors],
        ..Info::LANGUAGE_MODEL
    };

    fn recognise(checkpoint: &Checkpoint, builder: &mut ConfigBuilder<'_>) -> Option<Result<Member<Self>>> {
        let (origin, inferred) = if let Some(graph) = &checkpoint.graph {
            let (config, lifted) = lowering::lift(graph)?;
            builder.set_all(&config);
            (Origin::Graph(lifted), Ok(()))
        } else if let Some(refusal) = refuse_lone_state(checkpoint) {
            return Some(Err(refusal));
        } else {
            // Any RWKV has a receptance, so that earlier versions can be refused by name.
            let names = Names::having(checkpoint, &["receptance.weight", "time_maa_x"])?;
            (Origin::Tensors(names), infer::from_shapes(&names, checkpoint, builder))
        };
        Some(inferred.and_then(|()| Self::finish(builder)).map(|c| {
            let clamp = if c.key_clamp { " with the key clamp" } else { "" };
            let lifted = if checkpoint.graph.is_some() { ", lifted from the graph" } else { "" };
            Member {
                naming: naming::enumerate(&origin, &c, checkpoint),
                title: format!("RWKV-6{clamp}{lifted}"),
                spec: c,
            }
        }))
    }

    fn from_settings(source: &Checkpoint, builder: &mut ConfigBuilder<'_>) -> Option<Result<Self>> {
        let json = SettingsFile::new("the config", source.settings.config.as_ref());
        (model_type(source) == Some("rwkv6")).then(|| fresh::config(json, builder))
    }

    fn fresh_naming(&mut self) -> Result<Option<Naming>> {
        // A graph's config becomes that of the model it was made from, which is what the initialisers are for.
        if !self.embedding_norm {
            (self.stack.embedding_norm, self.stack.head_epsilon) = (true, HEAD_EPSILON);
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
        fields_of(self)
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
        fresh::initialiser(self, &parameter.name)
    }

    fn outline(&self) -> Outline {
        outline::of(self.stack, if self.key_clamp { "recurrent, key clamp" } else { "recurrent" })
    }
}
