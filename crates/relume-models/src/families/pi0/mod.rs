//! openpi's pi0 and pi0.5: PaliGemma reads the pictures and the prompt, and a small Gemma, the action expert, turns
//! noise into actions by flow matching.
//!
//! `model` is the maths, from top to bottom. `rollout` puts a robot's pictures, prompt and units around that.

mod batch;
mod config;
mod expert;
mod export;
mod infer;
mod letterbox;
mod model;
mod naming;
mod outline;
mod presets;
mod robot;
mod rollout;
mod siglip;
mod stack;
mod statistics;

use std::sync::Arc;

use relume_compute::Backend;
use relume_diagnostic::{Diagnostic, Result};
use relume_formats::{Checkpoint, Format};
use relume_tensor::Tensor;

pub use self::config::Pi0;
use self::model::Model;
use self::naming::Layout;
use self::rollout::Pi0Rollout;
use crate::contract::outline::Outline;
use crate::contract::policy::{Facts, PolicyModel, Rollout, RolloutOptions, Tensors};
use crate::contract::{
    ConfigBuilder, Extras, Family, Fields, Info, Initialiser, Member, Naming, Network, Parameter, ParameterReader,
    Role, Spec, Target, Vocabulary, Weights,
};

impl Family for Pi0 {
    const INFO: Info = Info {
        name: "pi0",
        members: "pi0 and pi0.5",
        vocabulary: Vocabulary {
            start_token: Some((rollout::START, "<bos>")),
            usual_file: "PaliGemma's tokenizer (paligemma_tokenizer.model, or google/paligemma-3b-pt-224)",
            ..Vocabulary::PLAIN
        },
        is_policy: true,
        dropout_key: None,
        side_files: &[statistics::FILE],
        formats: &[Format::Orbax, Format::Safetensors],
    };

    fn recognise(checkpoint: &Checkpoint, builder: &mut ConfigBuilder<'_>) -> Option<Result<Member<Self>>> {
        let layout = Layout::among(checkpoint.parameters().map(|tensor| &*tensor.name))?;
        Some(infer::from_checkpoint(layout, checkpoint, builder).map(|c| Member {
            naming: naming::enumerate(&c, layout),
            title: c.title(),
            spec: c,
        }))
    }

    fn from_settings(source: &Checkpoint, builder: &mut ConfigBuilder<'_>) -> Option<Result<Self>> {
        infer::from_settings(source, builder)
    }

    fn fresh_naming(&mut self) -> Result<Option<Naming>> {
        self.drop_lora();
        Ok(Some(naming::enumerate(self, Layout::ORBAX)))
    }

    fn bind<B: Backend>(&self, weights: Weights<B>) -> Result<Network> {
        Ok(Network::Policy(Arc::new(Model::bind(self, weights)?)))
    }
}

impl Spec for Pi0 {
    fn maths(&self) -> Fields {
        self.without_origins()
    }

    fn lay_out(&mut self, from: &mut ParameterReader<'_>, target: Target<'_>, extras: &mut Extras) -> Result<Naming> {
        export::lay_out(self, from, target.format, extras)
    }

    /// Flax's usual initialisers. Upstream zeroes SigLIP's head and the adaptive norms, as it starts from trained
    /// weights; here that would give a policy that ignores its inputs.
    fn initialiser(&self, _: &Checkpoint, Parameter { name, shape, role, .. }: &Parameter) -> Initialiser {
        match (role, &shape[..]) {
            (Role::Embedding, _) => Initialiser::Normal(0.01),
            (_, &[_, inputs]) => Initialiser::TruncatedNormal((inputs as f32).sqrt().recip()),
            // A Gemma's norm multiplies by one more than its weight.
            _ => Initialiser::Constant(f32::from(name.starts_with("vision.") && name.ends_with("norm"))),
        }
    }

    fn outline(&self) -> Outline {
        outline::of(self)
    }

    fn policy(&self) -> Option<Facts> {
        let facts = self.facts();
        Some(Facts { readiness: presets::check_settings(self).and(facts.readiness), ..facts })
    }
}

impl<B: Backend> PolicyModel for Model<B> {
    fn rollout(self: Arc<Self>, options: RolloutOptions) -> Result<Box<dyn Rollout>> {
        Ok(Box::new(Pi0Rollout::new(self, options)?))
    }

    fn forward(&self, batch: &Tensors, dataset: Option<&str>, _: &dyn Fn(Diagnostic)) -> Result<Vec<(String, Tensor)>> {
        batch::forward(self, batch, dataset)
    }
}
