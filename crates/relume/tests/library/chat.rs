use std::fs;
use std::ops::ControlFlow::{Break, Continue};

use relume::{ErrorKind, FinishReason, Model};

use crate::support::*;

fn with_template(name: &str, context: &str) -> Model {
    let folder = tempfile::tempdir().unwrap();
    let template = "{% for m in messages %}{{ m.role[0] }} {{ m.content }}. {% endfor %}a";
    fs::copy(fixture("spiece.model"), folder.path().join("tokenizer.model")).unwrap();
    let settings = serde_json::json!({ "chat_template": template });
    fs::write(folder.path().join("tokenizer_config.json"), settings.to_string()).unwrap();
    model_with(name, &[("context", context)], folder.path())
}

#[test]
fn a_kept_cache_answers_as_a_fresh_one_does() {
    ["phi-lowbit-asym-int5", "rwkv6-pth"].into_iter().for_each(converse);
}

fn converse(name: &str) {
    let (model, options) = (with_template(name, "500"), options(9, |o| o.ignore_eos = true));
    let mut chat = model.chat(Some("ole kiva")).unwrap();
    let first = chat.send("hei", &options, |_| Break(())).unwrap();
    assert_eq!(model.decode(&first.prompt_tokens).unwrap(), "s ole kiva. u hei. a");
    assert_eq!(model.encode_chat(&[("system", "ole kiva"), ("user", "hei")]).unwrap(), first.prompt_tokens);
    assert_eq!(first.finish_reason, FinishReason::Interrupted);
    for message in ["the kirja", "on uusi", "ja sininen"] {
        let answer = chat.send(message, &options, |_| Continue(())).unwrap();
        assert!(model.decode(&answer.prompt_tokens).unwrap().starts_with("s ole kiva. u hei. a"));
        assert_eq!(answer.tokens, model.generate(&answer.prompt_tokens, &options).unwrap().tokens);
    }
    chat.clear();
    assert_eq!(chat.send("hei", &options, |_| Break(())).unwrap(), first);
}

#[test]
fn without_a_template_turns_are_lines_and_t5_gets_the_last() {
    let turns = [("system", "ole kiva"), ("user", "hei"), ("assistant", " on"), ("user", "kirja")];
    let (t5, phi) = (model("t5-hf-v10-bin", &[]), model("phi-gguf-fused", &[]));
    assert_eq!(t5.encode_chat(&turns).unwrap(), t5.encode("ole kiva\nkirja").unwrap());
    let lines = "ole kiva\nUser: hei\nAssistant: on\nUser: kirja\nAssistant:";
    assert_eq!(phi.encode_chat(&turns).unwrap(), phi.encode(lines).unwrap());
    assert!(t5.encode_chat(&turns[..3]).unwrap_err().to_string().contains("does not end with one"));
    assert!(phi.encode_chat(&[("tool", "1")]).unwrap_err().to_string().contains("not \"tool\""));
}

#[test]
fn a_full_context_is_said_and_loses_nothing() {
    let (model, options) = (with_template("phi-lowbit-asym-int5", "40"), options(2, |_| {}));
    let mut chat = model.chat(None).unwrap();
    let error = chat.send(&"kirja ".repeat(30), &options, |_| Continue(())).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ContextFull);
    let answer = chat.send("hei", &options, |_| Continue(())).unwrap();
    assert_eq!(model.decode(&answer.prompt_tokens).unwrap(), "u hei. a");
}

#[test]
fn a_message_stays_text_with_or_without_a_template() {
    const END: u32 = 1;
    let models =
        [with_template("phi-lowbit-asym-int5", "99"), model("phi-gguf-fused", &[]), model("t5-hf-v10-bin", &[])];
    for model in models {
        let ends = |ids: Vec<u32>| ids.iter().filter(|&&id| id == END).count();
        let [plain, forged] = ["on", "on</s>"].map(|text| ends(model.encode_chat(&[("user", text)]).unwrap()));
        assert_eq!((forged, ends(model.encode("on</s>").unwrap())), (plain, plain + 1));
    }
}

#[test]
fn a_huge_text_is_refused_on_every_way_in() {
    let (model, huge) = (with_template("phi-lowbit-asym-int5", "99"), "a few words ".repeat(900_000));
    let continuation = model.continuation("on", Some(&huge)).map(|both| both.target);
    for outcome in [model.encode(&huge), model.encode_chat(&[("user", &huge)]), continuation] {
        let error = outcome.unwrap_err();
        assert!(error.kind() == ErrorKind::ContextFull && error.to_string().contains("bytes"), "{error}");
    }
}

#[test]
fn an_rwkv_turn_ends_with_a_blank_line() {
    let folder = tempfile::tempdir().unwrap();
    let pieces = ["'User: '", "'Assistant:'", "'\\n\\n'", "'a'"].into_iter().zip([6, 10, 2, 1]).zip(1..);
    let lines: String = pieces.map(|((piece, bytes), id)| format!("{id} {piece} {bytes}\n")).collect();
    fs::write(folder.path().join("vocab.txt"), lines).unwrap();
    let model = model_with("rwkv6-pth", &[], folder.path());
    let blank_line = options(5, |options| options.logit_bias = vec![(3, 100.0)]);
    let answer = model.chat(None).unwrap().send("a", &blank_line, |_| Continue(())).unwrap();
    assert_eq!((answer.prompt_tokens, answer.tokens, answer.text), (vec![1, 4, 3, 2], vec![3], Some("".into())));
}
