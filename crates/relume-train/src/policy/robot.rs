//! What a model is to take and give after a run: as much of its own as the dataset has, and what the user adds.

use std::collections::BTreeMap;

use relume_data::{Demonstrations, Normalization};
use relume_diagnostic::{Diagnostic, Result, message, setting};
use relume_models::fine_tune::{FineTune, Refit, Robot, TrainedPart};
use relume_models::policy::PolicyInterface;
use serde_json::json;

use super::options::PolicyOptions;
use crate::demonstrations::{Modality, Sampling};

type Note<'a> = dyn Fn(&Diagnostic) + 'a;

/// Makes the model one for the dataset's robot, and fills in the `options`. Gives how its examples are to be made.
pub fn adapt(
    model: &mut FineTune,
    data: &Demonstrations,
    options: &mut PolicyOptions,
    seed: u64,
    note: &Note<'_>,
) -> Result<Sampling> {
    let old = model.interface();
    let cameras = cameras(&old, data, options, note)?;
    let proprio = if old.proprio > 0 || options.keys.proprio_key.is_some() { data.proprio_dim() } else { 0 };
    if cameras.is_empty() && proprio == 0 {
        let cause = "it has none of the cameras that the policy takes, and no proprioception that it takes";
        let example = setting("cameras").to(format!("{}=KEY", old.cameras.first().map_or("primary", |it| &it.name)));
        return Err(Diagnostic::at(data.dataset().path(), cause).remedy(message!("name one, as in {}", example)));
    } else if proprio == 0 && data.proprio_dim() > 0 {
        let remedy = message!("{} adds it", setting("proprio_key").to(data.sources().1.unwrap_or_default()));
        note(&Diagnostic::note("the policy takes no proprioception, so the dataset's is unused").remedy(remedy));
    }
    // A new camera's tokenizer is made like the first.
    let takes_goal = |name: &str| old.camera(name).ok().or(old.cameras.first()).is_none_or(|it| it.takes_goal);
    let modality = modality(&old, data, options.modality, cameras.iter().any(|(name, _)| takes_goal(name)))?;
    let usual = if model.normalises_by_bounds() { Normalization::Bounds } else { Normalization::Normal };
    options.image_sizes = cameras.iter().cloned().collect();
    let sampling = Sampling {
        window: *options.window.get_or_insert(old.window),
        horizon: *options.horizon.get_or_insert(old.horizon),
        cameras,
        modality: *options.modality.insert(modality),
        normalization: *options.normalization.get_or_insert(usual),
        augment: *options.augment.get_or_insert(true),
        seed,
    };

    let mut kwargs = data.dataset_kwargs();
    kwargs["action_proprio_normalization_type"] = json!(sampling.normalization);
    let robot = Robot {
        cameras: sampling.cameras.clone(),
        proprio,
        window: sampling.window,
        horizon: sampling.horizon,
        action_dim: data.action_dim(),
        head: options.head,
        augments: sampling.augment,
        statistics: data.statistics_json(),
        settings: json!({"dataset_kwargs": kwargs, "modality": modality, "finetuning_mode": options.train, "seed": seed}),
    };
    tell_refit(&model.retarget(&robot, seed)?, options, note);
    warn_of_reach(model, data, sampling.normalization, note);
    Ok(sampling)
}

/// Each one's name, and its height and width.
fn cameras(
    old: &PolicyInterface,
    data: &Demonstrations,
    options: &PolicyOptions,
    note: &Note<'_>,
) -> Result<Vec<(String, [usize; 2])>> {
    let are_named = !options.keys.cameras.is_empty();
    if let Some(depth) = old.cameras.iter().find(|camera| camera.is_depth && !are_named) {
        let cause = format!("the policy takes {}, and training on a dataset's depth is not implemented", depth.name);
        let remedy = message!("to train it without, name its other cameras with {}", setting("cameras"));
        return Err(Diagnostic::input(cause).remedy(remedy));
    }
    let mut cameras = Vec::new();
    for camera in data.cameras() {
        let (name, key) = (&camera.name, &camera.key);
        let own = old.camera(name).ok().filter(|own| !own.is_depth);
        if name.is_empty() || !name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_') {
            let rule = format!("names a camera {name:?}, and a name has only letters, digits and underscores");
            return Err(Diagnostic::of_setting(setting("cameras"), rule));
        } else if own.is_none() && !are_named {
            let remedy = message!("naming every camera with {} adds it", setting("cameras"));
            note(&Diagnostic::note(format!("the policy has no camera {name}, so {key} is unused")).remedy(remedy));
            continue;
        }
        let usual = own.or(old.cameras.first()).map_or(camera.size, |like| [like.height, like.width]);
        cameras.push((name.clone(), options.image_sizes.get(name).copied().unwrap_or(usual)));
    }
    match options.image_sizes.keys().find(|&name| cameras.iter().all(|(own, _)| own != name)) {
        Some(name) => {
            Err(Diagnostic::of_setting(setting("image_sizes"), format!("names {name}, which is no camera in use")))
        }
        None => Ok(cameras),
    }
}

