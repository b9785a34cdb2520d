use std::collections::BTreeMap;
use std::fs;
use std::ops::ControlFlow::Continue;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use relume::{Checkpoint, Continuation, ErrorKind, GenerateOptions, Model, Pooling, Progress, SchedulerOptions};

use crate::support::*;

fn limits(batch: usize, chunk: usize, cached_tokens: usize) -> SchedulerOptions {
    let mut limits = SchedulerOptions::default();
    (limits.batch, limits.chunk) = (batch.try_into().unwrap(), chunk.try_into().unwrap());
    limits.cached_tokens = cached_tokens;
    limits
}

fn endless(tokens: usize) -> GenerateOptions {
    options(tokens, |o| o.ignore_eos = true)
}

#[test]
fn requests_that_come_and_go_are_answered_as_they_would_be_alone() {
    for (name, speculates) in FAMILIES.into_iter().flat_map(|name| [(name, false), (name, true)]) {
        let model = model(name, &[]);
        let serving = if speculates { model.with_lookup() } else { model.clone() };
        let mut scheduler = serving.scheduler(&limits(4, 5, 300)).unwrap();
        let (mut random, mut open, mut ended) = (oorandom::Rand32::new(1), BTreeMap::new(), 0);
        while ended < 40 {
            if open.len() < 6 && random.rand_range(0..3) == 0 {
                let prompt = made_up(random.rand_range(0..3), 1 + 6 * random.rand_range(0..7));
                let options = options(random.rand_range(1..20) as usize, |o| match random.rand_range(0..5) {
                    0 => (o.temperature, o.seed, o.top_k) = (Some(0.8), Some(random.rand_u32().into()), Some(9)),
                    1 => (o.logprobs, o.prompt_logprobs) = (Some(2), !name.starts_with("t5")),
                    2 => (o.stop, o.frequency_penalty) = (vec!["a".into()], 0.5),
                    3 => (o.beams, o.logprobs, o.no_repeat_ngram_size) = (3, Some(1), Some(3)),
                    _ => {}
                });
                let alone = model.generate(&prompt, &options).unwrap();
                open.insert(scheduler.submit(&prompt, &options).unwrap(), (alone, String::new()));
            }
            if let Some((ticket, (alone, _))) = (random.rand_range(0..25) == 0).then(|| open.pop_last()).flatten() {
                assert!(alone.tokens.starts_with(&scheduler.cancel(ticket).unwrap().tokens), "{name}");
            }
            let check = |ticket, progress: Progress<'_>| match progress {
                Progress::Grew(delta) => open.get_mut(&ticket).unwrap().1.push_str(delta.text),
                Progress::Ended(completion) => {
                    let (alone, streamed) = open.remove(&ticket).unwrap();
                    assert_eq!((completion.unwrap(), Some(streamed)), (alone.clone(), alone.text), "{name}");
                    ended += 1;
                }
                _ => {}
            };
            scheduler.step(check).unwrap();
            assert!(scheduler.workload().running <= 4 && scheduler.workload().cached_tokens <= 300);
        }
    }
}

#[test]
fn a_prompt_that_starts_alike_is_not_read_again() {
    // Again; with its answer and more; with another end.
    for (name, expected) in
        [("phi-gguf-fused", [19, 23, 10]), ("rwkv6-pth", [19, 23, 0]), ("t5-hf-v10-bin", [20, 0, 0])]
    {
        let (model, prompt) = (model(name, &[]), made_up(1, 20));
        let mut scheduler = model.scheduler(&SchedulerOptions::default()).unwrap();
        let mut ask = |prompt: &[u32]| {
            scheduler.submit(prompt, &endless(4)).unwrap();
            let (_, (completion, cached)) = drain(&mut scheduler).pop_first().unwrap();
            assert_eq!(completion.unwrap(), model.generate(prompt, &endless(4)).unwrap());
            cached
        };
        assert_eq!(ask(&prompt), 0);
        let next_turn = [&prompt[..], &model.generate(&prompt, &endless(4)).unwrap().tokens, &[9]].concat();
        assert_eq!([ask(&prompt), ask(&next_turn), ask(&[&prompt[..10], &[2, 2]].concat())], expected, "{name}");

        let siblings = [(); 3].map(|()| scheduler.submit(&made_up(2, 20), &endless(4)).unwrap());
        let ended = drain(&mut scheduler);
        assert_eq!(siblings.map(|ticket| ended[&ticket].1), [0, expected[0], expected[0]], "{name}");
    }
}

