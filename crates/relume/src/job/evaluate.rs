//! A job's answers against the rows' targets, for one model or for two side by side.

use std::ops::ControlFlow;
use std::path::Path;

use relume_data::{Cell, ColumnKind, Journal, ResultColumn, Results};
use serde::Serialize;

use super::check::label_of;
use super::{Job, JobOptions, RowResult, Work};
use crate::{Error, Model, Record, Result, TextMetrics, message, setting};

/// How well one or two models answer a file.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TextEvaluation {
    /// The rows that were compared.
    pub rows: usize,
    /// The first model's.
    #[serde(flatten)]
    pub scores: TextScores,
    /// The second model's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub against: Option<TextScores>,
    /// With two models, the rows that they answer differently.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub changed: Option<Vec<ChangedRow>>,
    /// The lines of the rows that were skipped, for both models alike.
    pub skipped: Vec<usize>,
    /// The lines of those that were cut.
    pub cut: Vec<usize>,
    /// The columns that the output has gained.
    #[serde(skip)]
    pub columns: Vec<String>,
}

/// One model's scores, from 0 to 100. With labels, `exact_match` is the accuracy.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TextScores {
    /// Of the answers' texts.
    #[serde(flatten)]
    pub metrics: TextMetrics,
    /// The mean F1 of the labels that occur, as targets or as answers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub macro_f1: Option<f64>,
    /// For each label.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub labels: Vec<LabelScores>,
}

/// How well one label is told from the others.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LabelScores {
    /// As it was given.
    pub label: String,
    /// How many rows have it as their target.
    pub support: usize,
    /// How many got it as their answer.
    pub predicted: usize,
    /// The share of those that are right.
    pub precision: f64,
    /// The share of its rows that got it.
    pub recall: f64,
    /// Their harmonic mean.
    pub f1: f64,
}

/// A row that two models answer differently.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ChangedRow {
    /// The line that it starts on.
    pub line: usize,
    /// The wanted answer.
    pub target: String,
    /// The first model's.
    pub answer: String,
    /// The second model's.
    pub against: String,
}

impl Job {
    /// As [`open`](Self::open), for [`evaluate`](Self::evaluate). The work is to generate or to classify, and the rows
    /// need targets, whose column may also be called `label`, `reference` or `expected`.
    pub fn open_with_targets(input: &Path, work: Work, options: &JobOptions) -> Result<Self> {
        let job = Self::read(
            input,
            work,
            JobOptions { columns: options.columns.needing_targets(), ..options.clone() },
            true,
        )?;
        if !job.reads_targets && job.table.rows.iter().any(|row| row.record.is_ok()) {
            return Err(Error::input(Error::at(&job.table.name, "it has no targets to compare the answers with"))
                .remedy(message!("name their column with {}", setting("target_column"))));
        }
        Ok(job)
    }

