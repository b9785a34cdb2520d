//! The config: sizes from shapes, and settings from a preset, a `config.json` and the user.

use std::path::Path;

use relume_diagnostic::{Diagnostic, Result};
use relume_formats::Checkpoint;
use serde::Deserialize;

use super::config::{Pi0, Version};
use super::naming::{self, Layout};
use super::presets;
use super::statistics::Statistics;
use crate::contract::{ConfigBuilder, Fields, SettingsFile, check, count_layers, fields_of, model_type, shape_of};

/// What no shape tells, by its field and its key in `config.json`.
pub const SETTINGS: [(&str, &str); 10] = [
    ("horizon", "action_horizon"),
    ("steps", "steps"),
    ("prompt_tokens", "prompt_tokens"),
    ("discrete_state", "discrete_state"),
    ("normalization", "normalization"),
    ("robot", "robot"),
    ("delta_actions", "delta_actions"),
    ("asset_id", "asset_id"),
    ("lora_alpha", "lora_alpha"),
    ("expert_lora_alpha", "expert_lora_alpha"),
];

/// Looks up the shape of a stored tensor.
struct Shapes<'a>(&'a dyn Fn(&str) -> Option<Vec<usize>>);

impl Shapes<'_> {
    fn has(&self, name: &str) -> bool {
        self.0(name).is_some()
    }

    fn of<const N: usize>(&self, name: &str) -> Result<[usize; N]> {
        let sides = self.0(name).and_then(|shape| shape.try_into().ok());
        Ok(sides.ok_or_else(|| format!("the parameter {name} is missing, or does not have {N} axes"))?)
    }
}

pub fn from_checkpoint(layout: Layout, checkpoint: &Checkpoint, builder: &mut ConfigBuilder<'_>) -> Result<Pi0> {
    let shapes = Shapes(&|name| shape_of(checkpoint, name).map(<[usize]>::to_vec));
    let has = |part: &str| checkpoint.parameters().any(|tensor| tensor.name.contains(part));
    check(has("action_in_proj"), "it is a pi0-FAST or a plain PaliGemma, which relume does not implement")?;
    // With a moving average, these are the weights from before it, and openpi never runs them.
    let raw = Diagnostic::file("it is a run's train_state, whose weights are not those to run");
    check(!checkpoint.path.ends_with("train_state"), raw.remedy("open the folder params beside it"))?;
    let sizes = match layout {
        Layout::Orbax { .. } => sizes_of_tree(layout, &shapes)?,
        Layout::Pytorch => sizes_of_port(checkpoint, &shapes, builder.overridden("head_size"))?,
    };
    builder.set_all(&sizes);
    let json = SettingsFile::config_json(checkpoint);
    // PyTorch's matrices have their heads joined.
    for (field, usual) in [("vision_heads", sizes.vision_heads), ("head_size", sizes.head_size)] {
        if layout == Layout::Pytorch && json.raw(field).is_none() {
            builder.assume(field, usual, "as in the released models");
        }
    }
    let c = Pi0 { statistics: Statistics::of(checkpoint), ..with_settings(&sizes, checkpoint, builder)? };
    // A preset's asset gives way to a fine-tune's only one, but the user's must be there.
    if builder.overridden("asset_id").is_some() {
        c.statistics.choose(c.asset_id.as_deref(), None)?;
    }
    Ok(c)
}

/// From a list of a tree's shapes, or from a config whose `model_type` is `pi0` or `pi05`.
pub fn from_settings(source: &Checkpoint, builder: &mut ConfigBuilder<'_>) -> Option<Result<Pi0>> {
    let config = source.settings.config.as_ref()?;
    let sizes = match (model_type(source), Layout::among(config.keys().map(String::as_str))) {
        (Some("pi0"), _) => Ok(Pi0::released(Version::Pi0)),
        (Some("pi05"), _) => Ok(Pi0::released(Version::Pi05)),
        (_, layout) => sizes_of_tree(layout?, &Shapes(&|name| Vec::deserialize(config.get(name)?.get("shape")?).ok())),
    };
    Some(sizes.and_then(|sizes| {
        builder.set_all(&sizes);
        let stated = fields_of(&sizes).into_iter().filter_map(|(field, _)| config.get_key_value(&field));
        stated.for_each(|(field, value)| builder.set(field, value));
        with_settings(&sizes, source, builder)
    }))
}

