//! Episodes, against passes that start from nothing. The command's tests hold such passes to JAX's outputs.

use std::fs;

use relume::{Checkpoint, Episode, EpisodeOptions, LoadOptions, Observation, OpenOptions, Picture, Policy, Task};
use relume_models::policy::{Frame, Instruction, Key, Noise};
use relume_tensor::Tensor;
use serde_json::Value;

use crate::support::fixture;

const DIFFUSION: &str = "octo-15-wrist-goal-padded";
const PROPRIO: &str = "octo-10-proprio-l1-goal";

fn load(name: &str) -> Policy {
    let mut options = OpenOptions::default();
    options.tokenizer = Some(fixture("spiece.model").display().to_string());
    Checkpoint::open(fixture(name).join("model"), &options).unwrap().load_policy(&LoadOptions::default()).unwrap()
}

fn picture(seed: usize, width: usize, height: usize) -> Picture {
    let mut random = oorandom::Rand32::new(seed as u64);
    Picture::new(width, height, (0..3 * width * height).map(|_| random.rand_u32() as u8).collect()).unwrap()
}

fn observation(policy: &Policy, step: usize) -> Observation {
    let (mut observation, interface) = (Observation::default(), policy.interface());
    for camera in &interface.cameras {
        observation.images.insert(camera.name.clone(), picture(step, camera.width, camera.height));
    }
    observation.proprio = (0..interface.proprio).map(|i| ((i + step) as f32).sin()).collect();
    observation
}

fn told(instruction: &str) -> Task {
    let mut task = Task::default();
    task.instruction = Some(instruction.into());
    task
}

fn shown(policy: &Policy, seed: usize) -> Task {
    let mut task = Task::default();
    task.goals = observation(policy, seed).images;
    task
}

fn options(adjust: impl FnOnce(&mut EpisodeOptions)) -> EpisodeOptions {
    let mut options = EpisodeOptions::default();
    (options.dataset, options.seed, options.crop) = (Some("short_arm".into()), 5, false);
    adjust(&mut options);
    options
}

fn run(episode: &mut Episode, policy: &Policy, steps: usize) -> Vec<relume::Actions> {
    (0..steps).map(|step| episode.step(&observation(policy, step)).unwrap()).collect()
}

fn statistics(name: &str) -> Value {
    serde_json::from_slice(&fs::read(fixture(name).join("model/dataset_statistics.json")).unwrap()).unwrap()
}

fn numbers(list: &Value) -> Vec<f32> {
    serde_json::from_value(list.clone()).unwrap()
}

#[track_caller]
fn assert_close(got: &[f32], expected: &[f32]) {
    let is_close =
        got.iter().zip(expected).all(|(got, expected)| (got - expected).abs() <= 1e-4 * expected.abs().max(1.0));
    assert!(is_close && got.len() == expected.len(), "{got:?} is not {expected:?}");
}

fn tensor(picture: &Picture) -> Tensor {
    Tensor::from_f32(
        vec![picture.height(), picture.width(), 3],
        picture.rgb().iter().map(|&byte| byte.into()).collect(),
    )
}

/// One step on the reference backend, from a rollout that has seen nothing before. Actions are still normalised.
fn recompute(name: &str, goals: &Task, window: &[(&Observation, bool)], key: Key, live: usize) -> Vec<f32> {
    let mut stored = relume_formats::open(&fixture(name).join("model"), &Default::default()).unwrap();
    let loading = relume_models::LoadOptions { quantize: None, threads: 1, keep_mapped: false };
    let recognised = relume_models::recognise(&mut stored, &[]).unwrap();
    let loaded = relume_models::load(&recognised, &stored, relume_compute::Reference.into(), &loading);
    let Ok(relume_models::Network::Policy(policy)) = loaded else { panic!("{name} does not load") };
    let mut rollout = policy.rollout();
    let images = |pictures: &std::collections::BTreeMap<String, Picture>| {
        pictures.iter().map(|(camera, picture)| (format!("image_{camera}"), tensor(picture))).collect()
    };
    let instruction = goals.instruction.as_ref().map(|text| {
        let options = relume_text::TokenizerOptions::new(relume_text::Style::T5);
        let mut ids = relume_text::Tokenizer::open(&fixture("spiece.model"), &options).unwrap().encode(text).unwrap();
        let length = ids.len();
        ids.resize(16, 0);
        Instruction { ids, length, is_real: true }
    });
    rollout.begin(&relume_models::policy::Task { instruction, goals: images(&goals.goals) }).unwrap();
    let frame = |&(observation, is_real): &(&Observation, bool)| {
        let mut frame = Frame { inputs: images(&observation.images), is_real, masked: Default::default() };
        let proprio = &observation.proprio;
        frame.inputs.insert("proprio".into(), Tensor::from_f32(vec![proprio.len()], proprio.clone()));
        frame.into()
    };
    rollout.look(&window.iter().map(frame).collect::<Vec<_>>(), Some(&mut Vec::new())).unwrap();
    rollout.sample(Noise { key, row: 0, rows: 1 }, live).unwrap()
}

