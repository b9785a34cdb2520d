use relume_hub::Want;
use serde_json::json;

use crate::mock::*;

fn want(format: Option<&str>, step: Option<u64>, optimizer_state: bool) -> Want {
    Want::Model {
        format: format.map(str::to_owned),
        step,
        optimizer_state,
        side_files: vec!["dataset_statistics.json", "example_batch.msgpack"],
    }
}

fn chosen(names: &[&str], want: &Want) -> Vec<String> {
    files_in(&Mock::new(names).fetch_as(REPO, None, want).unwrap())
}

const RUN: [&str; 10] = [
    "checkpoint_1000/checkpoint",
    "checkpoint_1000/state.param_states.a.v/0",
    "checkpoint_1000/target.a/.zarray",
    "checkpoint_1000/target.a/0.0",
    "checkpoint_1002.tmp-1/checkpoint",
    "checkpoint_1004/target.a/0.0",
    "checkpoint_998/checkpoint",
    "config.gin",
    "spiece.model",
    "train/events",
];

#[test]
fn one_set_of_weights_comes_with_the_configs_and_the_tokenizer() {
    let extras = ["README.md", "pytorch_model.bin", "flax_model.msgpack", "a.gguf", "vocab.json", "merges.txt"];
    let all = [&SMALL[..], &extras].concat();
    assert_eq!(chosen(&all, &MODEL), SMALL);
    assert_eq!(chosen(&all, &want(Some("flax"), None, false))[1], "flax_model.msgpack");
    assert_eq!(chosen(&all, &Want::Tokenizer), SMALL[2..]);
    assert_eq!(chosen(&extras, &MODEL), ["merges.txt", "pytorch_model.bin", "vocab.json"]);
}

#[test]
fn shards_and_low_bit_side_files_come_with_or_without_a_listing() {
    let names = ["bigdl_config.json", "load_keys.json", "part-1", "part-2", "pytorch_model.bin.index.json"];
    for (cannot_list, bare_listing) in [(false, false), (false, true), (true, false)] {
        let mock = Mock::new(&[&names[..], &["part-3", "flax_model.msgpack"]].concat());
        mock.state().cannot_list = cannot_list;
        mock.state().bare_listing = bare_listing;
        assert_eq!(files_in(&mock.fetch_as(REPO, None, &want(Some("ipex-low-bit"), None, false)).unwrap()), names);
        assert_eq!(mock.repo_folder().join(".no_exist").join(COMMIT).join("config.json").exists(), cannot_list);
        mock.requests();
        mock.fetch().unwrap();
        assert!(mock.requests().is_empty());
    }
}

#[test]
fn a_run_gives_its_newest_finished_step() {
    assert_eq!(chosen(&RUN, &MODEL), [0, 2, 3, 7, 8].map(|at| RUN[at]));
    assert_eq!(chosen(&RUN, &want(None, Some(998), false)), RUN[6..9]);
    let with_export = [&RUN[..], &["model.safetensors"]].concat();
    assert_eq!(chosen(&with_export, &MODEL), ["model.safetensors", "spiece.model"]);
    assert_eq!(chosen(&with_export, &want(None, None, true)), [0, 1, 2, 3, 7, 8].map(|at| RUN[at]));
    assert_says(Mock::new(&RUN).fetch_as(REPO, None, &want(None, Some(1004), false)), &["1004", "998, 1000"]);
}

#[test]
fn an_orbax_run_gives_one_tree_of_its_newest_finished_step() {
    let run = [
        "10/default/_METADATA",
        "10/default/checkpoint",
        "10/extra/_METADATA",
        "20.orbax-checkpoint-tmp-1/default/checkpoint",
        "9/default/checkpoint",
        "README.md",
        "config.json",
        "dataset_statistics.json",
        "example_batch.msgpack",
        "state/10/default/checkpoint",
    ];
    assert_eq!(chosen(&run, &want(None, None, false)), [0, 1, 6, 7, 8].map(|at| run[at]));
    assert_eq!(chosen(&run, &want(Some("orbax"), Some(9), false)), [4, 6, 7, 8].map(|at| run[at]));
    assert_says(Mock::new(&run).fetch_as(REPO, None, &want(None, Some(20), false)), &["step 20", "9, 10"]);

    let mock = Mock::new(&run);
    mock.fetch().unwrap();
    mock.requests();
    mock.fetch().unwrap();
    assert!(mock.requests().is_empty());
}

#[test]
fn assets_come_from_the_chosen_step_or_the_root() {
    let want = Want::Model { format: None, step: None, optimizer_state: false, side_files: vec!["norm_stats.json"] };
    let run = [
        "10/assets/lab/arm/norm_stats.json",
        "10/params/_METADATA",
        "9/assets/lab/arm/norm_stats.json",
        "9/params/_METADATA",
    ];
    assert_eq!(chosen(&run, &want), run[..2]);
    let port = ["assets/arm/norm_stats.json", "model.safetensors", "paligemma_tokenizer.model", "assets/logo.png"];
    assert_eq!(chosen(&port, &want), port[..3]);
}

