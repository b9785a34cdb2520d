//! Qwen3, dense: Llama's layer, with an RMS norm on each head of the queries and keys before RoPE.

use relume_compute::Backend;
use relume_diagnostic::Result;
use relume_formats::{Checkpoint, Format};

use super::llama;
use crate::contract::outline::Outline;
use crate::contract::{
    ConfigBuilder, Extras, Family, Fields, Info, Initialiser, Member, Naming, Network, Parameter, ParameterReader,
    Spec, Target, Weights, add_transformers_files, model_type,
};
use crate::layers::causal::{self, Config, Defaults, Names, export};

const DEFAULTS: Defaults = Defaults {
    context: 32_768,
    head_size: Some(128),
    head_norms: true,
    switches: &["attention_bias"],
    has_window: true,
    window: Some(4096),
    window_is_optional: true,
    ..Defaults::USUAL
};

#[derive(Clone, Debug)]
pub struct Qwen3(Config);

impl Family for Qwen3 {
    const INFO: Info = Info { name: "qwen3", members: "Qwen3", ..Info::LANGUAGE_MODEL };

    fn recognise(checkpoint: &Checkpoint, builder: &mut ConfigBuilder<'_>) -> Option<Result<Member<Self>>> {
        model_type(checkpoint).filter(|&name| name == "qwen3")?;
        let (names, title) = (Names::usual(checkpoint.format).as_in(checkpoint), "Qwen3".into());
        let config = causal::infer(&names, DEFAULTS, checkpoint, builder).and_then(|()| Config::finish(builder));
        Some(config.map(|config| Member { naming: names.enumerate(&config, checkpoint), spec: Self(config), title }))
    }

    fn bind<B: Backend>(&self, weights: Weights<B>) -> Result<Network> {
        causal::bind::<B, llama::Layer<B>>(&self.0, weights)
    }
}

impl Spec for Qwen3 {
    fn maths(&self) -> Fields {
        self.0.maths()
    }

    fn lay_out(&mut self, from: &mut ParameterReader<'_>, target: Target<'_>, extras: &mut Extras) -> Result<Naming> {
        let c = &mut self.0;
        export::check_whole_rope(c, "qwen3")?;
        if target.format == Format::Gguf {
            export::check_biases(c, "qwen3", [false; 4])?;
            export::describe_for_gguf(c, "qwen3", "attention.layer_norm_rms_epsilon", extras);
            return Ok(export::naming(c, Names::GGUF, target.format));
        }
        export::check_biases(c, "qwen3", [c.out_bias, c.out_bias, false, false])?;
        let naming = export::naming(c, Names::TRANSFORMERS, target.format);
        let mut config = export::transformers_config(c, "qwen3", "rms_norm_eps");
        config["head_dim"] = c.head_size().into();
        config["attention_bias"] = c.qkv_bias.into();
        export::add_optional_window(c, &mut config);
        add_transformers_files(config, &c.end_tokens, from.source, extras);
        Ok(naming)
    }

    fn adapter_namings(&self, format: Format, _: &Checkpoint) -> Vec<Naming> {
        export::adapter_namings(&self.0, Names::usual(format), format)
    }

    fn untie(&mut self) {
        self.0.tied = false;
    }

    fn initialiser(&self, source: &Checkpoint, parameter: &Parameter) -> Initialiser {
        Config::initialiser(source, parameter)
    }

    fn outline(&self) -> Outline {
        llama::outline(&self.0)
    }
}
