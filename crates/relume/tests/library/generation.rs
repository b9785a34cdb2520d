use std::ops::ControlFlow::{Break, Continue};

use relume::{Checkpoint, Continuation, ErrorKind, FinishReason, LoadOptions, OpenOptions};

use crate::support::*;

/// The answers are those of transformers 5's `generate`.
#[test]
fn beams_and_penalties_agree_with_transformers() {
    let cases: [(u32, usize, f32, f32, &[u32]); 7] = [
        (1, 4, 1.0, 1.0, &[61, 14, 7, 83, 31, 61, 10, 62, 48, 7, 83, 31]),
        (62, 3, 1.0, 1.0, &[61, 14, 7, 83, 31, 61, 10, 35, 10, 35, 10, 62]),
        (14, 5, 2.0, 1.0, &[48, 69, 27, 10, 62, 48, 7, 83, 7, 83, 7, 83]),
        (61, 2, 0.0, 1.0, &[62, 10, 84, 87, 43, 37, 10, 35, 10, 35, 86, 35]),
        (48, 4, -1.0, 1.0, &[48]),
        (31, 4, 1.0, 1.4, &[61, 14, 7, 83, 31]),
        (1, 1, 1.0, 1.5, &[48, 69, 27, 10, 62, 14, 87, 67, 61, 30, 51, 83]),
    ];
    for (end, beams, length_penalty, repetition_penalty, expected) in cases {
        let mut open = OpenOptions::default();
        open.overrides = vec![("end_tokens".into(), end.to_string())];
        let model =
            Checkpoint::open(fixture("t5-hf-v10-bin").join("model"), &open).unwrap().load(&LoadOptions::default());
        let options = options(12, |o| {
            (o.beams, o.length_penalty, o.repetition_penalty) = (beams, length_penalty, repetition_penalty)
        });
        assert_eq!(model.unwrap().generate(&PROMPT, &options).unwrap().tokens, expected, "end {end}, {beams} beams");
    }
}

#[test]
fn a_batch_answers_in_order_as_each_prompt_would_alone() {
    let prompts: Vec<Vec<u32>> =
        (0..11).map(|row| (0..1 + row * 7 % 19).map(|i| 3 + (5 * i + row) % 40).collect()).collect();
    for name in ["t5-hf-v10-bin", "phi-gguf-fused", "llama-phi3-longrope", "llama-mistral-window", "rwkv6-pth"] {
        let model = model(name, &[("end_tokens", "7,10,21")]);
        for temperature in [0.0, 0.9] {
            let seeded = |seed| options(15, |o| (o.temperature, o.seed) = (Some(temperature), Some(seed)));
            let mut together = Vec::new();
            let keep = |answer| {
                together.push(answer);
                Continue(())
            };
            model.generate_all(&prompts, &seeded(0), 4.try_into().unwrap(), keep).unwrap();
            let alone = prompts.iter().zip(0..).map(|(prompt, seed)| model.generate(prompt, &seeded(seed)).unwrap());
            assert_eq!(together, alone.collect::<Vec<_>>(), "{name}");
        }
    }
}

#[test]
fn a_recurrent_model_forks_for_beams_and_reads_a_prompt_in_passes() {
    let (model, prompt) = (model("rwkv6-pth", &[]), Vec::from_iter((0..500).map(|i| 1 + i * i % 90)));
    // With as many beams as ids, two tokens are searched exhaustively.
    let searched = model.generate(&prompt[..5], &options(2, |o| (o.beams, o.ignore_eos) = (97, true))).unwrap();
    let all: Vec<_> =
        (0..97 * 97).map(|i| Continuation { prompt: prompt[..5].to_vec(), target: vec![i / 97, i % 97] }).collect();
    let scores: Vec<_> = all.chunks(97).flat_map(|batch| model.score(batch).unwrap()).collect();
    let best = scores.iter().zip(&all).max_by(|a, b| a.0.log_likelihood.total_cmp(&b.0.log_likelihood));
    assert_eq!(searched.tokens, best.unwrap().1.target);

    let endless = |tokens| options(tokens, |o| o.ignore_eos = true);
    let stepped = model.generate(&prompt, &endless(60)).unwrap().tokens;
    assert_eq!(model.generate(&[&prompt[..], &stepped[..50]].concat(), &endless(10)).unwrap().tokens, stepped[50..]);
}

