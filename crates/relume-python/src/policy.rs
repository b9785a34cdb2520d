//! A robot's episodes.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Once};

use pyo3::prelude::*;
use pyo3::types::PyDict;
use relume::{Actions, Observation, Picture, Task};

use crate::arrays::{Array, Packed};
use crate::failure::{Failure, Outcome};
use crate::model::Model;
use crate::options;
use crate::work::{self, Notes, ProcessLocal, lock};

/// An array is `[height, width, 3]` of bytes.
#[derive(FromPyObject)]
enum GivenImage<'py> {
    Array(Packed<'py>),
    File(PathBuf),
}

type GivenImages<'py> = BTreeMap<String, GivenImage<'py>>;

/// By camera. Files are yet to be read.
struct Images {
    pictures: BTreeMap<String, Picture>,
    files: Vec<(String, PathBuf)>,
    notes: Notes,
}

impl Images {
    fn new(given: GivenImages<'_>, notes: &Notes) -> PyResult<Self> {
        let mut images = Self { pictures: BTreeMap::new(), files: Vec::new(), notes: notes.clone() };
        for (camera, image) in given {
            match image {
                GivenImage::File(path) => images.files.push((camera, path)),
                GivenImage::Array((dtype, shape, bytes)) => {
                    let ("u8", &[height, width, 3]) = (dtype.as_str(), &shape[..]) else {
                        let fault =
                            format!("the image for {camera} is {dtype} {shape:?}; give uint8 [height, width, 3]");
                        return Err(Failure::input(fault).into());
                    };
                    let picture = Picture::new(width, height, bytes.as_slice()?.to_vec()).map_err(Failure::from)?;
                    images.pictures.insert(camera, picture);
                }
            }
        }
        Ok(images)
    }

    fn read(mut self) -> Outcome<BTreeMap<String, Picture>> {
        for (camera, path) in self.files {
            let picture = Picture::open(&path)?;
            if let Some(warning) = picture.warning() {
                // A control loop would say it at every frame.
                static WARNED: Once = Once::new();
                WARNED
                    .call_once(|| self.notes.add(relume::Diagnostic::warning(relume::Diagnostic::at(&path, warning))));
            }
            self.pictures.insert(camera, picture);
        }
        Ok(self.pictures)
    }

    fn task(self, instruction: Option<String>) -> Outcome<Task> {
        let mut task = Task::default();
        (task.instruction, task.goals) = (instruction, self.read()?);
        Ok(task)
    }

    fn observation(self, proprio: Vec<f32>, is_real: bool) -> Outcome<Observation> {
        let mut observation = Observation::default();
        (observation.images, observation.proprio, observation.is_padding) = (self.read()?, proprio, !is_real);
        Ok(observation)
    }
}

fn arrays(Actions { next, chunk, .. }: Actions) -> (Array, Array) {
    (Array::of_floats(vec![next.len()], next), Array::of_rows(&chunk))
}

#[pyclass(frozen, module = "relume._native")]
pub struct Episode {
    inner: ProcessLocal<Arc<Mutex<relume::Episode>>>,
    notes: Notes,
}

impl Episode {
    fn run<T: Send + 'static>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut relume::Episode) -> Outcome<T> + Send + 'static,
    ) -> PyResult<T> {
        let inner = self.inner.get()?.clone();
        work::run(py, &self.notes, move |_| work(&mut lock(&inner)))
    }
}

#[pymethods]
impl Episode {
    #[new]
    fn new(
        model: &Model,
        instruction: Option<String>,
        goals: GivenImages<'_>,
        options: &Bound<'_, PyDict>,
    ) -> PyResult<Self> {
        let (py, options) = (options.py(), options::episode(options)?);
        let (policy, goals) = (model.policy()?.clone(), Images::new(goals, &model.notes)?);
        let inner = work::run(py, &model.notes, move |_| Ok(policy.episode(&goals.task(instruction)?, &options)?))?;
        Ok(Self { inner: ProcessLocal::new(Arc::new(Mutex::new(inner))), notes: model.notes.clone() })
    }

    fn reset(&self, py: Python<'_>, instruction: Option<String>, goals: GivenImages<'_>) -> PyResult<()> {
        let goals = Images::new(goals, &self.notes)?;
        self.run(py, move |episode| Ok(episode.reset(&goals.task(instruction)?)?))
    }

    fn step(&self, py: Python<'_>, images: GivenImages<'_>, proprio: Vec<f32>) -> PyResult<(Array, Array)> {
        let images = Images::new(images, &self.notes)?;
        self.run(py, move |episode| Ok(arrays(episode.step(&images.observation(proprio, true)?)?)))
    }

    fn prepare(&self, py: Python<'_>) -> PyResult<()> {
        self.run(py, |episode| Ok(episode.prepare()?))
    }

    fn predict(&self, py: Python<'_>, window: Vec<(GivenImages<'_>, Vec<f32>, bool)>) -> PyResult<(Array, Array)> {
        let window = window
            .into_iter()
            .map(|(images, proprio, is_real)| Ok((Images::new(images, &self.notes)?, proprio, is_real)));
        let window = window.collect::<PyResult<Vec<_>>>()?;
        self.run(py, move |episode| {
            let window = window.into_iter().map(|(images, proprio, is_real)| images.observation(proprio, is_real));
            Ok(arrays(episode.predict(&window.collect::<Outcome<Vec<_>>>()?)?))
        })
    }
}