/// `a · std + mean` under the mask, for each row of `width`.
fn restored(actions: &[f32], width: usize, statistics: &Value) -> Vec<f32> {
    let (mean, std) = (numbers(&statistics["mean"]), numbers(&statistics["std"]));
    let number =
        |row: &[f32], i: usize| if statistics["mask"][i] == false { row[i] } else { row[i] * std[i] + mean[i] };
    actions.chunks(width).flat_map(|row| (0..mean.len()).map(|i| number(row, i)).collect::<Vec<_>>()).collect()
}

#[test]
fn a_cached_episode_equals_recomputing_each_step() {
    let policy = load(DIFFUSION);
    let mut both = shown(&policy, 70);
    both.instruction = Some("the cat".into());
    let mut episode = policy.episode(&told("a dog"), &options(|_| {})).unwrap();
    // Each task changes one more thing that was cached.
    for task in [told("the cat"), both, shown(&policy, 71)] {
        episode.reset(&task).unwrap();
        let mut key = Key::new(5, false);
        let mut frames: Vec<_> = (0..4).map(|step| observation(&policy, step)).collect();
        frames[2].images.remove("wrist");
        for (step, frame) in frames.iter().enumerate() {
            let window = [(&frames[step.saturating_sub(1)], step > 0), (frame, true)];
            let expected = restored(
                &recompute(DIFFUSION, &task, &window, key.split(), 5),
                7,
                &statistics(DIFFUSION)["short_arm"]["action"],
            );
            assert_close(&episode.step(frame).unwrap().chunk.concat(), &expected);
        }
    }
}

#[test]
fn keys_are_jaxs() {
    for (partitionable, expected) in
        [(false, [0.186_935_5, -1.280_650_4, -1.559_313_2]), (true, [-0.028_304_62, 0.467_131_76, 0.295_702_93])]
    {
        assert_close(&[0, 1, 2].map(|index| Key::new(42, partitionable).normal(index, 3)), &expected);
    }
}

#[test]
fn proprio_is_normalised_and_a_given_window_is_not_padded() {
    let (policy, statistics) = (load(PROPRIO), statistics(PROPRIO));
    let (task, frame) = (shown(&policy, 9), observation(&policy, 1));
    let (mean, std) = (numbers(&statistics["proprio"]["mean"]), numbers(&statistics["proprio"]["std"]));
    let mut normalised = frame.clone();
    normalised.proprio = (0..14).map(|i| (frame.proprio[i] - mean[i]) / std[i]).collect();
    let expected = recompute(PROPRIO, &task, &[(&normalised, true)], Key::new(0, false), 14);
    let mut episode = policy.episode(&task, &options(|options| options.dataset = None)).unwrap();
    assert_close(&episode.predict(&[frame]).unwrap().chunk.concat(), &restored(&expected, 14, &statistics["action"]));
}

