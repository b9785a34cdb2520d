use std::io;

use anyhow::{Result, bail};
use relume::{Answer, Completion, Delta, GenerateOptions, Job, Model, TokenizerUse, Work};

use super::until_failure;
use crate::arguments::{ChatFlags, Labels, Runtime, Sampling, Speculation, Texts, UsageError, warn_of_unspellable};
use crate::terminal;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    runtime: Runtime,
    #[command(flatten)]
    speculation: Speculation,
    #[command(flatten)]
    texts: Texts,
    /// The prompt as ids, which needs no tokenizer
    #[arg(long, value_name = "1,2,3", value_delimiter = ',', conflicts_with_all = ["prompt", "input", "RowFlags", "ChatFlags"])]
    tokens: Option<Vec<u32>>,
    #[command(flatten)]
    chat: ChatFlags,
    /// Give each row the likeliest of these labels; \, is a comma within one
    #[arg(long, value_name = "A,B,C", requires = "input", conflicts_with_all = ["prompt", "tokens", "Sampling", "Speculation"], allow_hyphen_values = true, help_heading = "Rows")]
    labels: Option<Labels>,
    /// Print a line of JSON for each prompt
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    sampling: Sampling,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let options = self.sampling.options(|options| self.chat.apply(options))?;
        if (self.sampling.beams > Some(1) || options.n_best > 1) && self.speculation.is_wanted() {
            bail!(UsageError("beam search does not guess; drop --beams, or --lookup and --draft".into()));
        }
        if let Some(ids) = &self.tokens {
            let model = self.speculation.apply(self.runtime.load(TokenizerUse::IfPresent)?, &self.runtime)?;
            return self.answer(&model, ids, &options);
        }
        let work = match self.labels.clone() {
            Some(Labels(labels)) => Work::Classify { labels },
            None => Work::Generate(options.clone().into()),
        };
        if let Some(job) = self.texts.job(work, self.chat.framing())? {
            return self.answer_all(&job, &self.load()?);
        }
        let (text, model) = (self.texts.prompt()?, self.load()?);
        let prompt = model.encode_framed(&text, self.chat.framing().as_ref())?;
        warn_of_unspellable(&model, &text);
        self.answer(&model, &prompt, &options)
    }

    fn load(&self) -> Result<Model> {
        let model = self.runtime.load(TokenizerUse::Required)?;
        self.chat.check(&model)?;
        self.speculation.apply(model, &self.runtime)
    }

    fn answer(&self, model: &Model, prompt: &[u32], options: &GenerateOptions) -> Result<()> {
        let (mut written, mut reply) = (Ok(()), terminal::Reply::default());
        let is_streamed = !self.json && options.n_best == 1;
        let show = |delta: Delta| until_failure(&mut written, if is_streamed { reply.show(&delta) } else { Ok(()) });
        let completion = model.stream(prompt, options, show)?;
        reply.end_reasoning();
        written?;
        if self.json {
            terminal::json_line(&completion)?;
        } else if !is_streamed {
            print_line(&completion)?;
        } else {
            terminal::line(&if completion.text.is_some() { String::new() } else { ids(&completion.tokens) })?;
        }
        let is_empty = completion.tokens.len() == 1 && completion.text.as_deref() == Some("");
        if is_empty && !options.chat && self.tokens.is_none() && model.has_chat_template() {
            terminal::note("the answer is empty; this model has a chat template, which --chat applies");
        }
        self.sampling.cut_short(&completion, model).iter().for_each(|why| terminal::note(format!("the answer {why}")));
        Ok(())
    }

    fn answer_all(&self, job: &Job, model: &Model) -> Result<()> {
        let print = |answer: &Answer| match answer {
            Answer::Completion(completion) => print_line(completion),
            Answer::Label { label, .. } => terminal::line(&terminal::printable(label)),
            _ => unreachable!("the work is to generate or to classify"),
        };
        let mut cut = Vec::new();
        self.texts.run(job, model, self.json, print, |answer| {
            if let Answer::Completion(completion) = answer {
                cut.extend(self.sampling.cut_short(completion, model));
            }
        })?;
        cut.first().iter().for_each(|why| terminal::note(format!("{} of the answers {why}", cut.len())));
        Ok(())
    }
}

/// Line ends within an answer are spelled out, so that answer N is on line N. The n best have a line each, after their
/// scores.
fn print_line(completion: &Completion) -> io::Result<()> {
    let line = |text: &Option<String>, tokens| {
        text.as_deref().map_or_else(|| ids(tokens), |text| terminal::printable(text).into())
    };
    if completion.beams.is_empty() {
        return terminal::line(&line(&completion.text, &completion.tokens));
    }
    completion
        .beams
        .iter()
        .try_for_each(|beam| terminal::line(&format!("{:.4}\t{}", beam.score, line(&beam.text, &beam.tokens))))
}

fn ids(tokens: &[u32]) -> String {
    tokens.iter().map(u32::to_string).collect::<Vec<_>>().join(",")
}
