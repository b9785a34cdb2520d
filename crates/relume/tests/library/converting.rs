//! Models of random sizes go through random formats, and come out with identical tensors.

use std::fs;
use std::ops::ControlFlow::{Break, Continue};
use std::path::{Path, PathBuf};

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};
use relume::{Checkpoint, ConvertOptions, InitOptions, OpenOptions};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::fixture;

fn open(path: &Path) -> Checkpoint {
    Checkpoint::open(path, &OpenOptions::default()).unwrap()
}

fn options(format: &str, dtype: Option<&str>, quantize: Option<&str>) -> ConvertOptions {
    let mut options = ConvertOptions::default();
    (options.format, options.dtype, options.quantize) =
        (Some(format.into()), dtype.map(Into::into), quantize.map(Into::into));
    options
}

fn fresh(folder: &TempDir, config: &Value, seed: u64, output: ConvertOptions) -> PathBuf {
    let (path, out) = (folder.path().join("config.json"), folder.path().join(format!("fresh-{:?}", output.format)));
    fs::write(&path, config.to_string()).unwrap();
    let mut options = InitOptions::default();
    (options.seed, options.output) = (seed, output);
    relume::init(&path, &out, &options, |_, _| Continue(())).unwrap();
    out
}

/// Fresh norms and biases are constant, and would hide being mixed up.
fn scramble(folder: &Path) {
    let path = folder.join("model.safetensors");
    let (tensors, mut random) = (relume_formats::read_safetensors(&path).unwrap(), oorandom::Rand32::new(7));
    let layout: Vec<_> = tensors.iter().map(|(name, t)| (name.clone(), t.dtype(), t.shape().to_vec())).collect();
    let noise = |index: usize| {
        let (_, tensor) = &tensors[index];
        let values = (0..tensor.elements()).map(|_| random.rand_float() - 0.5).collect();
        Ok(relume_tensor::Tensor::from_f32(tensor.shape().to_vec(), values).recoded(tensor.dtype()).unwrap())
    };
    relume_formats::write_safetensors(&path, true, &layout, noise).unwrap();
}

fn assert_survives(folder: &TempDir, first: &Path, route: impl IntoIterator<Item = ConvertOptions>) {
    let mut from = first.to_owned();
    for (step, options) in route.into_iter().enumerate() {
        let out = folder.path().join(format!("step-{step}"));
        open(&from).convert(&out, &options, |_, _| Continue(())).unwrap();
        let comparison = open(first).diff(&open(&out), 0.0, |_, _| Continue(())).unwrap();
        assert!(
            comparison.equal && comparison.tensors.is_empty() && comparison.shared > 0,
            "{options:?}: {comparison:?}"
        );
        from = out;
    }
}

fn assert_floats_survive(config: &Value, dtype: &str, route: &[&str]) {
    let folder = TempDir::new().unwrap();
    let first = fresh(&folder, config, 0, options("hf", Some(dtype), None));
    scramble(&first);
    assert_survives(&folder, &first, route.iter().map(|format| options(format, None, None)));
}

fn dtype() -> impl Strategy<Value = &'static str> {
    select(vec!["f32", "f16", "bf16"])
}

fn route(formats: &'static [&'static str]) -> impl Strategy<Value = Vec<&'static str>> {
    prop::collection::vec(select(formats), 3)
}

/// Widths are multiples of `unit`.
fn causal(kinds: &'static [&'static str], unit: usize) -> impl Strategy<Value = Value> {
    let sizes = (1..3usize, 1..3usize, 1..3usize, 1..4usize, 5..40usize);
    (select(kinds), sizes, any::<bool>(), any::<bool>()).prop_map(move |(kind, sizes, tied, biased)| {
        let (layers, shared_heads, sharing, hidden, vocabulary) = sizes;
        json!({
            "model_type": kind, "vocab_size": vocabulary, "hidden_size": shared_heads * sharing * unit,
            "num_hidden_layers": layers, "num_attention_heads": shared_heads * sharing,
            "num_key_value_heads": shared_heads, "intermediate_size": hidden * unit, "tie_word_embeddings": tied,
            "attention_bias": biased && kind == "llama", "rope_theta": 500_000.0,
        })
    })
}

