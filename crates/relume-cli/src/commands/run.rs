use std::io;

use anyhow::{Result, bail};
use relume::{Answer, Completion, Delta, GenerateOptions, Job, Model, TokenizerUse, Work};

use super::until_failure;
use crate::arguments::{Labels, Runtime, Sampling, Speculation, Texts, UsageError, warn_of_unspellable};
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
    #[arg(long, value_name = "1,2,3", value_delimiter = ',', conflicts_with_all = ["prompt", "input", "RowFlags"])]
    tokens: Option<Vec<u32>>,
    /// Put each prompt into the model's chat template, as a user's message
    #[arg(long, conflicts_with = "tokens")]
    chat: bool,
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
        let options = self.sampling.options(|options| options.chat = self.chat)?;
        if self.sampling.beams > Some(1) && self.speculation.is_wanted() {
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
        if let Some(job) = self.texts.job(work, self.chat.then(Default::default))? {
            return self.answer_all(&job, &self.load()?);
        }
        let (text, model) = (self.texts.prompt()?, self.load()?);
        let prompt = if self.chat { model.encode_chat(&[("user", &text)]) } else { model.encode(&text) }?;
        warn_of_unspellable(&model, &text);
        self.answer(&model, &prompt, &options)
    }

    fn load(&self) -> Result<Model> {
        let model = self.runtime.load(TokenizerUse::Required)?;
        if self.chat && !model.has_chat_template() {
            bail!("the model has no chat template; give it the prompt as plain text");
        }
        self.speculation.apply(model, &self.runtime)
    }

    fn answer(&self, model: &Model, prompt: &[u32], options: &GenerateOptions) -> Result<()> {
        let (mut written, mut reply) = (Ok(()), terminal::Reply::default());
        let show = |delta: Delta| until_failure(&mut written, if self.json { Ok(()) } else { reply.show(&delta) });
        let completion = model.stream(prompt, options, show)?;
        reply.end_reasoning();
        written?;
        if self.json {
            terminal::json_line(&completion)?;
        } else {
            terminal::line(&if completion.text.is_some() { String::new() } else { ids(&completion) })?;
        }
        let is_empty = completion.tokens.len() == 1 && completion.text.as_deref() == Some("");
        if is_empty && !self.chat && self.tokens.is_none() && model.has_chat_template() {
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

/// Line ends within an answer are spelled out, so that answer N is on line N.
fn print_line(completion: &Completion) -> io::Result<()> {
    match &completion.text {
        Some(text) => terminal::line(&terminal::printable(text)),
        None => terminal::line(&ids(completion)),
    }
}

fn ids(completion: &Completion) -> String {
    completion.tokens.iter().map(u32::to_string).collect::<Vec<_>>().join(",")
}
