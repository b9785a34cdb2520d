//! Results go to standard output; notes and progress to standard error, and progress only on a terminal.

use std::borrow::Cow;
use std::io::{self, IsTerminal, Write};
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use relume::{Delta, Diagnostic, ErrorKind, Event, Observer};
use serde::Serialize;

use crate::interrupt;
use crate::wording::Flags;

/// The marks that right-to-left prose needs. They move only their neighbours.
const DIRECTION_MARKS: [char; 3] = ['\u{61c}', '\u{200e}', '\u{200f}'];

/// Bidirectional controls, which can make a name read as another, and Unicode's own line ends.
fn changes_layout(c: char) -> bool {
    DIRECTION_MARKS.contains(&c) || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{206f}')
}

/// Text from a checkpoint must stay text: control characters are spelled out as in JSON, except those in `keep`.
fn escaped<'a>(text: &'a str, keep: &[char]) -> Cow<'a, str> {
    let is_unsafe = |c: char| (c.is_control() || changes_layout(c)) && !keep.contains(&c);
    if !text.contains(is_unsafe) {
        return text.into();
    }
    let spell = |c: char| match c {
        _ if !is_unsafe(c) => c.to_string(),
        '\n' | '\r' | '\t' => c.escape_default().to_string(),
        _ => format!("\\u{:04x}", u32::from(c)),
    };
    text.chars().map(spell).collect()
}

/// Safe to print, and on one line.
pub fn printable(text: &str) -> Cow<'_, str> {
    escaped(text, &[])
}

/// A line on standard error. If that is closed there is nobody to tell.
pub fn say(line: &str) {
    let _ = writeln!(io::stderr(), "{}", printable(line));
}

/// Says what a command has written, and how large it is.
pub fn wrote(path: &Path, what: &str) {
    wrote_all(path, what, &[path]);
}

/// For `files` that go by one `name`, such as a pattern.
pub fn wrote_all(name: &Path, what: &str, files: &[impl AsRef<Path>]) {
    let bytes = files.iter().map(|file| size(file.as_ref())).sum();
    say(&format!("wrote {}: {what}, {}", name.display(), HumanBytes(bytes)));
}

/// Of a file, or of all the files in a folder.
fn size(path: &Path) -> u64 {
    match path.symlink_metadata() {
        Ok(own) if own.is_dir() => path.read_dir().into_iter().flatten().flatten().map(|it| size(&it.path())).sum(),
        own => own.map_or(0, |own| own.len()),
    }
}

pub fn note(note: impl Into<Diagnostic>) {
    tell(&Diagnostic::note(note));
}

pub fn warn(warning: impl Into<Diagnostic>) {
    tell(&Diagnostic::warning(warning));
}

pub fn tell(remark: &Diagnostic) {
    let label = if remark.kind() == ErrorKind::Warning { "warning" } else { "note" };
    say(&format!("{label}: {}", remark.worded(&Flags)));
}

/// Generated text, at once. A pipe gets it untouched.
fn stream(mut out: impl Write + IsTerminal, text: &str) -> io::Result<()> {
    let text =
        if out.is_terminal() { escaped(text, &[&['\n', '\t'][..], &DIRECTION_MARKS].concat()) } else { text.into() };
    out.write_all(text.as_bytes())?;
    out.flush()
}

/// Shows an answer as it grows. Its reasoning goes to standard error, so that a pipe gets the answer alone.
#[derive(Default)]
pub struct Reply {
    is_reasoning: bool,
}

impl Reply {
    pub fn show(&mut self, delta: &Delta<'_>) -> io::Result<()> {
        if !delta.reasoning.is_empty() {
            let label = if std::mem::replace(&mut self.is_reasoning, true) { "" } else { "thinking: " };
            let _ = stream(io::stderr(), &format!("{label}{}", delta.reasoning));
        }
        if !delta.text.is_empty() {
            self.end_reasoning();
        }
        stream(io::stdout().lock(), delta.text)
    }

    pub fn end_reasoning(&mut self) {
        if std::mem::take(&mut self.is_reasoning) {
            let _ = stream(io::stderr(), "\n\n");
        }
    }
}

/// Any other result. JSON stays valid, though its writer leaves some control characters as they are.
pub fn text(text: &str) -> io::Result<()> {
    write!(io::stdout(), "{}", escaped(text, &['\n', '\t']))
}

pub fn line(line: &str) -> io::Result<()> {
    text(&format!("{line}\n"))
}

pub fn json_line(value: &impl Serialize) -> io::Result<()> {
    line(&serde_json::to_string(value)?)
}

fn bar(total: u64, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the templates are ours").progress_chars("=> ");
    ProgressBar::new(total).with_style(style).with_finish(ProgressFinish::AndClear)
}

/// Counts `total` things, and goes when it is dropped. One thing needs no bar.
pub fn progress(total: usize, things: &'static str) -> ProgressBar {
    if total <= 1 {
        return ProgressBar::hidden();
    }
    bar(total as u64, "[{bar:30}] {pos}/{len} {msg}, {eta} left").with_message(things)
}

/// A bar for work that tells how many things are done, and how many there are.
pub fn counter(things: &'static str) -> impl FnMut(usize, usize) {
    let mut bar = None;
    move |done, total| bar.get_or_insert_with(|| progress(total, things)).set_position(done as u64)
}

/// The same, and from now on a signal asks the work to stop and clear up.
pub fn interruptible(things: &'static str) -> impl FnMut(usize, usize) -> ControlFlow<()> {
    let mut count = counter(things);
    move |done, total| {
        // Not before the work starts: a download on the way to it should end at once.
        interrupt::catch();
        count(done, total);
        if interrupt::is_requested() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}

/// Shows notes and downloads.
pub fn observer() -> Observer {
    let current = Mutex::new(None::<ProgressBar>);
    Arc::new(move |event| match event {
        Event::Note(remark) => tell(remark),
        Event::Download { file, done, total } => {
            let mut current = current.lock().unwrap_or_else(PoisonError::into_inner);
            let template = "{msg} [{bar:30}] {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left";
            let bar = current.get_or_insert_with(|| bar(total, template));
            bar.set_message(printable(file).into_owned());
            bar.set_length(total);
            bar.set_position(done);
            if done >= total {
                *current = None;
            }
        }
        _ => {}
    })
}
