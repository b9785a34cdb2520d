//! Robot datasets: what they hold, their episodes as arrays, and a policy's error on them.

mod evaluate;
mod report;

use std::path::Path;
use std::sync::Arc;

use image::DynamicImage;
use relume_data::{Column, Feature, Pictures};

pub use self::evaluate::{ActionErrors, EvalOptions, NumberError, Replay};
pub use self::report::{DatasetReport, Matching};
use crate::{Error, Result, Tensor};

/// An RLDS or a LeRobot dataset. Opening it reads only its description, and an episode is read when it is asked for.
///
/// ```no_run
/// let dataset = relume::Dataset::open("bridge_dataset")?;
/// for (key, values) in dataset.read(0, &["action", "image_0"])? {
///     if let relume::Values::Array(array) = values {
///         println!("{key}: {:?}", array.shape());
///     }
/// }
/// # Ok::<(), relume::Error>(())
/// ```
#[derive(Clone)]
pub struct Dataset(Arc<relume_data::Dataset>);

/// What an episode has under one key.
#[derive(Clone, Debug)]
pub enum Values {
    /// Numbers in their stored type, or decoded pictures as `[height, width, channels]`. The first axis is the steps,
    /// unless the key is the episode's own.
    Array(Tensor),
    /// One for each step.
    Texts(Vec<String>),
    /// The episode's own.
    Text(String),
}

impl Dataset {
    /// `path` is a LeRobot dataset's root, or an RLDS folder at any level from the data directory to the version.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        relume_data::Dataset::open(path.as_ref()).map(|dataset| Self(dataset.into()))
    }

    /// How many episodes it has, in all its splits.
    pub fn episodes(&self) -> usize {
        self.0.info().episodes
    }

    /// The keys that can be read. A LeRobot dataset's instruction is `task`.
    pub fn keys(&self) -> Vec<&str> {
        let is_read = |feature: &&Feature| feature.kind != relume_data::FeatureKind::Unsupported;
        self.0.info().features.iter().filter(is_read).map(|feature| &*feature.key).collect()
    }

    /// Reads these keys of an episode. The end of a key will do, as `image_0` for `steps/observation/image_0`.
    pub fn read(&self, episode: usize, keys: &[&str]) -> Result<Vec<(String, Values)>> {
        let recording = self.0.read(episode, keys)?;
        let values = |(key, column): (String, Column)| {
            Ok((key.clone(), values(self.0.feature(&key)?, column, recording.steps)?))
        };
        recording.columns.into_iter().map(values).collect()
    }
}

fn values(feature: &Feature, column: Column, steps: usize) -> Result<Values> {
    let steps = Vec::from_iter(feature.is_per_step.then_some(steps));
    let shape: Vec<_> = steps.iter().copied().chain(feature.shape.iter().map(|&size| size as usize)).collect();
    let tensor = match column {
        Column::Texts(texts) if feature.is_per_step => return Ok(Values::Texts(texts)),
        Column::Texts(texts) => return Ok(Values::Text(texts.concat())),
        Column::Pictures(pictures) => stack(&pictures, feature, &steps),
        Column::Floats(values) if feature.dtype == "float64" => {
            Tensor::from_bytes("f64", &shape, values.into_iter().flat_map(f64::to_le_bytes).collect())
        }
        Column::Floats(values) => Tensor::from_f32(&shape, values.into_iter().map(|value| value as f32).collect()),
        Column::Integers(values) => {
            let (dtype, bytes) = match &*feature.dtype {
                "bool" => ("bool", 1),
                "int8" => ("i8", 1),
                "uint8" => ("u8", 1),
                "int16" => ("i16", 2),
                "uint16" => ("u16", 2),
                "int32" => ("i32", 4),
                "uint32" => ("u32", 4),
                "uint64" => ("u64", 8),
                _ => ("i64", 8),
            };
            let narrowed = values.into_iter().flat_map(|value| value.to_le_bytes().into_iter().take(bytes));
            Tensor::from_bytes(dtype, &shape, narrowed.collect())
        }
    };
    tensor.map(Values::Array)
}

/// All the pictures as one array, in which a step without one is black.
fn stack(pictures: &Pictures, feature: &Feature, steps: &[usize]) -> Result<Tensor> {
    let layout = |picture: &DynamicImage| {
        let (colour, [height, width]) =
            (picture.color(), [picture.height(), picture.width()].map(|side| side as usize));
        match (colour.channel_count(), colour.bytes_per_pixel()) {
            // Depth in floats is stored as the four bytes of RGBA.
            (4, 4) if feature.dtype == "float32" => ("f32", [height, width, 1]),
            (channels, bytes) => (if channels == bytes { "u8" } else { "u16" }, [height, width, channels.into()]),
        }
    };
    let (mut first, mut bytes, mut step) = (None, Vec::new(), 0);
    pictures.decode(&mut |picture| {
        if let Some(picture) = picture {
            let (own, pixels) = (layout(&picture), picture.as_bytes());
            let (dtype, shape) = *first.get_or_insert(own);
            if own != (dtype, shape) {
                let cause = format!("it is {} {:?} after {dtype} {shape:?}, so they make no array", own.0, own.1);
                return Err(pictures.at(step, cause));
            }
            if bytes.capacity() == 0 {
                let all = pixels.len().saturating_mul(steps.iter().product());
                let lack = |_| {
                    Error::new(crate::ErrorKind::Compute, format!("there is no memory for {all} bytes of pictures"))
                };
                bytes.try_reserve_exact(all).map_err(lack)?;
                bytes.resize(all, 0);
            }
            bytes[step * pixels.len()..][..pixels.len()].copy_from_slice(pixels);
        }
        step += 1;
        Ok(())
    })?;
    let (dtype, shape) = first.unwrap_or(("u8", [0, 0, 3]));
    Tensor::from_bytes(dtype, &[steps, &shape].concat(), bytes)
}
