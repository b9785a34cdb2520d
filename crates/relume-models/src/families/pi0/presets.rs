//! The settings of openpi's configs, by their names.

use relume_diagnostic::{Diagnostic, Result, config_field, message};
use serde_json::{Value, json};

use super::config::{Pi0, Version};
use crate::contract::{Fields, object};

struct Preset {
    names: &'static [&'static str],
    version: Version,
    robot: &'static str,
    asset_id: &'static str,
    horizon: usize,
    delta_actions: bool,
    discrete_state: bool,
}

const DROID: Preset = Preset {
    names: &["pi0_droid"],
    version: Version::Pi0,
    robot: "droid",
    asset_id: "droid",
    horizon: 10,
    delta_actions: false,
    discrete_state: false,
};
const DROID_05: Preset =
    Preset { names: &["pi05_droid"], version: Version::Pi05, horizon: 15, discrete_state: true, ..DROID };
const LIBERO: Preset = Preset {
    names: &["pi0_libero", "pi0_libero_low_mem_finetune"],
    robot: "libero",
    asset_id: "physical-intelligence/libero",
    horizon: 50,
    delta_actions: true,
    ..DROID
};
const ALOHA: Preset = Preset {
    names: &["pi0_aloha", "pi0_aloha_pen_uncap", "pi0_aloha_towel", "pi0_aloha_tupperware"],
    robot: "aloha",
    asset_id: "trossen",
    ..LIBERO
};

const PRESETS: [Preset; 9] = [
    DROID,
    DROID_05,
    Preset { names: &["pi05_droid_finetune"], horizon: 16, ..DROID_05 },
    Preset { names: &["pi05_full_droid_finetune"], horizon: 16, delta_actions: true, ..DROID_05 },
    LIBERO,
    Preset { names: &["pi05_libero"], version: Version::Pi05, horizon: 10, delta_actions: false, ..LIBERO },
    ALOHA,
    Preset { names: &["pi05_aloha", "pi05_aloha_pen_uncap"], version: Version::Pi05, discrete_state: true, ..ALOHA },
    Preset {
        names: &["pi0_aloha_sim"],
        asset_id: "lerobot/aloha_sim_transfer_cube_human",
        delta_actions: false,
        ..ALOHA
    },
];

fn of(version: Version) -> impl Iterator<Item = &'static Preset> + Clone {
    PRESETS.iter().filter(move |preset| preset.version == version)
}

fn names(presets: impl Iterator<Item = &'static Preset>) -> Vec<&'static str> {
    presets.flat_map(|preset| preset.names).copied().collect()
}

/// Every setting of the config `name`, which must be for this version.
pub fn settings(name: &str, version: Version) -> Result<Fields> {
    let is_named = |preset: &&Preset| preset.names.contains(&name);
    let Some(Preset { robot, asset_id, horizon, delta_actions, discrete_state, .. }) = of(version).find(is_named)
    else {
        let cause = match PRESETS.iter().find(is_named) {
            Some(other) => {
                format!("the preset {name} is for a {}, and this is a {}", json!(other.version), json!(version))
            }
            None => format!("there is no preset {name:?}"),
        };
        return Err(
            Diagnostic::input(cause.replace('"', "")).remedy(format!("use one of {}", names(of(version)).join(", ")))
        );
    };
    let Pi0 { steps, prompt_tokens, normalization, .. } = Pi0::released(version);
    Ok(object(json!({
        "preset": name, "robot": robot, "asset_id": asset_id, "horizon": horizon, "delta_actions": delta_actions,
        "discrete_state": discrete_state, "steps": steps, "prompt_tokens": prompt_tokens, "normalization": normalization,
    })))
}

/// The presets for the config's version and robot. Any may be the origin of a robot that is described, or not known yet.
fn fitting(c: &Pi0) -> impl Iterator<Item = &'static Preset> + Clone {
    let robot = c.robot.as_ref().and_then(Value::as_str);
    of(c.version).filter(move |preset| robot.is_none_or(|robot| robot == preset.robot))
}

/// Asks for each setting in which openpi's configs differ: with a wrong one, actions look right and are not.
pub fn check_settings(c: &Pi0) -> Result<()> {
    let open = open_settings(c);
    let Some(first) = open.first() else { return Ok(()) };
    let cause = format!("nothing records the {} that this policy was trained with", open.join(", "));
    let values = if *first == "robot" { "droid|libero|aloha|FILE.json" } else { "…" };
    Err(Diagnostic::input(cause).remedy(message!(
        "name its openpi config with {} ({}), or give each, as in {}",
        config_field("preset", "NAME"),
        likely_names(c).join(", "),
        config_field(first, values)
    )))
}

/// The settings that were not given, and that no default can stand in for.
fn open_settings(c: &Pi0) -> Vec<&'static str> {
    let is_described = c.robot.as_ref().is_some_and(Value::is_object);
    let is_open = |field, differs: &dyn Fn(&Preset) -> bool| !c.stated.contains(&field) && fitting(c).any(differs);
    let settings = [
        ("robot", c.robot.is_none()),
        // A description lists the numbers that are deltas.
        ("delta_actions", c.delta_actions.is_none() && !is_described),
        ("horizon", is_open("horizon", &|preset| preset.horizon != c.horizon)),
        ("discrete_state", is_open("discrete_state", &|preset| preset.discrete_state != c.discrete_state)),
    ];
    settings.into_iter().filter_map(|(field, is_open)| is_open.then_some(field)).collect()
}

/// The presets whose statistics the checkpoint has, or else all that could be its.
fn likely_names(c: &Pi0) -> Vec<&'static str> {
    let hinted = names(fitting(c).filter(|preset| c.statistics.ids().any(|id| id == preset.asset_id)));
    if hinted.is_empty() { names(fitting(c)) } else { hinted }
}

/// The robot whose statistics openpi keeps under this ID.
pub fn robot_of(asset_id: &str) -> Option<&'static str> {
    PRESETS.iter().find(|preset| preset.asset_id == asset_id).map(|preset| preset.robot)
}
