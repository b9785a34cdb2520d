//! Names from users and servers, checked before they become part of a path or an address.

use std::fmt::Write;

/// Whether `name` has the form `owner/name` or `owner/name/file.gguf`, or is like `t5-small`.
pub fn is_repo_name(name: &str) -> bool {
    split(name).is_some()
}

/// The repository, and the file in it if one is named.
pub(crate) fn split(name: &str) -> Option<(&str, Option<&str>)> {
    if is_ownerless(name) {
        return Some((name, None));
    }
    let mut parts = name.splitn(3, '/');
    let (owner, model, file) = (parts.next()?, parts.next()?, parts.next());
    // The cache joins the two with `--`.
    let valid = |part: &str| is_plain(part) && !part.starts_with('-') && !part.contains("--") && !part.contains("..");
    (valid(owner) && valid(model) && file.is_none_or(|file| is_gguf(file) && stays_inside(file)))
        .then(|| (&name[..owner.len() + 1 + model.len()], file))
}

/// The hub's oldest models have no owner. Their names have a hyphen or a digit and never a dot, an underscore or a
/// capital, so most mistyped paths are not sent there.
fn is_ownerless(name: &str) -> bool {
    let is_word = |word: &str| !word.is_empty() && word.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9'));
    is_plain(name) && name.split('-').all(is_word) && !name.bytes().all(|byte| byte.is_ascii_lowercase())
}

pub(crate) fn is_gguf(file: &str) -> bool {
    file.rsplit_once('.').is_some_and(|(_, extension)| extension.eq_ignore_ascii_case("gguf"))
}

/// The files of a GGUF: every split of `NAME-00001-of-00003.gguf`, and otherwise the file alone.
pub(crate) fn splits(file: &str) -> Vec<String> {
    let number = |text: &str| text.parse::<usize>().ok().filter(|&number| text.len() == 5 && number > 0);
    let all = || {
        let (rest, extension) = file.rsplit_once('.')?;
        let (rest, count) = rest.rsplit_once("-of-")?;
        let (stem, own) = rest.rsplit_once('-')?;
        let count = number(count).filter(|&count| number(own).is_some_and(|own| own <= count))?;
        Some((1..=count).map(|split| format!("{stem}-{split:05}-of-{count:05}.{extension}")).collect())
    };
    all().unwrap_or_else(|| vec![file.to_owned()])
}

/// Whether `name` can be a file's name on any system.
pub(crate) fn is_plain(name: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    (1..=128).contains(&name.len()) && !name.starts_with('.') && name.bytes().all(allowed)
}

/// Whether `path`, joined to a folder, stays in it on any system.
pub(crate) fn stays_inside(path: &str) -> bool {
    let forbidden = |c: char| c.is_control() || c == '\\' || c == ':';
    // Windows drops dots and spaces from the end of a name.
    !path.contains(forbidden) && path.split('/').all(|part| !part.trim_end_matches(['.', ' ']).is_empty())
}

pub(crate) fn is_commit(revision: &str) -> bool {
    is_hex(revision, 40)
}

pub(crate) fn is_sha256(etag: &str) -> bool {
    is_hex(etag, 64)
}

fn is_hex(text: &str, len: usize) -> bool {
    text.len() == len && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// Percent-encodes one segment of an address.
pub(crate) fn escape(segment: &str) -> String {
    segment.bytes().fold(String::new(), |mut escaped, byte| {
        if byte.is_ascii_alphanumeric() || b"._-~".contains(&byte) {
            escaped.push(char::from(byte));
        } else {
            let _ = write!(escaped, "%{byte:02X}");
        }
        escaped
    })
}