    /// Runs the rows and scores the answers. An output gets each model's answers, and whether they are right.
    ///
    /// `progress` is given how many answers are done and how many there are, and may break off.
    pub fn evaluate(
        &self,
        model: &Model,
        against: Option<&Model>,
        mut progress: impl FnMut(usize, usize) -> ControlFlow<()>,
    ) -> Result<TextEvaluation> {
        let models: Vec<_> = [model].into_iter().chain(against).collect();
        let (verdicts, ids) = self.check(&models)?;
        let labels = match &self.work {
            Work::Classify { labels } if self.reads_targets => &labels[..],
            Work::Generate(_) if self.reads_targets => &[],
            _ => return Err(Error::input("only answers and labels can be evaluated, and only on rows with targets")),
        };
        let (mut journals, mut results) = (self.journals(&models, &ids)?, vec![Vec::new(); models.len()]);
        for (number, (ids, results)) in ids.into_iter().zip(&mut results).enumerate() {
            let on_row =
                &mut |row: RowResult<'_>| progress(number * self.rows() + row.index + 1, models.len() * self.rows());
            self.pass(
                models[number],
                &verdicts,
                ids,
                journals.get_mut(number),
                &mut |cells| results.push(cells),
                on_row,
            )?;
        }

        let usable = self.table.rows.iter().zip(&verdicts).filter(|(_, verdict)| verdict.fault().is_none());
        let records: Vec<&Record> = usable.flat_map(|(row, _)| &row.record).collect();
        let targets = records.iter().map(|record| record.target.as_deref().unwrap_or_default());
        let targets: Vec<_> = targets.map(|target| label_of(target, labels).unwrap_or(target)).collect();
        let answers: Vec<Vec<_>> =
            results.iter().map(|rows| rows.iter().map(|cells| cells[0].as_str()).collect()).collect();
        self.warn_of_doubtful_scores(&targets, &results, labels.is_empty());

        let has_changed = |row: &usize| answers[0][*row].trim() != answers[models.len() - 1][*row].trim();
        let cells = |row: usize| {
            let is_right = |number: usize| Cell::of(&(answers[number][row].trim() == targets[row].trim()));
            let each =
                results.iter().enumerate().flat_map(|(number, it)| it[row].iter().cloned().chain([is_right(number)]));
            Ok(each.chain(against.map(|_| Cell::of(&has_changed(&row)))).collect())
        };
        let all_cells = || Ok(Box::new((0..targets.len()).map(&cells)) as Results<'_>);
        let summary = self.finish(&verdicts, self.evaluation_columns(against.is_some()), &all_cells)?;
        journals.into_iter().for_each(Journal::finish);

        let change = |row: usize| {
            let [target, answer, against] = [targets[row], answers[0][row], answers[1][row]].map(String::from);
            ChangedRow { line: records[row].line, target, answer, against }
        };
        Ok(TextEvaluation {
            rows: targets.len(),
            scores: TextScores::of(&answers[0], &targets, labels),
            against: answers.get(1).map(|answers| TextScores::of(answers, &targets, labels)),
            changed: against.map(|_| (0..targets.len()).filter(has_changed).map(change).collect()),
            skipped: summary.skipped,
            cut: summary.cut,
            columns: summary.columns,
        })
    }

    fn evaluation_columns(&self, compares: bool) -> Vec<ResultColumn> {
        let flag = |name: &str| ResultColumn { name: name.into(), kind: ColumnKind::Boolean };
        let mut columns = self.work.columns();
        columns.push(flag("correct"));
        if compares {
            let second =
                columns.clone().into_iter().map(|it| ResultColumn { name: format!("against_{}", it.name), ..it });
            columns.extend(second.chain([flag("changed")]));
        }
        columns
    }

    fn warn_of_doubtful_scores(&self, targets: &[&str], results: &[Vec<Vec<Cell>>], is_generated: bool) {
        let unfinished =
            results.iter().flatten().filter(|cells| cells.get(2).is_some_and(|it| it.as_str() == "length"));
        if let count @ 1.. = unfinished.count() {
            let (limit, stop) = (setting("max_tokens"), setting("stop"));
            let note = Error::note(format!("{count} of the answers had not ended when they reached their limit"));
            self.tell(&note.remedy(message!("{} allows more, and {} ends them at a text", limit, stop)));
        }
        let letters = || targets.iter().flat_map(|target| target.chars()).filter(|c| c.is_alphanumeric());
        if is_generated && 2 * letters().filter(char::is_ascii).count() < letters().count() {
            let cause = "ROUGE sees only the letters a to z, and BLEU only words between spaces";
            self.tell(&Error::warning(cause).remedy("go by chrF for these targets"));
        }
    }
}

impl TextScores {
    fn of(answers: &[&str], targets: &[&str], labels: &[String]) -> Self {
        let pairs = || answers.iter().copied().zip(targets.iter().copied());
        let percent = |part: usize, all: usize| 100.0 * part as f64 / all.max(1) as f64;
        let score = |label: &String| {
            let [predicted, support] =
                [answers, targets].map(|texts| texts.iter().filter(|text| *text == label).count());
            let right = pairs().filter(|(answer, target)| answer == target && answer == label).count();
            let (precision, recall) = (percent(right, predicted), percent(right, support));
            LabelScores {
                label: label.clone(),
                support,
                predicted,
                precision,
                recall,
                f1: percent(2 * right, predicted + support),
            }
        };
        let labels: Vec<_> = labels.iter().map(score).collect();
        let present: Vec<_> = labels.iter().filter(|it| it.support + it.predicted > 0).map(|it| it.f1).collect();
        let macro_f1 = (!present.is_empty()).then(|| present.iter().sum::<f64>() / present.len() as f64);
        Self { metrics: TextMetrics::of(pairs()), macro_f1, labels }
    }
}
