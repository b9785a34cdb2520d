use relume::{Checkpoint, GenerateOptions, LoadOptions, Model, OpenOptions, SchedulerOptions, Workload};

use crate::support::*;

fn with_draft(model: &Model, name: &str, tokenizer: Option<std::path::PathBuf>) -> relume::Result<Model> {
    let mut open = OpenOptions::default();
    open.tokenizer = tokenizer.map(|path| path.display().to_string());
    model.with_draft(&Checkpoint::open(fixture(name).join("model"), &open)?, &LoadOptions::default())
}

/// Checks that guessing changes no bit of the answers to two prompts at once.
fn compare(plain: &Model, guessing: &Model, options: &GenerateOptions) -> Workload {
    let mut scheduler = guessing.scheduler(&SchedulerOptions::default()).unwrap();
    let prompts = [made_up(1, 4).repeat(2), made_up(2, 3)];
    let tickets = prompts.each_ref().map(|prompt| scheduler.submit(prompt, options).unwrap());
    let ended = drain(&mut scheduler);
    for (ticket, prompt) in tickets.iter().zip(&prompts) {
        assert_eq!(ended[ticket].0.as_ref().unwrap(), &plain.generate(prompt, options).unwrap(), "{options:?}");
    }
    scheduler.workload()
}

/// Greedy; greedy with the bits of its logits shown; and sampled, from so few tokens that they repeat.
fn manners() -> [GenerateOptions; 3] {
    let few = vec![(5, 40.0), (6, 40.0)];
    [
        options(50, |o| o.ignore_eos = true),
        options(50, |o| (o.ignore_eos, o.logprobs) = (true, Some(2))),
        options(50, |o| (o.temperature, o.seed, o.logit_bias, o.logprobs) = (Some(3.0), Some(1), few, Some(0))),
    ]
}

#[test]
fn lookup_changes_no_answer() {
    for name in FAMILIES {
        let model = model(name, &[]);
        let [.., sampled] = manners().map(|options| compare(&model, &model.with_lookup(), &options));
        assert!((1..sampled.guessed_tokens).contains(&sampled.confirmed_tokens), "{name}: {sampled:?}");
    }
}

#[test]
fn a_model_that_drafts_for_itself_is_right_and_changes_no_answer() {
    for name in FAMILIES {
        let model = model(name, &[]);
        let guessing = with_draft(&model, name, Some(fixture("spiece.model"))).unwrap();
        let [greedy, ..] = manners().map(|options| compare(&model, &guessing, &options));
        assert!(greedy.confirmed_tokens >= 60, "{name}: {greedy:?}");
    }
}

#[test]
fn a_draft_that_is_wrong_is_asked_less_and_less() {
    let pairs = [("t5-hf-v10-bin", "t5-flax-v11"), ("phi-gguf-fused", "rwkv6-pth"), ("rwkv6-pth", "llama-3-tied")];
    for (name, draft) in pairs {
        let model = model(name, &[]);
        let guessing = with_draft(&model, draft, Some(fixture("spiece.model"))).unwrap();
        let [greedy, ..] = manners().map(|options| compare(&model, &guessing, &options));
        assert!((1..30).contains(&greedy.guessed_tokens), "{name}: {greedy:?}");
    }
}

#[test]
fn a_draft_of_another_vocabulary_or_kind_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let vocabulary = |name: &str, text: &str| {
        std::fs::write(folder.path().join(name), text).unwrap();
        folder.path().join(name)
    };
    let model = model_with("rwkv6-pth", &[], &vocabulary("ours.txt", "1 'a' 1\n2 'b' 1\n"));
    for (draft, tokenizer, cause) in [
        ("rwkv6-pth", Some(vocabulary("other.txt", "1 'a' 1\n2 'c' 1\n")), "has \"c\" and not \"b\" for the id 2"),
        ("rwkv6-pth", Some(fixture("spiece.model")), "has 91 ids and not 3"),
        ("llama-gguf-q8-0", None, " ids and not "),
        ("t5-flax-v11", None, "both an encoder and a decoder"),
    ] {
        let error = with_draft(&model, draft, tokenizer).err().unwrap().to_string();
        assert!(error.contains(draft) && error.contains(cause), "{error}");
    }
}
