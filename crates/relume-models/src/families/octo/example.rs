//! The shapes of what the model was trained on.

use std::collections::BTreeMap;

use relume_diagnostic::Result;
use relume_formats::StoredTensor;
use serde_json::Value;

use super::training::Training;

pub const EXAMPLE_BATCH: &str = "example_batch.msgpack";

/// Shapes by name, without the axes of the batch and the window.
pub type Shapes = BTreeMap<String, Vec<usize>>;

pub struct Example {
    pub window: usize,
    pub observations: Shapes,
    pub goals: Shapes,
    /// Whether the code of Octo 1.5 made the batch, if there is one. That can also train a model of 1.0.
    pub is_from_1_5: bool,
}

impl Example {
    /// From `example_batch.msgpack`, the only reliable record.
    pub fn of_batch(tensors: &[StoredTensor]) -> Result<Self> {
        let mut example = Self { window: 0, observations: Shapes::new(), goals: Shapes::new(), is_from_1_5: false };
        for tensor in tensors {
            match (tensor.name.split_once('/').filter(|(_, name)| !name.contains('/')), tensor.shape.as_deref()) {
                (Some(("observation", name)), Some([_, window, shape @ ..])) => {
                    example.window = *window;
                    example.is_from_1_5 |= name == "timestep_pad_mask";
                    example.observations.insert(name.into(), shape.into());
                }
                (Some(("task" | "tasks", name)), Some([_, shape @ ..])) => {
                    example.goals.insert(name.into(), shape.into());
                }
                _ => {}
            }
        }
        if example.window == 0 { Err("example_batch.msgpack holds no observations".into()) } else { Ok(example) }
    }

    /// From the settings of the data loader. `proprio` is its length, if something else tells that.
    pub fn of_config(training: Training<'_>, proprio: Option<usize>) -> Result<Self> {
        let size = |value: &Value| usize::try_from(value.as_u64()?).ok();
        let window = training.get("window_size").and_then(size);
        let window = window.ok_or("nothing gives the window: config.json has no window_size")?;
        let mut observations = Shapes::new();
        for (key, kind, channels) in [("resize_size", "image", 3), ("depth_resize_size", "depth", 1)] {
            for (camera, sides) in training.get(key).and_then(Value::as_object).into_iter().flatten() {
                let (height, width) = size(&sides[0])
                    .zip(size(&sides[1]))
                    .ok_or_else(|| format!("config.json: {key}.{camera} must be [height, width]"))?;
                observations.insert(format!("{kind}_{camera}"), vec![height, width, channels]);
            }
        }
        match training.get("max_proprio_dim") {
            // Octo's loader knows only `proprio`, so its config has no other place for the lengths of other keys.
            Some(Value::Object(by_key)) => {
                for (key, length) in by_key {
                    let length =
                        size(length).ok_or_else(|| format!("config.json: max_proprio_dim.{key} must be a length"))?;
                    observations.insert(key.clone(), vec![length]);
                }
            }
            length => {
                observations.extend(proprio.or(length.and_then(size)).map(|length| ("proprio".into(), vec![length])));
            }
        }
        Ok(Self { window, observations, goals: Shapes::new(), is_from_1_5: false })
    }
}
