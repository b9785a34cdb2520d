use relume_text::ReasoningSplitter;

#[test]
fn reasoning_is_kept_apart_however_the_text_is_cut() {
    let cases = [
        ("", "<think>\nIs 1 < 2?\n\nYes.\n</think>\n\nIt is. ", Some("Is 1 < 2?\n\nYes."), "It is. "),
        ("", " <think>\n\n</think>\n\né", Some(""), "é"),
        ("", "<think>cut at </thi", Some("cut at </thi"), ""),
        ("", " <thin ice", None, " <thin ice"),
        ("", "<thi", None, "<thi"),
        ("", "Write <think> and </think>.", None, "Write <think> and </think>."),
        ("assistant\n<think>\n", "So.</think>A </think>", Some("So."), "A </think>"),
        ("<think>\n\n</think>\n\n", "A", None, "A"),
    ];
    for (prompt, reply, reasoning, answer) in cases {
        let characters: Vec<_> = reply.chars().collect();
        for size in 1..=characters.len() {
            let (mut splitter, mut streamed) = (ReasoningSplitter::new(prompt), (String::new(), String::new()));
            for (index, piece) in characters.chunks(size).enumerate() {
                let new = splitter.push(&String::from_iter(piece), (index + 1) * size >= characters.len());
                streamed = (streamed.0 + new.0, streamed.1 + new.1);
            }
            assert_eq!((&*streamed.0, &*streamed.1), (reasoning.unwrap_or_default(), answer), "{reply:?} by {size}");
            assert_eq!(splitter.finish(), (reasoning.map(String::from), answer.into()));
        }
    }
}
