//! A T5X run: its recipe is a gin file, and its steps hold Adafactor's state as T5X lays that out.

mod arrays;
mod bindings;
mod export;
mod import;
mod prepare;
mod settings;

use std::path::Path;

use relume_diagnostic::{At, Diagnostic, Result, message, setting};
use relume_formats::gin::Gin;
use relume_formats::{Checkpoint, Format, OpenOptions};
use relume_models::Recognised;
use relume_models::export::Parameters;
use relume_models::training::Trainable;

pub use self::arrays::Arrays;
pub use self::bindings::Bindings;
pub use self::prepare::{layout, prepare};
use crate::folder::another_out;
use crate::job::Job;

/// The model in T5X's layout. An error says why a T5X folder cannot describe it.
fn trainable<'a>(
    recognised: &Recognised,
    checkpoint: &'a Checkpoint,
    pieces: Option<(&str, usize)>,
) -> Result<Trainable<'a>> {
    let model = Trainable::t5x(Parameters::stored(recognised, checkpoint)?, pieces)?;
    model.check_gin(model.gin()).map(|()| model)
}

/// Opens a saved step. Refuses a `model` whose network or count of sentinels is not its, as an override can make it.
fn open_step(job: &Job<'_>, step: &Path, model: &Trainable<'_>) -> Result<(Checkpoint, Recognised)> {
    let extra_ids = job.tokenizer_files.extra_ids;
    let mut checkpoint = relume_formats::open(step, &OpenOptions { format: Some(Format::T5x), ..Default::default() })?;
    let recognised = relume_models::recognise(&mut checkpoint, &[]);
    let recognised = recognised.ok_or_else(|| Diagnostic::at(step, "it is not a T5").remedy(another_out()))?;

    let own = Gin::parse(trainable(&recognised, &checkpoint, None).at(step)?.gin()).at(step)?;
    let given = Gin::parse(model.gin()).at(step)?;
    let network = own.bindings().filter(|(key, _)| key.starts_with("T5Config.") && !key.ends_with("dropout_rate"));
    let changed = network.filter(|(key, value)| given.get(key) != Some(value));
    let sentinels = |recognised: &Recognised| recognised.config.get("extra_ids")?.as_u64();
    let counts = sentinels(&recognised).zip(sentinels(job.recognised));
    let recounted = counts.filter(|&(own, given)| own != given && own != extra_ids as u64);
    let mut differences = changed.map(|(key, value)| format!("{key} = {value}"));
    if let Some(binding) = differences.next().or(recounted.map(|(own, _)| format!("extra_ids = {own}"))) {
        return Err(
            job.not_the_same(message!("another model or another {}, as it has {binding}", setting("overrides")))
        );
    }
    Ok((checkpoint, recognised))
}
