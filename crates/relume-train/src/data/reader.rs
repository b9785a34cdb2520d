//! Checks and tokenises a data file from end to end.

use std::path::Path;

use relume_data::{Record, Rows};
use relume_diagnostic::{At, Diagnostic, Result, command, config_field, message, setting};
use relume_models::{Facts, Kind};
use relume_text::Tokenizer;

use super::encoder::{RowEncoder, Task};
use super::unspellable::Unspellable;
use super::{Data, EncodeChat, Limits, Source, SpanCorruption, TokenFile, has_extension, is_ready_batch, ready};
use crate::options::TrainOptions;

/// Rows are tokenised together, on all threads, until they have so many bytes.
const BLOCK_BYTES: usize = 1 << 20;
/// A decoder's text is tokenised in passages of about so many bytes, as a line alone would be spelled differently.
const PASSAGE_BYTES: usize = 16 << 10;

/// How data files are read.
pub struct Reader<'a> {
    pub tokenizer: Option<&'a Tokenizer>,
    pub encode_chat: &'a EncodeChat<'a>,
    pub options: &'a TrainOptions,
    pub lengths: [usize; 2],
    pub model: &'a Facts,
    pub threads: usize,
    /// A folder with room for the ids.
    pub scratch: &'a Path,
    /// Is told of choices and warnings.
    pub note: &'a dyn Fn(&Diagnostic),
}

