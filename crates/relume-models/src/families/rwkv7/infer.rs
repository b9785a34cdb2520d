//! Works out RWKV-7's config from its tensors, whose shapes give all of it.

use relume_diagnostic::{Diagnostic, Result};
use relume_formats::Checkpoint;

use super::config::{Config, Ranks};
use crate::families::rwkv::naming::Names;

pub fn from_shapes(names: &Names, checkpoint: &Checkpoint) -> Result<Config> {
    if let Some(tensor) = checkpoint.parameters().find(|tensor| tensor.name.contains(".s_emb")) {
        let cause = format!("it has {}, so it is RWKV-7 with DeepEmbed, which relume does not implement", tensor.name);
        return Err(Diagnostic::file(cause));
    }
    let stack = names.stack(checkpoint, "r_k")?;
    let rank = |layer: usize, leaf: &str| names.time_sides(checkpoint, layer, leaf).map(|[rank, _]| rank);
    // The first layer has no value residual, whatever it stores.
    let v = if stack.layers > 1 { rank(1, "v2")? } else { 1 };
    Ok(Config::new(stack, Ranks { w: rank(0, "w2")?, a: rank(0, "a2")?, v, g: rank(0, "g2")? }))
}