#[test]
fn a_prompt_is_reused_only_within_its_scope() {
    for (name, all) in [("phi-gguf-fused", 19), ("rwkv6-pth", 19), ("t5-hf-v10-bin", 20)] {
        let (model, prompt) = (model(name, &[]), made_up(1, 20));
        let mut scheduler = model.scheduler(&SchedulerOptions::default()).unwrap();
        let ask = |scheduler: &mut relume::Scheduler<'_>, scope| {
            let ticket = scheduler.submit_in(scope, &prompt, &endless(4)).unwrap();
            drain(scheduler)[&ticket].1
        };
        let scopes = [None, None, Some("a"), None, Some("b"), Some("a"), Some("b")];
        assert_eq!(scopes.map(|scope| ask(&mut scheduler, scope)), [0, 0, 0, 0, 0, all, all], "{name}");
        scheduler.clear_scope("a");
        assert_eq!([Some("a"), Some("b")].map(|scope| ask(&mut scheduler, scope)), [0, all], "{name}");

        // Nor does it wait for, or start from, another scope's answer that is under way.
        let together = [Some("c"), Some("d"), None, None];
        let tickets = together.map(|scope| scheduler.submit_in(scope, &prompt, &endless(9)).unwrap());
        scheduler.step(|_, _| {}).unwrap();
        assert_eq!(scheduler.workload().running, tickets.len(), "{name}");
        scheduler.step(|_, _| {}).unwrap();
        assert_eq!(ask(&mut scheduler, Some("e")), 0, "{name}");
    }
}

#[test]
fn a_long_prompt_holds_up_neither_an_answer_nor_a_short_prompt() {
    for name in ["t5-x-scanned", "phi-gguf-fused", "rwkv6-pth"] {
        let model = model(name, &[("context", "500")]);
        let mut scheduler = model.scheduler(&limits(4, 16, 0)).unwrap();
        let running = scheduler.submit(&[5, 6], &endless(100)).unwrap();
        scheduler.step(|_, _| {}).unwrap();
        let [long, short] = [400, 4].map(|length| scheduler.submit(&made_up(0, length), &endless(9)).unwrap());
        let mut grown = Vec::new();
        scheduler
            .step(|ticket, progress| grown.extend(matches!(progress, Progress::Grew(_)).then_some(ticket)))
            .unwrap();
        assert_eq!(grown, [running, short], "{name}");
        assert!(scheduler.cancel(long).unwrap().tokens.is_empty());
    }
}

#[test]
fn one_requests_failure_ends_no_other() {
    let (folder, source) = (tempfile::tempdir().unwrap(), fixture("llama-mistral-window").join("model"));
    fs::copy(source.join("config.json"), folder.path().join("config.json")).unwrap();
    let mut bytes = fs::read(source.join("model.safetensors")).unwrap();
    let data = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    let header: serde_json::Value = serde_json::from_slice(&bytes[8..data]).unwrap();
    let embedding = header["model.embed_tokens.weight"]["data_offsets"][0].as_u64().unwrap() as usize;
    // The id 0 now stands for NaN.
    bytes[data + embedding..][..4].fill(0xff);
    fs::write(folder.path().join("model.safetensors"), bytes).unwrap();
    let model = Checkpoint::open(folder.path(), &Default::default()).unwrap().load(&Default::default()).unwrap();

    let sampled = options(6, |o| (o.temperature, o.seed, o.logit_bias) = (Some(1.0), Some(3), vec![(0, -99.0)]));
    let mut scheduler = model.scheduler(&SchedulerOptions::default()).unwrap();
    let prompts = [[5, 6, 7], [5, 0, 7], [8, 9, 4]];
    let tickets = prompts.map(|prompt| scheduler.submit(&prompt, &sampled).unwrap());
    let ended = drain(&mut scheduler);
    assert_eq!(ended[&tickets[1]].0.as_ref().unwrap_err().kind(), ErrorKind::Compute);
    for index in [0, 2] {
        assert_eq!(ended[&tickets[index]].0.as_ref().unwrap(), &model.generate(&prompts[index], &sampled).unwrap());
    }
}

/// Gives up at the `nth` time that it is asked, and only then.
fn interrupted_at(model: &Model, nth: usize) -> Model {
    let asked = Arc::new(AtomicUsize::new(0));
    model.interruptible(move || asked.fetch_add(1, Relaxed) + 1 == nth)
}

