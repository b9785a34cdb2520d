//! Text that is too long for a model, or that its vocabulary cannot spell.

use relume_diagnostic::Kind;

use crate::support::*;

#[test]
fn a_text_far_beyond_the_context_is_refused_and_one_that_fits_is_not() {
    let (tokenizer, text) = (json_folder(&byte_level_json()).causal().unwrap(), " hi".repeat(30_000));
    assert!(tokenizer.refuse_oversized(&text, 30_000).is_ok());
    for context in [10, 29_000] {
        assert_eq!(tokenizer.refuse_oversized(&text, context).unwrap_err().kind(), Kind::ContextFull);
    }
}

#[test]
fn the_characters_without_a_piece_are_found() {
    let tokenizer = json_folder(&t5_json()).t5(None).unwrap();
    let lost = |text| String::from_iter(tokenizer.unspellable(text, &tokenizer.encode(text).unwrap()));
    assert_eq!(lost("a {你} A\t你"), "{}你");
    assert_eq!(lost("a <unk> <extra_id_0>"), "");
}
