//! Works out RWKV-6's config from its tensors. The shapes give all of it but the key clamp.

use relume_diagnostic::{Result, config_field, message};
use relume_formats::Checkpoint;

use super::config::Config;
use super::naming::Names;
use crate::contract::{ConfigBuilder, SettingsFile, check, count_layers, shape_of};

pub fn from_shapes(names: &Names, checkpoint: &Checkpoint, builder: &mut ConfigBuilder<'_>) -> Result<()> {
    let of_time = |leaf: &str| format!("{}0.{}.{leaf}", names.blocks, names.time);
    for (leaf, version) in [("r_k", "RWKV-7"), ("time_mix_k", "RWKV-4 or RWKV-5")] {
        let refusal = format!("it has {}, so it is {version}; relume runs only RWKV-6", of_time(leaf));
        check(checkpoint.get(&of_time(leaf)).is_none(), refusal)?;
    }
    let sides = |name: &str| match shape_of(checkpoint, &[name]) {
        Some(&[.., rows, columns]) => Ok((rows, columns)),
        _ => Err(format!("the parameter {name} is missing or is not a matrix")),
    };
    let (vocabulary, width) = sides(&format!("{}.weight", names.embedding))?;
    let config = Config {
        vocabulary,
        width,
        layers: count_layers(checkpoint, names.blocks),
        head_size: sides(&of_time("time_faaaa"))?.1,
        hidden: sides(&format!("{}0.{}.key.weight", names.blocks, names.channel))?.0,
        mix_rank: sides(&of_time("time_maa_w2"))?.0,
        decay_rank: sides(&of_time("time_decay_w2"))?.0,
        ..Config::usual()
    };
    builder.set_all(&config);
    let because = message!("as in the general models; the Sudoku model needs {}", config_field("key_clamp", true));
    builder.assume("key_clamp", false, because);

    let json = SettingsFile::config_json(checkpoint);
    if let Some(divisor) = json.get::<f64>("head_size_divisor")? {
        builder.set("head_epsilon", 1e-5 * divisor * divisor);
    }
    let epsilon = json.get::<f32>("layer_norm_epsilon")?;
    check(
        epsilon.is_none_or(|epsilon| epsilon == 1e-5),
        "config.json: only a layer_norm_epsilon of 1e-5 is implemented",
    )
}
