//! A trained model, from the hub.

use std::io::{Write, stderr};

use crate::support::*;

const MODEL: &str = "google/flan-t5-small";

#[test]
fn the_readme_example_translates_and_then_works_offline() {
    let fetched = relume("inspect", MODEL, &[]).output().unwrap();
    if !fetched.status.success() {
        // Written directly, because the harness hides what a passing test prints.
        let why = String::from_utf8_lossy(&fetched.stderr);
        return writeln!(stderr(), "skipped: the hub does not serve {MODEL}: {why}").unwrap();
    }
    for flags in [&[][..], &["--quantize", "q8"]] {
        let mut command = relume("run", MODEL, &["Translate English to German: The house is wonderful."]);
        assert_eq!(command.args(flags).env("HF_HUB_OFFLINE", "1").text(), "Das Haus ist schön.\n");
    }
}
