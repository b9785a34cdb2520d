//! NumPy's arrays on the wire: as openpi packs them, as json-numpy does, or as nested lists.

use base64::prelude::{BASE64_STANDARD, Engine};
use relume::Picture;
use rmpv::Value;
use serde::ser::{Serialize, SerializeMap, Serializer};

use super::fields::{Fields, integer_of, key_of, text_of};
use crate::failure::{Failure, Result, quoted};

/// A window of pictures has the most.
const MOST_AXES: usize = 4;

pub struct Array {
    /// The field that it came in.
    name: String,
    shape: Vec<usize>,
    data: Data,
}

enum Data {
    Bytes(Vec<u8>),
    Numbers(Vec<f32>),
}

impl Data {
    fn into_numbers(self) -> Vec<f32> {
        match self {
            Self::Bytes(bytes) => bytes.into_iter().map(f32::from).collect(),
            Self::Numbers(numbers) => numbers,
        }
    }
}

/// Whether a map stands for an array or a scalar.
pub fn is_numpy(entries: &[(Value, Value)]) -> bool {
    entries.iter().any(|(key, _)| matches!(&*key_of(key), "__ndarray__" | "__numpy__" | "__npgeneric__"))
}

/// A NumPy scalar as the plain value that it stands for.
pub fn unwrap_scalar(value: Value) -> Value {
    match value {
        Value::Map(entries) if entries.iter().any(|(key, _)| key_of(key) == "__npgeneric__") => {
            entries.into_iter().find(|(key, _)| key_of(key) == "data").map_or(Value::Nil, |(_, data)| data)
        }
        other => other,
    }
}

/// Whether a value has the looks of one colour picture or several, whatever else may be wrong with it.
pub fn is_picture(value: Value) -> bool {
    let Ok(Array { shape, data, .. }) = Array::read("", value) else { return false };
    let ([.., height, width, 3 | 4] | [.., 3 | 4, height, width]) = shape[..] else { return false };
    // Small arrays of floats are poses.
    matches!(data, Data::Bytes(_)) || height.min(width) > 4
}

impl Array {
    pub fn read(name: &str, value: Value) -> Result<Self> {
        let (shape, data) = match value {
            Value::Map(entries) => {
                packed(Fields::new(entries.into_iter().map(|(key, value)| (key_of(&key), value)), format!("{name}.")))?
            }
            lists => nested(&lists)
                .ok_or_else(|| Failure::about(name, "must be an array, or lists of numbers of equal lengths"))?,
        };
        Ok(Self { name: name.into(), shape, data })
    }

    /// One picture, or with a leading axis, one for each frame; and whether there is such an axis.
    pub fn pictures(self) -> Result<(Vec<Picture>, bool)> {
        let fault = |rest: &str| Failure::about(&self.name, rest);
        let bytes = match &self.data {
            Data::Bytes(bytes) => bytes,
            // As openpi takes floats.
            Data::Numbers(levels) if levels.iter().all(|level| (0.0..=1.0).contains(level)) => {
                &levels.iter().map(|level| (255.0 * level) as u8).collect()
            }
            Data::Numbers(_) => return Err(fault("must be uint8, from 0 to 255, or floats from 0 to 1")),
        };
        let (height, width, is_planar) = match self.shape[..] {
            [height, width, 3] | [_, height, width, 3] if !bytes.is_empty() => (height, width, false),
            [3, height, width] | [_, 3, height, width] if !bytes.is_empty() => (height, width, true),
            _ => return Err(fault(&format!("has the shape {:?}, and must be [H, W, 3] or [3, H, W]", self.shape))),
        };
        let pixels = height * width;
        let picture = |frame: &[u8]| {
            let interleaved = || (0..3 * pixels).map(|at| frame[at % 3 * pixels + at / 3]).collect();
            Ok(Picture::new(width, height, if is_planar { interleaved() } else { frame.to_vec() })?)
        };
        self.check_frames(MOST_AXES)?;
        Ok((bytes.chunks(3 * pixels).map(picture).collect::<Result<_>>()?, self.shape.len() == MOST_AXES))
    }

    /// Like [`Self::pictures`], for a depth camera.
    pub fn depths(self) -> Result<(Vec<Picture>, bool)> {
        let (height, width, has_axis) = match self.shape[..] {
            [height, width] | [height, width, 1] if !self.shape.contains(&0) => (height, width, false),
            [_, height, width, 1] if !self.shape.contains(&0) => (height, width, true),
            _ => {
                let fault =
                    format!("has the shape {:?}, and depth must be [H, W], [H, W, 1] or [frames, H, W, 1]", self.shape);
                return Err(Failure::about(&self.name, fault));
            }
        };
        self.check_frames(MOST_AXES)?;
        let picture = |frame: &[f32]| Ok(Picture::of_depth(width, height, frame.to_vec())?);
        Ok((self.data.into_numbers().chunks(height * width).map(picture).collect::<Result<_>>()?, has_axis))
    }

    /// One list of numbers, or with a leading axis, one for each frame.
    pub fn rows(self) -> Result<Vec<Vec<f32>>> {
        if self.shape.len() > 2 || self.shape.contains(&0) {
            return Err(Failure::about(&self.name, format!("has the shape {:?}, and must be a list", self.shape)));
        }
        self.check_frames(2)?;
        Ok(self.data.into_numbers().chunks(self.shape.last().copied().unwrap_or(1)).map(<[f32]>::to_vec).collect())
    }

