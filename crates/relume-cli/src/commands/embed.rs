use anyhow::Result;
use relume::{Answer, TokenizerUse, Work};

use crate::arguments::{Runtime, Texts, warn_of_unspellable};
use crate::terminal;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    runtime: Runtime,
    #[command(flatten)]
    texts: Texts,
    /// How the tokens' vectors become one
    #[arg(long, default_value = "mean")]
    pooling: Pooling,
    /// Scale each vector to length 1
    #[arg(long)]
    normalize: bool,
    /// Print a line of JSON for each text
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Pooling {
    Mean,
    Last,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let pooling = if self.pooling == Pooling::Last { relume::Pooling::Last } else { relume::Pooling::Mean };
        let print = |answer: &Answer| {
            let Answer::Embedding { embedding } = answer else { unreachable!("the work is to embed") };
            terminal::line(&embedding.iter().map(f32::to_string).collect::<Vec<_>>().join(" "))
        };
        if let Some(job) = self.texts.job(Work::Embed { pooling, normalize: self.normalize }, None)? {
            let model = self.runtime.load(TokenizerUse::Required)?;
            return self.texts.run(&job, &model, self.json, print, |_| {}).map(drop);
        }
        let (text, model) = (self.texts.prompt()?, self.runtime.load(TokenizerUse::Required)?);
        let ids = model.encode_for_embedding(&text)?;
        warn_of_unspellable(&model, &text);
        let mut embedding = model.embed(&[&ids], pooling)?.remove(0);
        if self.normalize {
            relume::normalize(&mut embedding);
        }
        let answer = Answer::Embedding { embedding };
        Ok(if self.json { terminal::json_line(&answer) } else { print(&answer) }?)
    }
}
