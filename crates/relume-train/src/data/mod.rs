//! Examples, from wherever they come.

mod corruption;
mod ready;
mod stream;
mod token_file;
mod unspellable;

use std::path::Path;
use std::thread;

use relume_data::{Columns, Record, Rows};
use relume_diagnostic::{At, Diagnostic, Result, config_field, message, setting};
use relume_text::{Tokenizer, enough_for};

pub use self::corruption::SpanCorruption;
pub use self::stream::Stream;
use self::token_file::TokenFile;
use self::unspellable::{Loss, Unspellable};

/// Rows are tokenised together, on all threads, until they have so many bytes.
const BLOCK_BYTES: usize = 1 << 20;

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
    /// The examples, in order.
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
    /// A hash of its ids.
    pub fingerprint: String,
    /// The most tokens of an input, and of a target.
    pub longest: [usize; 2],
}

enum Source {
    Ready(Batch),
    /// Each input, then its target.
    Pairs(TokenFile),
    Text(TokenFile, SpanCorruption),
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
    /// Is told of choices and warnings.
    pub note: &'a dyn Fn(&Diagnostic),
}

/// A row's ids, without end tokens: of its input and, for a pair, of its target.
struct Encoded {
    ids: Vec<Vec<u32>>,
    losses: [Option<Loss>; 2],
}

impl Reader<'_> {
    /// If `is_strict`, a file is refused when the vocabulary cannot spell more than one row in a hundred.
    pub fn read(&self, path: &Path, is_strict: bool) -> Result<Data> {
        if is_ready_batch(path) {
            return ready::read(path, self.vocabulary, self.context);
        }
        if let Some(length) = self.lengths.into_iter().find(|&length| length > self.context) {
            let cause = format!("a length of {length} tokens is beyond the model's context of {}", self.context);
            return Err(Diagnostic::input(cause).remedy(message!(
                "lower it with {} or {}, or raise the context with {}",
                setting("input_length"),
                setting("target_length"),
                config_field("context", "N")
            )));
        }
        let no_tokenizer =
            || Diagnostic::at(path, "text needs a tokenizer").remedy(message!("pass {}", setting("tokenizer")));
        let tokenizer = self.tokenizer.ok_or_else(no_tokenizer)?;
        let corruption = self.span_corruption || has_extension(path, "txt");
        let corruption = corruption.then(|| self.corruption(tokenizer)).transpose()?;
        let encoder = RowEncoder {
            tokenizer,
            vocabulary: self.vocabulary,
            pair_lengths: corruption.is_none().then_some(self.lengths),
        };
        let mut rows = Rows::open(path, self.columns)?;
        rows.remarks(corruption.is_none()).iter().for_each(self.note);

        let (mut tokens, mut unspellable) = (TokenFile::new(self.scratch)?, Unspellable::default());
        let (mut longest, mut cut) = ([0, 0], 0);
        while let block @ [_, ..] = &next_block(&mut rows)?[..] {
            for (record, Encoded { mut ids, losses }) in
                block.iter().zip(encoder.encode_all(block, self.threads).at(path)?)
            {
                unspellable.add_row(record.line, losses);
                if corruption.is_none() {
                    cut += usize::from(ids.iter().zip(self.lengths).any(|(ids, limit)| ids.len() >= limit));
                    for (side, ids) in ids.iter_mut().enumerate() {
                        ids.truncate(self.lengths[side] - 1);
                        ids.push(self.end_token);
                        longest[side] = longest[side].max(ids.len());
                    }
                }
                ids.iter().try_for_each(|ids| tokens.push(ids, corruption.is_none()))?;
            }
        }
        unspellable.report(path, is_strict)?.iter().for_each(self.note);
        if cut > 0 {
            let [inputs, targets] = self.lengths;
            let cause = format!("{cut} rows are cut to an input of {inputs} tokens and a target of {targets}");
            let remedy = message!("{} and {} allow more", setting("input_length"), setting("target_length"));
            (self.note)(&Diagnostic::warning(Diagnostic::at(path, cause)).remedy(remedy));
        }
        let fingerprint = tokens.finish()?;
        let source = match corruption {
            None => Source::Pairs(tokens),
            Some(_) if tokens.ids() < 2 => {
                return Err(Diagnostic::at(path, "it has too little text to corrupt; add more"));
            }
            Some(corruption) => {
                longest = corruption.lengths();
                Source::Text(tokens, corruption)
            }
        };
        Ok(Data { source, fingerprint, longest })
    }

    fn corruption(&self, tokenizer: &Tokenizer) -> Result<SpanCorruption> {
        let [inputs, targets] = self.lengths;
        let spans = SpanCorruption::spans_for(inputs);
        let sentinel = |number| match tokenizer.encode_bare(&format!("<extra_id_{number}>")).as_deref() {
            Ok(&[id]) if (id as usize) < self.vocabulary => Ok(id),
            _ => {
                let cause = format!(
                    "corrupting {inputs} tokens takes {spans} sentinels, and the model's vocabulary has {number}"
                );
                let count =
                    message!("if it was made with more, give their number with {}", config_field("extra_ids", "N"));
                let remedy =
                    if number > 0 { message!("{}, or else lower {}", count, setting("input_length")) } else { count };
                Err(Diagnostic::at(tokenizer.source(), cause).remedy(remedy))
            }
        };
        let corruption = SpanCorruption::new(inputs, (0..spans).map(sentinel).collect::<Result<_>>()?, self.end_token);
        match corruption.lengths() {
            [needed, _] if needed > inputs => {
                Err(Diagnostic::input(message!("span corruption needs {} or more", setting("input_length").to(needed))))
            }
            [_, needed] if needed > targets => Err(Diagnostic::input(message!(
                "corrupting inputs of {inputs} tokens needs {} or more",
                setting("target_length").to(needed)
            ))),
            _ => Ok(corruption),
        }
    }
}

