//! Which keys play which part: as the user says, as a preset has it, or by their usual names.

use relume_diagnostic::{Diagnostic, Result, message, setting};

use super::keys::{Keys, NONE};
use super::pieces::Pieces;
use crate::datasets::{Dataset, Feature, FeatureKind, list};

const ACTIONS: [&str; 2] = ["action", "actions"];
const STATES: [&str; 3] = ["observation.state", "proprio", "state"];
const INSTRUCTIONS: [&str; 4] = ["language_instruction", "natural_language_instruction", "task", "instruction"];
/// The names of a main camera, the likeliest first.
const PRIMARY: [&str; 12] = [
    "primary",
    "image_primary",
    "image",
    "image_0",
    "rgb",
    "rgb_static",
    "front",
    "top",
    "cam_high",
    "main",
    "agentview_rgb",
    "exterior_image_1_left",
];
const WRIST: [&str; 3] = ["wrist", "hand", "gripper"];
const NOT_CAMERAS: [&str; 4] = ["depth", "goal", "mask", "segmentation"];

/// One of Octo's standardisation functions, in pieces.
pub struct Preset {
    name: &'static str,
    /// Upstream's name for it.
    pub function: &'static str,
    /// The dataset that it was written for.
    dataset: &'static str,
    action: &'static str,
    proprio: &'static str,
    instruction: &'static str,
}

static PRESETS: [Preset; 2] = [
    Preset {
        name: "bridge",
        function: "bridge_dataset_transform",
        dataset: "bridge_dataset",
        action: "delta(state[:6]),binarize(action[6])",
        proprio: "state",
        instruction: "language_instruction",
    },
    Preset {
        name: "rt1",
        function: "rt1_dataset_transform",
        dataset: "fractal20220817_data",
        action: "action/world_vector,action/rotation_delta,absolute(action/gripper_closedness_action)",
        proprio: "base_pose_tool_reached,gripper_closed",
        instruction: "natural_language_instruction",
    },
];

/// The keys, all decided.
pub struct Matched {
    pub preset: Option<&'static Preset>,
    /// Each camera's name and key.
    pub cameras: Vec<(String, String)>,
    pub action: Pieces,
    pub proprio: Option<Pieces>,
    pub instruction_key: Option<String>,
    pub action_mask: Option<Vec<bool>>,
}

impl Matched {
    pub fn new(dataset: &Dataset, keys: &Keys) -> Result<Self> {
        let preset = keys.standardize.as_deref().filter(|&name| name != NONE).map(preset).transpose()?;
        let choose = |given: &Option<String>, of_preset: fn(&Preset) -> &'static str, names: &[&str], kind| {
            let fits = |it: &&Feature| it.kind == kind && it.is_per_step;
            let usual = || names.iter().filter_map(|name| dataset.feature(name).ok()).find(fits);
            let given = given.clone().or(preset.map(|preset| of_preset(preset).into()));
            given.or_else(|| Some(usual()?.key.clone())).filter(|key| key != NONE)
        };
        let parse = |text: String| Pieces::parse(&text, dataset);
        let action = choose(&keys.action_key, |it| it.action, &ACTIONS, FeatureKind::Numbers);
        let action = parse(action.ok_or_else(|| no_action(dataset))?)?;
        let proprio = choose(&keys.proprio_key, |it| it.proprio, &STATES, FeatureKind::Numbers);
        let instruction = choose(&keys.instruction_key, |it| it.instruction, &INSTRUCTIONS, FeatureKind::Text);
        let instruction = instruction.filter(|_| keys.instruction.is_none());

        let width = action.width();
        // A preset's last number is the gripper.
        let of_preset =
            preset.filter(|_| keys.action_key.is_none()).map(|_| (1..=width).map(|at| at < width).collect());
        let action_mask: Option<Vec<_>> = keys.action_mask.clone().or(of_preset);
        if let Some(given) = action_mask.as_ref().map(Vec::len).filter(|&given| given != width) {
            let cause = format!("has {given} entries, and an action has {width} numbers");
            return Err(Diagnostic::of_setting(setting("action_mask"), cause));
        }
        Ok(Self {
            preset,
            cameras: cameras(dataset, keys)?,
            action,
            proprio: proprio.map(parse).transpose()?,
            instruction_key: instruction.map(|name| text_key(dataset, &name)).transpose()?,
            action_mask,
        })
    }

    /// What was passed over, and may have been meant.
    pub fn remarks(&self, dataset: &Dataset, keys: &Keys) -> Vec<Diagnostic> {
        let is_unused = |it: &&Feature| self.cameras.iter().all(|(_, key)| *key != it.key);
        let unused: Vec<_> = colour_pictures(dataset).filter(is_unused).collect();
        let mut remarks = Vec::new();
        if keys.cameras.is_empty() && !unused.is_empty() {
            let used: Vec<_> = self.cameras.iter().map(|(name, key)| format!("{name} is {key}")).collect();
            let note = format!("of the cameras, {}; unused: {}", used.join(" and "), list(unused));
            remarks.push(Diagnostic::note(note).remedy(message!("{} chooses others", setting("cameras"))));
        }
        let own = PRESETS.iter().find(|preset| Some(preset.dataset) == dataset.info().name.as_deref());
        if let Some(preset) = own.filter(|_| keys.standardize.is_none() && keys.action_key.is_none()) {
            let remedy = message!("{} takes them as Octo's pre-training did", setting("standardize").to(preset.name));
            remarks.push(Diagnostic::note("the actions are taken as they are stored").remedy(remedy));
        }
        remarks
    }
}