    /// A mask with an entry for each of so many frames, in which true or 1 means real.
    pub fn mask(self, frames: usize) -> Result<Vec<bool>> {
        let fault = Failure::about(&self.name, format!("must have a true or a false for each of the {frames} frames"));
        let numbers = if self.shape.len() <= 1 { self.rows()?.concat() } else { Vec::new() };
        let is_sound = numbers.len() == frames && numbers.iter().all(|number| [0.0, 1.0].contains(number));
        is_sound.then(|| numbers.iter().map(|&number| number == 1.0).collect()).ok_or(fault)
    }

    /// Each frame becomes an allocation, however few bytes it has.
    fn check_frames(&self, axes: usize) -> Result<()> {
        const MOST_FRAMES: usize = 256;
        match self.shape.first().filter(|_| self.shape.len() == axes) {
            Some(&frames) if frames > MOST_FRAMES => {
                Err(Failure::about(&self.name, format!("has {frames} frames, which is too many")))
            }
            _ => Ok(()),
        }
    }
}

fn packed(mut fields: Fields) -> Result<(Vec<usize>, Data)> {
    let decode = |value: Value| BASE64_STANDARD.decode(value.as_str()?).ok();
    let bytes = match fields.read("__numpy__", "base64", decode)? {
        Some(bytes) => bytes,
        None => {
            fields.require("data", "bytes", |data| if let Value::Binary(bytes) = data { Some(bytes) } else { None })?
        }
    };
    let shape: Vec<usize> = fields.require("shape", "a list of up to 4 sizes", |shape| {
        shape.as_array().filter(|sizes| sizes.len() <= MOST_AXES)?.iter().map(integer_of).collect()
    })?;
    let dtype = fields.require("dtype", "a string such as <f4", text_of)?;
    let (size, number): (usize, fn([u8; 8]) -> f32) = match dtype.strip_prefix(['<', '|', '=']) {
        Some("u1" | "b1") => (1, |bytes| bytes[0].into()),
        Some("i4") => (4, |bytes| i64::from_le_bytes(bytes) as i32 as f32),
        Some("i8") => (8, |bytes| i64::from_le_bytes(bytes) as f32),
        Some("f4") => (4, |bytes| f32::from_bits(u64::from_le_bytes(bytes) as u32)),
        Some("f8") => (8, |bytes| f64::from_le_bytes(bytes) as f32),
        _ => return Err(fields.fault("dtype", format!("is {}; send |u1, |b1, <i4, <i8, <f4 or <f8", quoted(&dtype)))),
    };
    if shape.iter().try_fold(size, |bytes, &axis| bytes.checked_mul(axis)) != Some(bytes.len()) {
        return Err(fields.fault("shape", format!("is {shape:?}, which does not fit {} bytes of {dtype}", bytes.len())));
    }
    let widened = |item: &[u8]| number(std::array::from_fn(|at| item.get(at).copied().unwrap_or(0)));
    Ok((
        shape,
        if dtype.ends_with("u1") {
            Data::Bytes(bytes)
        } else {
            Data::Numbers(bytes.chunks(size).map(widened).collect())
        },
    ))
}

/// Whole numbers from 0 to 255 count as uint8.
fn nested(value: &Value) -> Option<(Vec<usize>, Data)> {
    let (mut shape, mut level) = (Vec::new(), vec![value]);
    while let Some(Value::Array(first)) = level.first() {
        shape.push(first.len());
        let items = level.iter().map(|row| if let Value::Array(items) = row { Some(items) } else { None });
        let items: Vec<_> =
            items.map(|items| items.filter(|items| items.len() == first.len())).collect::<Option<_>>()?;
        level = items.into_iter().flatten().collect();
    }
    let byte = |value: &&Value| value.as_u64()?.try_into().ok();
    let number = |value: &&Value| value.as_bool().map(f32::from).or(value.as_f64().map(|number| number as f32));
    let numbers = || level.iter().map(number).collect::<Option<_>>().map(Data::Numbers);
    Some((shape, level.iter().map(byte).collect::<Option<_>>().map(Data::Bytes).or_else(numbers)?))
}

/// Floats to send.
pub struct Floats {
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

impl Floats {
    pub fn list(values: &[f32]) -> Self {
        Self { shape: vec![values.len()], bytes: values.iter().flat_map(|value| value.to_le_bytes()).collect() }
    }

    pub fn table(rows: &[Vec<f32>]) -> Self {
        Self { shape: vec![rows.len(), rows.first().map_or(0, Vec::len)], ..Self::list(&rows.concat()) }
    }

    pub fn for_json_numpy(&self) -> serde_json::Value {
        serde_json::json!({ "__numpy__": BASE64_STANDARD.encode(&self.bytes), "dtype": "<f4", "shape": self.shape })
    }
}

/// As openpi packs an array. Its client knows one only by keys that are bytes, not strings.
impl Serialize for Floats {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(Some(4))?;
        map.serialize_entry(&Binary(b"__ndarray__"), &true)?;
        map.serialize_entry(&Binary(b"data"), &Binary(&self.bytes))?;
        map.serialize_entry(&Binary(b"dtype"), "<f4")?;
        map.serialize_entry(&Binary(b"shape"), &self.shape)?;
        map.end()
    }
}

struct Binary<'a>(&'a [u8]);

impl Serialize for Binary<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.0)
    }
}
