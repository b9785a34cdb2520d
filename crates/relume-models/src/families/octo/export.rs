//! Octo for its own loader, which builds the model from the files beside the tree.

use relume_diagnostic::Result;

use super::config::Config;
use super::example::EXAMPLE_BATCH;
use super::statistics::STATISTICS;
use super::training::FINETUNE_CONFIG;
use super::{fresh, naming};
use crate::contract::{Extras, Naming, ParameterReader, SideFile, beside};

pub fn lay_out(c: &Config, from: &ParameterReader<'_>, extras: &mut Extras) -> Result<Naming> {
    let source = from.source;
    extras.keeps_settings = true;
    // A model that comes from `config.json` alone was read without it.
    let finetune = beside(source, FINETUNE_CONFIG).filter(|_| !source.tensors.is_empty());
    extras.files.extend(finetune.map(|file| (FINETUNE_CONFIG, file)));
    if from.is_fresh() {
        let config = source.settings.config.clone().ok_or("Octo needs its config.json, and there is none")?;
        extras.files.push(("config.json", SideFile::Json(config.into())));
        extras.files.push((STATISTICS, SideFile::Json(fresh::identity_statistics(c))));
        extras.files.push((EXAMPLE_BATCH, SideFile::Arrays(fresh::example_batch(c))));
    } else {
        let names = ["config.json", STATISTICS, EXAMPLE_BATCH];
        extras.files.extend(names.into_iter().filter_map(|name| Some((name, beside(source, name)?))));
        // Its other heads play no part here, but the config names them.
        for other in from.naming.unused.iter().filter_map(|name| source.get(name)) {
            extras.tensors.push((other.name.clone(), other.read()?));
        }
    }
    Ok(naming::enumerate(c))
}
