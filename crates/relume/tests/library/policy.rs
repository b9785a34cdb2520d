//! Episodes, against the plain pass, which keeps nothing. The command's tests hold that to JAX's outputs.

use std::collections::BTreeMap;
use std::fs;
use std::sync::Arc;

use relume::{Checkpoint, Episode, EpisodeOptions, LoadOptions, Observation, OpenOptions, Picture, Policy, Task};
use relume_models::policy::{self, Image, Key, PolicyModel, RolloutOptions};
use relume_tensor::{Bytes, DType, Tensor};
use serde_json::Value;

use crate::support::fixture;

const DIFFUSION: &str = "octo-15-wrist-goal-padded";
const DISCRETE: &str = "octo-discrete";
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

fn network<B: relume_compute::Backend>(name: &str, backend: B, overrides: &[(String, String)]) -> Arc<dyn PolicyModel> {
    let mut stored = relume_formats::open(&fixture(name).join("model"), &Default::default()).unwrap();
    let recognised = relume_models::recognise(&mut stored, overrides).unwrap();
    match relume_models::load(
        &recognised,
        &stored,
        backend.into(),
        &relume_models::LoadOptions { quantize: None, threads: 1, keep_mapped: false },
    )
    .unwrap()
    {
        relume_models::Network::Policy(network) => network,
        _ => panic!("{name} is no policy"),
    }
}

fn ids(text: &str) -> Vec<u32> {
    text.bytes().map(|byte| 2 + u32::from(byte) % 20).take(4).collect()
}

fn images(pictures: &BTreeMap<String, Picture>) -> BTreeMap<&str, Image<'_>> {
    let image = |it| Image { width: Picture::width(it), height: it.height(), rgb: it.rgb() };
    pictures.iter().map(|(camera, picture)| (&**camera, image(picture))).collect()
}

fn sensed(observation: &Observation) -> policy::Observation<'_> {
    let masked = observation.masked.iter().map(String::as_str).collect();
    policy::Observation {
        images: images(&observation.images),
        proprio: &observation.proprio,
        masked,
        ..Default::default()
    }
}

/// The actions of the plain pass, for a window that is a batch of one.
fn plain_pass(network: &dyn PolicyModel, policy: &Policy, task: &Task, window: &[Observation], seed: u64) -> Vec<f32> {
    let (interface, frames, mut batch) = (policy.interface(), window.len(), Vec::new());
    let mut add = |name: &str, shape: &[usize], values: Vec<f32>| {
        batch.push((name.to_owned(), Tensor::from_f32([&[1], shape].concat(), values)));
    };
    let pixels = |picture: &Picture| Vec::from_iter(picture.rgb().iter().map(|&byte| f32::from(byte)));
    let mask = |is_real: &dyn Fn(&Observation) -> bool| window.iter().map(|frame| f32::from(is_real(frame))).collect();
    add("observation/timestep_pad_mask", &[frames], mask(&|frame| !frame.is_padding));
    for relume::Camera { name, width, height, .. } in &interface.cameras {
        let all = window.iter().flat_map(|frame| pixels(&frame.images[name])).collect();
        add(&format!("observation/image_{name}"), &[frames, *height, *width, 3], all);
        add(&format!("observation/pad_mask_dict/image_{name}"), &[frames], mask(&|frame| !frame.masked.contains(name)));
        task.goals
            .get(name)
            .into_iter()
            .for_each(|goal| add(&format!("task/image_{name}"), &[*height, *width, 3], pixels(goal)));
    }
    add(
        "observation/proprio",
        &[frames, interface.proprio],
        window.iter().flat_map(|frame| frame.proprio.clone()).collect(),
    );
    let integers = |shape: Vec<usize>, values: Vec<i64>| {
        Tensor::new(DType::I64, shape, Bytes::new(Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes()))))
            .unwrap()
    };
    if let Some(tokens) = interface.instruction_tokens {
        let mut ids =
            Vec::from_iter(ids(task.instruction.as_deref().unwrap_or("")).into_iter().map(i64::from).chain([1]));
        ids.resize(tokens, 0);
        add("task/language_instruction/attention_mask", &[tokens], ids.iter().map(|&id| f32::from(id > 0)).collect());
        add("task/pad_mask_dict/language_instruction", &[], vec![f32::from(task.instruction.is_some())]);
        batch.push(("task/language_instruction/input_ids".into(), integers(vec![1, tokens], ids)));
    }
    batch.push(("seed".into(), integers(vec![1], vec![seed as i64])));
    let outputs = network.forward(&batch, interface.datasets.last().map(String::as_str), &drop).unwrap();
    outputs.iter().find(|(name, _)| name == "actions_unnormalized").unwrap().1.to_f32()
}