fn preset(name: &str) -> Result<&'static Preset> {
    PRESETS.iter().find(|preset| [preset.name, preset.function, preset.dataset].contains(&name)).ok_or_else(|| {
        let names: Vec<_> = PRESETS.iter().map(|preset| preset.name).collect();
        Diagnostic::input(format!("the standardisations are {}, and not {name:?}", names.join(" and "))).remedy(
            message!("give {}, and write it in pieces with {}", setting("standardize").to(NONE), setting("action_key")),
        )
    })
}

fn no_action(dataset: &Dataset) -> Diagnostic {
    let numbers = dataset.info().features.iter().filter(|it| it.kind == FeatureKind::Numbers && it.is_per_step);
    let (keys, join) = (list(numbers), message!("join its parts with {}", setting("action_key")));
    let remedy = match PRESETS.iter().find(|preset| Pieces::parse(preset.action, dataset).is_ok()) {
        Some(preset) => message!("give {}, or {}", setting("standardize").to(preset.name), join),
        None => join,
    };
    Diagnostic::input(Diagnostic::at(dataset.path(), format!("no one key of {keys} is plainly the action")))
        .remedy(remedy)
}

fn text_key(dataset: &Dataset, name: &str) -> Result<String> {
    match dataset.feature(name)? {
        Feature { kind: FeatureKind::Text, key, .. } => Ok(key.clone()),
        Feature { key, .. } => {
            Err(Diagnostic::of_setting(setting("instruction_key"), format!("names {key}, which is no text")))
        }
    }
}

fn is_colour(feature: &Feature) -> bool {
    let is_picture = feature.kind == FeatureKind::Picture && feature.is_per_step;
    is_picture && ["uint8", "image", "video"].contains(&&*feature.dtype)
}

fn colour_pictures(dataset: &Dataset) -> impl Iterator<Item = &Feature> {
    dataset.info().features.iter().filter(|it| is_colour(it) && !mentions(it, &NOT_CAMERAS))
}

fn mentions(feature: &Feature, words: &[&str]) -> bool {
    words.iter().any(|word| feature.key.to_lowercase().contains(word))
}

fn cameras(dataset: &Dataset, keys: &Keys) -> Result<Vec<(String, String)>> {
    let named = |(name, key): (&String, &String)| match dataset.feature(key)? {
        feature if is_colour(feature) => Ok((name.clone(), feature.key.clone())),
        Feature { key, .. } => {
            Err(Diagnostic::of_setting(setting("cameras"), format!("names {key}, which is no colour picture")))
        }
    };
    if !keys.cameras.is_empty() {
        return keys.cameras.iter().filter(|(_, key)| *key != NONE).map(named).collect();
    }
    let (wrists, others): (Vec<_>, Vec<_>) = colour_pictures(dataset).partition(|it| mentions(it, &WRIST));
    let usual = PRIMARY.iter().find_map(|name| others.iter().find(|it| it.leaf() == *name));
    let (primary, wrist) = (usual.or(only(&others)), only(&wrists));
    if primary.is_none() && others.len().max(wrists.len()) > 1 {
        let cause = format!("none of {} is plainly the main camera", list(colour_pictures(dataset)));
        let first = others.iter().chain(&wrists).next().map(|it| it.leaf());
        let example = setting("cameras").to(format!("primary={}", first.unwrap_or_default()));
        let remedy = message!("name it, as in {}", example);
        return Err(Diagnostic::input(Diagnostic::at(dataset.path(), cause)).remedy(remedy));
    }
    let found = [("primary", primary), ("wrist", wrist)].into_iter();
    Ok(found.filter_map(|(name, feature)| Some((name.into(), feature?.key.clone()))).collect())
}

fn only<T>(items: &[T]) -> Option<&T> {
    items.first().filter(|_| items.len() == 1)
}
