//! Works out RWKV-6's config from its tensors. The shapes give all of it but the key clamp.

use relume_diagnostic::{Result, config_field, message};
use relume_formats::Checkpoint;

use super::config::Config;
use crate::contract::{ConfigBuilder, SettingsFile, check};
use crate::families::rwkv::naming::Names;
use crate::families::rwkv::stack::EPSILON;

pub fn from_shapes(names: &Names, checkpoint: &Checkpoint, builder: &mut ConfigBuilder<'_>) -> Result<()> {
    let marker = names.time_tensor(0, "time_mix_k");
    check(
        checkpoint.get(&marker).is_none(),
        format!("it has {marker}, so it is RWKV-4 or RWKV-5; relume runs RWKV-6 and RWKV-7"),
    )?;
    let stack = names.stack(checkpoint, "time_faaaa")?;
    let rank = |leaf: &str| names.time_sides(checkpoint, 0, leaf).map(|[rank, _]| rank);
    builder.set_all(&Config::new(stack, rank("time_maa_w2")?, rank("time_decay_w2")?, false));
    let because = message!("as in the general models; the Sudoku model needs {}", config_field("key_clamp", true));
    builder.assume("key_clamp", false, because);

    let json = SettingsFile::config_json(checkpoint);
    if let Some(divisor) = json.get::<f64>("head_size_divisor")? {
        builder.set("head_epsilon", 1e-5 * divisor * divisor);
    }
    if let Some(ends) =
        SettingsFile::generation_json(checkpoint).tokens("eos_token_id")?.or(json.tokens("eos_token_id")?)
    {
        builder.set("end_tokens", ends);
    }
    let is_usual = json.get::<f32>("layer_norm_epsilon")?.is_none_or(|epsilon| epsilon == EPSILON);
    check(is_usual, "config.json: only a layer_norm_epsilon of 1e-5 is implemented")
}
