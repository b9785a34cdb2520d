//! A model over a file of rows: bad rows are found first, results go beside their rows, and a killed job goes on.

mod check;
mod evaluate;
mod resume;
mod work;

use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use relume_data::{Cell, ColumnKind, InputTable, Journal, ResultColumn, Results, TableOutput};
use serde::Serialize;

pub use self::check::BadRows;
use self::check::Verdict;
pub use self::evaluate::{ChangedRow, LabelScores, TextEvaluation, TextScores};
pub use self::work::{Answer, Work};
use crate::{Candidates, Columns, Error, ErrorKind, Event, Framing, Model, Observer, Result, Score};

/// Where a job's prompts are, and where its results go.
#[derive(Clone)]
#[non_exhaustive]
pub struct JobOptions {
    /// The columns of the prompts and the targets, or a template.
    pub columns: Columns,
    /// Makes each prompt a user's message.
    pub chat: Option<Framing>,
    /// A CSV, TSV, JSON Lines, JSON or Parquet file, for every column of the input and the results. Until it is whole,
    /// they are in `NAME.progress`, from which the same job goes on.
    pub output: Option<PathBuf>,
    /// Replaces an existing output, and the progress of a different job.
    pub force: bool,
    /// How many rows run together. By default 16.
    pub batch: NonZeroUsize,
    /// By default a bad row keeps all from running.
    pub bad_rows: BadRows,
    /// Is told of the columns, of each bad row, and of resuming.
    pub observer: Option<Observer>,
}

impl Default for JobOptions {
    fn default() -> Self {
        Self {
            columns: Columns::default(),
            chat: None,
            output: None,
            force: false,
            batch: NonZeroUsize::new(16).expect("it is not zero"),
            bad_rows: BadRows::Stop,
            observer: None,
        }
    }
}

/// A file that has been read, and what is to be done with it.
///
/// ```
/// use std::ops::ControlFlow::Continue;
///
/// # let fixtures = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures");
/// # let mut opening = relume::OpenOptions::default();
/// # opening.tokenizer = Some(fixtures.join("spiece.model").display().to_string());
/// # let model = relume::Checkpoint::open(fixtures.join("t5-hf-v10-bin/model"), &opening)?.load(&Default::default())?;
/// # let folder = tempfile::tempdir().unwrap();
/// # let (input, output) = (folder.path().join("in.csv"), folder.path().join("out.csv"));
/// std::fs::write(&input, "id,Message\n007,the\n").unwrap();
/// let mut options = relume::JobOptions::default();
/// options.columns.template = Some("on {Message}".into());
/// options.output = Some(output.clone());
/// let job = relume::Job::open(&input, relume::Work::Score { target: Some("ja".into()) }, &options)?;
/// job.run(&model, |_row| Continue(()))?;
/// assert!(std::fs::read_to_string(output).unwrap().starts_with("id,Message,log_likelihood,tokens,perplexity\n007,the,-"));
/// # Ok::<(), relume::Error>(())
/// ```
pub struct Job {
    table: InputTable,
    work: Work,
    options: JobOptions,
    output: Option<TableOutput>,
    /// Whether each row needs a target.
    reads_targets: bool,
}

/// A row that is done.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RowResult<'a> {
    /// Its place among the rows, from 0.
    pub index: usize,
    /// The line that it starts on, from 1.
    pub line: usize,
    /// Its answer, or why it is skipped.
    pub answer: std::result::Result<&'a Answer, &'a Error>,
}

/// What a job did.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct JobSummary {
    /// The rows of the file.
    pub rows: usize,
    /// The lines of those that were skipped.
    pub skipped: Vec<usize>,
    /// The lines of those that were cut.
    pub cut: Vec<usize>,
    /// The columns that the output has gained.
    pub columns: Vec<String>,
    /// Of all the rows together, if they were scored.
    pub score: Option<Score>,
}

impl Job {
    /// Reads the file, which may be `-` for standard input, and checks that the output can be written.
    pub fn open(input: &Path, work: Work, options: &JobOptions) -> Result<Self> {
        let reads_targets = matches!(work, Work::Score { target: None });
        Self::read(input, work, options.clone(), reads_targets)
    }

    fn read(input: &Path, work: Work, options: JobOptions, reads_targets: bool) -> Result<Self> {
        let work = work.within(options.chat.as_ref())?;
        let is_input =
            |path: &&PathBuf| path.canonicalize().is_ok_and(|out| input.canonicalize().is_ok_and(|own| own == out));
        if let Some(output) = options.output.iter().find(is_input) {
            return Err(Error::input(Error::at(output, "it is the input too")).remedy("choose another name"));
        }
        let output = options.output.as_ref().map(|path| TableOutput::new(path, options.force)).transpose()?;
        let table = InputTable::read(input, &options.columns, reads_targets, output.as_ref())?;
        let reads_targets =
            reads_targets && table.rows.iter().flat_map(|row| &row.record).any(|it| it.target.is_some());
        let job = Self { table, work, options, output, reads_targets };
        job.table.remarks.iter().for_each(|remark| job.tell(remark));
        Ok(job)
    }

    /// How many rows the file has.
    pub fn rows(&self) -> usize {
        self.table.rows.len()
    }