impl Reader<'_> {
    /// If `is_strict`, a file is refused when the vocabulary cannot spell more than one row in a hundred.
    pub fn read(&self, path: &Path, is_strict: bool) -> Result<Data> {
        if is_ready_batch(path) {
            return ready::read(path, self.model);
        }
        let no_tokenizer =
            || Diagnostic::at(path, "text needs a tokenizer").remedy(message!("pass {}", setting("tokenizer")));
        let (limits, tokenizer) = (self.limits()?, self.tokenizer.ok_or_else(no_tokenizer)?);
        let ends = self.model.end_tokens.iter().chain(tokenizer.end_tokens().iter().filter(|_| self.is_decoder()));
        let end_tokens: Vec<_> = ends.copied().filter(|&id| (id as usize) < self.model.vocabulary).collect();
        let &end_token = end_tokens.first().ok_or_else(|| {
            Diagnostic::input("the model has no end token")
                .remedy(message!("give one with {}", config_field("end_tokens", 1)))
        })?;
        let is_running_text = self.options.span_corruption || has_extension(path, "txt");
        let corruption = is_running_text && !self.is_decoder();
        let corruption = corruption.then(|| self.corruption(tokenizer, end_token)).transpose()?;

        let mut rows = match is_running_text {
            true => Rows::open(path, &self.options.columns)?,
            false => Rows::open_examples(path, &self.options.columns, self.is_decoder())?,
        };
        let task = if is_running_text { Task::RunningText } else { self.task(&rows, tokenizer) };
        if self.options.chat && task != Task::Chats {
            return Err(Diagnostic::at(path, "it has no answers to put into a chat").remedy(message!(
                "name their column with {}, or leave out {}",
                setting("target_column"),
                setting("chat")
            )));
        }
        rows.remarks(!is_running_text).iter().for_each(self.note);
        let (vocabulary, encode_chat) = (self.model.vocabulary, self.encode_chat);
        let encoder = RowEncoder { tokenizer, encode_chat, vocabulary, end_tokens: &end_tokens, limits, task };

        let (mut tokens, mut unspellable) = (TokenFile::new(self.scratch)?, Unspellable::default());
        let (mut longest, mut cut, mut line) = ([0, 0], 0, None);
        while let mut block = next_block(&mut rows)?
            && !block.is_empty()
        {
            if is_running_text && self.is_decoder() {
                block = passages(block, &mut line);
            }
            for (record, encoded) in block.iter().zip(encoder.encode_all(&block, self.threads).at(path)?) {
                unspellable.add_row(record.line, encoded.lost);
                cut += usize::from(encoded.is_cut);
                for pair in encoded.sequences.chunks_exact(2) {
                    let lengths = limits.by_stack([pair[0].len(), pair[1].len()]);
                    longest = [longest[0].max(lengths[0]), longest[1].max(lengths[1])];
                }
                tokens.push(&encoded.sequences, !is_running_text, encoded.identity.as_deref())?;
            }
        }
        unspellable.report(path, is_strict)?.iter().for_each(self.note);
        if cut > 0 {
            (self.note)(&cut_warning(path, cut, limits, self.model.context));
        }
        if is_running_text && self.is_decoder() {
            tokens.push(&[vec![end_token]], false, None)?;
        }
        let fingerprint = tokens.finish()?;
        let source = match corruption {
            _ if !is_running_text => Source::Pairs(tokens),
            _ if tokens.ids() < 2 => {
                return Err(Diagnostic::at(path, "it has too little text to learn from; add more"));
            }
            Some(corruption) => {
                longest = corruption.lengths();
                Source::Corrupted(tokens, corruption)
            }
            None => {
                let start = tokenizer.with_special_tokens(&[]);
                let piece = self.lengths[0].min(self.model.context).saturating_sub(start.len()).max(1);
                longest = [0, start.len() + piece.min(tokens.ids() as usize)];
                Source::Text { tokens, start, piece }
            }
        };
        Ok(Data { source, limits, fingerprint, longest })
    }

    fn is_decoder(&self) -> bool {
        self.model.kind == Kind::Decoder
    }

    fn task(&self, rows: &Rows, tokenizer: &Tokenizer) -> Task {
        let note = |note| (self.note)(&Diagnostic::at(rows.name(), Diagnostic::note(note)));
        if self.is_decoder() && rows.has_only_text(&self.options.columns) {
            note(message!(
                "it has no targets, so the whole of each text is learned; {} names a column of answers",
                setting("target_column")
            ));
            return Task::Documents;
        } else if self.options.chat {
            return Task::Chats;
        } else if self.is_decoder() && !rows.has_chats() && tokenizer.chat_template().is_some() {
            let (run, chat) = (command("run"), setting("chat"));
            note(message!(
                "prompts are learned as they are, for {} without the chat template; {} applies it",
                run,
                chat
            ));
        }
        Task::Pairs
    }

    fn limits(&self) -> Result<Limits> {
        let ([input, target], context) = (self.lengths, self.model.context);
        // A decoder's usual lengths shrink to its context.
        let asked = [self.options.input_length, self.options.target_length];
        let lengths = if self.is_decoder() { asked } else { self.lengths.map(Some) };
        if let Some(length) = lengths.into_iter().flatten().find(|&length| length > context) {
            let cause = format!("a length of {length} tokens is beyond the model's context of {context}");
            return Err(Diagnostic::input(cause).remedy(message!(
                "lower it with {} or {}, or raise the context with {}",
                setting("input_length"),
                setting("target_length"),
                config_field("context", "N")
            )));
        } else if !self.is_decoder() {
            return Ok(Limits::Apart(self.lengths));
        }
        let total = input.saturating_add(target).min(context).max(4);
        let fraction = input as f64 / (input as f64 + target as f64);
        Ok(Limits::Together { total, input: ((fraction * total as f64).round() as usize).clamp(2, total - 2) })
    }

    fn corruption(&self, tokenizer: &Tokenizer, end_token: u32) -> Result<SpanCorruption> {
        let [inputs, targets] = self.lengths;
        let spans = SpanCorruption::spans_for(inputs);
        let sentinel = |number| match tokenizer.encode_bare(&format!("<extra_id_{number}>")).as_deref() {
            Ok(&[id]) if (id as usize) < self.model.vocabulary => Ok(id),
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
        let corruption = SpanCorruption::new(inputs, (0..spans).map(sentinel).collect::<Result<_>>()?, end_token);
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

fn cut_warning(path: &Path, rows: usize, limits: Limits, context: usize) -> Diagnostic {
    let remedy = message!("{} and {} allow more", setting("input_length"), setting("target_length"));
    let (length, remedy) = match limits {
        Limits::Apart([inputs, targets]) => (format!("an input of {inputs} tokens and a target of {targets}"), remedy),
        Limits::Together { total, .. } if total < context => (format!("{total} tokens"), remedy),
        Limits::Together { total, .. } => (format!("{total} tokens"), "that is the model's whole context".into()),
    };
    Diagnostic::warning(Diagnostic::at(path, format!("{rows} rows are cut to {length}"))).remedy(remedy)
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

/// Joins lines as the file has them, with its blank ones. `last` is the number of the line before these.
fn passages(lines: Vec<Record>, last: &mut Option<usize>) -> Vec<Record> {
    let mut passages = Vec::<Record>::new();
    for mut line in lines {
        let breaks = last.replace(line.line).map_or(0, |last| line.line.saturating_sub(last).max(1));
        line.prompt.insert_str(0, &"\n".repeat(breaks));
        match passages.last_mut().filter(|passage| passage.prompt.len() < PASSAGE_BYTES) {
            Some(passage) => passage.prompt += &line.prompt,
            None => passages.push(line),
        }
    }
    passages
}