#[test]
fn an_orbax_tree_comes_with_all_its_data() {
    let bare =
        ["_METADATA", "_sharding", "d/1", "manifest.ocdbt", "ocdbt.process_0/d/2", "ocdbt.process_0/manifest.ocdbt"];
    assert_eq!(chosen(&[&bare[..], &["video.mp4"]].concat(), &MODEL), bare);

    let newer = ["checkpoint", "state.a.v/0", "target.a/0"].map(|name| format!("checkpoint_2000/state/{name}"));
    let run = [&RUN[..], &newer.each_ref().map(String::as_str)].concat();
    assert_eq!(chosen(&run, &MODEL), [&newer[0], &newer[2], RUN[7], RUN[8]]);
    assert_eq!(chosen(&run, &want(Some("t5x"), None, true))[..3], newer);
    assert_eq!(chosen(&run, &want(None, Some(998), false)), RUN[6..9]);
}

#[test]
fn a_gguf_is_taken_if_alone_or_named() {
    assert!(Mock::new(&["a.gguf", "README.md"]).fetch().unwrap().ends_with("a.gguf"));
    let mock = Mock::new(&["a.gguf", "q4/b c.gguf"]);
    assert_says(mock.fetch(), &["a.gguf, q4/b c.gguf", "owner/name/a.gguf"]);
    let file = mock.fetch_as("owner/name/q4/b c.gguf", None, &MODEL).unwrap();
    assert_eq!(std::fs::read(&file).unwrap(), content("q4/b c.gguf"));
    mock.requests();
    assert_eq!(mock.fetch_as("owner/name/q4/b c.gguf", None, &MODEL).unwrap(), file);
    assert!(mock.requests().is_empty());
    assert_says(mock.fetch(), &["several"]);
    assert_says(mock.fetch_as("owner/name/c.gguf", None, &MODEL), &["c.gguf", "check the name"]);
}

#[test]
fn a_split_gguf_comes_whole() {
    let splits = ["q4/a-00001-of-00002.gguf", "q4/a-00002-of-00002.gguf"];
    for name in [REPO, "owner/name/q4/a-00002-of-00002.gguf"] {
        let mock = Mock::new(&splits);
        let first = mock.fetch_as(name, None, &MODEL).unwrap();
        assert!(first.ends_with(splits[0]));
        assert_eq!(files_in(first.parent().unwrap().parent().unwrap()), splits);
    }
    assert_says(Mock::new(&[splits[0], splits[1], "b.gguf"]).fetch(), &["(b.gguf, q4/a-00001-of-00002.gguf)"]);
    assert_says(Mock::new(&splits[..1]).fetch(), &[splits[1]]);
}

#[test]
fn a_step_that_was_never_committed_is_passed_over() {
    let run = ["1/default/_METADATA", "2/commit_success.txt", "2/default/_METADATA", "3/default/_METADATA"];
    assert_eq!(chosen(&run, &MODEL), run[1..3]);
    assert_says(Mock::new(&run).fetch_as(REPO, None, &want(None, Some(3), false)), &["step 3", "1, 2"]);
}

#[test]
fn an_adapter_is_not_overlooked() {
    let names = ["adapter_config.json", "adapter_model.safetensors", "model.safetensors"];
    assert_eq!(chosen(&names, &MODEL), names);
    assert_eq!(chosen(&names[..2], &MODEL), names[..2]);
}

#[test]
fn what_the_repository_lacks_is_said() {
    let mock = Mock::new(&["config.json", "pytorch_model.bin.index.json", "part-1"]);
    assert_says(mock.fetch(), &[REPO, "part-2"]);
    assert_says(mock.fetch_as(REPO, None, &Want::Tokenizer), &["no tokenizer"]);
    assert_says(mock.fetch_as(REPO, None, &want(Some("flax"), None, false)), &["no flax weights"]);
    assert_says(Mock::new(&["README.md"]).fetch(), &["no safetensors"]);
}

#[test]
fn no_name_leads_outside_the_snapshot() {
    for name in ["../../escaped", "/escaped", r"..\escaped", "C:escaped"] {
        let mock = Mock::new(&[name]);
        let index = json!({"weight_map": {"a": name}}).to_string();
        mock.state().files.insert("model.safetensors.index.json".into(), index.into());
        assert_says(mock.fetch(), &["inside the repository"]);
        assert_says(mock.fetch_as(REPO, Some(name), &MODEL), &["not a revision"]);
    }
    assert_eq!(chosen(&[RUN[0], "checkpoint_1000/target.a/../../escaped"], &MODEL), [RUN[0]]);
    let mock = Mock::new(&SMALL);
    mock.state().bare_listing = true;
    mock.state().etag = Some("../escaped");
    assert_says(mock.fetch(), &["ETag"]);
    mock.state().commit = "../escaped".into();
    assert_says(mock.fetch(), &["cannot be used"]);
}