#[test]
fn every_long_call_can_be_interrupted_within_its_prompt() {
    for name in ["t5-x-scanned", "phi-gguf-fused", "rwkv6-pth"] {
        let (model, prompt) = (model(name, &[("context", "700")]), made_up(0, 600));
        let calls: [&dyn Fn(Model) -> Option<relume::Error>; 5] = [
            &|model| model.generate(&prompt, &endless(1)).err(),
            &|model| model.generate(&prompt, &options(1, |o| o.beams = 2)).err(),
            &|model| {
                model
                    .generate_all(std::slice::from_ref(&prompt), &endless(1), 2.try_into().unwrap(), |_| Continue(()))
                    .err()
            },
            &|model| model.score(&[Continuation { prompt: prompt.clone(), target: vec![4] }]).err(),
            &|model| model.embed(&[&prompt], Pooling::Mean).err(),
        ];
        for call in calls {
            assert_eq!(call(interrupted_at(&model, 2)).unwrap().kind(), ErrorKind::Interrupted, "{name}");
        }
    }
}

#[test]
fn an_interrupted_step_can_be_taken_again() {
    for (name, nth) in FAMILIES.into_iter().flat_map(|name| (1..8).map(move |nth| (name, nth))) {
        let (model, prompt) = (model(name, &[]), made_up(1, 20));
        let interrupted = interrupted_at(&model, nth);
        let mut scheduler = interrupted.scheduler(&limits(2, 2, 100)).unwrap();
        let ticket = scheduler.submit(&prompt, &endless(9)).unwrap();
        while scheduler.step(|_, _| {}).is_ok() {
            assert!(!scheduler.is_idle());
        }
        let completion = drain(&mut scheduler).remove(&ticket).unwrap().0;
        assert_eq!(completion.unwrap(), model.generate(&prompt, &endless(9)).unwrap(), "{name}, {nth}");
    }
}

#[test]
fn an_interrupted_beam_search_goes_on_and_its_prompt_is_reused() {
    for (name, nth) in FAMILIES.into_iter().flat_map(|name| (1..6).map(move |nth| (name, nth))) {
        let (model, prompt) = (model(name, &[]), made_up(1, 20));
        let beams = options(7, |o| (o.ignore_eos, o.beams, o.logprobs) = (true, 3, Some(0)));
        let (interrupted, alone) = (interrupted_at(&model, nth), model.generate(&prompt, &beams).unwrap());
        assert!(alone.logprobs.iter().map(|entry| &entry.id).eq(&alone.tokens));
        let mut scheduler = interrupted.scheduler(&limits(2, 50, 200)).unwrap();
        let tickets = [(); 2].map(|()| scheduler.submit(&prompt, &beams).unwrap());
        while scheduler.step(|_, _| {}).is_ok() {
            assert_eq!(scheduler.workload().running, 1);
        }
        let ended = drain(&mut scheduler);
        assert!(tickets.iter().all(|ticket| ended[ticket].0.as_ref() == Ok(&alone)), "{name}, {nth}");
        assert!(ended[&tickets[1]].1 >= 19, "{name}, {nth}");
    }
}

#[test]
fn logprobs_are_the_scores_of_their_tokens() {
    let (model, prompt) = (model("phi-gguf-fused", &[("context", "300")]), made_up(1, 200));
    let answer = model.generate(&prompt, &options(5, |o| (o.logprobs, o.prompt_logprobs) = (Some(3), true))).unwrap();
    let parts = [(&prompt[..1], &prompt[1..], &answer.prompt_logprobs), (&prompt, &answer.tokens, &answer.logprobs)];
    for (given, target, logprobs) in parts {
        let score = model.score(&[Continuation { prompt: given.to_vec(), target: target.to_vec() }]).unwrap()[0];
        assert!(
            (logprobs.iter().map(|entry| f64::from(entry.logprob)).sum::<f64>() - score.log_likelihood).abs() < 1e-3
        );
        assert!(logprobs.iter().map(|entry| &entry.id).eq(target));
    }
    for entry in answer.logprobs {
        assert!(entry.top.len() == 3 && entry.top[0] == (entry.id, entry.logprob));
        assert!(entry.top.is_sorted_by(|a, b| a.1 >= b.1));
    }
}

#[test]
fn a_bias_and_the_penalties_shift_the_choice() {
    let model = model("phi-gguf-fused", &[]);
    let answer = |presence, frequency| {
        let mut options = endless(5);
        options.logit_bias = vec![(7, 1000.0), (8, 750.0), (9, 300.0)];
        (options.presence_penalty, options.frequency_penalty) = (presence, frequency);
        model.generate(&[4], &options).unwrap().tokens
    };
    assert_eq!([answer(0.0, 0.0), answer(400.0, 0.0), answer(0.0, 400.0)], [[7; 5], [7, 8, 7, 7, 7], [7, 8, 7, 8, 9]]);
}