/// Empty at the end of the file.
fn next_block(rows: &mut Rows) -> Result<Vec<Record>> {
    let (mut block, mut bytes) = (Vec::new(), 0);
    while bytes < BLOCK_BYTES
        && let Some(record) = rows.next().transpose()?
    {
        bytes += size_of::<Record>() + record.prompt.len() + record.target.as_ref().map_or(0, String::len);
        block.push(record);
    }
    Ok(block)
}

struct RowEncoder<'a> {
    tokenizer: &'a Tokenizer,
    vocabulary: usize,
    /// The most tokens of an input and of a target. `None` for text to pre-train on, which is kept whole.
    pair_lengths: Option<[usize; 2]>,
}

impl RowEncoder<'_> {
    /// The results keep the rows' order, and the error is that of the first bad row.
    fn encode_all(&self, records: &[Record], threads: usize) -> Result<Vec<Encoded>> {
        let encode = |chunk: &[Record]| chunk.iter().map(|record| self.encode(record)).collect::<Result<Vec<_>>>();
        thread::scope(|scope| {
            let chunks = records.chunks(records.len().div_ceil(threads).max(256));
            let workers =
                chunks.map(|chunk| (chunk, thread::Builder::new().spawn_scoped(scope, move || encode(chunk))));
            let mut all = Vec::with_capacity(records.len());
            for (chunk, worker) in workers.collect::<Vec<_>>() {
                // A thread that cannot be had leaves its chunk to this one.
                all.extend(
                    worker.map_or_else(|_| encode(chunk), |worker| worker.join().expect("encoding does not panic"))?,
                );
            }
            Ok(all)
        })
    }

    fn encode(&self, Record { line, prompt, target, .. }: &Record) -> Result<Encoded> {
        let texts = match (self.pair_lengths, target.as_deref().filter(|target| !target.trim().is_empty())) {
            (None, _) => vec![&**prompt],
            (Some(lengths), Some(target)) => vec![enough_for(prompt, lengths[0]), enough_for(target, lengths[1])],
            (Some(_), None) => {
                return Err(Diagnostic::file(format!("line {line} has no target")).remedy(message!(
                    "fill it in, name its column with {}, or pass {} to pre-train on the text alone",
                    setting("target_column"),
                    setting("span_corruption")
                )));
            }
        };
        let mut encoded = Encoded { ids: Vec::new(), losses: [None, None] };
        for (text, loss) in texts.into_iter().zip(&mut encoded.losses) {
            let ids = self.tokenizer.encode_bare(text);
            let ids = ids.map_err(|error| message!("line {line} cannot be encoded: {}", error))?;
            if let Some(id) = ids.iter().find(|&&id| id as usize >= self.vocabulary) {
                let cause = format!("line {line} has the token {id}, and the model has only {}", self.vocabulary);
                let remedy = message!("give the model's own vocabulary with {}", setting("tokenizer"));
                return Err(Diagnostic::file(cause).remedy(remedy));
            }
            *loss = Loss::of(text, self.tokenizer.unspellable(text, &ids));
            encoded.ids.push(ids);
        }
        Ok(encoded)
    }
}

impl Data {
    pub fn examples(&self) -> usize {
        match &self.source {
            Source::Ready(batch) => batch.examples.len(),
            Source::Pairs(tokens) => tokens.sequences() / 2,
            // A last piece of one token cannot have both a kept span and a noisy one.
            Source::Text(tokens, corruption) => (tokens.ids() - 1).div_ceil(corruption.piece() as u64) as usize,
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
            Source::Pairs(tokens) => {
                Ok(Example { inputs: tokens.sequence(2 * index)?, targets: tokens.sequence(2 * index + 1)? })
            }
            Source::Text(tokens, corruption) => {
                let start = index as u64 * corruption.piece() as u64;
                Ok(corruption.apply(&tokens.read(start..tokens.ids().min(start + corruption.piece() as u64))?, noise))
            }
        }
    }
}
