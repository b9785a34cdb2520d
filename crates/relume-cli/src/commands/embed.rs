use anyhow::Result;
use relume::TokenizerUse;
use serde::Serialize;

use crate::arguments::{Runtime, Texts};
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

#[derive(Serialize)]
struct Line {
    embedding: Vec<f32>,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let (inputs, model) = (self.texts.read()?, self.runtime.load(TokenizerUse::Required)?);
        let prompts = inputs.prepare(&model, |prompt, _| model.encode_for_embedding(prompt))?;
        let pooling = if self.pooling == Pooling::Last { relume::Pooling::Last } else { relume::Pooling::Mean };
        let (bar, mut index) = (terminal::progress(prompts.len(), "texts"), 0);
        for batch in prompts.chunks(self.texts.batch.get()) {
            for mut embedding in model.embed(&batch.iter().map(Vec::as_slice).collect::<Vec<_>>(), pooling)? {
                if self.normalize {
                    relume::normalize(&mut embedding);
                }
                bar.inc(1);
                bar.suspend(|| match self.json {
                    true => inputs.print_json(index, &Line { embedding }),
                    false => terminal::line(&embedding.iter().map(f32::to_string).collect::<Vec<_>>().join(" ")),
                })?;
                index += 1;
            }
        }
        Ok(())
    }
}
