use std::io;

use anyhow::{Result, bail};
use relume::{Completion, Delta, GenerateOptions, Model, TokenizerUse};

use super::until_failure;
use crate::arguments::{Inputs, Runtime, Sampling, Speculation, Texts, UsageError};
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
    #[arg(long, value_name = "1,2,3", value_delimiter = ',', conflicts_with_all = ["prompt", "input"])]
    tokens: Option<Vec<u32>>,
    /// Put each prompt into the model's chat template, as a user's message
    #[arg(long, conflicts_with = "tokens")]
    chat: bool,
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
        let (inputs, model) = (self.texts.read()?, self.runtime.load(TokenizerUse::Required)?);
        if self.chat && !model.has_chat_template() {
            bail!("the model has no chat template; give it the prompt as plain text");
        }
        let prompts = inputs.prepare(&model, |prompt, _| {
            if self.chat { model.encode_chat(&[("user", prompt)]) } else { model.encode(prompt) }
        })?;
        let model = self.speculation.apply(model, &self.runtime)?;
        if self.texts.input.is_some() {
            self.answer_all(&model, &inputs, &prompts, &options)
        } else {
            self.answer(&model, &prompts[0], &options)
        }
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

    fn answer_all(
        &self,
        model: &Model,
        inputs: &Inputs,
        prompts: &[Vec<u32>],
        options: &GenerateOptions,
    ) -> Result<()> {
        let (bar, mut written, mut cut) = (terminal::progress(prompts.len(), "prompts"), Ok(()), Vec::new());
        let mut indices = 0..;
        model.generate_all(prompts, options, self.texts.batch, |completion| {
            bar.inc(1);
            cut.extend(self.sampling.cut_short(&completion, model));
            let index = indices.next().expect("the range has no end");
            let print = || if self.json { inputs.print_json(index, &completion) } else { print_line(&completion) };
            until_failure(&mut written, bar.suspend(print))
        })?;
        drop(bar);
        cut.first().iter().for_each(|why| terminal::note(format!("{} of the answers {why}", cut.len())));
        Ok(written?)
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
