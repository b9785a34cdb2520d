//! Examples, from wherever they come.

mod corruption;
mod ready;
mod spool;
mod stream;

use std::path::Path;
use std::thread;

use relume_diagnostic::{At, Diagnostic, Result};

use crate::Checked;
use relume_text::{Columns, Record, Tokenizer};

pub use self::corruption::Corruption;
use self::spool::Spool;
pub use self::stream::Stream;

/// An input and the answer to learn. Neither is empty, and there is no padding.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Example {
    /// What the encoder reads.
    pub inputs: Vec<u32>,
    /// What the decoder is to write.
    pub targets: Vec<u32>,
}

impl Example {
    pub(crate) fn tokens(&self) -> usize {
        self.inputs.len() + self.targets.len()
    }
}

/// The examples of a step. They run end to end, which is what packing them into rows amounts to.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    /// In order.
    pub examples: Vec<Example>,
    /// The size that T5X's padded targets would have.
    pub padded_targets: usize,
}

impl Batch {
    pub(crate) fn tokens(&self) -> usize {
        self.examples.iter().map(Example::tokens).sum()
    }
}

/// Whether a data file holds ids, and so needs no tokenizer.
pub fn is_ready_batch(path: &Path) -> bool {
    has_extension(path, "safetensors")
}

fn has_extension(path: &Path, wanted: &str) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(wanted))
}

/// A data file, checked from end to end.
pub struct Data {
    source: Source,
    /// Of its ids.
    pub fingerprint: String,
    /// The most tokens of an input, and of a target.
    pub longest: [usize; 2],
    /// How many rows were too long.
    pub cut: usize,
}

enum Source {
    Ready(Batch),
    /// Each input, then its target.
    Pairs(Spool),
    Text(Spool, Corruption),
}

/// How data files are read.
pub struct Reader<'a> {
    pub tokenizer: Option<&'a Tokenizer>,
    pub columns: &'a Columns,
    pub span_corruption: bool,
    pub lengths: [usize; 2],
    pub vocabulary: usize,
    pub context: usize,
    pub end_token: u32,
    pub threads: usize,
    /// A folder with room for the ids.
    pub scratch: &'a Path,
}

