//! Frames of an MP4 file, decoded by FFmpeg in a process of its own, where a damaged stream cannot harm this one.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use image::RgbImage;
use relume_diagnostic::{Diagnostic, Result};

use crate::file::open_data_file;
use crate::picture::PICTURE_BYTES;

const VARIABLE: &str = "RELUME_FFMPEG";
static BUNDLED: OnceLock<PathBuf> = OnceLock::new();

/// Names the FFmpeg that came with the program. It is used before one on `PATH`, unless `RELUME_FFMPEG` names another.
pub fn set_bundled_ffmpeg(program: PathBuf) {
    let _ = BUNDLED.set(program);
}

/// An episode's part of a video.
#[derive(Debug)]
pub(super) struct Clip {
    /// The frame that each step shows. They never go back.
    pub frames: Vec<u64>,
    pub fps: f64,
    /// The height and the width, as the dataset describes them.
    pub size: [usize; 2],
}

impl Clip {
    /// Whether the file is there, whole and long enough. Nothing is decoded.
    pub fn check(&self, path: &Path, episode: usize) -> Result<()> {
        if !path.exists() {
            return Err(Diagnostic::at(path, format!("the video of episode {episode} is missing"))
                .remedy("download or copy the dataset with its videos"));
        }
        let seconds = duration(&mut open_data_file(path)?).ok_or_else(|| {
            Diagnostic::at(path, "the video is cut short, or is not an MP4").remedy("download or copy it again")
        })?;
        // A fragmented file states no duration.
        match self.frames.last() {
            Some(&last) if seconds > 0.0 && last as f64 > seconds * self.fps - 0.5 => Err(too_short(path, episode)),
            _ => Ok(()),
        }
    }

    pub fn decode(&self, path: &Path, episode: usize, take: &mut dyn FnMut(RgbImage) -> Result<()>) -> Result<()> {
        self.check(path, episode)?;
        let (Some(&first), Some(&last)) = (self.frames.first(), self.frames.last()) else { return Ok(()) };
        let mut command = self.command(path, first..last + 1);
        let mut child = command.spawn().map_err(|cause| {
            let program = command.get_program().display();
            Diagnostic::at(path, format!("video is decoded by FFmpeg, and {program} cannot be run ({cause})")).remedy(
                format!("install it (apt install ffmpeg, brew install ffmpeg), or name the program in {VARIABLE}"),
            )
        })?;
        let (out, mut errors) = child.stdout.take().zip(child.stderr.take()).expect("both are piped");
        let (was_whole, said) = std::thread::scope(|scope| {
            // Drained meanwhile, as a full pipe would stop the decoder.
            let said = scope.spawn(move || {
                let mut said = Vec::new();
                let _ = (&mut errors).take(400).read_to_end(&mut said);
                let _ = io::copy(&mut errors, &mut io::sink());
                said
            });
            let was_whole = self.deliver(&mut BufReader::new(out), first, take);
            if !matches!(was_whole, Ok(true)) {
                let _ = child.kill();
            }
            (was_whole, said.join().unwrap_or_default())
        });
        let _ = child.wait();
        // A decoder that complains may have filled in what it could not read.
        match (was_whole?, String::from_utf8_lossy(&said).lines().next()) {
            (true, None) => Ok(()),
            (false, None) => Err(too_short(path, episode)),
            (_, Some(line)) => Err(Diagnostic::at(path, format!("FFmpeg cannot decode episode {episode} ({line})"))
                .sanitised()
                .remedy("copy the file again, or install an FFmpeg that has its codec")),
        }
    }

    /// False if the frames end too soon.
    fn deliver(
        &self,
        out: &mut impl BufRead,
        first: u64,
        take: &mut dyn FnMut(RgbImage) -> Result<()>,
    ) -> Result<bool> {
        let mut next = first;
        for steps in self.frames.chunk_by(|a, b| a == b) {
            let skipped = (steps[0] - next) as usize;
            let Some(frame) = std::iter::from_fn(|| read_ppm(out)).nth(skipped) else { return Ok(false) };
            std::iter::repeat_n(frame, steps.len()).try_for_each(&mut *take)?;
            next = steps[0] + 1;
        }
        Ok(true)
    }

