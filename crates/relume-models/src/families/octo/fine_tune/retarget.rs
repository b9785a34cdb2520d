//! The config and the side files of a model for another robot. They are edited as Octo's files, and then read as any are.

use std::str::FromStr;

use relume_diagnostic::{Diagnostic, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::contract::{ConfigBuilder, Fields, SideFile, check};
use crate::families::octo::config::Config;
use crate::families::octo::example::{EXAMPLE_BATCH, Example, Shapes};
use crate::families::octo::statistics::STATISTICS;
use crate::families::octo::tokenizer::{IMAGE, Input, Tokenizer};
use crate::families::octo::training::{FINETUNE_CONFIG, Training};
use crate::families::octo::{fresh, infer};

const PROPRIO: &str = "proprio";

/// How a policy gives its actions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum HeadKind {
    /// It denoises them, and so can have several ways to do a task.
    Diffusion,
    /// It regresses them, by the size of the error.
    L1,
    /// It regresses them, by the square of the error.
    Mse,
    /// It samples each number from 256 bins.
    Discrete,
}

impl FromStr for HeadKind {
    type Err = Diagnostic;

    fn from_str(name: &str) -> Result<Self> {
        Self::deserialize(json!(name.to_lowercase()))
            .map_err(|_| Diagnostic::input(format!("the heads are diffusion, l1, mse and discrete, and not {name:?}")))
    }
}

/// What a model is to take and give.
pub struct Robot {
    /// Each one's name, and its height and width.
    pub cameras: Vec<(String, [usize; 2])>,
    /// The numbers of proprioception, which may be none.
    pub proprio: usize,
    /// The frames that it sees at once.
    pub window: usize,
    /// The actions in a chunk.
    pub horizon: usize,
    /// The numbers in an action.
    pub action_dim: usize,
    /// By default the model's own.
    pub head: Option<HeadKind>,
    /// Whether its pictures are augmented, after which the primary camera's are cropped when it acts.
    pub augments: bool,
    /// The content of `dataset_statistics.json`.
    pub statistics: Value,
    /// What `finetune_config.json` is to say besides, such as the `dataset_kwargs`.
    pub settings: Value,
}

