//! A graph over files: one pass, or one for each picture of a folder.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use relume_formats::write::TensorFile;
use relume_formats::{AtomicFile, extension};

use super::pictures::is_picture_name;
use super::{Graph, Interpreted};
use crate::forward::write_tensors;
use crate::{Checkpoint, Error, ForwardInputs, ForwardOptions, LoadOptions, Result, Tensor, message, setting};

/// In the name of an output, it stands for each picture's name without its extension.
const PLACEHOLDER: &str = "{}";

/// What one pass over a graph gave.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Pass {
    /// The file of the picture that it was given, or of the first.
    pub picture: Option<PathBuf>,
    /// That picture's width and height, before it was resized.
    pub size: Option<[usize; 2]>,
    /// The blobs.
    pub outputs: Vec<(String, Tensor)>,
    /// The file that they were written to.
    pub written: Option<PathBuf>,
    /// The blobs that a detection layer makes.
    pub(super) detections: Vec<String>,
}

impl Checkpoint {
    /// Runs an ncnn graph on files, as [`Self::forward`] does, and yields each pass. With a folder among the inputs
    /// there is one for each picture in it.
    ///
    /// A pass is written to `outputs`, if that is given. For a folder of pictures it is a folder too, or a file's name
    /// in which `{}` stands for each picture's.
    pub fn passes<'a>(
        &'a self,
        inputs: &ForwardInputs,
        outputs: Option<&Path>,
        options: &'a ForwardOptions,
    ) -> Result<impl ExactSizeIterator<Item = Result<Pass>> + use<'a>> {
        let no_graph = || {
            let cause = message!(
                "it is not an ncnn graph, so it has no {}, and needs {}",
                setting("blobs"),
                setting("outputs")
            );
            Error::input(self.about(cause))
        };
        let interpreted = Interpreted::new(&self.stored, &self.options.overrides).ok_or_else(no_graph)?;
        if options.blobs.is_empty() {
            interpreted.interpreter()?;
        } else {
            interpreted.end_tokens().map_err(|cause| interpreted.misuse(cause))?;
        }
        let jobs = match inputs.folder(&self.options)? {
            None => vec![(inputs.clone(), outputs.map(Path::to_owned))],
            Some((place, pictures)) => {
                let job = |picture: PathBuf| {
                    let (mut own, out) = (inputs.clone(), outputs.map(|pattern| output_of(pattern, &picture)));
                    own.files[place].1 = picture;
                    Ok((own, out.transpose()?))
                };
                pictures.into_iter().map(job).collect::<Result<_>>()?
            }
        };
        let has_several = inputs.files.iter().any(|(_, path)| path.is_dir());
        self.check_outputs(&jobs, options.force, has_several)?;

        let graph = Graph::new(interpreted, &LoadOptions { keep_mapped: true, ..options.load.clone() })?;
        let heads = interpreted.graph.layers.iter().filter(|layer| layer.kind.ends_with("DetectionOutput"));
        let detections: Vec<_> = heads.filter_map(|layer| layer.tops.first().cloned()).collect();
        Ok(jobs.into_iter().map(move |(inputs, out)| {
            let (given, origin) = inputs.read(&self.options)?;
            let (picture, size) = origin.unzip();
            let outputs = graph.run(&given, &options.blobs, picture.is_some())?;
            match &out {
                Some(out) if is_picture_name(out) => {
                    inputs.write_picture(&outputs, out, options.force, &self.options)?
                }
                Some(out) => write_tensors(TensorFile::named(out)?, &outputs, out, options.force)?,
                None => {}
            }
            Ok(Pass { picture, size, outputs, written: out, detections: detections.clone() })
        }))
    }

    /// Refuses, before any work is done, outputs that would replace each other or anything else.
    fn check_outputs(&self, jobs: &[(ForwardInputs, Option<PathBuf>)], force: bool, makes_folders: bool) -> Result<()> {
        let files = jobs.iter().flat_map(|(inputs, _)| &inputs.files);
        let read: HashSet<_> = files.filter_map(|(_, file)| file.canonicalize().ok()).collect();
        let mut written = HashSet::new();
        for out in jobs.iter().filter_map(|(_, out)| out.as_deref()) {
            if !written.insert(out) {
                return Err(Error::input(Error::at(out, "two pictures would be written to it; rename one of them")));
            }
            if out.canonicalize().is_ok_and(|out| read.contains(&out)) {
                return Err(Error::input(Error::at(out, "it is the input too; choose another name")));
            }
            self.stored.check_output(out)?;
            if !is_picture_name(out) {
                TensorFile::named(out)?;
            }
            if let Some(folder) = out.parent().filter(|_| makes_folders) {
                std::fs::create_dir_all(folder).map_err(|error| Error::io(folder, error))?;
            }
            drop(AtomicFile::create(out, force)?);
        }
        Ok(())
    }
}

fn output_of(pattern: &Path, picture: &Path) -> Result<PathBuf> {
    let stem = picture.file_stem().unwrap_or_default().to_string_lossy();
    match (pattern.to_str().filter(|text| text.contains(PLACEHOLDER)), extension::of(pattern)) {
        (Some(text), _) => Ok(text.replace(PLACEHOLDER, &stem).into()),
        (None, None) => Ok(pattern.join(format!("{stem}.safetensors"))),
        (None, Some(extension)) => {
            let each = pattern.with_extension("").join(format!("{PLACEHOLDER}.{extension}"));
            let error = Error::input(Error::at(pattern, "a folder of pictures gives a file for each"));
            Err(error.remedy(message!("use {}", setting("outputs").to(each.display()))))
        }
    }
}