impl Reader<'_> {
    pub fn read(&self, path: &Path) -> Result<Data> {
        if is_ready_batch(path) {
            return ready::read(path, self.vocabulary, self.context);
        }
        if let Some(length) = self.lengths.into_iter().find(|&length| length > self.context) {
            return Err(Diagnostic::input(format!(
                "a length of {length} tokens is beyond the model's context of {}; lower it with --input-length or \
                 --target-length, or raise the context with --set context=N",
                self.context
            )));
        }
        let tokenizer =
            self.tokenizer.ok_or_else(|| Diagnostic::at(path, "text needs a tokenizer; pass --tokenizer"))?;
        let corruption = self.span_corruption || has_extension(path, "txt");
        let corruption = corruption.then(|| self.corruption(tokenizer)).transpose()?;
        let mut spool = Spool::new(self.scratch)?;
        let (mut longest, mut cut) = ([0, 0], 0);
        relume_text::stream_records(path, self.columns, &mut |records| {
            for mut runs in self.encode_all(tokenizer, &records, corruption.is_none()).at(path)? {
                if corruption.is_none() {
                    cut += usize::from(runs.iter().zip(self.lengths).any(|(ids, limit)| ids.len() >= limit));
                    for (side, ids) in runs.iter_mut().enumerate() {
                        ids.truncate(self.lengths[side] - 1);
                        ids.push(self.end_token);
                        longest[side] = longest[side].max(ids.len());
                    }
                }
                runs.iter().try_for_each(|ids| spool.push(ids, corruption.is_none()))?;
            }
            Ok::<_, Diagnostic>(())
        })?;
        let fingerprint = spool.finish()?;
        let source = match corruption {
            None => Source::Pairs(spool),
            Some(_) if spool.ids() < 2 => {
                return Err(Diagnostic::at(path, "it has too little text to corrupt; add more"));
            }
            Some(corruption) => {
                longest = corruption.lengths();
                Source::Text(spool, corruption)
            }
        };
        Ok(Data { source, fingerprint, longest, cut })
    }

    fn corruption(&self, tokenizer: &Tokenizer) -> Result<Corruption> {
        let [inputs, targets] = self.lengths;
        let spans = Corruption::spans_for(inputs);
        let sentinel = |number| match tokenizer.encode_bare(&format!("<extra_id_{number}>")).as_deref() {
            Ok(&[id]) if (id as usize) < self.vocabulary => Ok(id),
            _ => Err(Diagnostic::at(
                tokenizer.source(),
                format!(
                    "corrupting {inputs} tokens takes {spans} sentinels, and the model's vocabulary has {number}; if it \
                     was made with more, give their number with --set extra_ids=N{}",
                    if number > 0 { ", or else lower --input-length" } else { "" }
                ),
            )),
        };
        let corruption = Corruption::new(inputs, (0..spans).map(sentinel).collect::<Result<_>>()?, self.end_token);
        match corruption.lengths() {
            [needed, _] if needed > inputs => {
                Err(Diagnostic::input(format!("span corruption needs --input-length {needed} or more")))
            }
            [_, needed] if needed > targets => Err(Diagnostic::input(format!(
                "corrupting inputs of {inputs} tokens needs --target-length {needed} or more"
            ))),
            _ => Ok(corruption),
        }
    }

    /// In order, and so is the first fault.
    fn encode_all(&self, tokenizer: &Tokenizer, records: &[Record], as_pairs: bool) -> Checked<Vec<Vec<Vec<u32>>>> {
        let encode = |share: &[Record]| -> Checked<Vec<_>> {
            share.iter().map(|record| self.encode(tokenizer, record, as_pairs)).collect()
        };
        thread::scope(|scope| {
            let shares = records.chunks(records.len().div_ceil(self.threads).max(256));
            let helpers =
                shares.map(|share| (share, thread::Builder::new().spawn_scoped(scope, move || encode(share))));
            let mut all = Vec::with_capacity(records.len());
            for (share, helper) in helpers.collect::<Vec<_>>() {
                // A thread that cannot be had leaves its share to this one.
                all.extend(
                    helper.map_or_else(|_| encode(share), |helper| helper.join().expect("encoding does not panic"))?,
                );
            }
            Ok(all)
        })
    }

    /// The ids of the input and, for a pair, of the target, without end tokens.
    fn encode(&self, tokenizer: &Tokenizer, record: &Record, as_pair: bool) -> Checked<Vec<Vec<u32>>> {
        let line = record.line;
        if as_pair && record.target.is_none() {
            return Err(format!(
                "line {line} has no target; fill it in, name its column with --target-column, or pass \
                 --span-corruption to pre-train on the text alone"
            ));
        }
        let encode = |text: &String| {
            let ids = tokenizer.encode_bare(text).map_err(|error| format!("line {line} cannot be encoded: {error}"))?;
            match ids.iter().find(|&&id| id as usize >= self.vocabulary) {
                Some(id) => Err(format!(
                    "line {line} has the token {id}, and the model has only {}; give the model's own vocabulary with \
                     --tokenizer",
                    self.vocabulary
                )),
                None => Ok(ids),
            }
        };
        [&record.prompt].into_iter().chain(record.target.iter().filter(|_| as_pair)).map(encode).collect()
    }
}

impl Data {
    pub fn examples(&self) -> usize {
        match &self.source {
            Source::Ready(batch) => batch.examples.len(),
            Source::Pairs(spool) => spool.runs() / 2,
            // A last piece of one token cannot have both a kept span and a noisy one.
            Source::Text(spool, corruption) => (spool.ids() - 1).div_ceil(corruption.piece() as u64) as usize,
        }
    }

    /// Its rows, if it is a ready batch.
    pub fn ready_rows(&self) -> Option<usize> {
        matches!(self.source, Source::Ready(_)).then(|| self.examples())
    }

    /// The tokens of text in an example, if it is made by span corruption.
    pub fn piece(&self) -> Option<usize> {
        if let Source::Text(_, corruption) = &self.source { Some(corruption.piece()) } else { None }
    }

    /// `noise` decides where text is corrupted.
    pub fn example(&self, index: usize, noise: u64) -> Result<Example> {
        match &self.source {
            Source::Ready(batch) => Ok(batch.examples[index].clone()),
            Source::Pairs(spool) => Ok(Example { inputs: spool.run(2 * index)?, targets: spool.run(2 * index + 1)? }),
            Source::Text(spool, corruption) => {
                let start = index as u64 * corruption.piece() as u64;
                Ok(corruption.apply(&spool.read(start..spool.ids().min(start + corruption.piece() as u64))?, noise))
            }
        }
    }
}
