//! RWKV-6, from PyTorch's tensors or from an ncnn graph that is exactly this model.

mod config;
mod export;
mod fresh;
mod infer;
mod lifting;
mod lowering;
mod model;
mod naming;
mod outline;
mod session;

use std::any::Any;

use relume_compute::Backend;
use relume_diagnostic::Result;
use relume_formats::{Checkpoint, Format};

pub use self::config::Config;
use self::lifting::Lifted;
use self::naming::{Names, Origin};
use crate::contract::outline::Outline;
use crate::contract::{
    ConfigBuilder, Extras, Family, Fields, Info, Initialiser, Member, Naming, Network, Parameter, ParameterReader,
    Spec, Target, Vocabulary, Weights, fields_of,
};

impl Family for Config {
    const INFO: Info = Info {
        name: "rwkv6",
        members: "RWKV-6",
        vocabulary: Vocabulary::Rwkv,
        formats: &[Format::Ncnn, Format::Pytorch, Format::Safetensors],
        ..Info::LANGUAGE_MODEL
    };

    fn recognise(checkpoint: &Checkpoint, builder: &mut ConfigBuilder<'_>) -> Option<Result<Member<Self>>> {
        let origin = match &checkpoint.graph {
            Some(graph) => Origin::Graph(Box::new(Lifted::of(graph)?)),
            None => Origin::Tensors(Names::of(checkpoint)?),
        };
        let inferred = match &origin {
            Origin::Tensors(names) => infer::from_shapes(names, checkpoint, builder),
            Origin::Graph(lifted) => {
                builder.set_all(&lifted.config);
                Ok(())
            }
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
        fresh::config(source, builder)
    }

    fn fresh_naming(&mut self) -> Result<Option<Naming>> {
        Ok(Some(fresh::naming(self)))
    }

    fn bind<B: Backend>(&self, weights: Weights<B>) -> Result<Network> {
        weights.backend.check_head_size(self.head_size)?;
        Ok(Network::Language(Box::new(model::Rwkv::bind(self, weights))))
    }
}

impl Spec for Config {
    fn maths(&self) -> Fields {
        fields_of(self)
    }

    fn lay_out(&mut self, from: &mut ParameterReader<'_>, target: Target<'_>, extras: &mut Extras) -> Result<Naming> {
        export::lay_out(self, from, target.format, extras)
    }

    fn align(&mut self, own: &mut ParameterReader<'_>, other: &dyn Any, _: &ParameterReader<'_>) {
        if other.downcast_ref::<Self>().is_some_and(|its| !its.embedding_norm) {
            export::fold(self, &mut own.changes);
        }
    }

    fn initialiser(&self, _: &Checkpoint, parameter: &Parameter) -> Initialiser {
        fresh::initialiser(self, parameter)
    }

    fn outline(&self) -> Outline {
        outline::of(self)
    }
}
