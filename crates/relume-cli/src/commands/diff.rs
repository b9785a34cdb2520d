use std::path::PathBuf;

use anyhow::Result;
use relume::{Checkpoint, Comparison, ConfigDifference, OpenOptions, TensorDifference};

use crate::arguments::key_value;
use crate::terminal::{self, printable};

/// The most rows of each list; --json has them all.
const MOST_ROWS: usize = 20;

#[derive(clap::Args)]
pub struct Args {
    /// A file, a folder, or a Hugging Face owner/name
    a: PathBuf,
    /// Another, in any format
    b: PathBuf,
    /// The most that max |a - b| / max(1, max |a|) may be in any tensor
    #[arg(long, value_name = "X", default_value = "0", value_parser = tolerance)]
    tolerance: f64,
    /// Override a field of both configs
    #[arg(long, value_name = "KEY=VALUE", value_parser = key_value)]
    set: Vec<(String, String)>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn tolerance(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|&value| value >= 0.0).ok_or("it must be a number that is not negative")
}

impl Args {
    pub fn run(self) -> Result<u8> {
        let mut options = OpenOptions::default();
        (options.overrides, options.observer) = (self.set, Some(terminal::observer()));
        let (a, b) = (Checkpoint::open(&self.a, &options)?, Checkpoint::open(&self.b, &options)?);
        let comparison = a.diff(&b, self.tolerance, terminal::interruptible("tensors"))?;
        let shown = match self.json {
            true => terminal::json_line(&comparison),
            false => lines(&comparison, self.tolerance).iter().try_for_each(|line| terminal::line(&printable(line))),
        };
        // A reader that has had enough must not turn "they differ" into success.
        Ok(if comparison.equal { shown.map(|()| 0)? } else { 1 })
    }
}

fn lines(comparison: &Comparison, tolerance: f64) -> Vec<String> {
    let Comparison { equal, config, only_in_a, only_in_b, shared, unread, tensors, .. } = comparison;
    let mut lines = Vec::new();
    let mut section = |title: &str, rows: Vec<String>| {
        if !rows.is_empty() {
            lines.push(title.to_owned());
            lines.extend(rows.iter().take(MOST_ROWS).map(|row| format!("  {row}")));
            lines.extend(
                (rows.len() > MOST_ROWS).then(|| format!("  and {} more, which --json lists", rows.len() - MOST_ROWS)),
            );
            lines.push(String::new());
        }
    };
    section("config", config.iter().map(setting).collect());
    section("only in A", only_in_a.clone());
    section("only in B", only_in_b.clone());
    section("  error     relative  tensor", tensors.iter().map(tensor).collect());

    let beyond = tensors.iter().filter(|tensor| tensor.error.is_none_or(|error| error > tolerance)).count();
    let found = match (beyond, tensors.len()) {
        (_, 0) if *unread > 0 => format!("{shared} tensors agree in what a manifest tells; no values were compared"),
        (_, 0) => format!("all {shared} shared tensors are identical"),
        (0, _) => format!("all {shared} shared tensors are within {tolerance}"),
        _ => format!("{beyond} of {shared} shared tensors differ by more than {tolerance}"),
    };
    lines.push(format!("{}: {found}", if *equal { "same" } else { "different" }));
    lines
}

fn setting(ConfigDifference { field, values: [a, b], changes_outputs, .. }: &ConfigDifference) -> String {
    format!("{field}: {a} in A, {b} in B{}", if *changes_outputs { "" } else { " (the logits are unaffected)" })
}

fn tensor(TensorDifference { names: [a, b], shapes, error, relative_error, hint, .. }: &TensorDifference) -> String {
    let [error, relative] =
        [error, relative_error].map(|error| error.map_or("-".into(), |error| format!("{error:.2e}")));
    let mut row = format!("{error:<10}{relative:<10}{a}");
    if a != b {
        row += &format!(" | {b}");
    }
    if shapes[0] != shapes[1] {
        row += &format!("  {:?} in A, {:?} in B", shapes[0], shapes[1]);
    } else if error == "-" {
        row += "  a NaN or an infinity is on one side only";
    }
    row + &hint.map(|hint| format!("  ← {hint}")).unwrap_or_default()
}
