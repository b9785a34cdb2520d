use std::fs;
use std::path::{Path, PathBuf};

use assert_cmd::Command;
use serde_json::Value;
use tempfile::TempDir;

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(name)
}

pub fn model(name: &str) -> PathBuf {
    fixture(name).join("model")
}

/// A copy of a fixture's model, to damage.
pub fn copy_of(name: &str) -> TempDir {
    fn copy(from: &Path, to: &Path) {
        if from.is_file() {
            return fs::write(to, fs::read(from).unwrap()).unwrap();
        }
        fs::create_dir_all(to).unwrap();
        from.read_dir().unwrap().flatten().for_each(|entry| copy(&entry.path(), &to.join(entry.file_name())));
    }
    let folder = TempDir::new().unwrap();
    copy(&model(name), folder.path());
    folder
}

pub fn edit(path: &Path, from: &str, to: &str) {
    let text = fs::read_to_string(path).unwrap();
    assert!(text.contains(from), "{} has no {from}", path.display());
    fs::write(path, text.replace(from, to)).unwrap();
}

pub fn relume(command: &str, model: impl AsRef<Path>, flags: &[&str]) -> Command {
    let mut process = Command::new(env!("CARGO_BIN_EXE_relume"));
    process.arg(command).arg(model.as_ref()).args(flags);
    process
}

pub trait Outcome {
    /// It succeeds. Returns standard output and standard error.
    fn streams(&mut self) -> (String, String);

    /// It exits with 1, and one sentence that has these words.
    fn refuses(&mut self, words: &[&str]);

    #[track_caller]
    fn text(&mut self) -> String {
        self.streams().0
    }

    #[track_caller]
    fn json(&mut self) -> Value {
        serde_json::from_str(&self.text()).unwrap()
    }

    fn with_tokenizer(&mut self) -> &mut Self;
}

impl Outcome for Command {
    #[track_caller]
    fn streams(&mut self) -> (String, String) {
        let output = self.assert().success().get_output().clone();
        (String::from_utf8(output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap())
    }

    #[track_caller]
    fn refuses(&mut self, words: &[&str]) {
        let said = String::from_utf8(self.assert().code(1).stdout("").get_output().stderr.clone()).unwrap();
        let errors: Vec<_> =
            said.lines().skip_while(|line| line.starts_with("note: ") || line.starts_with("warning: ")).collect();
        assert!(errors.len() == 1 && errors[0].starts_with("error: "), "{said}");
        assert!(words.iter().all(|word| errors[0].contains(word)), "{words:?} are not all in: {said}");
    }

    fn with_tokenizer(&mut self) -> &mut Self {
        self.arg("--tokenizer").arg(fixture("spiece.model"))
    }
}
