//! Octo for its own loader, which builds the model from the three files beside the tree.

use super::{Config, fresh, naming};
use crate::draft::Result;
use crate::export::{Extras, Parameters, SideFile, beside};
use crate::naming::Naming;

pub fn lay_out(c: &Config, from: &Parameters<'_>, extras: &mut Extras) -> Result<Naming> {
    let source = from.source;
    if from.seed.is_some() {
        let config = source.settings.config.clone().ok_or("Octo needs its config.json, and there is none")?;
        extras.files.push(("config.json", SideFile::Json(config.into())));
        extras.files.push(("dataset_statistics.json", SideFile::Json(fresh::identity_statistics(c))));
        extras.files.push(("example_batch.msgpack", SideFile::Arrays(fresh::example_batch(c))));
    } else {
        let names = ["config.json", "dataset_statistics.json", "example_batch.msgpack"];
        extras.files.extend(names.into_iter().filter_map(|name| Some((name, beside(source, name)?))));
        // Its other heads play no part here, but the config names them.
        for other in from.naming.unused.iter().filter_map(|name| source.get(name)) {
            extras.tensors.push((other.name.clone(), other.read().map_err(|error| error.to_string())?));
        }
    }
    Ok(naming::enumerate(c))
}
