//! For each protocol, requests with one fault, and what each is told.

use rmpv::Value as Packed;
use serde_json::{Value, json};
use tungstenite::Message;

use crate::support::*;

/// Bodies that are no request on any route.
fn unreadable() -> Vec<(Vec<u8>, &'static str)> {
    let cases: [(&[u8], _); 7] = [
        (b"", "cannot be read as JSON: EOF"),
        (b"{\"prompt\": \"a\"", "cannot be read as JSON: EOF"),
        (b"{} {}", "trailing characters"),
        (b"{\"prompt\": \"\xff\"}", "invalid unicode"),
        (b"{\"seed\": NaN}", "expected value at line 1 column 10"),
        (b"{\"seed\": 1, \"seed\": 2}", "the key seed comes twice"),
        (b"[1]", "an object of named fields"),
    ];
    let large =
        [("[".repeat(9999), "nested more than 32 deep"), (format!("[{}0]", "{},".repeat(60_000)), "too many values")];
    cases
        .map(|(body, said)| (body.to_vec(), said))
        .into_iter()
        .chain(large.map(|(body, said)| (body.into(), said)))
        .collect()
}

#[test]
fn openai() {
    let server = language("t5-hf-v10-bin", |_| {});
    let part = |part: Value| json!({ "messages": [{ "role": "user", "content": [part] }] });
    let tool = |name| json!({ "type": "function", "function": { "name": name } });
    let completions = vec![
        (json!({ "prompt": null }), "prompt is missing"),
        (json!({ "prompt": 5 }), "prompt cannot be read: it must be a string, a list of token ids, or a list"),
        (json!({ "prompt": [1, "a"] }), "prompt cannot be read"),
        (json!({ "prompt": [-1] }), "prompt cannot be read"),
        (json!({ "prompt": "" }), "the prompt is empty"),
        (json!({ "prompt": [] }), "the prompt is empty"),
        (json!({ "prompt": [[5], [9999]] }), "entry 1: the prompt has the id 9999, which is outside"),
        (json!({ "prompt": vec![5; 5000] }), "5000 tokens, and the model's context is 4096"),
        (json!({ "prompt": "a".repeat(300_000) }), "300000 bytes, too many for the model's context of 4096"),
        (json!({ "prompt": vec!["a"; 257] }), "prompt has 257 entries, and may have 256"),
        (json!({ "prompt": ["a", "b"], "n": 129 }), "n must be a whole number from 1 to 128"),
        (json!({ "prompt": vec![5; 5000], "n": 256 }), "1280000 tokens in all, and may have 1048576"),
        (json!({ "logit_bias": Value::from_iter((0..4097).map(|id| (id.to_string(), 1))) }), "may have 4096 entries"),
        (json!({ "n": 64, "max_tokens": 512, "logprobs": 20 }), "logprobs could come to 688128 numbers"),
        (json!({ "n": 0 }), "n must be a whole number from 1 to 256"),
        (json!({ "max_tokens": 0 }), "max_tokens must be a whole number, 1 or more"),
        (json!({ "max_tokens": 1.5 }), "max_tokens cannot be read: it must be a whole number"),
        (json!({ "temperature": -1 }), "temperature must be 0 or more"),
        (json!({ "temperature": "hot" }), "temperature cannot be read: invalid type: string"),
        (json!({ "temperature": 1e300 }), "temperature must be"),
        (json!({ "top_p": 2 }), "top_p must be above 0, and at most 1"),
        (json!({ "top_k": -2 }), "top_k must be a whole number, 1 or more"),
        (json!({ "min_p": 2 }), "min_p must be from 0 to 1"),
        (json!({ "repetition_penalty": 0 }), "repetition_penalty must be above 0"),
        (json!({ "seed": 1e30 }), "seed must be a whole number of 64 bits"),
        (json!({ "stop": [""] }), "stop must not be empty"),
        (json!({ "stop": vec!["a"; 65] }), "a list of up to 64"),
        (json!({ "stop": "a".repeat(1025) }), "a string of up to 1024 bytes"),
        (json!({ "logit_bias": { "a": 1 } }), "token ids with numbers from -100 to 100"),
        (json!({ "logit_bias": { "1": 101 } }), "numbers from -100 to 100"),
        (json!({ "logit_bias": { "9999": 1 } }), "logit_bias has the id 9999"),
        (json!({ "logprobs": 21 }), "logprobs must be a whole number from 0 to 20"),
        (json!({ "logprobs": 1, "echo": true }), "an encoder gives its prompt no probability"),
        (json!({ "stream": "yes" }), "stream cannot be read: invalid type: string \"yes\", expected a boolean"),
        (json!({ "stream": true, "prompt": [9999] }), "the id 9999"),
        (
            json!({ "stream_options": 1 }),
            "stream_options cannot be read: invalid type: integer `1`, expected an object",
        ),
        (json!({ "best_of": 3 }), "best_of is not supported"),
        (json!({ "messages": [] }), "messages is not supported"),
        (json!({ "suffix": "a" }), "suffix is not supported"),
        (json!({ "use_beam_search": true }), "use_beam_search is not supported"),
        (json!({ "\u{1b}[2J": 1 }), "\\u{1b}[2J is not supported"),
    ];
    let chats = vec![
        (json!({ "messages": [] }), "messages must be a list of at least one message"),
        (
            json!({ "messages": ["hei"] }),
            "messages[0] cannot be read: invalid type: string \"hei\", expected an object",
        ),
        (json!({ "messages": [{ "content": "a" }] }), "messages[0] cannot be read: missing field `role`"),
        (
            json!({ "messages": [{ "role": "robot", "content": "a" }] }),
            "messages[0].role cannot be read: unknown variant `robot`, expected one of `system`",
        ),
        (json!({ "messages": [{ "role": "user" }] }), "messages[0].content must be a string, or a list of text parts"),
        (json!({ "messages": [{ "role": "assistant", "tool_calls": [{}] }] }), "messages[0] has a call without a name"),
        (json!({ "messages": [{ "role": "system", "content": "a" }] }), "does not end with one"),
        (
            part(json!({ "type": "image_url" })),
            "messages[0].content[0].type is image_url, and the model reads only text",
        ),
        (part(json!({ "type": "text" })), "messages[0].content[0].text is missing"),
        (json!({ "max_completion_tokens": 0 }), "max_completion_tokens must be"),
        (json!({ "top_logprobs": 2 }), "top_logprobs needs logprobs to be true"),
        (json!({ "tools": [{}] }), "tools has an entry 0 whose form is not"),
        (json!({ "tools": [tool("a b")] }), "tools has an entry 0 whose name is not"),
        (json!({ "tools": [tool("a"), tool("a")] }), "tools has two functions named a"),
        (json!({ "tools": [tool("a")] }), "which the model's vocabulary cannot spell"),
        (json!({ "tools": [tool("a")], "tool_choice": tool("b") }), "tool_choice names the function \"b\""),
        (json!({ "tool_choice": "required" }), "tool_choice needs tools"),
        (json!({ "tool_choice": "any" }), "tool_choice must be"),
        (json!({ "response_format": { "type": "json_object" } }), "response_format needs"),
        (json!({ "response_format": { "type": "yaml" } }), "response_format cannot be read: unknown variant `yaml`"),
        (json!({ "response_format": { "type": "regex", "regex": "(" } }), "response_format cannot be enforced"),
        (json!({ "response_format": { "type": "regex", "regex": "a" }, "stop": "b" }), "stop could cut an answer"),
        (json!({ "continue_final_message": true }), "continue_final_message needs the last message to be"),
        (json!({ "chat_template_kwargs": { "messages": [] } }), "chat_template_kwargs may not set messages"),
        (json!({ "beams": 2, "n": 3 }), "n may be at most beams"),
        (json!({ "modalities": ["audio"] }), "modalities is not supported"),
        (json!({ "reasoning_effort": "high" }), "reasoning_effort is not supported"),
    ];
    let embeddings = vec![
        (json!({ "input": null }), "input is missing"),
        (json!({ "input": ["a", ""] }), "is empty"),
        (json!({ "input": [9999] }), "the id 9999"),
        (json!({ "input": vec!["a"; 2049] }), "input has 2049 entries"),
        (json!({ "encoding_format": "hex" }), "expected `float` or `base64`"),
        (json!({ "dimensions": 3 }), "dimensions must be the model's"),
        (json!({ "truncate": true }), "truncate is not supported"),
    ];
    for (route, sound, cases) in [
        ("POST /v1/completions", json!({ "prompt": "hei", "max_tokens": 1 }), completions),
        (
            "POST /v1/chat/completions",
            json!({ "messages": [{ "role": "user", "content": "hei" }], "max_tokens": 1 }),
            chats,
        ),
        ("POST /v1/embeddings", json!({ "input": "hei" }), embeddings),
    ] {
        let cases = cases.into_iter().map(|(fault, said)| (with(sound.clone(), fault).to_string().into(), said));
        for (body, said) in cases.chain(unreadable()) {
            let reply = ask(&server, route, "", body);
            let error = &reply.json()["error"];
            assert!(error["message"].as_str().is_some_and(|message| message.contains(said)), "{said}: {}", reply.body);
            let named = error["message"].as_str().unwrap().split(' ').next();
            assert!(error["param"].is_null() || error["param"].as_str() == named, "{}", reply.body);
            assert_eq!((reply.status, &error["type"]), (400, &json!("invalid_request_error")), "{said}");
        }
        assert_eq!(ask(&server, route, "", sound.to_string()).status, 200);
    }
    for (line, status) in [("GET /v1/completions", 405), ("POST /act", 404), ("GET /v1/models/other", 404)] {
        let reply = ask(&server, line, "", "");
        assert!(reply.status == status && reply.json()["error"]["message"].is_string(), "{line}");
    }
}

