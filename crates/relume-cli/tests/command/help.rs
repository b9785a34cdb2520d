//! `--help` and completions.

use std::process::Command;

use crate::support::*;

fn commands() -> Vec<String> {
    let help = assert_cmd::Command::new(env!("CARGO_BIN_EXE_relume")).arg("--help").text();
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    let names = listed.filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    names.filter(|name| !matches!(*name, "" | "help")).map(String::from).collect()
}

#[test]
fn every_command_has_examples_that_parse() {
    let (commands, empty) = (commands(), tempfile::tempdir().unwrap());
    assert!(commands.len() > 12);
    for name in commands {
        let help = relume(&name, "--help", &[]).text();
        let examples: Vec<_> = help.split_once("Examples:\n").expect(&name).1.lines().collect();
        assert!(!examples.is_empty(), "{name}");
        for example in examples {
            let arguments = example.trim().strip_prefix("relume ").expect(example).split(" > ").next().unwrap();
            let mut shell = Command::new("sh");
            shell.args(["-c", &format!("\"$0\" {arguments}"), env!("CARGO_BIN_EXE_relume")]).current_dir(&empty);
            let ran = shell.env("HF_HUB_OFFLINE", "1").env("HF_HUB_CACHE", empty.path()).output().unwrap();
            // There is no model, but that is found out only after the flags have passed.
            assert!(matches!(ran.status.code(), Some(0 | 1)), "{example}: {}", String::from_utf8_lossy(&ran.stderr));
        }
    }
}

#[test]
fn bash_completes_commands_and_flags() {
    let script = relume("completions", "bash", &[]).text();
    let complete = |words: &str| {
        let call = format!(
            "{script}\nCOMP_WORDS=(relume {words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
             _relume relume \"${{COMP_WORDS[COMP_CWORD]}}\" \"${{COMP_WORDS[COMP_CWORD - 1]}}\"; echo \"${{COMPREPLY[@]}}\""
        );
        assert_cmd::Command::new("bash").write_stdin(call).text()
    };
    assert_eq!([complete("insp"), complete("inspect --tens")], ["inspect\n", "--tensors\n"]);
    for shell in ["zsh", "fish", "powershell"] {
        assert!(relume("completions", shell, &[]).text().contains("max-tokens"), "{shell}");
    }
}
