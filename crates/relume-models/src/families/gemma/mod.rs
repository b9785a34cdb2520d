//! Gemma 1, 2 and 3, for text: from transformers, GGUF, and Orbax as the `gemma` library saves it.

mod config;
mod export;
mod infer;
mod model;
mod naming;
mod orbax;

use std::any::Any;

use relume_compute::Backend;
use relume_diagnostic::Result;
use relume_formats::{Checkpoint, Format};

pub use self::config::Gemma;
pub use self::model::norm;
use self::orbax::Tree;
use crate::contract::outline::{Block, Node, Outline};
use crate::contract::{
    ConfigBuilder, Extras, Family, Fields, Info, Initialiser, Member, Naming, Network, Parameter, ParameterReader,
    Role, Spec, Target, Vocabulary, Weights, fields_of, model_type,
};
use crate::layers::causal::{self, Config};

impl Family for Gemma {
    const INFO: Info = Info {
        name: "gemma",
        members: "Gemma 1 to 3",
        vocabulary: Vocabulary {
            usual_file: "Gemma's tokenizer.model, or the hub name of a model that has it,",
            // Gemma has no system role, so a system message goes before the user's first.
            chat_template: Some(include_str!("chat.jinja")),
            ..Vocabulary::PLAIN
        },
        formats: &[Format::Safetensors, Format::Gguf],
        ..Info::LANGUAGE_MODEL
    };

    fn recognise(checkpoint: &Checkpoint, builder: &mut ConfigBuilder<'_>) -> Option<Result<Member<Self>>> {
        let found = match Tree::of(checkpoint) {
            Some(tree) => infer::from_tree(&tree, builder).map(|c| (tree.naming(&c), c)),
            None => {
                let generation = match model_type(checkpoint)? {
                    "gemma" => 1,
                    "gemma2" => 2,
                    "gemma3" | "gemma3_text" => 3,
                    _ => return None,
                };
                let names = naming::names_of(generation, checkpoint);
                let config = infer::from_settings(generation, &names, checkpoint, builder);
                config.map(|c| (naming::enumerate(&names, &c, checkpoint), c))
            }
        };
        Some(found.map(|(mut naming, spec)| {
            naming.unused.extend(naming::vision_tensors(checkpoint).map(String::from));
            naming.ignored_scopes = &naming::VISION;
            let has_vision = naming::vision_tensors(checkpoint).next().is_some();
            let caveat = if has_vision { ", for text only: pictures are not supported" } else { "" };
            Member { naming, title: format!("Gemma {}{caveat}", spec.generation), spec }
        }))
    }

    fn bind<B: Backend>(&self, weights: Weights<B>) -> Result<Network> {
        model::bind(self, weights)
    }
}

impl Spec for Gemma {
    fn maths(&self) -> Fields {
        let mut fields = self.decoder.maths();
        fields.extend(fields_of(&self.canonical()));
        fields
    }

    fn lay_out(&mut self, from: &mut ParameterReader<'_>, target: Target<'_>, extras: &mut Extras) -> Result<Naming> {
        export::lay_out(self, from, target.format, extras)
    }

    fn align(&mut self, own: &mut ParameterReader<'_>, _: &dyn Any, its: &ParameterReader<'_>) {
        if its.source.format == Format::Gguf && own.source.format != Format::Gguf {
            export::fold_for_gguf(self, own);
        }
    }

    fn adapter_namings(&self, format: Format, _: &Checkpoint) -> Vec<Naming> {
        let scopes = naming::in_each_scope(self.generation, format);
        scopes.into_iter().flat_map(|names| causal::export::adapter_namings(&self.decoder, names, format)).collect()
    }

    fn untie(&mut self) {
        self.decoder.tied = false;
    }

    fn initialiser(&self, source: &Checkpoint, parameter: &Parameter) -> Initialiser {
        // A norm multiplies by one more than its weight.
        if parameter.role == Role::Values { Initialiser::Constant(0.0) } else { Config::initialiser(source, parameter) }
    }

    fn outline(&self) -> Outline {
        let residual = |before: &str, branch, after: &str| Node::Residual {
            before: Block::norm("RMS norm", before),
            branches: vec![branch],
            after: self.has_post_norms().then(|| Block::norm("RMS norm", after)),
        };
        self.decoder.outline("RMS norm", "Gated MLP", |[attention, mlp]| {
            vec![residual("#.norm", attention, "#.post_attention_norm"), residual("#.mlp_norm", mlp, "#.post_mlp_norm")]
        })
    }
}
