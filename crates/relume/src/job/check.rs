//! Every row is encoded before any runs, so that a bad one costs no time, and all of them are known at once.

use std::collections::BTreeSet;
use std::str::FromStr;

use relume_data::InputRow;
use relume_text::list_characters;

use super::{Job, Work};
use crate::{Candidates, Error, ErrorKind, Message, Model, Record, Result, message, setting};

/// If more rows than this are all bad, the fault is not theirs.
const FEW_ROWS: usize = 20;

/// What becomes of a row that cannot be used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum BadRows {
    /// All are reported, and nothing runs.
    #[default]
    Stop,
    /// It is reported, and gets no result.
    Skip,
    /// A prompt that is too long loses the end of its longest cell. Any other bad row is skipped.
    Cut,
}

impl FromStr for BadRows {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "stop" => Ok(Self::Stop),
            "skip" => Ok(Self::Skip),
            "cut" => Ok(Self::Cut),
            _ => Err(Error::of_setting(setting("bad_rows"), format!("is stop, skip or cut, and not {name:?}"))),
        }
    }
}

/// How a row will be used.
pub(super) enum Verdict {
    Whole,
    Cut,
    Skipped(Box<Error>),
}

impl Verdict {
    pub fn fault(&self) -> Option<&Error> {
        if let Self::Skipped(fault) = self { Some(fault) } else { None }
    }
}

impl Job {
    /// A verdict for each row, and for each model the ids of the rows that all of them can take.
    pub(super) fn check(&self, models: &[&Model]) -> Result<(Vec<Verdict>, Vec<Vec<Candidates>>)> {
        if let Some(output) = &self.output {
            models.iter().try_for_each(|model| model.files.check_output(output.path()))?;
        }
        let (mut verdicts, mut ids) = (Vec::new(), vec![Vec::new(); models.len()]);
        for row in &self.table.rows {
            models[0].generator().cancellation.check()?;
            let encoded: Result<Vec<_>> = self
                .record(row)
                .and_then(|record| models.iter().map(|model| self.encode(model, row, record)).collect());
            verdicts.push(match &encoded {
                Ok(each) if each.iter().any(|(_, is_cut)| *is_cut) => Verdict::Cut,
                Ok(_) => Verdict::Whole,
                Err(fault) => Verdict::Skipped(fault.clone().into()),
            });
            ids.iter_mut().zip(encoded.into_iter().flatten()).for_each(|(ids, (own, _))| ids.push(own));
        }
        self.report(&verdicts)?;
        models.iter().for_each(|model| self.warn_of_unspellable(model));
        Ok((verdicts, ids))
    }

    fn record<'a>(&self, row: &'a InputRow) -> Result<&'a Record> {
        let (record, line) = (row.record.as_ref()?, row.line);
        let fault = match (record.target.as_deref().unwrap_or_default(), &self.work) {
            _ if !self.reads_targets => return Ok(record),
            ("", _) => Error::file(format!("line {line} has no target")).remedy("fill it in or remove the row"),
            (target, Work::Classify { labels }) if label_of(target, labels).is_none() => {
                Error::file(format!("line {line} has the target \"{target:.60}\", which is not a label"))
                    .remedy(message!("correct it, or add it to {}", setting("labels")))
            }
            _ => return Ok(record),
        };
        Err(Error::at(&self.table.name, fault))
    }

    /// The ids, and whether the prompt was cut.
    fn encode(&self, model: &Model, row: &InputRow, record: &Record) -> Result<(Candidates, bool)> {
        let (chat, target) = (self.options.chat.as_ref(), record.target.as_deref());
        let encode = |text: &str| self.work.encode(model, chat, text, target);
        let at_row = |cause: Error| Error::at_row(&self.table.name, record.line as u64, cause);
        let fault = match encode(&record.prompt) {
            Err(fault) if fault.kind() == ErrorKind::ContextFull && self.options.bad_rows == BadRows::Cut => fault,
            whole => return whole.map(|ids| (ids, false)).map_err(at_row),
        };
        let (mut fitting, mut too_many, mut best) = (0, row.longest_cell(), None);
        while too_many - fitting > 1 {
            let bytes = fitting.midpoint(too_many);
            match encode(&row.cut_to(bytes)) {
                Ok(ids) if ids.prompt.len() <= self.work.longest_prompt(model) => (fitting, best) = (bytes, Some(ids)),
                _ => too_many = bytes,
            }
        }
        let ids = best.ok_or_else(|| at_row(fault))?;
        let kept = 100 * fitting / row.longest_cell();
        self.tell(&Error::warning(at_row(
            format!("it is too long, and is cut to the first {kept}% of its text").into(),
        )));
        Ok((ids, true))
    }

    fn report(&self, verdicts: &[Verdict]) -> Result<()> {
        let faults: Vec<_> = verdicts.iter().filter_map(Verdict::fault).collect();
        let (bad, all, stops) = (faults.len(), verdicts.len(), self.options.bad_rows == BadRows::Stop);
        let Some(&first) = faults.first() else { return Ok(()) };
        let mode = |name| setting("bad_rows").to(name);
        let is_long = |fault: &&Error| fault.kind() == ErrorKind::ContextFull;
        let ways = [
            (bad < all).then(|| message!("{} leaves such rows out", mode("skip"))),
            (stops && faults.iter().any(is_long)).then(|| message!("{} shortens long ones", mode("cut"))),
        ];
        let ways = Message::join(ways.into_iter().flatten(), ", and ");
        let with_ways = |error: Error| if ways == Message::default() { error } else { error.remedy(ways.clone()) };
        if (bad == 1 && (stops || all == 1)) || (bad == all && all > FEW_ROWS && !faults.iter().any(is_long)) {
            let others = if bad > 1 { format!(" (none of the {all} rows can be used)") } else { String::new() };
            let error = Error::new(first.kind(), message!("{}{others}", first.explanation()));
            return Err(with_ways(first.subject().cloned().into_iter().fold(error, Error::about)));
        }
        faults.iter().for_each(|&fault| self.tell(&Error::warning(fault)));
        if stops || bad == all {
            let cause = format!("{bad} of its {all} rows cannot be used, so none was run");
            return Err(with_ways(Error::new(first.kind(), Error::at(&self.table.name, cause))));
        }
        Ok(())
    }

    fn warn_of_unspellable(&self, model: &Model) {
        let (mut characters, mut lines) = (BTreeSet::new(), Vec::new());
        for record in self.table.rows.iter().flat_map(|row| &row.record) {
            let lost = model.unspellable(&record.prompt).unwrap_or_default();
            lines.extend((!lost.is_empty()).then_some(record.line));
            characters.extend(lost);
        }
        let (Some(first), count, characters) = (lines.first(), lines.len(), list_characters(&characters)) else {
            return;
        };
        self.tell(&Error::warning(format!(
            "the vocabulary cannot spell {characters} in {count} of the prompts, first on line {first}, so the model \
             reads <unk> there"
        )));
    }
}

/// The label that a target means, if need be in another letter case.
pub(super) fn label_of<'a>(target: &str, labels: &'a [String]) -> Option<&'a str> {
    let alike = || labels.iter().find(|label| label.trim().to_lowercase() == target.trim().to_lowercase());
    labels.iter().find(|label| label.trim() == target.trim()).or_else(alike).map(String::as_str)
}
