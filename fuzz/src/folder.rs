//! One input as several files. Each starts with [`MARK`], its name and a line feed.

use std::path::{Component, Path, PathBuf};
use std::{env, fs, iter, process};

const MARK: &[u8] = b"\n>>>";
const MOST_FILES: usize = 24;
const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures");

/// The names and contents in an input, without names that would lead out of a folder.
pub fn sections(input: &[u8]) -> impl Iterator<Item = (&str, &[u8])> {
    let mut rest = Some(input);
    let parts = iter::from_fn(move || {
        let bytes = rest?;
        let end = bytes.windows(MARK.len()).position(|window| window == MARK);
        rest = end.map(|end| &bytes[end + MARK.len()..]);
        Some(&bytes[..end.unwrap_or(bytes.len())])
    });
    parts.take(MOST_FILES).filter_map(|part| {
        let end = part.iter().position(|&byte| byte == b'\n')?;
        Some((relative(&part[..end])?, &part[end + 1..]))
    })
}

fn relative(name: &[u8]) -> Option<&str> {
    let is_plain = |name: &&str| Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
    str::from_utf8(name).ok().filter(|name| (1..100).contains(&name.len())).filter(is_plain)
}

/// This process's scratch folder.
pub struct Folder(PathBuf);

impl Folder {
    /// Starts an execution, with nothing in the folder.
    pub fn empty() -> Self {
        crate::watch();
        // Detection looks at the parent too, so that is private as well.
        let path = env::temp_dir().join(format!("relume-fuzz-{}/model", process::id()));
        let _ = fs::remove_dir_all(&path);
        fs::create_dir_all(&path).expect("the temporary folder is writable");
        Self(path)
    }

    /// The content of `NAME@` is a path below `tests/fixtures`, so that weights need not be part of the input.
    pub fn unpack(input: &[u8]) -> Self {
        let folder = Self::empty();
        for (name, content) in sections(input) {
            match name.strip_suffix('@').and_then(|name| relative(name.as_bytes())).zip(relative(content)) {
                Some((name, fixture)) => {
                    folder.write(name, &fs::read(Path::new(FIXTURES).join(fixture)).unwrap_or_default());
                }
                None => folder.write(name, content),
            }
        }
        folder
    }

    /// A name that the file system refuses is left out.
    pub fn write(&self, name: &str, content: &[u8]) {
        let path = self.0.join(name);
        if name.contains('/') {
            let _ = fs::create_dir_all(path.parent().expect("it is in the folder"));
        }
        let _ = fs::write(path, content);
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.0
    }
}
