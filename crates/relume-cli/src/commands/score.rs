use anyhow::Result;
use relume::{Score, TokenizerUse};

use crate::arguments::{Runtime, Texts};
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
        let inputs = self.texts.read_rows(self.target.is_none())?;
        let model = self.runtime.load(TokenizerUse::Required)?;
        let texts =
            inputs.prepare(&model, |prompt, target| model.continuation(prompt, self.target.as_deref().or(target)))?;
        let (bar, mut all) = (terminal::progress(texts.len(), "texts"), Vec::new());
        for batch in texts.chunks(self.texts.batch.get()) {
            for score in model.score(batch)? {
                bar.inc(1);
                bar.suspend(|| {
                    if self.json { inputs.print_json(all.len(), &score) } else { terminal::line(&describe(score)) }
                })?;
                all.push(score);
            }
        }
        drop(bar);
        if all.len() > 1 {
            terminal::say(&format!("in all: {}", describe(all.into_iter().sum())));
        }
        Ok(())
    }
}

fn describe(Score { log_likelihood, tokens, perplexity, .. }: Score) -> String {
    format!("log-likelihood {log_likelihood:.4} over {tokens} tokens, perplexity {perplexity:.4}")
}
