//! How the training data was prepared, which a robot's observations and actions must follow.

use std::collections::BTreeMap;

use relume_diagnostic::{Diagnostic, Result, config_field, message};
use serde::Deserialize;
use serde_json::{Value, json};

use super::resize::Crop;
use super::spec::{search, search_all};
use crate::contract::{ConfigBuilder, Fields};

pub const FINETUNE_CONFIG: &str = "finetune_config.json";

const NORMALIZATION: &str = "action_proprio_normalization_type";
const RANDOM_CROP: &str = "random_resized_crop";

/// A fine-tune's `config.json` keeps the settings of pre-training, so its `finetune_config.json` outranks that.
#[derive(Clone, Copy)]
pub struct Training<'a> {
    pub config: &'a Fields,
    pub finetune: Option<&'a Fields>,
}

impl<'a> Training<'a> {
    pub fn get(self, key: &str) -> Option<&'a Value> {
        self.finetune.and_then(|finetune| search(finetune, key)).or_else(|| search(self.config, key))
    }

    /// The fine-tune's settings, if they have one of these keys. What they then leave out had its default.
    fn finetune_with(self, keys: &[&str]) -> Option<&'a Fields> {
        self.finetune.filter(|finetune| keys.iter().any(|key| search(finetune, key).is_some()))
    }

    /// `is_1_0` says that the code of Octo 1.0 trained it, whose `bounds` are the extremes.
    pub fn read_scaling(self, is_1_0: bool, builder: &mut ConfigBuilder<'_>) {
        let settings = self.finetune_with(&["dataset_kwargs", NORMALIZATION]).unwrap_or(self.config);
        let normalization = match &search_all(settings, NORMALIZATION)[..] {
            [] => Ok(json!("normal")),
            [first, others @ ..] if others.iter().all(|other| other == first) => Ok(Value::clone(first)),
            _ => Err(Diagnostic::file(format!("its datasets differ in {NORMALIZATION}"))
                .remedy(message!("give the robot's with {}", config_field("normalization", "normal|bounds")))),
        };
        builder.accept("normalization", normalization);
        builder.set("percentile_bounds", !is_1_0);
        let skipped = search(settings, "norm_skip_keys").cloned().unwrap_or(json!([]));
        let skips_all = search(settings, "skip_norm") == Some(&json!(true));
        builder.set("unnormalized", if skips_all { json!(["action", "proprio"]) } else { skipped });
        let padding = self.finetune_with(&["traj_transform_kwargs", "max_proprio_dim"]).unwrap_or(self.config);
        builder.set("pads_proprio", search(padding, "max_proprio_dim").is_some());
    }

    /// Octo 1.5 gives a camera the average of the random crops that it was trained with. Octo 1.0 gives none.
    pub fn read_crops(self, cameras: &[&str], is_1_0: bool, has_old_attention: bool, builder: &mut ConfigBuilder<'_>) {
        const KEY: &str = "image_augment_kwargs";
        let (file, recorded) = match self.finetune_with(&["frame_transform_kwargs", KEY]) {
            Some(finetune) => (FINETUNE_CONFIG, Some(search(finetune, KEY).unwrap_or(&Value::Null))),
            None => ("config.json", search(self.config, KEY)),
        };
        let usual = BTreeMap::from([("primary".to_owned(), Crop::USUAL)]);
        builder.set("crop", false);
        builder.set("crops", usual);
        match recorded.filter(|_| !is_1_0).map(|augmentations| crops(augmentations, cameras)) {
            Some(Ok(crops)) if crops.is_empty() => {}
            Some(Ok(crops)) => {
                builder.set("crop", true);
                builder.set("crops", crops);
            }
            Some(Err(cause)) => builder.accept("crop", Err::<bool, _>(format!("{file}: {KEY}: {cause}").into())),
            None if has_old_attention || !cameras.contains(&"primary") => {}
            None => builder.assume("crop", true, format!("as Octo 1.5 was trained, since nothing records {KEY}")),
        }
    }
}

/// `all` is one augmentation for every camera, or one for each by name.
fn crops(all: &Value, cameras: &[&str]) -> Result<BTreeMap<String, Crop>> {
    if !all.is_null() && !all.is_object() {
        return Err("it must be an object".into());
    }
    let is_shared = all.get("augment_order").or(all.get(RANDOM_CROP)).is_some();
    let mut crops = BTreeMap::new();
    for &camera in cameras {
        let augmentation = if is_shared { all } else { &all[camera] };
        let (order, arguments) = (augmentation["augment_order"].as_array(), &augmentation[RANDOM_CROP]);
        if order.map_or(!arguments.is_null(), |order| order.contains(&RANDOM_CROP.into())) {
            crops.insert(camera.into(), if arguments.is_null() { Crop::USUAL } else { average(arguments)? });
        }
    }
    Ok(crops)
}

/// The arguments may be given by name or by position.
fn average(arguments: &Value) -> Result<Crop> {
    #[derive(Deserialize)]
    struct Ranges {
        scale: [f64; 2],
        ratio: [f64; 2],
    }
    let Ranges { scale, ratio } = Ranges::deserialize(arguments).map_err(|error| format!("{RANDOM_CROP}: {error}"))?;
    let middle = |[low, high]: [f64; 2]| low.midpoint(high) as f32;
    Ok(Crop { scale: middle(scale), ratio: middle(ratio) })
}
