//! T5: 1.0, 1.1 and Flan, mT5, umT5, ByT5, and their encoders alone.

mod config;
mod export;
mod fresh;
mod gin;
mod infer;
mod model;
mod naming;
mod outline;
mod position;
pub mod state;
mod training;
mod within;

use std::any::Any;

use relume_compute::Backend;
use relume_diagnostic::Result;
use relume_formats::{Checkpoint, Format};

pub use self::config::Config;
pub use self::model::EncoderStack;
use self::naming::Origin;
pub use self::outline::encoder_steps;
pub use self::within::EncoderSizes;
use crate::contract::outline::Outline;
use crate::contract::{
    ConfigBuilder, Extras, Family, Fields, Info, Initialiser, Member, Naming, Network, Parameter, ParameterReader,
    Spec, Target, Vocabulary, Weights, fields_of,
};

impl Family for Config {
    const INFO: Info = Info {
        name: "t5",
        members: "T5",
        dropout_key: Some("dropout_rate"),
        vocabulary: Vocabulary {
            has_sentinels: true,
            usual_file: "the SentencePiece file that it was trained with (usually spiece.model), or its hub model's name,",
            ..Vocabulary::PLAIN
        },
        formats: &[Format::T5x, Format::Safetensors, Format::Orbax, Format::Gguf],
        ..Info::LANGUAGE_MODEL
    };

    fn recognise(checkpoint: &Checkpoint, builder: &mut ConfigBuilder<'_>) -> Option<Result<Member<Self>>> {
        let origin = Origin::of(checkpoint)?;
        let config = infer::from_shapes(origin, checkpoint, builder).and_then(|()| Self::finish(builder));
        Some(config.map(|c| Member { naming: naming::enumerate(origin, &c, checkpoint), title: c.title(), spec: c }))
    }

    fn from_settings(source: &Checkpoint, builder: &mut ConfigBuilder<'_>) -> Option<Result<Self>> {
        fresh::config(source, builder)
    }

    fn fresh_naming(&mut self) -> Result<Option<Naming>> {
        Ok(Some(fresh::naming(self)))
    }

    fn bind<B: Backend>(&self, weights: Weights<B>) -> Result<Network> {
        weights.backend.check_head_size(self.head_size)?;
        Ok(Network::Language(Box::new(model::bind(self, weights))))
    }
}

impl Spec for Config {
    fn check_trainable(&self) -> Result<()> {
        crate::contract::check(self.decoder_layers > 0, "it has no decoder, so it has no loss; train the whole model")
    }

    fn maths(&self) -> Fields {
        fields_of(self)
    }

    fn lay_out(&mut self, from: &mut ParameterReader<'_>, target: Target<'_>, extras: &mut Extras) -> Result<Naming> {
        export::lay_out(self, from, target, extras)
    }

    fn align(&mut self, own: &mut ParameterReader<'_>, other: &dyn Any, _: &ParameterReader<'_>) {
        let has_folded = other.downcast_ref::<Self>().is_some_and(|its| !its.tied && !its.scale_output);
        if has_folded && self.decoder_layers > 0 && self.scale_output && !self.tied {
            export::fold(self, own);
        }
    }

    fn adapter_namings(&self, format: Format, _: &Checkpoint) -> Vec<Naming> {
        let mut untied = self.clone();
        untied.untie();
        let naming = naming::parameters(Origin::Torch { embedding: "shared.weight" }, &untied);
        Vec::from_iter((format != Format::Gguf).then_some(naming))
    }

    fn untie(&mut self) {
        self.tied = false;
    }

    fn initialiser(&self, _: &Checkpoint, parameter: &Parameter) -> Initialiser {
        fresh::initialiser(self, parameter)
    }

    fn outline(&self) -> Outline {
        outline::of(self)
    }
}