#[test]
fn token_ids_are_taken_only_under_the_models_own_name() {
    let server = language("t5-hf-v10-bin", |options| options.name = "owner/tiny".into());
    for (route, body, param) in [
        ("POST /v1/embeddings", json!({ "input": [[5, 1]] }), Some("input")),
        ("POST /v1/completions", json!({ "prompt": [5, 1], "max_tokens": 1 }), Some("prompt")),
        (
            "POST /v1/completions",
            json!({ "prompt": "hei", "logit_bias": { "5": 1 }, "max_tokens": 1 }),
            Some("logit_bias"),
        ),
        ("POST /v1/completions", json!({ "prompt": "hei", "max_tokens": 1 }), None),
    ] {
        let own = ["owner/tiny", "Tiny", "openai/owner/tiny", ""].map(|name| (name, None));
        for (name, param) in
            own.into_iter().chain(["text-embedding-ada-002", "iny", "other/tiny"].map(|name| (name, param)))
        {
            let reply = ask(&server, route, "", with(body.clone(), json!({ "model": name })).to_string());
            assert_eq!(reply.json()["error"]["param"].as_str(), param, "{name}: {}", reply.body);
            assert_eq!(reply.status, if param.is_some() { 400 } else { 200 }, "{name}: {}", reply.body);
        }
    }
}

