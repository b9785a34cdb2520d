//! Writes a plan aside, reads it back, and gives it its name.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use relume_formats::Format;
use relume_formats::gin::Gin;
use relume_formats::write::{self, Next, Output, t5x};
use relume_models::export::SideFile;
use relume_models::t5x_state;
use relume_tensor::{Tensor, element_count};

use super::plan::Plan;
use super::{ConvertOptions, Progress};
use crate::export::INTERRUPTED;
use crate::{Checkpoint, Error, Event, OpenOptions, Result};

/// What transformers long used, and the most that the hub takes in one file.
const SHARD_BYTES: u64 = 5_000_000_000;
const GGUF_BYTES: u64 = 50_000_000_000;

impl Plan<'_> {
    pub fn write(&self, out: &Path, options: &ConvertOptions, progress: &mut Progress<'_>) -> Result<()> {
        let tell = |note: &Error| self.source.options.tell(Event::Note(note));
        let shard_bytes =
            options.shard_bytes.unwrap_or(if self.format == Format::Gguf { GGUF_BYTES } else { SHARD_BYTES });
        let is_file = match self.format {
            Format::Gguf => write::shard_count(&self.layout, shard_bytes) == 1,
            Format::Safetensors | Format::IpexLowBit => false,
            format if options.shard_bytes.is_some() => {
                return Err(Error::input(format!("{format} has no shards; leave out --shard-size")));
            }
            format => format == Format::Pytorch,
        };
        let create = || if is_file { Output::file } else { Output::folder }(out, options.force);
        // Its refusals come before a download, and no signal in the download leaves it behind.
        drop(create()?);
        self.source.stored.download()?;
        self.source.stored.check_links()?;
        progress(0, 2 * self.layout.len()).continue_value().ok_or_else(|| Error::at(out, INTERRUPTED))?;
        let output = create()?;
        self.extras.notes.iter().chain(&self.text.note).for_each(tell);

        let (aside, mut done, mut sums) = (output.aside(), 0.., vec![0; self.layout.len()]);
        let mut advance = || match progress(done.next().unwrap_or(0), 2 * self.layout.len()).is_break() {
            true => Err(Error::at(out, INTERRUPTED)),
            false => Ok(()),
        };
        let mut next = |index: usize| {
            advance()?;
            self.tensor(index).inspect(|tensor| sums[index] = checksum(tensor))
        };
        let written = (self.write_side_files(&aside))
            .and_then(|()| output.check(&self.names_of_weights().iter().map(String::as_str).collect::<Vec<_>>()))
            .and_then(|()| self.write_tensors(&aside, is_file, shard_bytes, &mut next));
        let read = written.and_then(|()| self.read_back(&aside, &sums, &mut advance));
        let stored = read.map_err(|error| Error::file(output.blame(error)))?;
        if !self.tokenizers_agree(stored) {
            self.source
                .options
                .warn("the output's tokenizer splits some texts differently; keep the original for exact ids");
        }
        output.commit().map_err(Error::file)
    }

    fn write_side_files(&self, folder: &Path) -> Result<()> {
        for (name, content) in &self.extras.files {
            let path = folder.join(name);
            match content {
                SideFile::Json(value) => write::file(&path, format!("{value:#}\n").as_bytes()),
                SideFile::Text(text) => write::file(&path, text.as_bytes()),
                SideFile::Copy(from) => {
                    relume_formats::check_side_file(from)?;
                    write::file(&path, &fs::read(from).map_err(|cause| Error::io(from, cause))?)
                }
                SideFile::Arrays(arrays) => {
                    let names: Vec<_> = arrays.iter().map(|(name, _)| &**name).collect();
                    relume_formats::write_flax(&path, &names, |index| Ok(arrays[index].1.clone()))
                }
            }?;
        }
        self.text.files.files.iter().try_for_each(|(name, content)| write::file(&folder.join(name), content))
    }

    /// What [`write_tensors`](Self::write_tensors) puts in a folder. A whole file's name stands for its shards.
    fn names_of_weights(&self) -> Vec<String> {
        match self.format {
            Format::Safetensors => vec!["model.safetensors".into()],
            Format::IpexLowBit => vec!["pytorch_model.bin".into(), "load_keys.json".into()],
            Format::Pytorch => Vec::new(),
            Format::Gguf => vec!["model.gguf".into()],
            Format::Ncnn => vec!["model.ncnn.param".into(), "model.ncnn.bin".into()],
            _ if !self.layout.iter().any(|(name, ..)| name == t5x_state::STEP) => vec![self.step.to_string()],
            _ => vec!["model-info.txt".into(), t5x::step_name(self.step)],
        }
    }

    fn write_tensors(&self, path: &Path, is_file: bool, shard_bytes: u64, next: &mut Next<'_>) -> Result<()> {
        let (layout, header) = (&self.layout, &self.extras.header);
        let names: Vec<_> = layout.iter().map(|(name, ..)| &**name).collect();
        match self.format {
            Format::Safetensors => write::transformers(path, layout, shard_bytes, next),
            Format::IpexLowBit => write::ipex_low_bit(path, layout, shard_bytes, next),
            Format::Pytorch => write::pytorch(path, layout, next),
            Format::Gguf if is_file => write::gguf(path, header, layout, next),
            Format::Gguf => write::gguf_splits(path, header, layout, shard_bytes, next),
            Format::Ncnn => write::ncnn(path, self.extras.graph.as_deref().expect("its plan has one"), layout, next),
            _ if !names.contains(&t5x_state::STEP) => {
                relume_formats::write_orbax(&path.join(format!("{}/default", self.step)), &names, next)
            }
            _ => {
                let gin = relume_formats::read_text(&path.join("config.gin"))?;
                let gin = Gin::parse(&gin).map_err(|cause| Error::at(path, cause))?;
                let variables = t5x_state::variables(layout, t5x_state::scan_axis(Some(&gin)));
                let listing = t5x::model_info(&variables, t5x::Partitioning::of(Some(&gin)));
                write::file(&path.join("model-info.txt"), listing.as_bytes())?;
                let step = path.join(t5x::step_name(self.step));
                fs::create_dir(&step).map_err(|cause| Error::io(&step, cause))?;
                match self.format {
                    Format::T5x => t5x::fill_step(&step, &variables, next),
                    _ => relume_formats::write_orbax(&step.join("state"), &names, next),
                }
            }
        }
    }

    /// Opens the output as anyone would, and finds the same model with the same bytes.
    fn read_back(
        &self,
        path: &Path,
        sums: &[u32],
        advance: &mut dyn FnMut() -> Result<()>,
    ) -> Result<relume_formats::Checkpoint> {
        let fault =
            |cause: Error| Error::at(path, crate::message!("it does not read back as it was written: {}", cause));
        let mut stored = relume_formats::open(path, &Default::default())?;
        stored.problems.first().map_or(Ok(()), |problem| Err(fault(problem.clone())))?;
        self.export.iter().try_for_each(|export| export.check(&mut stored)).map_err(|cause| fault(cause))?;
        let tensors: HashMap<_, _> = stored.tensors.iter().map(|tensor| (&tensor.name, tensor)).collect();
        for ((name, dtype, shape), &sum) in self.layout.iter().zip(sums) {
            advance()?;
            let tensor = tensors.get(name).ok_or_else(|| fault(format!("{name} is missing").into()))?.read()?;
            if (tensor.dtype(), Some(tensor.elements()), checksum(&tensor)) != (*dtype, element_count(shape), sum) {
                return Err(fault(format!("{name} has changed; check the disk").into()));
            }
            tensor.bytes().release();
        }
        Ok(stored)
    }

    fn tokenizers_agree(&self, mut stored: relume_formats::Checkpoint) -> bool {
        let Some(original) = &self.text.original else { return true };
        let recognised = relume_models::recognise(&mut stored, &[]);
        let output = Checkpoint { stored, recognised, options: OpenOptions::default() };
        let own = output.find_tokenizer(false).and_then(|found| output.read_tokenizer(&found));
        own.is_ok_and(|own| original.agrees_with(&own))
    }
}

fn checksum(tensor: &Tensor) -> u32 {
    crc32c::crc32c(tensor.bytes())
}
