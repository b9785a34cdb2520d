//! Gemma's parameters, as transformers and GGUF name them.

use relume_formats::{Checkpoint, Format};

use super::config::Gemma;
use crate::contract::{Naming, Role, Step, Stored};
use crate::layers::causal::Names;

/// How the names of a vision tower's tensors start, or a part of one that no other has, in any container.
pub const VISION: [&str; 5] = ["vision_tower.", "multi_modal_projector.", "vision_encoder/", "SigLiP", "embedder/mm_"];

/// The key under which our GGUF records the factor that is folded into its queries.
pub const FOLDED: &str = "relume.folded_query_factor";

pub fn vision_tensors(checkpoint: &Checkpoint) -> impl Iterator<Item = &str> {
    checkpoint.parameters().map(|tensor| &*tensor.name).filter(|name| VISION.iter().any(|part| name.contains(part)))
}

pub fn names_in(generation: u8, format: Format) -> Names {
    match format {
        Format::Gguf => Names::GGUF,
        _ if generation == 1 => Names::TRANSFORMERS,
        _ => Names { mlp_norm: "pre_feedforward_layernorm", ..Names::TRANSFORMERS },
    }
}

pub fn names_of(generation: u8, checkpoint: &Checkpoint) -> Names {
    let all = in_each_scope(generation, checkpoint.format);
    all.into_iter().find(|names| names.finds(checkpoint, names.down)).unwrap_or(all[0].as_in(checkpoint))
}

/// Beside a vision tower the text model has a scope, which transformers has spelled in two ways.
pub fn in_each_scope(generation: u8, format: Format) -> [Names; 3] {
    let plain = names_in(generation, format);
    [
        plain,
        Names {
            embedding: "language_model.model.embed_tokens",
            layer: "language_model.model.layers.",
            final_norm: "language_model.model.norm",
            head: "language_model.lm_head",
            ..plain
        },
        Names {
            embedding: "model.language_model.embed_tokens",
            layer: "model.language_model.layers.",
            final_norm: "model.language_model.norm",
            ..plain
        },
    ]
}

pub fn enumerate(names: &Names, c: &Gemma, checkpoint: &Checkpoint) -> Naming {
    let (mut naming, is_gguf) = (names.enumerate(&c.decoder, checkpoint), checkpoint.format == Format::Gguf);
    let modules = match is_gguf {
        true => ["post_attention_norm", "post_ffw_norm"],
        false => ["post_attention_layernorm", "post_feedforward_layernorm"],
    };
    for layer in (0..c.decoder.layers).filter(|_| c.has_post_norms()) {
        for (ours, module) in ["post_attention_norm", "post_mlp_norm"].into_iter().zip(modules) {
            let stored = Stored::plain(names.in_layer(layer, module, "weight"), &[c.decoder.width]);
            naming.add(format!("{layer}.{ours}"), &[c.decoder.width], Role::Values, stored);
        }
    }
    let folded = checkpoint.settings.header.as_ref().and_then(|header| header.get(FOLDED)?.as_f64());
    let holder = if c.decoder.head_norms { "query_norm" } else { "query" };
    let layers = 0..c.decoder.layers;
    naming.folded.extend(layers.filter_map(|layer| Some((format!("{layer}.{holder}"), folded? as f32))));
    // GGUF stores each norm with its one already added.
    for norm in naming.parameters.iter_mut().filter(|parameter| is_gguf && parameter.name.ends_with("norm")) {
        norm.stored.steps.push(Step::Subtract(1.0));
    }
    naming
}
