//! What a fine-tune records of its dataset.

use serde_json::{Map, Value, json};

use super::steps::Steps;
use super::{Demonstrations, keys};

/// The entry of Octo's `dataset_kwargs` that says which episodes were learned, and of which dataset.
const LEARNED: &str = "relume_learned";

impl Demonstrations {
    /// A fine-tune's `dataset_statistics.json`.
    pub fn statistics_json(&self) -> Value {
        let (transitions, trajectories) = (self.steps.instructions.len(), self.steps.episodes.len());
        let mut all =
            json!({"action": self.action_statistics, "num_transitions": transitions, "num_trajectories": trajectories});
        if self.proprio_dim() > 0 {
            all["proprio"] = json!(self.proprio_statistics);
        }
        all
    }

    /// The `dataset_kwargs` of a fine-tune's settings, from which [`Keys::from_dataset_kwargs`](super::Keys::from_dataset_kwargs)
    /// gets the keys again.
    pub fn dataset_kwargs(&self) -> Value {
        let short = |key: &str| key.trim_start_matches("steps/").trim_start_matches("observation/").to_owned();
        let cameras: Map<_, _> = self.cameras.iter().map(|it| (it.name.clone(), short(&it.key).into())).collect();
        let module = "octo.data.oxe.oxe_standardization_transforms";
        let function = |name| json!({"module": module, "name": name, "args": [], "kwargs": {}});
        json!({
            "name": self.dataset.info().name,
            "image_obs_keys": cameras,
            "language_key": self.matched.instruction_key.as_deref().map(short),
            "action_normalization_mask": self.matched.action_mask,
            "standardize_fn": self.matched.preset.map(|preset| function(preset.function)),
            keys::RECORDED: self.keys,
            LEARNED: {"actions": self.actions_checksum(), "first": self.training.first(), "last": self.training.last()},
        })
    }

    /// How many of `episodes` the run with these `dataset_kwargs` learned from: none, if its dataset was another.
    pub fn learned_by(&self, kwargs: &Value, episodes: &[usize]) -> usize {
        let learned = &kwargs[LEARNED];
        let range = learned["first"].as_u64().zip(learned["last"].as_u64());
        let Some((first, last)) = range.filter(|_| learned["actions"] == self.actions_checksum()) else { return 0 };
        episodes.iter().filter(|&&episode| (first..=last).contains(&(episode as u64))).count()
    }

    fn actions_checksum(&self) -> u32 {
        checksum(self.steps.actions.iter().map(|value| value.to_bits()))
    }

    /// Tells datasets apart, by accident and not against a forger: their numbers, instructions, cameras and split.
    pub fn fingerprint(&self) -> String {
        let Steps { episodes, actions, proprio, instructions, texts, .. } = &self.steps;
        let numbers = checksum(actions.iter().chain(proprio).map(|value| value.to_bits()));
        let by_step = checksum(instructions.iter().map(|index| index.unwrap_or(u32::MAX)));
        let rest = json!([episodes, texts, by_step, self.cameras, self.matched.action_mask, self.training]);
        format!("{numbers:08x}{:08x}", crc32c::crc32c(rest.to_string().as_bytes()))
    }
}

fn checksum(words: impl Iterator<Item = u32>) -> u32 {
    words.fold(0, |sum, word| crc32c::crc32c_append(sum, &word.to_le_bytes()))
}
