//! Clients that share a scheduler's places and memory, and answers that share their prompt.

use std::collections::BTreeMap;

use relume::{
    Checkpoint, ErrorKind, FinishReason, GenerateOptions, LoadOptions, Model, OpenOptions, Progress, Scheduler,
    SchedulerOptions, Ticket,
};

use crate::support::*;

fn long(name: &str) -> Model {
    model(name, &[("context", "2000")])
}

fn scheduler(model: &Model, cache_bytes: Option<usize>) -> Scheduler<'_> {
    let mut limits = SchedulerOptions::default();
    limits.cache_bytes = cache_bytes;
    model.scheduler(&limits).unwrap()
}

fn drawn(tokens: usize, seed: u64) -> GenerateOptions {
    options(tokens, |o| (o.ignore_eos, o.temperature, o.seed) = (true, Some(1.0), Some(seed)))
}

fn choices(scheduler: &mut Scheduler<'_>, prompt: &[u32], n: usize, options: &GenerateOptions) -> Vec<Ticket> {
    scheduler.submit_group(None, &[prompt], n.try_into().unwrap(), options).unwrap()
}

/// Steps until all have ended. Returns their tokens, and the most memory that was held.
fn run(scheduler: &mut Scheduler<'_>) -> (Vec<Vec<u32>>, usize) {
    let (mut ended, mut peak) = (BTreeMap::new(), 0);
    while !scheduler.is_idle() {
        let note = |ticket, progress: Progress<'_>| {
            if let Progress::Ended(answer) = progress {
                ended.insert(ticket, answer.unwrap().tokens);
            }
        };
        scheduler.step(note).unwrap();
        peak = peak.max(scheduler.workload().cache_bytes);
    }
    (ended.into_values().collect(), peak)
}

/// The memory that one answer to this prompt takes.
fn alone(model: &Model, prompt: &[u32]) -> usize {
    let mut scheduler = scheduler(model, None);
    scheduler.submit(prompt, &drawn(3, 0)).unwrap();
    run(&mut scheduler).1
}

#[test]
fn choices_and_beams_hold_their_prompt_once() {
    for name in ["t5-hf-v10-bin", "phi-lowbit-asym-int5", "llama-mistral-window"] {
        let (model, prompt) = (long(name), made_up(1, 600));
        let (one, mut scheduler) = (alone(&model, &prompt), scheduler(&model, None));
        choices(&mut scheduler, &prompt, 16, &drawn(8, 5));
        let (answers, peak) = run(&mut scheduler);
        assert!(one > 0 && peak < 2 * one, "{name}: {peak} against {one}");
        for index in [0, 15] {
            assert_eq!(answers[index], model.generate(&prompt, &drawn(8, 5 + index as u64)).unwrap().tokens, "{name}");
        }
        let mut scheduler = self::scheduler(&model, None);
        scheduler.submit(&prompt, &options(8, |o| (o.ignore_eos, o.beams) = (true, 16))).unwrap();
        assert!(run(&mut scheduler).1 < 2 * one, "{name}");
    }
}

#[test]
fn a_short_request_starts_at_once_beside_one_that_could_take_every_place() {
    let greedy = [(16, drawn(30, 0)), (40, drawn(30, 0)), (1, options(30, |o| (o.ignore_eos, o.beams) = (true, 16)))];
    for name in ["t5-hf-v10-bin", "phi-gguf-fused", "rwkv6-pth"] {
        let (model, prompt) = (long(name), made_up(1, 200));
        for ((n, options), head_start) in greedy.iter().flat_map(|greedy| [(greedy, 0), (greedy, 5)]) {
            let mut scheduler = scheduler(&model, None);
            let many = choices(&mut scheduler, &prompt, *n, options);
            (0..head_start).for_each(|_| scheduler.step(|_, _| {}).unwrap());
            let (short, mut has_ended) = (scheduler.submit_in(None, &[5, 6], &drawn(1, 0)).unwrap(), false);
            scheduler.step(|ticket, it| has_ended |= ticket == short && matches!(it, Progress::Ended(Ok(_)))).unwrap();
            assert!(has_ended, "{name}, n = {n}");
            if *n == 16 {
                let paused = drain(&mut scheduler).remove(&many[15]).unwrap().0.unwrap();
                assert_eq!(paused, model.generate(&prompt, &drawn(30, 15)).unwrap(), "{name}");
            }
        }
    }
}

#[test]
fn answers_keep_within_the_budget_and_are_what_they_would_be_without() {
    for (name, speculates) in [("t5-hf-v10-bin", false), ("phi-gguf-fused", false), ("llama-gguf-q8-0", true)] {
        let model = if speculates { long(name).with_lookup() } else { long(name) };
        let budget = alone(&model, &made_up(1, 800));
        let [free, bounded] = [None, Some(budget)].map(|budget| {
            let mut scheduler = scheduler(&model, budget);
            choices(&mut scheduler, &made_up(1, 20), 2, &drawn(450, 1));
            scheduler.submit(&made_up(2, 300), &drawn(9, 2)).unwrap();
            scheduler.submit(&made_up(3, 200), &options(9, |o| (o.ignore_eos, o.beams) = (true, 2))).unwrap();
            (run(&mut scheduler), scheduler.workload().preemptions)
        });
        assert_eq!(bounded.0.0, free.0.0, "{name}");
        assert!(bounded.0.1 <= budget && budget < free.0.1, "{name}: {} of {budget}", bounded.0.1);
        assert!(bounded.1 > 0 && free.1 == 0, "{name}");
    }
}

#[test]
fn a_request_that_cannot_fit_alone_is_refused_or_ends_early() {
    let model = long("phi-gguf-fused");
    let mut scheduler = scheduler(&model, Some(alone(&model, &made_up(1, 100))));
    let error = scheduler.submit(&made_up(1, 200), &drawn(1, 0)).unwrap_err();
    assert!(error.kind() == ErrorKind::ContextFull && error.to_string().contains("raise `cache_memory`"), "{error}");
    scheduler.submit(&made_up(1, 90), &drawn(50, 0)).unwrap();
    let answer = drain(&mut scheduler).pop_first().unwrap().1.0.unwrap();
    assert_eq!((answer.finish_reason, answer.tokens.len()), (FinishReason::Length, 12));
}

#[test]
fn the_budget_counts_the_cache_in_the_precision_that_it_has() {
    let bytes = |name: &str, exact, bf16| {
        let mut load = LoadOptions::default();
        (load.exact, load.bf16) = (exact, bf16);
        let checkpoint = Checkpoint::open(fixture(name).join("model"), &OpenOptions::default()).unwrap();
        alone(&checkpoint.load(&load).unwrap(), &made_up(1, 8))
    };
    assert!(2 * bytes("llama-gguf-q8-0", true, false) > 3 * bytes("llama-gguf-q8-0", false, false));
    assert!(2 * bytes("llama-3-tied", false, false) > 3 * bytes("llama-3-tied", false, true));
}
