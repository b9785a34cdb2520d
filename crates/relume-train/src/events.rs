//! TensorBoard's event files: three small protobuf messages, in records with a length and checksums.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use relume_diagnostic::{At, Result};

pub struct Events {
    file: File,
    path: PathBuf,
}

impl Events {
    /// Starts a file in `folder`. TensorBoard then forgets what earlier files said from `step` on.
    pub fn start(folder: &Path, step: u64) -> Result<Self> {
        fs::create_dir_all(folder).at(folder)?;
        // Files are read in the order of their names.
        let path = folder.join(format!("events.out.tfevents.{}.{:09}.relume", now().as_secs(), now().subsec_nanos()));
        let mut events = Self { file: File::create_new(&path).at(&path)?, path };
        events.write(0, &field(FILE_VERSION, b"brain.Event:2"))?;
        events.write(step, &field(SESSION_LOG, &[STATUS, START]))?;
        Ok(events)
    }

    pub fn scalars(&mut self, step: u64, scalars: &[(&str, f64)]) -> Result<()> {
        let value = |&(tag, value): &(&str, f64)| {
            field(VALUE, &[&field(TAG, tag.as_bytes())[..], &[SIMPLE_VALUE], &(value as f32).to_le_bytes()].concat())
        };
        self.write(step, &field(SUMMARY, &scalars.iter().flat_map(value).collect::<Vec<_>>()))
    }

    fn write(&mut self, step: u64, what: &[u8]) -> Result<()> {
        let event = [&[WALL_TIME][..], &now().as_secs_f64().to_le_bytes(), &[STEP], &varint(step), what].concat();
        let length = (event.len() as u64).to_le_bytes();
        self.file.write_all(&[&length[..], &checksum(&length), &event, &checksum(&event)].concat()).at(&self.path)
    }
}

// A key is a field's number, then three bits for its type. These are of `Event`,
const WALL_TIME: u8 = 1 << 3 | 1;
const STEP: u8 = 2 << 3;
const FILE_VERSION: u8 = 3 << 3 | 2;
const SUMMARY: u8 = 5 << 3 | 2;
const SESSION_LOG: u8 = 7 << 3 | 2;
// of `Summary` and its `Value`,
const VALUE: u8 = 1 << 3 | 2;
const TAG: u8 = 1 << 3 | 2;
const SIMPLE_VALUE: u8 = 2 << 3 | 5;
// and of `SessionLog`.
const STATUS: u8 = 1 << 3;
const START: u8 = 1;

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

fn field(key: u8, content: &[u8]) -> Vec<u8> {
    [&[key][..], &varint(content.len() as u64), content].concat()
}

fn varint(mut value: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
    bytes
}

fn checksum(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}
