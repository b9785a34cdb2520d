use relume::{Continuation, Pooling};

use crate::support::*;

#[test]
fn scores_and_embeddings_are_those_of_transformers() {
    let model = model("t5-hf-v10-bin", &[]);
    let other = Continuation { prompt: vec![9, 1], target: vec![4; 200] };
    let scores = model.score(&[other, Continuation { prompt: PROMPT.to_vec(), target: vec![5, 17, 33, 1] }]).unwrap();
    assert!((scores[1].log_likelihood + 25.3199).abs() < 1e-3 && scores[1].tokens == 4, "{scores:?}");
    let embeddings = model.embed(&[&[9, 1], &PROMPT], Pooling::Mean).unwrap();
    assert!(embeddings[1].iter().zip([0.0370, 0.7866, -0.1148]).all(|(got, expected)| (got - expected).abs() < 2e-4));
}

#[test]
fn the_score_of_a_text_is_that_of_its_parts() {
    let model = model("phi-gguf-fused", &[]);
    let texts = [("the kirja on", None), ("the kirja", None), ("the kirja", Some(" on"))];
    let scores = model.score(&texts.map(|(text, target)| model.continuation(text, target).unwrap())).unwrap();
    assert_eq!(scores[0].tokens, scores[1].tokens + scores[2].tokens);
    assert!((scores[0].log_likelihood - scores[1].log_likelihood - scores[2].log_likelihood).abs() < 1e-9);
}

#[test]
fn a_target_that_would_merge_with_the_whole_prompt_is_scored_whole() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("vocab.txt"), "1 'a' 1\n2 'b' 1\n3 'ab' 2\n").unwrap();
    let model = model_with("phi-gguf-fused", &[], folder.path());
    assert_eq!(model.continuation("a", Some("bb")).unwrap(), Continuation { prompt: vec![1], target: vec![2, 2] });
    assert_eq!(model.continuation("ba", Some("b")).unwrap(), Continuation { prompt: vec![2], target: vec![3] });
}

#[test]
fn an_encoder_embeds_and_says_that_it_cannot_generate() {
    let model = model("t5-encoder", &[]);
    assert_eq!(model.embed(&[&[5, 1]], Pooling::Last).unwrap()[0].len(), 32);
    assert!(model.generate(&[5, 1], &options(1, |_| {})).unwrap_err().to_string().contains("no decoder"));
}
