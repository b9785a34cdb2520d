//! A robot's conventions: which cameras it has, what its state consists of, and what its actions mean.

use std::collections::BTreeMap;

use relume_diagnostic::{Diagnostic, Result};
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

use crate::contract::{Fields, check};

/// In the order of their tokens.
pub const CAMERAS: [&str; 3] = ["base_0_rgb", "left_wrist_0_rgb", "right_wrist_0_rgb"];
const ALOHA_NUMBERS: usize = 14;
const ALOHA_MIRRORED: [usize; 4] = [1, 2, 8, 9];
const ALOHA_GRIPPERS: [usize; 2] = [6, 13];

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Robot {
    /// For each of the model's cameras that it has, the key of its pictures.
    pub cameras: BTreeMap<String, String>,
    /// Those that are masked where a request has no picture.
    #[serde(default)]
    pub optional_cameras: Vec<String>,
    /// The keys that its state is joined from, with their lengths.
    #[serde(deserialize_with = "in_order")]
    pub state: Vec<(String, usize)>,
    /// The numbers of an action.
    pub actions: usize,
    /// The numbers that the model gives as differences from the state.
    pub deltas: Vec<usize>,
    /// Whether its joints and grippers are ALOHA's, which openpi converts to those of its own robots.
    #[serde(default)]
    pub aloha_units: bool,
    /// What it sends that the model never saw.
    #[serde(default)]
    pub ignored_keys: Vec<String>,
}

fn in_order<'de, D: Deserializer<'de>>(from: D) -> std::result::Result<Vec<(String, usize)>, D::Error> {
    let part = |(key, length)| Ok((key, usize::deserialize::<Value>(length).map_err(D::Error::custom)?));
    Fields::deserialize(from)?.into_iter().map(part).collect()
}

fn known(name: &str) -> Option<Value> {
    let [base, left, right] = CAMERAS;
    Some(match name {
        "droid" => json!({
            "cameras": { base: "exterior_image_1_left", left: "wrist_image_left" },
            "state": { "joint_position": 7, "gripper_position": 1 },
            "actions": 8,
            "deltas": [0, 1, 2, 3, 4, 5, 6],
        }),
        "libero" => json!({
            "cameras": { base: "image", left: "wrist_image" },
            "state": { "state": 8 },
            "actions": 7,
            "deltas": [0, 1, 2, 3, 4, 5],
        }),
        "aloha" => json!({
            "cameras": { base: "images/cam_high", left: "images/cam_left_wrist", right: "images/cam_right_wrist" },
            "optional_cameras": [left, right],
            "state": { "state": ALOHA_NUMBERS },
            "actions": ALOHA_NUMBERS,
            "deltas": [0, 1, 2, 3, 4, 5, 7, 8, 9, 10, 11, 12],
            "aloha_units": true,
            "ignored_keys": ["images/cam_low"],
        }),
        _ => return None,
    })
}

impl Robot {
    /// From a name or a description.
    pub fn parse(robot: &Value) -> Result<Self> {
        let unknown = |name| {
            Diagnostic::input(format!("there is no robot {name:?}"))
                .remedy("use droid, libero, aloha, or a .json file that describes another")
        };
        let named = robot.as_str().map(|name| known(name).ok_or_else(|| unknown(name))).transpose()?;
        let parsed = serde_path_to_error::deserialize(named.as_ref().unwrap_or(robot));
        parsed.map_err(|error| Diagnostic::input(format!("the robot's description: {error}")))
    }

    /// One that has every camera, and the model's own numbers.
    pub fn plain(numbers: usize) -> Self {
        Self {
            cameras: CAMERAS.map(|name| (name.into(), name.into())).into(),
            optional_cameras: Vec::new(),
            state: vec![("state".into(), numbers)],
            actions: numbers,
            deltas: Vec::new(),
            aloha_units: false,
            ignored_keys: Vec::new(),
        }
    }

    pub fn state_length(&self) -> usize {
        self.state.iter().fold(0, |sum, (_, length)| sum.saturating_add(*length))
    }

    /// Whether it suits a model whose states and actions have `room` numbers.
    pub fn check(&self, room: usize) -> Result<()> {
        let fault = |rest: String| Diagnostic::input(format!("the robot's description: {rest}"));
        let mut named = self.cameras.keys().chain(&self.optional_cameras);
        if let Some(name) = named.find(|name| !CAMERAS.contains(&name.as_str())) {
            return Err(fault(format!("the model has no camera {name:?}; it has {}", CAMERAS.join(", "))));
        }
        check(!self.cameras.is_empty(), fault("it has no camera".into()))?;
        check(self.state.iter().all(|part| part.1 > 0), fault("a part of its state has no numbers".into()))?;
        let (state, actions) = (self.state_length(), self.actions);
        for (name, count) in [("state", state), ("actions", actions)] {
            let fits = (1..=room).contains(&count);
            check(fits, fault(format!("{name} has {count} numbers, and the model takes from 1 to {room}")))?;
        }
        if let Some(index) = self.deltas.iter().find(|&&index| index >= state.min(actions)) {
            return Err(fault(format!("deltas has {index}, which is not a number of both the state and an action")));
        }
        let is_aloha = [state, actions] == [ALOHA_NUMBERS; 2];
        check(!self.aloha_units || is_aloha, fault(format!("aloha_units is for {ALOHA_NUMBERS} numbers")))
    }

    /// The state in the units of the training data.
    pub fn state_for_model(&self, given: &[f32]) -> Vec<f64> {
        let mut state = Vec::from_iter(given.iter().copied().map(f64::from));
        if self.aloha_units {
            ALOHA_MIRRORED.into_iter().for_each(|index| state[index] = -state[index]);
            for index in ALOHA_GRIPPERS {
                // From the opening in metres, by way of the gripper's linkage, to its servo's angle.
                let opening = 0.01844 + 0.03956 * state[index];
                let sine = (opening * opening - 0.000812) / (0.044 * opening);
                state[index] = (sine.clamp(-1.0, 1.0).asin() - 0.5476) / 1.082;
            }
        }
        state
    }

    /// From an action in the units of the training data to the robot's own. `state` is in the former.
    pub fn action_for_robot(&self, state: &[f64], action: &mut [f64]) {
        for (index, (value, base)) in action.iter_mut().zip(state).enumerate() {
            *value += if self.deltas.contains(&index) { *base } else { 0.0 };
        }
        if self.aloha_units {
            ALOHA_MIRRORED.into_iter().for_each(|index| action[index] = -action[index]);
            // Not the inverse of the way in: ALOHA's grippers report an opening, and are commanded an angle.
            ALOHA_GRIPPERS.into_iter().for_each(|index| action[index] = (action[index] + 1.1689) / 2.1123);
        }
    }
}
