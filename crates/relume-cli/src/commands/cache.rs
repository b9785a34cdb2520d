//! `list`, `pull` and `rm`.

use std::time::Duration;

use anyhow::Result;
use indicatif::{HumanBytes, HumanDuration};
use relume::CachedModel;

use crate::arguments::Source;
use crate::terminal::{self, printable};

#[derive(clap::Args)]
pub struct List {
    /// Print a line of JSON for each model
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
#[command(mut_arg("model", |model| model.help("A Hugging Face owner/name, or owner/name/file.gguf")))]
pub struct Pull {
    #[command(flatten)]
    source: Source,
}

#[derive(clap::Args)]
pub struct Remove {
    /// As `relume list` names them; every revision goes, for other programs that share the cache too
    #[arg(required = true, value_name = "MODEL")]
    models: Vec<String>,
}

impl List {
    pub fn run(self) -> Result<()> {
        let models = relume::cached_models()?;
        if self.json {
            return Ok(models.iter().try_for_each(terminal::json_line)?);
        }
        let width = models.iter().map(|model| printable(&model.name).chars().count()).max().unwrap_or(0);
        for CachedModel { name, bytes, modified, .. } in &models {
            let (size, age) = (HumanBytes(*bytes).to_string(), modified.elapsed().unwrap_or(Duration::ZERO));
            terminal::line(&format!("{:width$}  {size:>10}  {} ago", printable(name), HumanDuration(age)))?;
        }
        let (size, folder) = (HumanBytes(models.iter().map(|model| model.bytes).sum()), relume::cache_folder());
        terminal::say(&match models.len() {
            0 => format!("there are no models in {}; `relume pull owner/name` fetches one", folder.display()),
            _ => format!("{size} in {}", folder.display()),
        });
        Ok(())
    }
}

impl Pull {
    pub fn run(self) -> Result<()> {
        let name = self.source.model.to_string_lossy();
        let path = relume::pull(&name, &self.source.options(false))?;
        let own = relume::cached_models()?.into_iter().find(|model| path.starts_with(&model.path));
        let size = own.map(|model| format!(", {}", HumanBytes(model.bytes))).unwrap_or_default();
        terminal::say(&format!("{name} is in the cache{size}"));
        Ok(terminal::line(&printable(&path.to_string_lossy()))?)
    }
}

impl Remove {
    pub fn run(self) -> Result<()> {
        for CachedModel { name, bytes, .. } in relume::remove_cached(&self.models)? {
            terminal::say(&format!("removed {name}, {}", HumanBytes(bytes)));
        }
        Ok(())
    }
}