fn rollout(network: Arc<dyn PolicyModel>, policy: &Policy) -> Box<dyn policy::Rollout> {
    let (dataset, encode) = (policy.interface().datasets.last().cloned(), Box::new(|text: &str| Ok(ids(text))));
    network
        .rollout(RolloutOptions { dataset, crop: false, is_for_timing: false, encode, tell: Box::new(drop) })
        .unwrap()
}

#[test]
fn the_cache_gives_what_the_plain_pass_does() {
    for name in [DIFFUSION, PROPRIO, "octo-mean-of-obs", "octo-old-readouts", DISCRETE, "octo-resnet"] {
        let (policy, raw_state) = (load(name), [("unnormalized".into(), r#"["proprio"]"#.into())]);
        let (interface, cpu) = (policy.interface(), relume_compute::Cpu::new(Default::default()).unwrap());
        let plain = network(name, relume_compute::Reference, &raw_state);
        let mut cached = rollout(network(name, cpu, &raw_state), &policy);
        // Each task changes one more thing that was cached.
        for (instruction, goal) in
            [(Some("a dog"), None), (Some("the cat"), None), (Some("the cat"), Some(70)), (None, Some(71))]
        {
            let mut task = goal.map(|seed| shown(&policy, seed)).unwrap_or_default();
            task.goals.retain(|camera, _| interface.camera(camera).unwrap().takes_goal);
            task.instruction = instruction.map(String::from);
            cached.begin(&policy::Task { instruction, goals: images(&task.goals), ..Default::default() }).unwrap();
            let mut frames = vec![observation(&policy, 0); interface.window - 1];
            frames.iter_mut().for_each(|frame| frame.is_padding = true);
            for step in 0..4 {
                let mut frame = observation(&policy, step);
                frame
                    .masked
                    .extend(interface.cameras.iter().skip(1).filter(|_| step == 1).map(|camera| camera.name.clone()));
                if step % 2 == 1 {
                    cached.prepare().unwrap();
                }
                let chunk = cached.step(sensed(&frame), Some(Key::new(step as u64, false))).unwrap().unwrap();
                frames.push(frame);
                assert_close(&chunk.concat(), &plain_pass(&*plain, &policy, &task, &frames[step..], step as u64));
            }
        }
    }
}

#[test]
fn each_step_splits_a_key_off_the_seeds() {
    let policy = load(DIFFUSION);
    let (task, mut key) = (shown(&policy, 70), Key::new(5, false));
    let options = options(|options| options.dataset = policy.interface().datasets.last().cloned());
    let mut episode = policy.episode(&task, &options).unwrap();
    let mut reference = rollout(network(DIFFUSION, relume_compute::Reference, &[]), &policy);
    reference.begin(&policy::Task { goals: images(&task.goals), ..Default::default() }).unwrap();
    for frame in (0..3).map(|step| observation(&policy, step)) {
        let expected = reference.step(sensed(&frame), Some(key.split())).unwrap().unwrap();
        assert_close(&episode.step(&frame).unwrap().chunk.concat(), &expected.concat());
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
    let expected = plain_pass(&*network(PROPRIO, relume_compute::Reference, &[]), &policy, &task, &[normalised], 0);
    let mut episode = policy.episode(&task, &options(|options| options.dataset = None)).unwrap();
    assert_close(&episode.predict(&[frame]).unwrap().chunk.concat(), &expected);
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

fn output(outputs: &[(String, relume::Tensor)], name: &str) -> Vec<f32> {
    outputs.iter().find(|(own, _)| own == name).unwrap().1.to_f32()
}

/// JAX draws the noise of a `sample_shape` as it does that of a batch.
#[test]
fn samples_are_the_rows_of_a_batch_of_one_observation() {
    for name in [DIFFUSION, DISCRETE, "octo-resnet"] {
        let policy = load(name);
        let (task, frame) = (shown(&policy, 70), observation(&policy, 1));
        let options = options(|options| options.dataset = policy.interface().datasets.last().cloned());
        let mut episode = policy.episode(&task, &options).unwrap();
        assert!(episode.sample(3).unwrap_err().to_string().contains("observed nothing"));
        let alone = episode.predict(std::slice::from_ref(&frame)).unwrap().chunk;
        assert_eq!(episode.sample(1).unwrap(), [alone]);
        assert!(episode.sample(0).is_err() && episode.sample(usize::MAX).is_err());

        let tensor = |dtype, shape: &[usize], row: &[u8]| {
            relume::Tensor::from_bytes(dtype, &[&[3], shape].concat(), row.repeat(3)).unwrap()
        };
        let mut batch = vec![("observation/timestep_pad_mask".to_owned(), tensor("u8", &[1], &[1]))];
        for relume::Camera { name, width, height, .. } in &policy.interface().cameras {
            let seen = tensor("u8", &[1, *height, *width, 3], frame.images[name].rgb());
            batch.push((format!("observation/image_{name}"), seen));
            batch.push((format!("task/image_{name}"), tensor("u8", &[*height, *width, 3], task.goals[name].rgb())));
        }
        batch.push(("seed".into(), relume::Tensor::from_bytes("i64", &[1], 5_i64.to_le_bytes().to_vec()).unwrap()));
        let batch = Vec::from_iter(batch.iter().map(|(name, tensor)| (&**name, tensor.clone())));
        let expected = output(&policy.forward(&batch, options.dataset.as_deref()).unwrap(), "actions_unnormalized");
        let samples = episode.sample(3).unwrap();
        assert_close(&samples.concat().concat(), &expected);
        assert_eq!(samples[0] == samples[1], name == "octo-resnet");
    }
}

#[test]
fn each_environment_of_a_batch_acts_as_it_would_alone() {
    let policy = load(DIFFUSION);
    let tasks = [told("cat"), shown(&policy, 70)];
    let mut batch = policy.episodes(&tasks, &options(|options| options.execute = 2)).unwrap();
    let alone = |index: usize| {
        let options = options(|options| (options.execute, options.seed) = (2, 5 + index as u64));
        run(&mut policy.episode(&tasks[index], &options).unwrap(), &policy, 4)
    };
    let expected = [alone(0), alone(1)];
    for step in 0..4 {
        let frame = observation(&policy, step);
        let error = batch.step(&[frame.clone(), Observation::default()]).unwrap_err().to_string();
        assert!(error.contains("environment 1") && error.contains("no image"), "{error}");
        assert!(batch.step(std::slice::from_ref(&frame)).is_err());
        assert_eq!(batch.step(&[frame.clone(), frame]).unwrap(), expected.each_ref().map(|steps| steps[step].clone()));
        batch.episodes()[0].sample(2).unwrap();
    }
}

#[test]
fn depth_and_other_keys_of_the_state_reach_the_model_unscaled() {
    let policy = load("octo-stacked-bins");
    let interface = policy.interface();
    let parts = Vec::from_iter(interface.proprio_parts.iter().map(|part| (&*part.name, part.length)));
    assert_eq!(parts, [("proprio", 3), ("joints", 2)]);
    let (colour, depth) = (picture(1, 36, 32), Vec::from_iter((0..36 * 32).map(|pixel| (pixel % 200) as f32 + 0.5)));
    let (mut task, mut frame) = (Task::default(), Observation::default());
    task.goals.insert("primary".into(), colour.clone());
    frame.images.extend(["primary", "wrist", "depth_primary"].map(|camera| (camera.into(), colour.clone())));
    let mean = numbers(&statistics("octo-stacked-bins")["proprio"]["mean"]);
    frame.proprio = vec![mean[0], mean[1], 0.0, 0.9, -1.4];
    let mut episode = policy.episode(&task, &options(|options| options.dataset = None)).unwrap();
    let error = episode.step(&frame).unwrap_err().to_string();
    assert!(error.contains("depth_primary takes depth, and was given colours"), "{error}");
    assert!(Picture::of_depth(1, 1, vec![f32::NAN]).is_err());

    let floats = |shape: &[usize], values: &[f32]| {
        relume::Tensor::from_bytes("f32", shape, values.iter().flat_map(|value| value.to_le_bytes()).collect()).unwrap()
    };
    let colours = Vec::from_iter(colour.rgb().iter().map(|&byte| f32::from(byte)));
    let batch = [
        ("observation/timestep_pad_mask", floats(&[1, 1], &[1.0])),
        ("observation/image_primary", floats(&[1, 1, 32, 36, 3], &colours)),
        ("observation/image_wrist", floats(&[1, 1, 32, 36, 3], &colours)),
        ("observation/depth_primary", floats(&[1, 1, 32, 36, 1], &depth)),
        ("observation/proprio", floats(&[1, 1, 3], &[0.0; 3])),
        ("observation/joints", floats(&[1, 1, 2], &[0.9, -1.4])),
        ("task/image_primary", floats(&[1, 32, 36, 3], &colours)),
        ("seed", relume::Tensor::from_bytes("i64", &[1], 5_i64.to_le_bytes().to_vec()).unwrap()),
    ];
    let mut chunk = |depth: Result<Picture, _>| {
        frame.images.insert("depth_primary".into(), depth.unwrap());
        episode.predict(std::slice::from_ref(&frame)).unwrap().chunk.concat()
    };
    let expected = output(&policy.forward(&batch, None).unwrap(), "actions_unnormalized");
    assert_close(&chunk(Picture::of_depth(36, 32, depth)), &expected);
    // A flat wall is one at any size.
    let [small, large] = [[5, 3], [100, 77]].map(|[w, h]| chunk(Picture::of_depth(w, h, vec![90.0; w * h])));
    assert_close(&small, &large);
    assert_ne!(small, expected);
}
