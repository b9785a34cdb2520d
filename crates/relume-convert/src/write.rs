//! Writes a plan aside, reads it back, and gives it its name.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use relume_diagnostic::{At, Diagnostic, Result, message};
use relume_formats::OpenOptions;
use relume_formats::write::{self, Output};
use relume_tensor::{Tensor, element_count};

use crate::Progress;
use crate::plan::Plan;

impl Plan<'_> {
    pub fn write(&self, out: &Path, progress: &mut Progress<'_>) -> Result<()> {
        let (host, steps) = (self.source.host, 2 * self.layout.len());
        // Its refusals come before a download, and no signal in the download leaves it behind.
        drop(self.start(out)?);
        self.source.prepare(out, steps, progress)?;
        let output = self.start(out)?;
        self.extras.notes.iter().chain(&self.tokenizer.note).for_each(|note| host.tell(note));

        let (path, mut done, mut sums) = (output.temporary_path(), 0.., vec![0; self.layout.len()]);
        let mut advance = || crate::advance(progress, done.next().unwrap_or(0), steps, out);
        let mut next = |index: usize| {
            advance()?;
            self.tensor(index).inspect(|tensor| sums[index] = checksum(tensor))
        };
        let read =
            (self.writer.write)(self, &path, &mut next).and_then(|()| self.read_back(&path, &sums, &mut advance));
        let stored = read.map_err(|error| output.with_final_path(error))?;
        if let Some(original) = &self.tokenizer.original
            && !host.tokenizer_of(stored).is_ok_and(|own| original.agrees_with(&own))
        {
            let cause = "the output's tokenizer splits some texts differently; keep the original for exact ids";
            host.tell(&Diagnostic::warning(cause));
        }
        output.commit()
    }

    /// An output with the side files in it, which will replace nothing that it should not.
    fn start(&self, out: &Path) -> Result<Output> {
        let output = if self.is_file() { Output::file } else { Output::folder }(out, self.force)?;
        self.write_side_files(&output.temporary_path()).map_err(|error| output.with_final_path(error))?;
        output.check(&Vec::from_iter((self.writer.entries)(self).iter().map(String::as_str))).map(|()| output)
    }

    fn write_side_files(&self, folder: &Path) -> Result<()> {
        for (name, content) in &self.extras.files {
            for (name, bytes) in content.contents(name)? {
                let path = folder.join(name);
                path.parent().iter().try_for_each(|folder| fs::create_dir_all(folder).at(folder))?;
                write::file(&path, &bytes)?;
            }
        }
        self.tokenizer.files.files.iter().try_for_each(|(name, content)| write::file(&folder.join(name), content))
    }

    /// Opens the output as anyone would, and finds the same model with the same bytes.
    fn read_back(
        &self,
        path: &Path,
        sums: &[u32],
        advance: &mut dyn FnMut() -> Result<()>,
    ) -> Result<relume_formats::Checkpoint> {
        let fault =
            |cause: Diagnostic| Diagnostic::at(path, message!("it does not read back as it was written: {}", cause));
        let mut stored =
            relume_formats::open(path, &OpenOptions { side_files: relume_models::side_files(), ..Default::default() })?;
        stored.problems.first().map_or(Ok(()), |problem| Err(fault(problem.clone())))?;
        self.export.iter().try_for_each(|export| export.check(&mut stored)).map_err(fault)?;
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
}

fn checksum(tensor: &Tensor) -> u32 {
    crc32c::crc32c(tensor.bytes())
}
