use anyhow::Result;
use relume::{Answer, Score, TokenizerUse, Work};

use crate::arguments::{Runtime, Texts, warn_of_unspellable};
use crate::terminal;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    runtime: Runtime,
    #[command(flatten)]
    texts: Texts,
    /// Score this as the answer to each prompt [default: the file's targets, or else the prompt itself]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, conflicts_with = "target_column")]
    target: Option<String>,
    /// Print a line of JSON for each text
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let print = |answer: &Answer| {
            let Answer::Score(score) = answer else { unreachable!("the work is to score") };
            terminal::line(&describe(*score))
        };
        if let Some(job) = self.texts.job(Work::Score { target: self.target.clone() }, None)? {
            let summary =
                self.texts.run(&job, &self.runtime.load(TokenizerUse::Required)?, self.json, print, |_| {})?;
            if let Some(score) = summary.score.filter(|_| summary.rows > 1) {
                terminal::say(&format!("in all: {}", describe(score)));
            }
            return Ok(());
        }
        let (text, model) = (self.texts.prompt()?, self.runtime.load(TokenizerUse::Required)?);
        let continuation = model.continuation(&text, self.target.as_deref())?;
        warn_of_unspellable(&model, &text);
        let answer = Answer::Score(model.score(&[continuation])?[0]);
        Ok(if self.json { terminal::json_line(&answer) } else { print(&answer) }?)
    }
}

fn describe(Score { log_likelihood, tokens, perplexity, .. }: Score) -> String {
    format!("log-likelihood {log_likelihood:.4} over {tokens} tokens, perplexity {perplexity:.4}")
}
