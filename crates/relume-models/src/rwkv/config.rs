//! RWKV-6's config. The shapes give all of it but the key clamp.

use relume_formats::Checkpoint;
use serde::{Deserialize, Serialize};

use super::naming::Names;
use crate::draft::{Draft, Result, Source, check, check_sizes};
use crate::naming::{MOST_LAYERS, count_layers, shape_of};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Config {
    pub vocabulary: usize,
    pub width: usize,
    pub layers: usize,
    pub head_size: usize,
    /// The width of channel mixing.
    pub hidden: usize,
    /// The low ranks through which a token sets its own mix, and its decay.
    pub mix_rank: usize,
    pub decay_rank: usize,
    pub key_clamp: bool,
    /// Whether the embedding has yet to be normalised. A graph's is stored so.
    pub embedding_norm: bool,
    /// That of the norm over each head.
    pub head_epsilon: f32,
    pub context: usize,
    pub end_tokens: Vec<u32>,
}

impl Config {
    /// All but the sizes. The state does not grow, so the context is as long as any size may be.
    pub(super) fn usual() -> Self {
        let (vocabulary, width, layers, head_size, hidden, mix_rank, decay_rank) = Default::default();
        let (key_clamp, embedding_norm, head_epsilon, context, end_tokens) = (false, true, 64e-5, 1 << 24, vec![0]);
        Self {
            vocabulary,
            width,
            layers,
            head_size,
            hidden,
            mix_rank,
            decay_rank,
            key_clamp,
            embedding_norm,
            head_epsilon,
            context,
            end_tokens,
        }
    }

    pub(super) fn check(&self) -> Result<()> {
        check_sizes(&[
            ("vocabulary", self.vocabulary),
            ("width", self.width),
            ("layers", self.layers),
            ("head_size", self.head_size),
            ("hidden", self.hidden),
            ("mix_rank", self.mix_rank),
            ("decay_rank", self.decay_rank),
            ("context", self.context),
        ])?;
        check(self.layers <= MOST_LAYERS, format!("over {MOST_LAYERS} layers"))?;
        check(self.width.is_multiple_of(self.head_size), "width must be a multiple of head_size")?;
        check(self.head_epsilon >= 0.0 && self.head_epsilon.is_finite(), "head_epsilon must not be negative")
    }
}

pub fn propose(config: &Config, draft: &mut Draft) {
    // By way of text, so that 1e-5 does not show as 9.999999747378752e-6.
    let text = serde_json::to_string(config).expect("configs are plain data");
    draft.fields = serde_json::from_str(&text).expect("a struct is an object");
}

pub fn infer(names: &Names, checkpoint: &Checkpoint, draft: &mut Draft) -> Result<()> {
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
    propose(&config, draft);
    draft.assume("key_clamp", false, "as in the general models; the Sudoku model needs --set key_clamp=true");

    let json = Source::new("config.json", checkpoint.settings.config.as_ref());
    if let Some(divisor) = json.get::<f64>("head_size_divisor")? {
        draft.set("head_epsilon", 1e-5 * divisor * divisor);
    }
    let epsilon = json.get::<f32>("layer_norm_epsilon")?;
    check(
        epsilon.is_none_or(|epsilon| epsilon == 1e-5),
        "config.json: only a layer_norm_epsilon of 1e-5 is implemented",
    )
}