#[test]
fn sampling_draws_from_the_filtered_distribution() {
    const DRAWS: usize = 2000;
    let model = model("t5-hf-v10-bin", &[]);
    let each: Vec<_> = (0..90).map(|id| Continuation { prompt: PROMPT.to_vec(), target: vec![id] }).collect();
    let mut ranked: Vec<_> =
        model.score(&each).unwrap().iter().map(|s| (s.log_likelihood / 0.5).exp()).zip(0..).collect();
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
    let mass = |count: usize| ranked[..count].iter().map(|entry| entry.0).sum::<f64>();
    let filters = [
        (None, None, None, 90),
        (Some(3), None, None, 3),
        (None, Some(0.6), None, (1..).find(|&count| mass(count) >= 0.6 * mass(90)).unwrap()),
        (None, None, Some(0.2), ranked.iter().filter(|entry| entry.0 >= 0.2 * ranked[0].0).count()),
    ];
    for (top_k, top_p, min_p, kept) in filters {
        let options = options(1, |o| {
            (o.temperature, o.top_k, o.top_p, o.min_p, o.seed) = (Some(0.5), top_k, top_p, min_p, Some(1))
        });
        let mut counts = [0.0; 90];
        let count = |answer: relume::Completion| {
            counts[answer.tokens[0] as usize] += 1.0 / DRAWS as f64;
            Continue(())
        };
        model.generate_all(&vec![PROMPT.to_vec(); DRAWS], &options, 32.try_into().unwrap(), count).unwrap();
        for (rank, &(weight, id)) in ranked.iter().enumerate() {
            let (expected, limit) = if rank < kept { (weight / mass(kept), 0.04) } else { (0.0, 0.0) };
            assert!((counts[id] - expected).abs() <= limit, "{options:?}: {id} has {}, not {expected}", counts[id]);
        }
    }
}

#[test]
fn a_stop_string_is_never_streamed_even_across_tokens() {
    let model = model("t5-hf-v10-bin", &[]);
    assert_eq!(model.generate(&PROMPT, &options(6, |_| {})).unwrap().text.unwrap(), "säbine lsä");
    let (mut streamed, mut ids) = (String::new(), Vec::new());
    let show = |delta: relume::Delta| {
        streamed.push_str(delta.text);
        ids.extend_from_slice(delta.tokens);
        Continue(())
    };
    let answer = model.stream(&PROMPT, &options(20, |o| o.stop = vec!["sänky".into(), "ne l".into()]), show).unwrap();
    assert_eq!((answer.text.as_deref(), &*streamed, answer.finish_reason), (Some("säbi"), "säbi", FinishReason::Stop));
    assert_eq!(ids, answer.tokens);
}

#[test]
fn a_stop_string_may_spell_a_special_token() {
    let model = model("phi-gguf-fused", &[]);
    let name = String::from_utf8(model.token_bytes(0).unwrap()).unwrap();
    let word = String::from_utf8(model.token_bytes(48).unwrap()).unwrap();
    assert_eq!(model.decode(&[0]).unwrap(), "");
    // The bias and the penalty make the answer 48, 0, 48, 0, and so on.
    let answer = |stop: String| {
        let mut options = options(6, |o| (o.ignore_eos, o.stop, o.frequency_penalty) = (true, vec![stop], 200.0));
        options.logit_bias = vec![(48, 9100.0), (0, 9000.0)];
        let mut streamed = String::new();
        let show = |delta: relume::Delta| {
            streamed.push_str(delta.text);
            Continue(())
        };
        let answer = model.stream(&[5], &options, show).unwrap();
        assert_eq!(answer.text.as_ref(), Some(&streamed));
        (answer.tokens.len(), streamed)
    };
    assert_eq!(answer(name.clone()), (2, word.clone()));
    assert_eq!(answer(format!("{name}{word}")), (3, word.clone()));
    assert_eq!(answer(format!("{word}{name}{word}{name}")), (4, String::new()));
    assert_eq!(answer(format!("{name}?")), (6, word.repeat(3)));
    assert_eq!(answer(name[..2].into()), (6, word.repeat(3)));
}

#[test]
fn an_answer_ends_with_the_context_or_the_callers_word() {
    let (model, endless) = (model("phi-gguf-fused", &[("context", "10")]), options(99, |o| o.ignore_eos = true));
    let full = model.generate(&[4, 5, 6, 7], &endless).unwrap();
    assert_eq!((full.tokens.len(), full.finish_reason), (7, FinishReason::Length));
    let broken_off = model.stream(&[4, 5, 6, 7], &endless, |_| Break(())).unwrap();
    assert_eq!((&broken_off.tokens[..], broken_off.finish_reason), (&full.tokens[..1], FinishReason::Interrupted));
    assert_eq!(model.generate(&[4; 11], &endless).unwrap_err().kind(), ErrorKind::ContextFull);
}

#[test]
fn a_long_answer_outgrows_its_cache_and_is_the_same_as_a_prompt() {
    let model = model("llama-3-tied", &[("context", "4000")]);
    let answer = model.generate(&[4], &options(2200, |o| (o.ignore_eos, o.repetition_penalty) = (true, 1.3))).unwrap();
    let prompt = [&[4], &answer.tokens[..2190]].concat();
    let resumed =
        model.generate(&prompt, &options(10, |o| (o.ignore_eos, o.repetition_penalty) = (true, 1.3))).unwrap();
    assert_eq!(resumed.tokens, answer.tokens[2190..]);
}