proptest! {
    #![proptest_config(Config { cases: 16, rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..Config::default() })]

    #[test]
    fn t5_survives(
        kind in select(vec!["t5", "mt5", "umt5"]),
        (heads, size, width, hidden) in (1..4, 1..5, 1..7, 1..7),
        (encoder, decoder, tied) in (2..4, 1..3, any::<bool>()),
        projection in select(vec!["relu", "gated-gelu", "gated-silu"]),
        dtype in dtype(),
        route in route(&["t5x", "orbax", "hf"]),
    ) {
        let config = json!({
            "model_type": kind, "vocab_size": 11, "d_model": width, "d_kv": size, "d_ff": hidden, "num_heads": heads,
            "num_layers": encoder, "num_decoder_layers": decoder, "feed_forward_proj": projection,
            "tie_word_embeddings": tied,
        });
        assert_floats_survive(&config, dtype, &route);
    }

    #[test]
    fn phi_and_llama_survive(
        config in causal(&["phi", "llama", "mistral", "qwen2", "phi3"], 8),
        dtype in dtype(),
        route in route(&["gguf", "hf"]),
    ) {
        assert_floats_survive(&config, dtype, &route);
    }

    #[test]
    fn rwkv_survives(
        (layers, heads, size, hidden, rank) in (1..3, 1..4, 1..5, 1..9, 1..4),
        dtype in dtype(),
        route in route(&["pytorch", "hf"]),
    ) {
        let config = json!({
            "model_type": "rwkv6", "vocab_size": 9, "hidden_size": heads * size, "num_hidden_layers": layers,
            "head_size": size, "intermediate_size": hidden, "time_mix_extra_dim": rank, "time_decay_extra_dim": rank + 1,
        });
        assert_floats_survive(&config, dtype, &[&route[..], &["ncnn", "ncnn"]].concat());
    }

    #[test]
    fn low_bit_blocks_survive_gguf(
        config in causal(&["phi", "llama", "qwen2", "phi3"], 64),
        blocks in select(vec!["sym_int4", "asym_int4", "sym_int5", "asym_int5"]),
        seed in any::<u64>(),
    ) {
        let (folder, low_bit) = (TempDir::new().unwrap(), options("ipex-low-bit", None, Some(blocks)));
        let first = fresh(&folder, &config, seed, low_bit.clone());
        assert_survives(&folder, &first, [options("gguf", None, None), low_bit, options("hf", None, None)]);
    }

    #[test]
    fn a_seed_gives_one_model_in_every_format(config in causal(&["phi", "llama", "phi3"], 8), seed in any::<u64>()) {
        let folder = TempDir::new().unwrap();
        let [a, b] = ["hf", "gguf"].map(|format| open(&fresh(&folder, &config, seed, options(format, None, None))));
        prop_assert!(a.diff(&b, 0.0, |_, _| Continue(())).unwrap().equal);
    }
}

#[test]
fn breaking_off_at_any_step_leaves_nothing() {
    let (source, folder) = (open(&fixture("llama-3-tied/model")), TempDir::new().unwrap());
    for last in 0.. {
        let progress = |done, _| if done == last { Break(()) } else { Continue(()) };
        if source.convert(&folder.path().join("out"), &ConvertOptions::default(), progress).is_ok() {
            return assert_eq!(last, 2 * source.report().tensors);
        }
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    }
}

#[test]
fn weights_that_a_type_cannot_hold_are_refused() {
    let config = json!({
        "model_type": "llama", "vocab_size": 4, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1,
        "intermediate_size": 32, "initializer_range": 1e7,
    });
    let folder = TempDir::new().unwrap();
    let source = open(&fresh(&folder, &config, 0, options("hf", None, None)));
    for options in [options("hf", Some("f16"), None), options("gguf", None, Some("q4"))] {
        let error = source.convert(&folder.path().join("out"), &options, |_, _| Continue(())).unwrap_err();
        assert!(error.to_string().contains("model.embed_tokens.weight cannot become"), "{error}");
    }
}

#[test]
fn a_raw_export_a_page_and_a_comparison_can_be_broken_off() {
    let (source, folder) = (open(&fixture("llama-3-tied/model")), TempDir::new().unwrap());
    let (out, progress) = (folder.path().join("out"), |done, _| if done == 2 { Break(()) } else { Continue(()) });
    let errors = [
        source.export_raw(&out, &Default::default(), progress).unwrap_err(),
        source.write_html(&out, false, progress).unwrap_err(),
        source.diff(&source, 0.0, progress).unwrap_err(),
    ];
    assert!(errors.iter().all(|error| error.to_string().contains("interrupted")), "{errors:?}");
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn a_file_that_would_be_lost_is_refused_before_any_tensor_is_written() {
    let cases = [
        ("llama-3-tied", "hf"),
        ("phi-lowbit-asym-int5", "ipex-low-bit"),
        ("t5-x-scanned", "t5x"),
        ("t5-x-scanned", "orbax"),
        ("rwkv6-pth", "ncnn"),
        ("octo-15-wrist-goal-padded", "orbax"),
    ];
    for (case, format) in cases {
        let (source, out) = (open(&fixture(case).join("model")), TempDir::new().unwrap());
        let mut options = options(format, None, None);
        options.force = true;
        (0..2).for_each(|_| source.convert(out.path(), &options, |_, _| Continue(())).unwrap());
        fs::write(out.path().join("model-mine.safetensors"), "").unwrap();
        let error = source.convert(out.path(), &options, |_, _| Break(())).unwrap_err();
        assert!(error.to_string().contains("model-mine.safetensors"), "{error}");
    }
}

#[test]
fn a_padded_qwen2_equals_its_source_unless_the_padding_holds_values() {
    let config = |hidden: usize| {
        json!({
            "model_type": "qwen2", "vocab_size": 8, "hidden_size": 64, "num_hidden_layers": 1,
            "num_attention_heads": 2, "intermediate_size": hidden,
        })
    };
    let [folder, other] = [(); 2].map(|()| TempDir::new().unwrap());
    let source = open(&fresh(&folder, &config(320), 0, options("hf", None, None)));
    let out = folder.path().join("low-bit");
    source.convert(&out, &options("ipex-low-bit", None, Some("q8")), |_, _| Continue(())).unwrap();
    let (padded, wider) = (open(&out), open(&fresh(&other, &config(512), 0, options("hf", None, None))));
    let equal = |a: &Checkpoint, b: &Checkpoint| a.diff(b, 1e-3, |_, _| Continue(())).unwrap().equal;
    assert!(equal(&source, &padded) && equal(&padded, &source) && !equal(&source, &wider));
}
