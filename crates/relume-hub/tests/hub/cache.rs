use std::fs;

use relume_hub::Want;
use serde_json::{Map, json};

use crate::mock::*;

/// A snapshot as another client leaves it.
fn precache(mock: &Mock, names: &[&str]) {
    let write = |path: &str, bytes: &[u8]| {
        let path = mock.repo_folder().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    };
    write("refs/main", COMMIT.as_bytes());
    for name in names {
        write(&format!("snapshots/{COMMIT}/{name}"), &content(name));
    }
}

#[test]
fn the_layout_is_the_official_one() {
    let mock = Mock::new(&SMALL);
    let snapshot = mock.fetch().unwrap();
    assert_eq!(snapshot, mock.repo_folder().join("snapshots").join(COMMIT));
    assert_eq!(fs::read_to_string(mock.repo_folder().join("refs/main")).unwrap(), COMMIT);
    assert_eq!(mock.repo_folder().join("blobs").read_dir().unwrap().count(), SMALL.len());
    assert!(mock.settings.cache.join(".locks/models--owner--name").is_dir());
    #[cfg(unix)]
    assert!(snapshot.join("config.json").read_link().unwrap().starts_with("../../blobs"));
}

#[test]
fn a_complete_copy_needs_no_request() {
    let mock = Mock::new(&SMALL);
    mock.fetch().unwrap();
    mock.requests();
    mock.fetch().unwrap();
    mock.fetch_as(REPO, Some(COMMIT), &Want::Tokenizer).unwrap();
    assert!(mock.requests().is_empty());
}

#[test]
fn another_clients_copy_is_completed_once_at_its_own_commit() {
    let all = [&["chat_template.jinja"], &SMALL[..]].concat();
    for cannot_list in [false, true] {
        let mock = Mock::new(&all);
        mock.state().cannot_list = cannot_list;
        precache(&mock, &SMALL);
        assert_eq!(files_in(&mock.fetch().unwrap()), all);
        let requests = mock.requests();
        assert!(requests.iter().all(|request| request.contains(COMMIT)));
        assert_eq!(requests.iter().filter(|request| request.starts_with("get /owner")).count(), 1);
        mock.fetch().unwrap();
        assert!(mock.requests().is_empty());
    }
}

#[test]
fn a_cut_file_is_completed_whoever_fetched_it() {
    for (name, is_ours) in [(SMALL[0], true), (SMALL[1], true), (SMALL[1], false)] {
        let mut mock = Mock::new(&SMALL);
        if is_ours {
            drop(mock.fetch().unwrap())
        } else {
            precache(&mock, &SMALL)
        }
        fs::write(mock.repo_folder().join(format!("snapshots/{COMMIT}/{name}")), &content(name)[..300]).unwrap();
        if is_ours {
            mock.settings.offline = true;
            assert_says(mock.fetch(), &["no complete copy"]);
            mock.settings.offline = false;
        }
        mock.requests();
        assert_eq!(files_in(&mock.fetch().unwrap()), SMALL);
        assert!(mock.requests().iter().all(|request| request.contains(COMMIT)));
    }
}

#[test]
fn pythons_listing_shows_whether_a_run_is_complete() {
    let run = ["checkpoint_1/checkpoint", "checkpoint_1/target.a/0", "checkpoint_1/target.a/1"];
    for cached in [2, 3] {
        let mock = Mock::new(&run);
        precache(&mock, &run[..cached]);
        let files: Map<_, _> = run.iter().map(|&name| (name.to_owned(), json!({"size": 1000}))).collect();
        fs::create_dir(mock.repo_folder().join("trees")).unwrap();
        let tree = json!({"format_version": 1, "files": files}).to_string();
        fs::write(mock.repo_folder().join(format!("trees/{COMMIT}.json")), tree).unwrap();
        assert_eq!(files_in(&mock.fetch().unwrap()), run);
        assert_eq!(mock.requests().is_empty(), cached == 3);
    }
}

#[test]
fn a_partial_copy_is_completed_around_the_weights_it_has() {
    let mut mock = Mock::new(&[&SMALL[..], &["pytorch_model.bin"]].concat());
    precache(&mock, &["config.json", "pytorch_model.bin"]);
    mock.settings.offline = true;
    assert!(mock.fetch().is_ok(), "offline, weights without a tokenizer are better than nothing");
    mock.settings.offline = false;
    assert_eq!(files_in(&mock.fetch().unwrap()), ["config.json", "pytorch_model.bin", SMALL[2], SMALL[3]]);
}

#[test]
fn an_interrupted_download_is_never_taken_for_whole() {
    let names = ["config.json", "model.safetensors.index.json", "part-1", "part-2", "tokenizer.json"];
    for stopped_at in names {
        let mut mock = Mock::new(&names);
        mock.fail(stopped_at, &[Fault::Status(503); 5]);
        assert_says(mock.fetch(), &["503"]);
        mock.settings.offline = true;
        mock.requests();
        assert_says(mock.fetch_as(REPO, Some(COMMIT), &MODEL), &[REPO, "no complete copy", "HF_HUB_OFFLINE"]);
        assert!(mock.requests().is_empty());
        mock.settings.offline = false;
        assert_eq!(files_in(&mock.fetch().unwrap()), names);
    }
}

#[test]
fn naming_a_branch_updates_it_and_a_failed_update_keeps_the_old_copy() {
    let mock = Mock::new(&SMALL);
    let old = mock.fetch().unwrap();
    mock.state().commit = "2".repeat(40);
    mock.state().files.insert("model.safetensors".into(), b"new".into());
    assert_eq!(mock.fetch().unwrap(), old);
    mock.fail("model.safetensors", &[Fault::Status(503); 5]);
    assert_eq!(mock.fetch_as(REPO, Some("main"), &MODEL).unwrap(), old);

    mock.requests();
    let new = mock.fetch_as(REPO, Some("main"), &MODEL).unwrap();
    assert_eq!(mock.requests().len(), 2, "the listing and the one changed file");
    assert_eq!(fs::read(new.join("model.safetensors")).unwrap(), b"new");
    assert_eq!(mock.fetch().unwrap(), new);
}

#[test]
fn a_deleted_blob_is_fetched_again() {
    let mock = Mock::new(&SMALL);
    fs::remove_file(mock.fetch().unwrap().join("model.safetensors").canonicalize().unwrap()).unwrap();
    assert_eq!(files_in(&mock.fetch().unwrap()), SMALL);
}

#[test]
fn clients_at_once_download_each_file_once() {
    let mock = Mock::new(&SMALL);
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert_eq!(files_in(&mock.fetch().unwrap()), SMALL));
        }
    });
    assert_eq!(mock.requests().iter().filter(|request| request.contains("/resolve/")).count(), SMALL.len());
}
