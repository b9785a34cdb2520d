use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::path::PathBuf;

use anyhow::Result;
use relume::{ChangedRow, Checkpoint, Job, LabelScores, TextEvaluation, TextScores, TokenizerUse, Work};

use super::Args;
use crate::arguments::{ChatFlags, Labels, RowFlags, Sampling};
use crate::terminal::{self, printable};

/// How many changed rows the terminal shows, and how many characters of each text.
const SHOWN_ROWS: usize = 10;
const SHOWN_CHARACTERS: usize = 100;

#[derive(clap::Args)]
pub struct TextFlags {
    /// Classify: answer each row with the likeliest of these labels; \, is a comma within one
    #[arg(long, value_name = "A,B,C", conflicts_with = "Sampling", allow_hyphen_values = true, help_heading = "Rows")]
    labels: Option<Labels>,
    /// A second model, or an adapter's folder, to compare on the same rows
    #[arg(long, value_name = "MODEL", help_heading = "Rows")]
    against: Option<PathBuf>,
    #[command(flatten)]
    rows: RowFlags,
    /// How many rows run together
    #[arg(long, value_name = "B", default_value = "16", help_heading = "Rows")]
    batch: NonZeroUsize,
    #[command(flatten)]
    chat: ChatFlags,
    #[command(flatten)]
    pub sampling: Sampling,
}

pub fn run(Args { runtime, data, force, json, text, .. }: &Args, checkpoint: &Checkpoint) -> Result<()> {
    let work = match text.labels.clone() {
        Some(Labels(labels)) => Work::Classify { labels },
        None => Work::Generate(text.sampling.options(|options| text.chat.apply(options))?.into()),
    };
    let job = Job::open_with_targets(data, work, &text.rows.options(text.chat.framing(), text.batch, *force))?;
    let second = text.against.as_ref().map(|path| runtime.source.open_another(path)).transpose()?;
    let load = |checkpoint: &Checkpoint| {
        let model = checkpoint.load(&runtime.options(TokenizerUse::Required)?)?;
        text.chat.check(&model)?;
        anyhow::Ok(model)
    };
    let (model, against) = (load(checkpoint)?, second.as_ref().map(load).transpose()?);
    let (model, against) = (text.rows.stoppable(&model), against.map(|model| text.rows.stoppable(&model)));
    let mut count = terminal::counter("answers");
    let evaluation = job.evaluate(&model, against.as_ref(), move |done, total| {
        count(done, total);
        ControlFlow::Continue(())
    })?;
    text.rows.conclude(job.rows(), &evaluation.skipped, &evaluation.cut, &evaluation.columns);
    if *json {
        return Ok(terminal::json_line(&evaluation)?);
    }
    Ok(page(&evaluation).iter().try_for_each(|line| terminal::line(line))?)
}

fn page(TextEvaluation { rows, scores, against, changed, .. }: &TextEvaluation) -> Vec<String> {
    let heading = if against.is_some() { "   model  against    lead" } else { "" };
    let mut page = vec![format!("{:12}{heading}", format!("{rows} rows")).trim_end().to_owned()];
    for (at, (name, own)) in figures(scores).into_iter().enumerate() {
        let other = against.as_ref().map(|against| figures(against)[at].1);
        let beside = other.map(|other| format!(" {other:>8.2} {:>+7.2}", own - other)).unwrap_or_default();
        page.push(format!("{name:12}{own:>8.2}{beside}"));
    }
    page.extend(by_label("label", &scores.labels));
    page.extend(against.iter().flat_map(|against| by_label("against", &against.labels)));
    page.extend(changed.iter().flat_map(|changed| changes(changed)));
    page
}

fn figures(TextScores { metrics, macro_f1, .. }: &TextScores) -> Vec<(&'static str, f64)> {
    match *macro_f1 {
        Some(f1) => vec![("accuracy", metrics.exact_match), ("macro F1", f1)],
        None => vec![
            ("exact match", metrics.exact_match),
            ("BLEU", metrics.bleu),
            ("chrF", metrics.chrf),
            ("ROUGE-1", metrics.rouge_1),
            ("ROUGE-2", metrics.rouge_2),
            ("ROUGE-L", metrics.rouge_l),
        ],
    }
}

fn by_label(title: &str, labels: &[LabelScores]) -> Vec<String> {
    if labels.is_empty() {
        return Vec::new();
    }
    let width = labels.iter().map(|it| printable(&it.label).chars().count()).fold(title.len(), usize::max);
    let row = |LabelScores { label, support, predicted, precision, recall, f1, .. }: &LabelScores| {
        format!("{:width$} {support:>8} {predicted:>10} {precision:>10.2} {recall:>7.2} {f1:>7.2}", printable(label))
    };
    let heading = format!("{title:width$}  support  predicted  precision  recall      F1");
    [String::new(), heading].into_iter().chain(labels.iter().map(row)).collect()
}

fn changes(changed: &[ChangedRow]) -> Vec<String> {
    let right =
        |answer: fn(&ChangedRow) -> &str| changed.iter().filter(|it| answer(it).trim() == it.target.trim()).count();
    let (own, other) = (right(|row| &row.answer), right(|row| &row.against));
    let total = format!("changed rows: {}; the model has {own} of them right, and the other {other}", changed.len());
    let mut lines = vec![String::new(), total];
    for ChangedRow { line, target, answer, against, .. } in changed.iter().take(SHOWN_ROWS) {
        lines.push(format!("line {line}"));
        for (name, text) in [("target", target), ("model", answer), ("against", against)] {
            let more = if text.chars().count() > SHOWN_CHARACTERS { "…" } else { "" };
            lines.push(format!("  {name:8} {}{more}", printable(&format!("{text:.SHOWN_CHARACTERS$}"))));
        }
    }
    let hidden = changed.len().saturating_sub(SHOWN_ROWS);
    lines.extend((hidden > 0).then(|| format!("and {hidden} more, which --output and --json have")));
    lines
}
