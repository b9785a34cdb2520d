//! Made-up demonstrations, written as an RLDS dataset.

use std::fs;
use std::io::Cursor;
use std::path::Path;

use image::{ImageFormat, Rgb, RgbImage};
use serde_json::json;

pub const SHARD: &str = "arm-train.tfrecord-00000-of-00001";
pub const SIDE: u32 = 32;

pub struct Episode {
    pub instruction: &'static str,
    /// The grey of each step's picture.
    pub greys: Vec<u8>,
    /// Two numbers for each step.
    pub states: Vec<f32>,
    /// Three numbers for each step.
    pub actions: Vec<f32>,
}

/// Only the picture tells an action's first number, and only the instruction its second. The third never moves.
pub fn episodes(count: usize) -> Vec<Episode> {
    let episode = |number: usize| {
        let (instruction, side) = [("on the", 10.0), ("ja in", 20.0)][number % 2];
        let greys: Vec<u8> = (0..4 + number % 3).map(|step| [40, 215][(number / 2 + step) % 2]).collect();
        let states = (0..greys.len()).flat_map(|step| [step as f32, (number % 5) as f32]).collect();
        let actions = greys.iter().flat_map(|&grey| [if grey > 128 { 1.0 } else { -1.0 }, side, 0.5]).collect();
        Episode { instruction, greys, states, actions }
    };
    (0..count).map(episode).collect()
}

pub fn picture(grey: u8) -> Vec<u8> {
    let mut png = Cursor::new(Vec::new());
    RgbImage::from_pixel(SIDE, SIDE, Rgb([grey; 3])).write_to(&mut png, ImageFormat::Png).unwrap();
    png.into_inner()
}

/// One of protobuf's that has a length.
fn field(number: u8, data: &[u8]) -> Vec<u8> {
    let (mut bytes, mut length) = (vec![number << 3 | 2], data.len());
    while length >= 128 {
        bytes.push(length as u8 | 128);
        length >>= 7;
    }
    [&bytes, &[length as u8][..], data].concat()
}

fn record(episode: &Episode) -> Vec<u8> {
    let floats = |values: &[f32]| field(2, &field(1, &Vec::from_iter(values.iter().flat_map(|it| it.to_le_bytes()))));
    let each_step = |bytes: &dyn Fn(u8) -> Vec<u8>| {
        field(1, &Vec::from_iter(episode.greys.iter().flat_map(|&grey| field(1, &bytes(grey)))))
    };
    let lists = [
        ("steps/action", floats(&episode.actions)),
        ("steps/observation/state", floats(&episode.states)),
        ("steps/observation/image", each_step(&picture)),
        ("steps/language_instruction", each_step(&|_| episode.instruction.into())),
    ];
    let entries = lists.map(|(key, list)| field(1, &[field(1, key.as_bytes()), field(2, &list)].concat()));
    let data = field(1, &entries.concat());
    let checked = |bytes: &[u8]| {
        [bytes, &crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()].concat()
    };
    [checked(&(data.len() as u64).to_le_bytes()), checked(&data)].concat()
}

pub fn write(folder: &Path, episodes: &[Episode]) {
    let group = |features| json!({"featuresDict": {"features": features}});
    let floats =
        |count: &str| json!({"tensor": {"shape": {"dimensions": [count]}, "dtype": "float32", "encoding": "none"}});
    let image =
        json!({"image": {"shape": {"dimensions": [SIDE.to_string(), SIDE.to_string(), "3"]}, "dtype": "uint8"}});
    let observation = group(json!({"state": floats("2"), "image": image}));
    let step = group(json!({"action": floats("3"), "observation": observation, "language_instruction": {"text": {}}}));
    let features = group(json!({"steps": {"sequence": {"feature": step, "length": "-1"}}}));
    let splits = json!([{"name": "train", "shardLengths": [episodes.len().to_string()]}]);

    fs::create_dir_all(folder).unwrap();
    fs::write(folder.join("features.json"), features.to_string()).unwrap();
    let info = json!({"name": "arm", "version": "1.0.0", "splits": splits});
    fs::write(folder.join("dataset_info.json"), info.to_string()).unwrap();
    fs::write(folder.join(SHARD), Vec::from_iter(episodes.iter().flat_map(record))).unwrap();
}
