use std::time::{Duration, Instant};

use relume_hub::Hub;

use crate::mock::Fault::*;
use crate::mock::*;

const WEIGHTS: &str = "model.safetensors";

#[test]
fn passing_faults_are_overcome() {
    let faults: [&[Fault]; 6] = [
        &[Status(429), Status(500), Status(503)],
        &[CutAfter(100); 9],
        &[CutAfter(100), IgnoreRange],
        &[CutAfter(100), Status(416)],
        &[CutAfter(100), Garble],
        &[Overlong],
    ];
    for faults in faults {
        let mock = Mock::new(&SMALL);
        mock.fail(WEIGHTS, faults);
        assert_eq!(files_in(&mock.fetch().unwrap()), SMALL);
    }
}

#[test]
fn lasting_faults_end_in_an_error_and_leave_no_file() {
    for (fault, word) in [(Status(429), "429"), (CutAfter(0), "stopped"), (Garble, "checksum"), (Overlong, "size")] {
        let mock = Mock::new(&[WEIGHTS]);
        mock.fail(WEIGHTS, &[fault; 5]);
        assert_says(mock.fetch(), &[REPO, word]);
        assert!(!mock.repo_folder().join("snapshots").exists());
    }
}

#[test]
fn a_cut_download_goes_on_from_where_it_stopped() {
    let mock = Mock::new(&[WEIGHTS]);
    mock.fail(WEIGHTS, &[CutAfter(100), CutAfter(250)]);
    assert_eq!(files_in(&mock.fetch().unwrap()), [WEIGHTS]);
    let requests = mock.requests();
    assert!(requests.len() == 4 && requests[2].contains("bytes=100-") && requests[3].contains("bytes=350-"));
}

#[test]
fn a_small_file_is_held_against_its_git_hash() {
    for (garbled, is_overcome) in [(1, true), (2, false)] {
        let mock = Mock::new(&SMALL);
        mock.state().lists_git_hashes = true;
        mock.fail("config.json", &vec![Garble; garbled]);
        match is_overcome {
            true => assert_eq!(files_in(&mock.fetch().unwrap()), SMALL),
            false => assert_says(mock.fetch(), &["config.json", "checksum"]),
        }
    }
}

#[test]
fn a_busy_hub_is_given_the_time_it_asks_for() {
    let (mock, start) = (Mock::new(&[WEIGHTS]), Instant::now());
    mock.fail(WEIGHTS, &[Wait, Status(502), Status(504)]);
    assert_eq!(files_in(&mock.fetch().unwrap()), [WEIGHTS]);
    assert!(start.elapsed() >= Duration::from_secs(1));
}

#[test]
fn a_rate_limit_is_waited_for_and_said() {
    let (mock, start, (sender, notes)) = (Mock::new(&[WEIGHTS]), Instant::now(), std::sync::mpsc::channel());
    mock.fail(WEIGHTS, &[RateLimit(0)]);
    let tell = std::sync::Arc::new(move |note: &relume_diagnostic::Diagnostic| sender.send(note.to_string()).unwrap());
    Hub::new(mock.settings.clone()).with_notes(tell).fetch(REPO, None, &MODEL, &mut |_| {}).unwrap();
    assert!(start.elapsed() >= Duration::from_secs(1) && notes.recv().unwrap().contains("wait for 1 s"));

    let mock = Mock::new(&[WEIGHTS]);
    mock.fail(WEIGHTS, &[RateLimit(86_400)]);
    assert_says(mock.fetch(), &["429", "later"]);
}

#[test]
fn no_message_holds_the_token() {
    let with_token = || {
        let mut mock = Mock::new(&[WEIGHTS]);
        mock.settings.token = Some("hf_secret".into());
        mock
    };
    let failures: [fn(&Mock); 6] = [
        |mock| mock.state().refusal = Some((401, "GatedRepo")),
        |mock| mock.state().refusal = Some((403, "hf_secret")),
        |mock| mock.state().refusal = Some((500, "")),
        |mock| mock.state().storage = Some("ftp://localhost/hf_secret".into()),
        |mock| mock.fail(WEIGHTS, &[CutAfter(0); 5]),
        |mock| mock.fail(WEIGHTS, &[Garble; 2]),
    ];
    for fail in failures {
        let mock = with_token();
        fail(&mock);
        let error = mock.fetch().unwrap_err();
        assert!(!format!("{error} {error:?} {:?}", mock.settings).contains("hf_secret"), "{error}");
    }
}

#[test]
fn a_stalled_server_times_out() {
    let mut mock = Mock::new(&[WEIGHTS]);
    mock.settings.download_timeout = Duration::from_millis(50);
    mock.fail(WEIGHTS, &[Stall; 5]);
    assert_says(mock.fetch(), &["cannot be reached", "timeout"]);
}

#[test]
fn a_later_run_resumes_and_reports_its_progress() {
    let mock = Mock::new(&[WEIGHTS]);
    mock.fail(WEIGHTS, &[CutAfter(400), Status(403)]);
    assert_says(mock.fetch(), &["403"]);
    mock.requests();
    let mut seen = Vec::new();
    let hub = Hub::new(mock.settings.clone());
    let snapshot =
        hub.fetch(REPO, None, &MODEL, &mut |now| seen.push(format!("{} {}/{}", now.file, now.done, now.total)));
    assert_eq!(files_in(&snapshot.unwrap()), [WEIGHTS]);
    assert!(mock.requests()[1].contains("range: bytes=400-"));
    assert_eq!([&seen[0], &seen[seen.len() - 1]], ["model.safetensors 400/1000", "model.safetensors 1000/1000"]);
}

#[test]
fn the_token_goes_to_the_hub_and_nowhere_else() {
    let (mut hub, storage) = (Mock::new(&SMALL), Mock::new(&SMALL));
    hub.settings.token = Some("hf_secret".into());
    hub.state().bare_listing = true;
    hub.state().storage = Some(storage.settings.endpoint.clone());
    assert_eq!(files_in(&hub.fetch().unwrap()), SMALL);
    assert!(hub.requests().iter().all(|request| request.contains("authorization: bearer hf_secret")));
    let stored = storage.requests();
    assert_eq!(stored.len(), SMALL.len());
    assert!(stored.iter().all(|request| !request.contains("hf_secret")));
    assert!(!format!("{:?}", hub.settings).contains("hf_secret"));

    hub.settings.token = Some("hf_secret\nmore".into());
    let message = hub.fetch_as("other/name", None, &MODEL).unwrap_err().to_string();
    assert!(message.contains("HF_TOKEN") && !message.contains("hf_secret"), "{message}");
}

#[test]
fn refusals_are_put_in_words() {
    for (refusal, words) in [
        ((401, "GatedRepo"), ["gated", "HF_TOKEN"]),
        ((404, "RepoNotFound"), ["no such file or folder", "no such model"]),
        ((401, ""), ["no such file or folder", "no such model"]),
        ((404, ""), ["no such file or folder", "no such model"]),
        ((404, "RevisionNotFound"), ["no revision", "main"]),
        ((503, ""), ["503", "later"]),
    ] {
        let mock = Mock::new(&SMALL);
        mock.state().refusal = Some(refusal);
        assert_says(mock.fetch(), &[REPO, words[0], words[1]]);
    }
}

#[test]
fn a_loop_of_redirects_ends() {
    let mock = Mock::new(&SMALL);
    mock.state().storage = Some(String::new());
    assert_says(mock.fetch(), &["redirects without end"]);
}
