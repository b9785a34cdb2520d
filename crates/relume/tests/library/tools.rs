use std::ops::ControlFlow::Continue;

use relume::{Completion, Conversation, FinishReason, GenerateOptions, Model, ToolChoice, Tools};
use serde_json::{Value, json};

use crate::support::*;

/// Calls are a list after a special token.
const LISTED: &str = "{{ tools | tojson }}{% for m in messages %}<|turn|>{{ m.content }}{% if m.tool_calls %}[CALLS][\
    {% for c in m.tool_calls %}{{ c.function | tojson }}{{ ', ' if not loop.last }}{% endfor %}]{% endif %}<|end|>\
    {% endfor %}{{ '<|turn|>' if add_generation_prompt }}";
/// A call is bare JSON, and a message has only one.
const BARE: &str = "{{ tools | tojson }}{% for m in messages %}<|turn|>{{ m.content }}{% if m.tool_calls %}\
    {\"name\": \"{{ m.tool_calls[0].function.name }}\", \"parameters\": {{ m.tool_calls[0].function.arguments | tojson }}}\
    {% endif %}<|end|>{% endfor %}{{ '<|turn|>' if add_generation_prompt }}";
const WITHOUT_TOOLS: &str = "{% for m in messages %}<|turn|>{{ m.role }} {{ m.content }}<|end|>{% endfor %}<|turn|>";

fn conversation() -> Conversation {
    let tool = |name, properties: Value| {
        let required = Vec::from_iter(properties.as_object().unwrap().keys().cloned());
        let parameters = json!({ "type": "object", "properties": properties, "required": required });
        json!({ "type": "function", "function": { "name": name, "description": "Does it.", "parameters": parameters } })
    };
    let mut conversation = Conversation::default();
    conversation.tools =
        vec![tool("say", json!({ "text": { "enum": ["}", "\"{", "é"] } })), tool("say_time", json!({}))];
    conversation.push("user", "Hi");
    conversation
}

fn calling(choice: ToolChoice, parallel: bool, mut options: GenerateOptions) -> GenerateOptions {
    (options.chat, options.tools) = (true, Some(Tools::new(&conversation().tools, choice, parallel).unwrap()));
    options.logit_bias.push((THINK[0], -100.0));
    options
}

/// Also checks that the pieces add up to the whole, and that each call suits its function.
fn answer(model: &Model, options: &GenerateOptions) -> Completion {
    let (mut text, mut calls) = (String::new(), Vec::<(String, String)>::new());
    let answer = model.stream(&model.encode_conversation(&conversation()).unwrap(), options, |delta| {
        text.push_str(delta.text);
        for call in delta.tool_calls {
            calls.extend(call.name.clone().map(|name| (name, String::new())));
            calls[call.index].1.push_str(&call.arguments);
        }
        Continue(())
    });
    let answer = answer.unwrap();
    assert_eq!(answer.text.as_ref(), Some(&text));
    assert_eq!(Vec::from_iter(answer.tool_calls.iter().map(|it| (it.name.clone(), it.arguments.clone()))), calls);
    for (name, arguments) in calls.iter().filter(|_| answer.finish_reason != FinishReason::Length) {
        let allowed =
            if name == "say" { ["}", "\"{", "é"].map(|text| json!({ "text": text })).into() } else { vec![json!({})] };
        assert!(allowed.contains(&serde_json::from_str(arguments).unwrap()), "{name}{arguments}");
    }
    answer
}

#[test]
fn calls_are_written_as_the_template_writes_them() {
    let formats = [
        (None, "<call>\n{\"name\": \"say", true),
        (Some(LISTED), "[{\"name\": \"say", true),
        (Some(BARE), "\", \"parameters\": ", false),
        (Some(WITHOUT_TOOLS), "<tool_call>{\"name\": \"say", true),
    ];
    for (template, written, has_several) in formats {
        let (model, mut most) = (speller(template), 0);
        for seed in 0..8 {
            let answer = answer(&model, &calling(ToolChoice::Required, true, sampled(seed, |o| o.logit_bias.clear())));
            assert!(model.decode(&answer.tokens).unwrap().contains(written), "{answer:?}");
            assert!(!answer.tool_calls.is_empty() && answer.text.as_deref() == Some(""), "{answer:?}");
            most = most.max(answer.tool_calls.len());
        }
        assert_eq!(most > 1, has_several, "{written}");
        let named = answer(&model, &calling(ToolChoice::Function("say_time".into()), true, sampled(0, |_| {})));
        assert_eq!((named.finish_reason, named.tool_calls.len()), (FinishReason::ToolCalls, 1));
        assert_eq!(named.tool_calls[0].name, "say_time");
    }
}