#[test]
fn the_field_at_fault_is_the_param() {
    let server = language("t5-hf-v10-bin", |_| {});
    for (param, value) in [("top_p", json!(2)), ("max_tokens", json!("many")), ("n", json!(0)), ("mirostat", json!(1))]
    {
        let reply = ask(&server, "POST /v1/completions", "", json!({ "prompt": "hei", param: value }).to_string());
        assert_eq!(reply.json()["error"]["param"], param, "{}", reply.body);
    }
    let lenient = json!({ "prompt": "hei", "max_tokens": 2.0, "top_k": -1, "mirostat": null, "metadata": { "a": 1 } });
    assert_eq!(ask(&server, "POST /v1/completions", "", lenient.to_string()).status, 200);
}

#[test]
fn t5s_padding_is_not_read() {
    let server = language("t5-hf-v10-bin", |_| {});
    let data = &ask(&server, "POST /v1/embeddings", "", r#"{"input": [[5, 9, 1], [5, 9, 1, 0, 0]]}"#).json()["data"];
    assert!(data[0]["embedding"].is_array() && data[0]["embedding"] == data[1]["embedding"]);
}

#[test]
fn an_encoder_only_embeds() {
    let server = language("t5-encoder", |_| {});
    assert_eq!(ask(&server, "POST /v1/embeddings", "", r#"{"input": "hei"}"#).status, 200);
    assert!(ask(&server, "POST /v1/completions", "", r#"{"prompt": "hei"}"#).body.contains("it can only embed"));
}

fn observation() -> Value {
    json!({ "image": pixel(9), "state": vec![0.5; 14], "prompt": "hei" })
}

/// Faults of both robot protocols. `array` writes so many zero bytes as an array of a type and a shape.
fn of_observations(array: impl Fn(usize, &str, Value) -> Value) -> Vec<(Value, &'static str)> {
    let image = |bytes, dtype, shape| json!({ "image": array(bytes, dtype, shape) });
    let faults = [
        (json!({ "image": null, "rgb": pixel(9) }), "no picture, and rgb; send one of image, exterior_image_1_left"),
        (json!({ "image": "a.png" }), "image must be an array"),
        (json!({ "image": [[[1, 2, 3]], [[1, 2]]] }), "image must be an array"),
        (json!({ "image": [[[1, 2, 256]]] }), "image must be uint8"),
        (json!({ "image_primary": pixel(9) }), "image and image_primary mean the same"),
        (json!({ "observation": { "image": pixel(9) } }), "image comes twice"),
        (json!({ "image": [[[0.5, 2.0, 0.0]]] }), "image must be uint8, from 0 to 255, or floats from 0 to 1"),
        (image(12, ">f4", json!([1, 1, 3])), "image.dtype is >f4; send |u1"),
        (image(8, "|O", json!([1])), "image.dtype is |O"),
        (image(4, "|u1", json!([1, 1, 4])), "image has the shape [1, 1, 4], and must be [H, W, 3] or [3, H, W]"),
        (image(0, "|u1", json!([0, 1, 3])), "image has the shape [0, 1, 3]"),
        (image(3, "|u1", json!([9, 9, 3])), "image.shape is [9, 9, 3], which does not fit 3 bytes"),
        (image(0, "|u1", json!([1u64 << 32, 1u64 << 32, 3])), "which does not fit 0 bytes"),
        (image(3, "|u1", json!([-1, 1, 3])), "image.shape must be a list of up to 4 sizes"),
        (image(3, "|u1", json!([1, 1, 1, 1, 3])), "image.shape must be a list of up to 4 sizes"),
        (image(6, "|u1", json!([2, 1, 1, 3])), "must all have the same number of frames"),
        (image(900, "|u1", json!([300, 1, 1, 3])), "image has 300 frames"),
        (with(image(12, "|u1", json!([4, 1, 1, 3])), json!({ "state": vec![[0; 14]; 4] })), "up to 2 frames at once"),
        (json!({ "state": null }), "takes 14 numbers of proprio, and was given 0"),
        (json!({ "state": [1, 2] }), "takes 14 numbers of proprio, and was given 2"),
        (json!({ "state": [] }), "state has the shape [0]"),
        (json!({ "state": vec![1e300; 14] }), "NaN or infinity"),
        (json!({ "prompt": null }), "the policy needs a task"),
        (json!({ "prompt": 7 }), "prompt must be a string"),
        (json!({ "prompt": "a".repeat(5000) }), "prompt must be a string of up to 4096 bytes"),
        (json!({ "goal": { "primary": [pixel(9)] } }), "goal/primary must be one picture"),
        (json!({ "unnorm_key": "mars" }), "no \"mars\""),
        (json!({ "seed": "one" }), "seed must be a whole number"),
        (json!({ "timestep_pad_mask": [true, true] }), "must have a true or a false for each of the 1 frames"),
        (json!({ "timestep_pad_mask": [0.5] }), "must have a true or a false"),
        (json!({ "timestep_pad_mask": [false] }), "the newest frame is masked"),
        (json!({ "pad_mask_dict": { "image": false } }), "the newest frame is masked"),
        (
            json!({ "goal_image": pixel(9) }),
            "goal_image is a goal picture that no camera reads; send it as goal/primary",
        ),
        (json!({ "episode": 1 }), "episode must be a short name"),
        (json!({ "reset": 1 }), "reset must be true or false"),
        (json!({ "k".repeat(300): 1 }), "is too long a key"),
    ];
    faults.map(|(fault, said)| (with(observation(), fault), said)).into()
}

#[test]
fn act() {
    use base64::prelude::{BASE64_STANDARD, Engine};

    let server = robot(policy(), Default::default(), |_| {});
    let mut cases = of_observations(
        |bytes, dtype, shape| json!({ "__numpy__": BASE64_STANDARD.encode(vec![0; bytes]), "dtype": dtype, "shape": shape }),
    );
    cases.extend([
        (with(observation(), json!({ "image": { "__numpy__": "!" } })), "image.__numpy__ must be base64"),
        (with(observation(), json!({ "image": { "__numpy__": "AAAA" } })), "image.shape is missing"),
        (json!({ "encoded": "{" }), "cannot be read as JSON"),
        (json!({ "encoded": 1 }), "encoded must be a string"),
    ]);
    for (body, said) in cases.into_iter().map(|(body, said)| (body.to_string().into(), said)).chain(unreadable()) {
        let reply = ask(&server, "POST /act", "", body);
        assert!(reply.json()["detail"].as_str().is_some_and(|detail| detail.contains(said)), "{said}: {}", reply.body);
        assert_eq!(reply.status, 400, "{said}");
    }
    let misspelt = ask(&server, "POST /act", "", with(observation(), json!({ "sede": 1 })).to_string());
    assert!(misspelt.status == 200 && misspelt.head.contains("x-unused-keys: sede"));
    assert!(ask(&server, "POST /v1/completions", "", "{}").body.contains("a robot policy has POST /act"));
}

/// As openpi packs it. `{"zeros": N}` stands for so many bytes.
fn pack(value: &Value) -> Packed {
    match value {
        Value::Null => Packed::Nil,
        Value::Bool(flag) => (*flag).into(),
        Value::Number(number) => number.as_i64().map_or(number.as_f64().unwrap().into(), Packed::from),
        Value::String(text) => text.as_str().into(),
        Value::Array(items) => items.iter().map(pack).collect(),
        Value::Object(map) if map.contains_key("zeros") => vec![0u8; map["zeros"].as_u64().unwrap() as usize].into(),
        Value::Object(map) => {
            let key = |key: &str| if map.contains_key("__ndarray__") { key.as_bytes().into() } else { key.into() };
            Packed::Map(map.iter().map(|(name, value)| (key(name), pack(value))).collect())
        }
    }
}

#[test]
fn openpi() {
    let server = robot(policy(), Default::default(), |_| {});
    let packed = |value: &Value| {
        let mut bytes = Vec::new();
        rmpv::encode::write_value(&mut bytes, &pack(value)).unwrap();
        Message::binary(bytes)
    };
    let mut cases = of_observations(
        |bytes, dtype, shape| json!({ "__ndarray__": true, "data": { "zeros": bytes }, "dtype": dtype, "shape": shape }),
    );
    cases.push((
        with(observation(), json!({ "image": { "__ndarray__": true, "data": "a" } })),
        "image.data must be bytes",
    ));
    let raw: [(&[u8], _); 12] = [
        (b"", "it is cut short"),
        (b"\x81\xa1a", "it is cut short"),
        (b"\x81\xa1a\xc6\xff\xff\xff\xff", "it is cut short"),
        (b"\x81\xa1a\xdb\xff\xff\xff\xff", "it is cut short"),
        (b"\xdd\xff\xff\xff\xff", "it is cut short"),
        (b"\x80\x80", "more follows its first value"),
        (b"\xc1", "cannot be read as MessagePack"),
        (b"\x81\xa1a\xd4\x01\x00", "no extension type"),
        (b"\x81\x01\x01", "a key is not a string"),
        (b"\x82\xa1a\x01\xc4\x01a\x01", "the key a comes twice"),
        (&[0x91; 9999], "nested more than 32 deep"),
        (b"\x01", "must be an object of named fields"),
    ];
    let cases = (cases.iter().map(|(request, said)| (packed(request), *said)))
        .chain(raw.map(|(bytes, said)| (Message::binary(bytes.to_vec()), said)))
        .chain([(Message::text("{}"), "must be a binary message")]);

    // One connection outlives them all.
    let mut socket = socket(&server);
    for (message, said) in cases {
        socket.send(message).unwrap();
        let reply = socket.read().unwrap();
        assert!(reply.is_text() && reply.to_text().unwrap().contains(said), "{said}: {reply}");
    }
    socket.send(packed(&observation())).unwrap();
    assert!(socket.read().unwrap().is_binary());
}
