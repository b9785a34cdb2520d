//! The server's requests: openpi's MessagePack, `/act`'s JSON with its arrays, and OpenAI's bodies.
#![no_main]

use relume_server::fuzz::{act, openai, openpi};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    relume_fuzz::watch();
    let _ = (openpi(input), act(input), openai(input));
});