#[test]
fn chunks_are_carried_out_or_averaged() {
    let policy = load(DIFFUSION);
    let steps = |adjust: fn(&mut EpisodeOptions)| {
        run(&mut policy.episode(&told("the cat"), &options(adjust)).unwrap(), &policy, 5)
    };
    let (each, averaged) = (steps(|_| {}), steps(|options| options.ensemble = Some(0.5)));
    assert!(each.iter().all(|step| step.next == step.chunk[0]) && averaged[0].next == each[0].next);
    let weights = [1.0, (-0.5f32).exp(), (-1f32).exp()];
    let mean = |i: usize| {
        (0..3).map(|age| weights[age] * each[2 + age].chunk[2 - age][i]).sum::<f32>() / weights.iter().sum::<f32>()
    };
    assert_close(&averaged[4].next, &[0, 1, 2, 3, 4].map(mean));

    let in_pairs = steps(|options| options.execute = 2);
    assert_eq!((&in_pairs[1].next, &in_pairs[1].chunk[..]), (&each[0].chunk[1], &each[0].chunk[1..]));
    assert_eq!((in_pairs[2].chunk.len(), &in_pairs[3].next), (3, &in_pairs[2].chunk[1]));
}

#[test]
fn episodes_share_a_policy_and_nothing_else() {
    let policy = load(DIFFUSION);
    let start = |text| policy.episode(&told(text), &options(|_| {})).unwrap();
    let alone = ["the cat", "a dog"].map(|text| run(&mut start(text), &policy, 4));
    let threads = ["the cat", "a dog"].map(|text| {
        let (mut episode, policy) = (start(text), policy.clone());
        std::thread::spawn(move || run(&mut episode, &policy, 4))
    });
    assert!(threads.map(|thread| thread.join().unwrap()) == alone && alone[0] != alone[1]);
}

#[test]
fn a_step_that_fails_changes_nothing() {
    let policy = load(PROPRIO);
    let start = || policy.episode(&shown(&policy, 9), &EpisodeOptions::default()).unwrap();
    let mut episode = start();
    let mut refuses = |words: &str, spoil: fn(&mut Observation)| {
        let mut frame = observation(&policy, 0);
        spoil(&mut frame);
        let message = episode.step(&frame).unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    };
    refuses("no camera \"wrist\"; it has primary", |frame| drop(frame.images.insert("wrist".into(), picture(0, 2, 2))));
    refuses("no image", |frame| frame.images.clear());
    refuses("takes 14 numbers", |frame| frame.proprio.truncate(3));
    refuses("NaN", |frame| frame.proprio[2] = f32::NAN);
    refuses("NaN or infinity", |frame| frame.proprio.fill(f32::MAX));
    assert_eq!(run(&mut episode, &policy, 3), run(&mut start(), &policy, 3));
}

#[test]
fn only_the_primary_camera_is_cropped() {
    let policy = load(DIFFUSION);
    for (camera, is_cropped) in [("primary", true), ("wrist", false)] {
        let act = |crop| {
            let mut frame = Observation::default();
            frame.images.insert(camera.into(), picture(1, 90, 70));
            let mut episode = policy.episode(&told("the cat"), &options(|options| options.crop = crop)).unwrap();
            episode.step(&frame).unwrap()
        };
        assert_eq!(act(true) != act(false), is_cropped);
    }
}

#[test]
fn preparing_changes_no_action() {
    let names = [DIFFUSION, PROPRIO, "octo-mean-of-obs", "octo-old-readouts"];
    for (name, execute) in names.into_iter().flat_map(|name| [(name, 1), (name, 2)]) {
        let policy = load(name);
        let interface = policy.interface();
        let mut task = if name == PROPRIO { shown(&policy, 9) } else { Task::default() };
        task.instruction = interface.instruction_tokens.map(|_| "the cat".into());
        let options =
            options(|options| (options.dataset, options.execute) = (interface.datasets.first().cloned(), execute));
        let [mut plain, mut eager] = [(); 2].map(|()| policy.episode(&task, &options).unwrap());
        for step in 0..7 {
            eager.prepare().unwrap();
            match step {
                2 => eager.prepare().unwrap(),
                3 => drop(eager.predict(&[observation(&policy, 20)]).unwrap()),
                5 => [&mut plain, &mut eager].into_iter().for_each(|episode| episode.reset(&task).unwrap()),
                _ => {}
            }
            let seen = observation(&policy, step);
            assert_eq!(eager.step(&seen).unwrap(), plain.step(&seen).unwrap(), "{name}, step {step}");
        }
    }
}