    fn command(&self, path: &Path, frames: Range<u64>) -> Command {
        let named = std::env::var_os(VARIABLE).filter(|name| !name.is_empty()).map(PathBuf::from);
        let mut command = Command::new(named.or_else(|| BUNDLED.get().cloned()).unwrap_or_else(|| "ffmpeg".into()));
        // With its format and its protocol fixed, the file cannot pass for a playlist that names others.
        command.args(["-nostdin", "-v", "error", "-xerror", "-protocol_whitelist", "file", "-f", "mp4"]);
        if frames.start > 0 {
            // A little early, so that rounding cannot skip the first frame.
            command.args(["-ss", &format!("{:.6}", (frames.start as f64 - 0.25) / self.fps)]);
        }
        let mut input = std::ffi::OsString::from("file:");
        input.push(path);
        command.arg("-i").arg(input).args(["-map", "0:v:0", "-r", &self.fps.to_string()]);
        command.args(["-frames:v", &(frames.end - frames.start).to_string()]);
        command.args(["-f", "image2pipe", "-c:v", "ppm", "-pix_fmt", "rgb24", "pipe:1"]);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // Ctrl-C asks a run to finish its step, for which the decoder must live.
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        command
    }
}

fn too_short(path: &Path, episode: usize) -> Diagnostic {
    Diagnostic::at(path, format!("the video ends before the last frame of episode {episode}"))
        .remedy("download or copy it again")
}

/// One frame as FFmpeg writes it: `P6`, the width and height, and `255`, each on a line, and then the pixels.
fn read_ppm(out: &mut impl BufRead) -> Option<RgbImage> {
    let mut header = String::new();
    (0..3).try_for_each(|_| (&mut *out).take(32).read_line(&mut header).map(drop)).ok()?;
    let ["P6", width, height, "255"] = header.split_whitespace().collect::<Vec<_>>()[..] else { return None };
    let (width, height): (u32, u32) = (width.parse().ok()?, height.parse().ok()?);
    let bytes = (u64::from(width) * u64::from(height)).saturating_mul(3);
    let mut rgb = (1..=PICTURE_BYTES).contains(&bytes).then(|| vec![0; bytes as usize])?;
    out.read_exact(&mut rgb).ok()?;
    RgbImage::from_raw(width, height, rgb)
}

/// The seconds that the movie's header states. `None` unless the file's boxes fill it exactly.
fn duration(file: &mut File) -> Option<f64> {
    let size = file.metadata().ok()?.len();
    let movie = find_box(file, 0..size, b"moov")?;
    let header = find_box(file, movie, b"mvhd")?.start;
    // Version 1 has 64-bit times, and version 0 has 32-bit ones.
    let time = if integer(file, header, 1)? == 1 { 8 } else { 4 };
    let scale = header + 4 + 2 * time;
    Some(integer(file, scale + 4, time)? as f64 / integer(file, scale, 4)?.max(1) as f64)
}

/// The content of the box with this name, among those that fill `within`.
fn find_box(file: &mut File, mut within: Range<u64>, name: &[u8; 4]) -> Option<Range<u64>> {
    let mut found = None;
    while !within.is_empty() {
        let (header, size) = match integer(file, within.start, 4)? {
            0 => (8, within.end - within.start),
            1 => (16, integer(file, within.start + 8, 8)?),
            size => (8, size),
        };
        let end = within.start.checked_add(size).filter(|&end| size >= header && end <= within.end)?;
        if integer(file, within.start + 4, 4)? == u64::from(u32::from_be_bytes(*name)) {
            found = Some(within.start + header..end);
        }
        within.start = end;
    }
    found
}

/// The big-endian integer of `length` bytes at `place`.
fn integer(file: &mut File, place: u64, length: u64) -> Option<u64> {
    let mut bytes = [0; 8];
    file.seek(SeekFrom::Start(place)).and_then(|_| file.read_exact(&mut bytes[8 - length as usize..])).ok()?;
    Some(u64::from_be_bytes(bytes))
}
