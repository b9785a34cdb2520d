//! What a user may say of a dataset's keys, and how a run records it.

use std::collections::BTreeMap;

use relume_diagnostic::{Diagnostic, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The entry of Octo's `dataset_kwargs` that holds the keys as they were given.
pub(super) const RECORDED: &str = "relume_keys";
/// As a key or a preset, it turns off what would be chosen.
pub(super) const NONE: &str = "none";

/// Which keys of a dataset are the cameras, the action and so on. What is left empty is matched by its usual names.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Keys {
    /// The key of each camera, by the policy's name for it, such as `primary` or `wrist`. If any is given, no others are used.
    pub cameras: BTreeMap<String, String>,
    /// The action: a key, or pieces such as `delta(state[:6]),binarize(action[6])`.
    pub action_key: Option<String>,
    /// The proprioception, in the same way, or `none`.
    pub proprio_key: Option<String>,
    /// The instruction's key, or `none`.
    pub instruction_key: Option<String>,
    /// One instruction for every step, in place of the dataset's.
    pub instruction: Option<String>,
    /// One of Octo's standardisations, `bridge` or `rt1`, which gives the action, its mask and the proprioception.
    pub standardize: Option<String>,
    /// Which numbers of the action are normalised. By default all; Octo leaves a gripper out.
    pub action_mask: Option<Vec<bool>>,
    /// The fraction of the training episodes, from the end, to hold out. By default the `val` split, or else 0.05.
    pub held_out: Option<f64>,
}

impl Keys {
    /// These, with what they leave open taken from a run's.
    pub fn or(self, saved: Self) -> Self {
        let names_instruction = self.instruction.is_some() || self.instruction_key.is_some();
        Self {
            cameras: if self.cameras.is_empty() { saved.cameras } else { self.cameras },
            action_key: self.action_key.or(saved.action_key),
            proprio_key: self.proprio_key.or(saved.proprio_key),
            instruction_key: if names_instruction { self.instruction_key } else { saved.instruction_key },
            instruction: if names_instruction { self.instruction } else { saved.instruction },
            standardize: self.standardize.or(saved.standardize),
            action_mask: self.action_mask.or(saved.action_mask),
            held_out: self.held_out.or(saved.held_out),
        }
    }

    /// The keys of a fine-tune, from the `dataset_kwargs` that it or Octo's own script wrote.
    pub fn from_dataset_kwargs(kwargs: &Value) -> Result<Self> {
        if let Some(recorded) = kwargs.get(RECORDED) {
            return Self::deserialize(recorded).map_err(|cause| Diagnostic::file(format!("{RECORDED}: {cause}")));
        }
        let text = |value: &Value| value.as_str().map(String::from);
        // A spec, or in Octo 1.0 `path/to/file.py:name`.
        let function = &kwargs["standardize_fn"];
        let standardize = function["name"].as_str().or(function.as_str()).and_then(|name| name.rsplit(':').next());
        let cameras = kwargs["image_obs_keys"].as_object().into_iter().flatten();
        // These name what the function makes, and a preset knows where that comes from.
        let stored = |name: &str| text(&kwargs[name]).filter(|_| standardize.is_none());
        Ok(Self {
            cameras: cameras.filter_map(|(camera, key)| Some((camera.clone(), text(key)?))).collect(),
            proprio_key: stored("proprio_obs_key"),
            instruction_key: stored("language_key"),
            standardize: standardize.map(String::from),
            action_mask: Option::deserialize(&kwargs["action_normalization_mask"]).unwrap_or_default(),
            ..Self::default()
        })
    }
}