fn modality(
    old: &PolicyInterface,
    data: &Demonstrations,
    asked: Option<Modality>,
    has_goals: bool,
) -> Result<Modality> {
    let has_text = old.instruction_tokens.is_some() && !data.instructions().is_empty();
    let fault = match (asked, has_text, has_goals) {
        (None, true, true) => return Ok(Modality::Multimodal),
        (None, false, true) => return Ok(Modality::Image),
        // Without either, there is one task, and nothing need tell it.
        (None | Some(Modality::Language), _, false) => return Ok(Modality::Language),
        (Some(Modality::Image | Modality::Multimodal), _, false) => {
            message!("needs goals, which the policy does not take")
        }
        (Some(Modality::Multimodal), false, _) if old.instruction_tokens.is_none() => {
            message!("needs instructions, which the policy does not take")
        }
        (Some(Modality::Language | Modality::Multimodal), false, _) if old.instruction_tokens.is_some() => message!(
            "needs instructions, and the dataset has none; give one with {}, or their key with {}",
            setting("instruction"),
            setting("instruction_key")
        ),
        (Some(asked), ..) => return Ok(asked),
    };
    Err(Diagnostic::of_setting(setting("modality"), fault))
}

fn tell_refit(Refit { drawn, dropped }: &Refit, options: &PolicyOptions, note: &Note<'_>) {
    if !drawn.is_empty() {
        note(&Diagnostic::note(format!("these weights are new or no longer fit, and start afresh: {}", listed(drawn))));
    }
    if !dropped.is_empty() {
        note(&Diagnostic::note(format!("these weights have no more use, and are left out: {}", listed(dropped))));
    }
    if options.train != Some(TrainedPart::Full) && drawn.iter().any(|tensor| FineTune::is_of_trunk(tensor)) {
        let remedy = message!("{} trains them", setting("train").to("full"));
        note(&Diagnostic::warning("the fresh weights before the head are frozen, and so stay random").remedy(remedy));
    }
}

/// The tensors, or their module where it has many of them.
fn listed(tensors: &[String]) -> String {
    let mut modules = BTreeMap::<_, Vec<&str>>::new();
    for tensor in tensors {
        let end = tensor.match_indices('/').nth(1).map_or(tensor.len(), |(at, _)| at);
        modules.entry(&tensor[..end]).or_default().push(tensor);
    }
    let describe = |(module, own): (&str, Vec<&str>)| match own.len() {
        ..=3 => own.join(", "),
        count => format!("{count} tensors of {module}"),
    };
    modules.into_iter().map(describe).collect::<Vec<_>>().join(", ")
}

fn warn_of_reach(model: &FineTune, data: &Demonstrations, scheme: Normalization, note: &Note<'_>) {
    let ([low, high], statistics) = (model.reach(), data.action_statistics());
    let ranges = statistics.normalise(&statistics.p01, scheme).zip(statistics.normalise(&statistics.p99, scheme));
    let beyond = ranges.enumerate().filter(|&(_, (least, most))| least < low || most > high);
    let beyond: Vec<_> = beyond.map(|(number, _)| number).collect();
    if !beyond.is_empty() {
        let cause =
            format!("the head gives only {low} to {high}, and the action's numbers {beyond:?} often lie beyond that");
        let remedy = message!("try {}, or another {}", setting("normalization").to("bounds"), setting("head"));
        note(&Diagnostic::warning(cause).remedy(remedy));
    }
}