    /// Runs the rows, and then writes the output if there is one.
    ///
    /// `on_row` is given each row in order, except those that an earlier run has done. If it breaks off, the error is
    /// [`ErrorKind::Interrupted`].
    pub fn run(&self, model: &Model, mut on_row: impl FnMut(RowResult<'_>) -> ControlFlow<()>) -> Result<JobSummary> {
        let (verdicts, mut ids) = self.check(&[model])?;
        let mut journal = self.journals(&[model], &ids)?.pop();
        let mut scores = Vec::new();
        let mut keep = |cells: Vec<Cell>| {
            if let (Work::Score { .. }, [sum, tokens, _]) = (&self.work, &cells[..]) {
                scores.push(Score::new(sum.as_str().parse().unwrap_or(f64::NAN), tokens.as_str().parse().unwrap_or(0)));
            }
        };
        self.pass(model, &verdicts, ids.remove(0), journal.as_mut(), &mut keep, &mut on_row)?;
        let results = || journal.as_ref().expect("a job with an output has a journal").read();
        let mut summary = self.finish(&verdicts, self.work.columns(), &results)?;
        journal.into_iter().for_each(Journal::finish);
        summary.score = (!scores.is_empty()).then(|| scores.into_iter().sum());
        Ok(summary)
    }

    /// One for each model, if there is an output.
    fn journals(&self, models: &[&Model], ids: &[Vec<Candidates>]) -> Result<Vec<Journal>> {
        let Some(output) = &self.output else { return Ok(Vec::new()) };
        (0..models.len()).map(|number| self.journal(output.path(), number, models[number], &ids[number])).collect()
    }

    /// One model over the rows. `keep` is given the cells of each that is not skipped, those of the journal first.
    fn pass(
        &self,
        model: &Model,
        verdicts: &[Verdict],
        ids: Vec<Candidates>,
        mut journal: Option<&mut Journal>,
        keep: &mut dyn FnMut(Vec<Cell>),
        on_row: &mut dyn FnMut(RowResult<'_>) -> ControlFlow<()>,
    ) -> Result<()> {
        let usable: Vec<_> = (0..verdicts.len()).filter(|&index| verdicts[index].fault().is_none()).collect();
        let first = journal.as_ref().map_or(0, |journal| journal.rows());
        if let Some(journal) = journal.as_ref().filter(|_| first > 0) {
            self.tell(&Error::note(format!("resuming: {first} of {} rows are done", usable.len())));
            journal.read()?.try_for_each(|cells| cells.map(&mut *keep))?;
        }
        let (mut done, mut next) = (first, first.checked_sub(1).map_or(0, |last| usable[last] + 1));
        // Tells of the rows before `end`, of which all but the one with this answer are skipped.
        let mut tell_up_to = |end: usize, answer: Option<&Answer>| {
            let mut rows = std::mem::replace(&mut next, end)..end;
            let flow = rows.try_for_each(|index| {
                let answer = verdicts[index].fault().map_or_else(|| Ok(answer.expect("the row was run")), Err);
                on_row(RowResult { index, line: self.table.rows[index].line, answer })
            });
            flow.continue_value().ok_or_else(|| Error::new(ErrorKind::Interrupted, "the job was interrupted"))
        };
        let ran = self.work.run(model, ids, first, self.options.batch, &mut |answer| {
            let cells = answer.cells();
            journal.iter_mut().try_for_each(|journal| journal.append(&cells))?;
            keep(cells);
            done += 1;
            tell_up_to(usable[done - 1] + 1, Some(&answer))
        });
        ran.and_then(|()| tell_up_to(verdicts.len(), None)).map_err(|error| match &self.output {
            Some(output) if error.kind() == ErrorKind::Interrupted => {
                let stopped = Error::at(output.path(), format!("stopped after {done} of {} rows", usable.len()));
                Error::new(error.kind(), stopped).remedy("the same command goes on from there")
            }
            _ => error,
        })
    }

    /// Writes the output. `results` has the cells of `columns` for each row that is not skipped.
    fn finish<'a>(
        &'a self,
        verdicts: &'a [Verdict],
        mut columns: Vec<ResultColumn>,
        results: &dyn Fn() -> Result<Results<'a>>,
    ) -> Result<JobSummary> {
        let lines = |is_so: fn(&Verdict) -> bool| {
            self.table.rows.iter().zip(verdicts).filter(|(_, it)| is_so(it)).map(|(row, _)| row.line).collect()
        };
        let (skipped, cut) = (lines(|it| it.fault().is_some()), lines(|it| matches!(it, Verdict::Cut)));
        let summary = JobSummary { rows: self.rows(), skipped, cut, columns: Vec::new(), score: None };
        let Some(output) = &self.output else { return Ok(summary) };

        let (width, mode) = (columns.len(), self.options.bad_rows);
        let column = |name: &str, kind| ResultColumn { name: name.into(), kind };
        columns.extend((mode != BadRows::Stop).then(|| column("error", ColumnKind::Text)));
        columns.extend((mode == BadRows::Cut).then(|| column("cut", ColumnKind::Boolean)));
        let with_verdicts = || -> Result<Results<'a>> {
            let (mut results, all) = (results()?, columns.len());
            Ok(Box::new(verdicts.iter().map(move |verdict| {
                let mut cells = match verdict.fault() {
                    Some(_) => vec![Cell::Null; width],
                    None => results.next().expect("each row that was run has its cells")?,
                };
                let error = verdict.fault().map(|fault| fault.explanation().worded(&crate::Library));
                cells.extend([Cell::of(&error), Cell::of(&matches!(verdict, Verdict::Cut))]);
                cells.truncate(all);
                Ok(cells)
            })))
        };
        Ok(JobSummary {
            columns: output.write(&self.table, &columns, &with_verdicts, &|note| self.tell(note))?,
            ..summary
        })
    }

    fn tell(&self, note: &Error) {
        self.options.observer.iter().for_each(|observer| observer(Event::Note(note)));
    }
}