fn sizes_of_tree(layout: Layout, shapes: &Shapes<'_>) -> Result<Pi0> {
    let [image, block, layer] = ["img", "img/Transformer/encoderblock", "llm/layers"]
        .map(|scope| move |path: &str| layout.leaf(&format!("PaliGemma/{scope}/{path}")));
    let mut c = Pi0::released(if shapes.has(&layout.leaf("state_proj/kernel")) { Version::Pi0 } else { Version::Pi05 });
    [c.patch_size, _, _, c.vision_width] = shapes.of(&image("embedding/kernel"))?;
    let [_, patches, _] = shapes.of(&image("pos_embedding"))?;
    c.image_size = patches.isqrt().saturating_mul(c.patch_size);
    [c.vision_layers, _, c.vision_heads, _] = shapes.of(&block("MultiHeadDotProductAttention_0/query/kernel"))?;
    [_, _, c.vision_hidden] = shapes.of(&block("MlpBlock_0/Dense_0/kernel"))?;
    [c.vocabulary, c.width] = shapes.of(&layout.leaf("PaliGemma/llm/embedder/input_embedding"))?;
    [c.layers, c.heads, c.head_size, _] = shapes.of(&layer("attn/attn_vec_einsum/w"))?;
    [_, c.hidden, _] = shapes.of(&layer("mlp/linear"))?;
    [_, c.expert_hidden, c.expert_width] = shapes.of(&layer("mlp_1/linear"))?;
    [c.action_dim, _] = shapes.of(&layout.leaf("action_in_proj/kernel"))?;
    let is_fused = shapes.has(&layer("attn/qkv_einsum/w"));
    c.key_value_heads = if is_fused { c.heads } else { shapes.of::<5>(&layer("attn/kv_einsum/w"))?[2] };
    let rank = |mlp| shapes.0(&layer(&format!("{mlp}/linear_lora_a")))?.last().copied();
    [c.lora_rank, c.expert_lora_rank] = ["mlp", "mlp_1"].map(rank);
    Ok(c)
}

/// The counts of heads follow from `head_size`, so the user's is needed before the other overrides apply.
fn sizes_of_port(checkpoint: &Checkpoint, shapes: &Shapes<'_>, head_size: Option<&str>) -> Result<Pi0> {
    use naming::port::{BACKBONE, EMBEDDING, EXPERT, VISION};
    let mut c = Pi0::released(if shapes.has("state_proj.weight") { Version::Pi0 } else { Version::Pi05 });
    let json = SettingsFile::config_json(checkpoint);
    [c.vision_width, _, c.patch_size, _] = shapes.of(&format!("{VISION}embeddings.patch_embedding.weight"))?;
    let [patches, _] = shapes.of(&format!("{VISION}embeddings.position_embedding.weight"))?;
    c.image_size = patches.isqrt().saturating_mul(c.patch_size);
    c.vision_layers = count_layers(checkpoint, &format!("{VISION}encoder.layers."));
    c.vision_heads = json.get("vision_heads")?.unwrap_or(c.vision_heads);
    [c.vision_hidden, _] = shapes.of(&format!("{VISION}encoder.layers.0.mlp.fc1.weight"))?;
    [c.vocabulary, c.width] = shapes.of(EMBEDDING)?;
    c.layers = count_layers(checkpoint, &format!("{BACKBONE}layers."));
    [c.hidden, _] = shapes.of(&format!("{BACKBONE}layers.0.mlp.up_proj.weight"))?;
    [c.expert_hidden, c.expert_width] = shapes.of(&format!("{EXPERT}layers.0.mlp.up_proj.weight"))?;
    let [queries, _] = shapes.of(&format!("{BACKBONE}layers.0.self_attn.q_proj.weight"))?;
    let [keys, _] = shapes.of(&format!("{BACKBONE}layers.0.self_attn.k_proj.weight"))?;
    c.head_size = head_size.and_then(|text| text.parse().ok()).or(json.get("head_size")?).unwrap_or(c.head_size);
    [c.heads, c.key_value_heads] = [queries, keys].map(|rows| rows / c.head_size.max(1));
    [_, c.action_dim] = shapes.of("action_in_proj.weight")?;
    Ok(c)
}

/// Each of these outranks the one before: openpi's defaults, the preset and then the keys of `config.json`, the user's
/// preset, and the user's other settings.
fn with_settings(sizes: &Pi0, source: &Checkpoint, builder: &mut ConfigBuilder<'_>) -> Result<Pi0> {
    let json = SettingsFile::config_json(source);
    let preset = |name: Option<&str>| name.map_or(Ok(Fields::new()), |name| presets::settings(name, sizes.version));
    let mut stated = preset(json.get::<String>("preset")?.as_deref())?;
    for (field, key) in SETTINGS {
        stated.extend(json.any(&[key, field])?.map(|value| (field.to_owned(), value)));
    }
    stated.extend(preset(builder.overridden("preset"))?);

    let defaults = fields_of(sizes);
    for (field, _) in SETTINGS {
        match (stated.get(field), &defaults[field]) {
            (Some(value), _) => builder.set(field, value),
            (None, default) if !default.is_null() => builder.assume(field, default, "openpi's default"),
            _ => {}
        }
    }
    for (field, rank) in [("lora_alpha", sizes.lora_rank), ("expert_lora_alpha", sizes.expert_lora_rank)] {
        if let Some(rank) = rank.filter(|_| !stated.contains_key(field)) {
            builder.assume(field, rank, "the rank, as in all of openpi's configs");
        }
    }
    builder.set("preset", stated.get("preset"));

    let mut c: Pi0 = builder.finish()?;
    // Only the user may name a file: a path in a checkpoint could lead anywhere on this machine.
    if let Some(path) = builder.overridden("robot").filter(|robot| robot.to_lowercase().ends_with(".json")) {
        c.robot = Some(relume_formats::read_json(Path::new(path))?.into());
    }
    let is_stated = |field: &&str| stated.contains_key(*field) || builder.overridden(field).is_some();
    c.stated = SETTINGS.into_iter().map(|(field, _)| field).filter(is_stated).collect();
    c.check().map(|()| c)
}
