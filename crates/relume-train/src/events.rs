//! TensorBoard's event files: protobuf messages in TFRecord framing.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use prost::Message;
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
        events.write(Event { file_version: Some("brain.Event:2".into()), ..Event::default() })?;
        events.write(Event { step, session_log: Some(SessionLog { status: START }), ..Event::default() })?;
        Ok(events)
    }

    /// A scalar that is NaN is left out: this kind of model lacks it.
    pub fn scalars(&mut self, step: u64, scalars: &[(&str, f64)]) -> Result<()> {
        let scalar = |&(tag, value): &(&str, f64)| Scalar { tag: tag.into(), simple_value: Some(value as f32) };
        let summary =
            Some(Summary { value: scalars.iter().filter(|(_, value)| !value.is_nan()).map(scalar).collect() });
        self.write(Event { step, summary, ..Event::default() })
    }

    fn write(&mut self, event: Event) -> Result<()> {
        let event = Event { wall_time: now().as_secs_f64(), ..event }.encode_to_vec();
        self.file.write_all(&relume_data::tfrecord(&event)).at(&self.path)
    }
}

#[derive(Message)]
struct Event {
    #[prost(double, tag = 1)]
    wall_time: f64,
    #[prost(uint64, required, tag = 2)]
    step: u64,
    #[prost(string, optional, tag = 3)]
    file_version: Option<String>,
    #[prost(message, optional, tag = 5)]
    summary: Option<Summary>,
    #[prost(message, optional, tag = 7)]
    session_log: Option<SessionLog>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = 1)]
    value: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = 1)]
    tag: String,
    #[prost(float, optional, tag = 2)]
    simple_value: Option<f32>,
}

#[derive(Message)]
struct SessionLog {
    #[prost(int32, tag = 1)]
    status: i32,
}

const START: i32 = 1;

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