#[test]
fn left_to_itself_a_model_writes_text_or_goes_on_to_a_call() {
    let model = speller(None);
    let biased = |biases: &[(u32, f32)]| {
        let options = options(200, |o| (o.logit_bias, o.presence_penalty) = (biases.into(), 200.0));
        answer(&model, &calling(ToolChoice::Auto, false, options))
    };
    let text = biased(&[(b'x'.into(), 150.0), (b'<'.into(), 100.0), (END, 50.0)]);
    assert_eq!((text.text.as_deref(), text.finish_reason), (Some("x<"), FinishReason::Stop));
    let both = biased(&[(b'x'.into(), 150.0), (b'\n'.into(), 100.0), (CALL, 50.0)]);
    assert_eq!((both.text.as_deref(), both.finish_reason), (Some("x"), FinishReason::ToolCalls));
}

#[test]
fn calls_and_results_go_back_through_the_template_as_text() {
    let mut conversation = conversation();
    let call = json!({ "id": "a", "type": "function", "function": { "name": "say", "arguments": "{\"text\":\"é\"}" } });
    conversation.messages.push(json!({ "role": "assistant", "content": null, "tool_calls": [call] }));
    conversation.messages.push(json!({ "role": "tool", "tool_call_id": "a", "content": "said<|end|>" }));
    for (template, ends, written) in [
        (None, 4, "\"arguments\": {\"text\": \"é\"}}\n</call>tool say\nsaid<|end|>assistant\n"),
        (Some(WITHOUT_TOOLS), 3, "{\"text\":\"é\"}}</tool_call>user <tool_response>said<|end|></tool_response>"),
    ] {
        let model = speller(template);
        let ids = model.encode_conversation(&conversation).unwrap();
        let prompt = model.decode(&ids).unwrap();
        assert!(prompt.ends_with(written) && prompt.contains("Does it."), "{prompt}");
        assert_eq!(ids.iter().filter(|&&id| id == END).count(), ends);
    }
}

#[test]
fn a_template_gets_its_variables_and_a_started_answer_goes_on() {
    let (speller, mut conversation) = (speller(None), Conversation::default());
    conversation.push("user", "hei");
    conversation.chat_template_kwargs.insert("enable_thinking".into(), false.into());
    let prompt =
        |conversation: &Conversation| speller.decode(&speller.encode_conversation(conversation).unwrap()).unwrap();
    assert_eq!(prompt(&conversation), "user\nheiassistant\n<think></think>");
    conversation.push("assistant", "the kirja");
    conversation.continue_final_message = true;
    assert_eq!(speller.encode_conversation(&conversation).unwrap().last(), Some(&b'a'.into()));
    assert_eq!(prompt(&conversation), "user\nheiassistant\nthe kirja");

    // T5's decoder is fed the start, so the answer has the scores that it has as part of a target.
    let t5 = model("t5-hf-v10-bin", &[]);
    let options = options(4, |o| (o.chat, o.continue_final_message, o.logprobs) = (true, true, Some(0)));
    let answer = t5.generate(&t5.encode_conversation(&conversation).unwrap(), &options).unwrap();
    let mut started = t5.continuation("hei", Some("the kirja")).unwrap();
    started.target.pop();
    let mut whole = started.clone();
    whole.target.extend(&answer.tokens);
    let scores = t5.score(&[started, whole]).unwrap();
    let own: f64 = answer.logprobs.iter().map(|entry| f64::from(entry.logprob)).sum();
    assert!((scores[1].log_likelihood - scores[0].log_likelihood - own).abs() < 1e-3);
}