/// The new config, its `config.json`, and all the side files.
pub type Retargeted = (Config, Fields, Vec<(&'static str, SideFile)>);

pub fn apply(old: &Config, mut file: Fields, robot: &Robot) -> Result<Retargeted> {
    let pictures =
        robot.cameras.iter().map(|(name, [height, width])| (format!("{IMAGE}{name}"), vec![*height, *width, 3]));
    let proprio = (robot.proprio > 0).then(|| (PROPRIO.to_owned(), vec![robot.proprio]));
    let observations: Shapes = pictures.chain(proprio).collect();
    let model = &mut file["model"];
    model["observation_tokenizers"] = tokenizers(old, &model["observation_tokenizers"], robot, &observations)?.into();
    let mut tasks = model["task_tokenizers"].as_object().cloned().unwrap_or_default();
    tasks.retain(|name, _| old.language.as_ref().is_some_and(|language| language.name == *name));
    model["task_tokenizers"] = tasks.into();
    edit_head(old, model, robot);

    let (finetune, mut builder) = (finetune_config(robot), ConfigBuilder::new(&[]));
    let example = Example { window: robot.window, observations, goals: Shapes::new(), is_from_1_5: true };
    infer::read(Training { config: &file, finetune: finetune.as_object() }, &example, None, &mut builder)?;
    let c = Config { language: old.language.clone(), ..builder.finish()? };
    c.check()?;
    let files = vec![
        ("config.json", SideFile::Json(file.clone().into())),
        (FINETUNE_CONFIG, SideFile::Json(finetune)),
        (STATISTICS, SideFile::Json(robot.statistics.clone())),
        (EXAMPLE_BATCH, SideFile::Arrays(fresh::example_batch(&c))),
    ];
    Ok((c, file, files))
}

fn spec(module: &str, class: &str, arguments: Value) -> Value {
    json!({"module": format!("octo.model.components.{module}"), "name": class, "args": [], "kwargs": arguments})
}

/// Those of the old ones that still have an input, and a new one for each input that none of them reads.
fn tokenizers(old: &Config, specs: &Value, robot: &Robot, observations: &Shapes) -> Result<Fields> {
    // A key is a regular expression that is anchored only at its start.
    let key = |name: &str| match observations.keys().any(|other| other != name && other.starts_with(name)) {
        true => format!("{name}$"),
        false => name.to_owned(),
    };
    let present = |inputs: &[Input]| -> Vec<String> {
        inputs.iter().filter(|input| observations.contains_key(&input.name)).map(|input| key(&input.name)).collect()
    };
    let with_images = |like: &Value, observed: Vec<String>, goals: Vec<String>| {
        let mut spec = like.clone();
        (spec["kwargs"]["obs_stack_keys"], spec["kwargs"]["task_stack_keys"]) = (observed.into(), goals.into());
        spec
    };
    let (of_images, of_numbers): (Vec<_>, Vec<_>) = old.observations.iter().partition(|it| it.reads_images());
    let mut all = Fields::new();
    for Tokenizer { name, inputs, goals, .. } in of_images.iter().filter(|it| !present(&it.inputs).is_empty()) {
        all.insert(name.clone(), with_images(&specs[name], present(inputs), present(goals)));
    }
    let mut new = Vec::new();
    for (name, _) in &robot.cameras {
        let input = format!("{IMAGE}{name}");
        if old.inputs().iter().all(|own| own.name != input) {
            let usual = json!({"encoder": spec("vit_encoders", "SmallStem16", json!({}))});
            let usual = spec("tokenizers", "ImageTokenizer", usual);
            let like = of_images.first().map_or(&usual, |first| &specs[&first.name]);
            let takes_goal = of_images.first().is_none_or(|first| !first.goals.is_empty());
            let goals = Vec::from_iter(takes_goal.then(|| key(&input)));
            new.push((&**name, with_images(like, vec![key(&input)], goals)));
        }
    }
    if robot.proprio > 0 {
        let usual = || (PROPRIO, spec("tokenizers", "LowdimObsTokenizer", json!({})));
        let (name, mut spec) = of_numbers.first().map_or_else(usual, |own| (&*own.name, specs[&own.name].clone()));
        spec["kwargs"]["obs_keys"] = json!([PROPRIO]);
        new.push((name, spec));
    }
    for (name, spec) in new {
        check(all.insert(name.into(), spec).is_none(), format!("it has a tokenizer {name} that reads something else"))?;
    }
    Ok(all)
}

fn edit_head(old: &Config, model: &mut Value, robot: &Robot) {
    let head = &mut model["heads"]["action"];
    let fresh = |class, arguments| spec("action_heads", class, arguments);
    let is_regression = old.diffusion.is_none() && old.discrete.is_none();
    match robot.head {
        Some(HeadKind::Diffusion) if old.diffusion.is_none() => *head = fresh("DiffusionActionHead", json!({})),
        Some(HeadKind::Discrete) if old.discrete.is_none() => {
            // The default bins cover only 0 to 1.
            *head = fresh("DiscreteActionHead", json!({"use_map": true, "normalization_type": "normal"}));
        }
        Some(kind @ (HeadKind::L1 | HeadKind::Mse)) => {
            let kept = json!({"use_map": old.attention_pooling, "max_action": old.max_action});
            let class = if kind == HeadKind::L1 { "L1ActionHead" } else { "MSEActionHead" };
            *head = fresh(class, if is_regression { kept } else { json!({}) });
        }
        _ => {}
    }
    let is_discrete = head["name"].as_str().is_some_and(|class| class.contains("Discrete") || class.contains("PerDim"));
    let arguments = head["kwargs"].as_object_mut().expect("a head has a readout_key, or was just made");
    arguments.shift_remove("pred_horizon");
    arguments.insert("readout_key".into(), json!(old.readout_key));
    arguments.insert("action_horizon".into(), json!(robot.horizon));
    arguments.insert("action_dim".into(), json!(robot.action_dim));

    // Without pooling, a discrete head needs a readout token for each of its own.
    if let Some(readout) = old.readout_key.strip_prefix("readout_")
        && is_discrete
        && arguments.get("use_map") != Some(&json!(true))
    {
        let tokens = match arguments.get("token_per").and_then(Value::as_str) {
            Some("") => 1,
            Some("action_horizon" | "pred_horizon") => robot.horizon,
            _ => robot.horizon.saturating_mul(robot.action_dim),
        };
        model["readouts"][readout] = json!(tokens);
    }
}

/// With the keys of Octo's own script.
fn finetune_config(robot: &Robot) -> Value {
    let augmentation = |camera: &str| {
        let mut steps = json!({
            "random_resized_crop": {"scale": [0.8, 1.0], "ratio": [0.9, 1.1]},
            "random_brightness": [0.1],
            "random_contrast": [0.9, 1.1],
            "random_saturation": [0.9, 1.1],
            "random_hue": [0.05],
        });
        let listed = steps.as_object_mut().expect("it is an object");
        listed.retain(|step, _| camera == "primary" || step != "random_resized_crop");
        listed.insert("augment_order".into(), listed.keys().cloned().collect());
        steps
    };
    let sizes: Fields = robot.cameras.iter().map(|(name, size)| (name.clone(), json!(size))).collect();
    let augmented = robot.cameras.iter().filter(|_| robot.augments);
    let augmentations: Fields = augmented.map(|(name, _)| (name.clone(), augmentation(name))).collect();
    let mut all = robot.settings.clone();
    all["window_size"] = json!(robot.window);
    all["traj_transform_kwargs"] = json!({"window_size": robot.window, "action_horizon": robot.horizon});
    all["frame_transform_kwargs"] = json!({"resize_size": sizes, "image_augment_kwargs": augmentations});
    all
}
