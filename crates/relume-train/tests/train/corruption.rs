use std::collections::HashSet;

use relume_train::SpanCorruption;

fn corruption(input_length: usize) -> SpanCorruption {
    SpanCorruption::new(input_length, (0..100).map(|number| 9999 - number).collect(), 1)
}

#[test]
fn lengths_are_those_of_t5() {
    for (input, piece, target) in [(512, 568, 114), (128, 141, 29), (1024, 1137, 229)] {
        assert_eq!((corruption(input).piece(), corruption(input).lengths()), (piece, [input, target]));
    }
}

#[test]
fn the_target_fills_the_gaps_of_the_input() {
    let (corruption, mut seen) = (corruption(128), HashSet::new());
    for (seed, length) in (0..).zip((2..=141).chain([141; 50])) {
        let text: Vec<u32> = (10..).take(length).collect();
        let example = corruption.apply(&text, seed);
        let (Some((1, inputs)), Some((1, targets))) = (example.inputs.split_last(), example.targets.split_last())
        else {
            panic!("both end in the end token")
        };
        let is_sentinel = |id: &u32| *id > 9000;
        for side in [inputs, targets] {
            assert!(side.iter().copied().filter(is_sentinel).zip(0..).all(|(id, number)| id == 9999 - number));
        }
        let spans = inputs.split(is_sentinel).zip(targets.split(is_sentinel).skip(1));
        assert!(spans.clone().all(|(kept, hidden)| !kept.is_empty() && !hidden.is_empty()));
        assert_eq!(spans.flat_map(|(kept, hidden)| [kept, hidden].concat()).collect::<Vec<_>>(), text);
        assert!(seen.insert((example.inputs, example.targets)));
    }
}
