use std::path::{Component, Path};
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use relume_hub::{Settings, is_repo_name};

fn settings(variables: &[(&str, &str)]) -> Settings {
    let variables = [variables, &[("HOME", "/nobody"), ("USERPROFILE", "/nobody")]].concat();
    Settings::from_variables(|name| variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.into()))
}

#[test]
fn the_most_specific_variable_places_the_cache() {
    let variables =
        [("HF_HUB_CACHE", "~/a"), ("HUGGINGFACE_HUB_CACHE", "/b"), ("HF_HOME", "/c"), ("XDG_CACHE_HOME", "/d")];
    let caches = ["/nobody/a", "/b", "/c/hub", "/d/huggingface/hub", "/nobody/.cache/huggingface/hub"];
    for (first, cache) in caches.into_iter().enumerate() {
        assert_eq!(settings(&variables[first..]).cache, Path::new(cache));
    }
    assert_eq!(settings(&[("HF_HOME", "")]).cache, Path::new(caches[4]));
}

#[test]
fn the_token_comes_from_its_variable_or_its_file() {
    let home = tempfile::tempdir().unwrap();
    std::fs::write(home.path().join("token"), "stored\r\n").unwrap();
    let in_home = ("HF_HOME", home.path().to_str().unwrap());
    assert_eq!(settings(&[in_home]).token.as_deref(), Some("stored"));
    assert_eq!(settings(&[("HF_TOKEN_PATH", &format!("{}/token", in_home.1))]).token.as_deref(), Some("stored"));
    assert_eq!(settings(&[in_home, ("HF_TOKEN", "given")]).token.as_deref(), Some("given"));
    assert_eq!(settings(&[in_home, ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")]).token, None);
}

#[test]
fn switches_and_timeouts_are_read_leniently() {
    assert!(settings(&[("HF_HUB_OFFLINE", "True")]).offline && settings(&[("TRANSFORMERS_OFFLINE", "1")]).offline);
    assert!(!settings(&[("HF_HUB_OFFLINE", "0")]).offline);
    assert!(!settings(&[("HF_HUB_DISABLE_PROGRESS_BARS", "yes")]).show_progress);
    let timeout = |value| settings(&[("HF_HUB_ETAG_TIMEOUT", value)]).metadata_timeout;
    assert_eq!(["2.5", "-1", "soon"].map(timeout), [2.5, 10.0, 10.0].map(Duration::from_secs_f64));
    assert_eq!(timeout("1e99"), Duration::MAX);
}

#[test]
fn names_on_the_hub_are_told_from_paths() {
    for name in ["google/flan-t5-small", "t5-small", "gpt2", "a/b_1.5", "a/b/c.Q4_0.gguf", "a/b/q4/c.GGUF"] {
        assert!(is_repo_name(name), "{name}");
    }
    for name in [
        "model",
        "run_1",
        "t5.gguf",
        "a--b",
        "-a",
        "./a",
        "../a",
        "/a/b",
        "a/b/",
        "a/b/c",
        "~/a",
        "a--b/c",
        "a/b c",
        "a/b/../c.gguf",
        "gs://a/b",
    ] {
        assert!(!is_repo_name(name), "{name}");
    }
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

    #[test]
    fn an_accepted_name_only_descends(name in r"(a|\.|\.\.|é|)(/(a|a|\.|\.\.|é|)){1,3}(\.gguf)?") {
        let descends = Path::new(&name).components().all(|part| matches!(part, Component::Normal(_)));
        prop_assert!(descends || !is_repo_name(&name));
    }
}
