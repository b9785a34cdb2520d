//! A robot's episodes.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Once};

use pyo3::prelude::*;
use pyo3::types::PyDict;
use relume::{Actions, Camera, Observation, Picture, PolicyInterface, Task};

use crate::arrays::{self, Array, Packed};
use crate::failure::{Failure, Outcome};
use crate::model::Model;
use crate::options;
use crate::work::{self, Notes, ProcessLocal, lock};

/// An array is `[height, width, 3]` of bytes, or a depth camera's floats.
#[derive(FromPyObject)]
enum GivenImage<'py> {
    Array(Packed<'py>),
    File(PathBuf),
}

type GivenImages<'py> = BTreeMap<String, GivenImage<'py>>;
/// An instruction and the goals.
type GivenTask<'py> = (Option<String>, GivenImages<'py>);
/// The images, the proprioception, and whether the frame is real.
type GivenFrame<'py> = (GivenImages<'py>, Vec<f32>, bool);

/// By camera. Files are yet to be read.
struct Images {
    pictures: BTreeMap<String, Picture>,
    files: Vec<(Camera, PathBuf)>,
    notes: Notes,
}

impl Images {
    fn read(mut self) -> Outcome<BTreeMap<String, Picture>> {
        for (camera, path) in self.files {
            let picture = Picture::open_for(&camera, &path)?;
            if let Some(warning) = picture.warning() {
                // A control loop would say it at every frame.
                static WARNED: Once = Once::new();
                WARNED
                    .call_once(|| self.notes.add(relume::Diagnostic::warning(relume::Diagnostic::at(&path, warning))));
            }
            self.pictures.insert(camera.name, picture);
        }
        Ok(self.pictures)
    }
}

fn picture(camera: &Camera, array: &Packed<'_>) -> PyResult<Picture> {
    let (name, (dtype, shape, bytes)) = (&camera.name, array);
    let picture = match (camera.is_depth, dtype.as_str(), &shape[..]) {
        (false, "u8", &[height, width, 3]) => Picture::new(width, height, bytes.as_slice()?.to_vec()),
        (true, "f16" | "f32" | "f64", &[height, width] | &[height, width, 1]) => {
            Picture::of_depth(width, height, arrays::tensor(name, array)?.to_f32())
        }
        _ => {
            let wanted = if camera.is_depth { "floats [height, width]" } else { "uint8 [height, width, 3]" };
            return Err(Failure::input(format!("the image for {name} is {dtype} {shape:?}; give {wanted}")).into());
        }
    };
    Ok(picture.map_err(Failure::from)?)
}

/// Copies a policy's inputs from Python. What it returns is finished without the GIL.
struct Inputs {
    interface: PolicyInterface,
    notes: Notes,
}

impl Inputs {
    fn of(model: &Model) -> PyResult<Self> {
        Ok(Self { interface: model.policy()?.interface().clone(), notes: model.notes.clone() })
    }

    fn images(&self, given: GivenImages<'_>) -> PyResult<Images> {
        let mut images = Images { pictures: BTreeMap::new(), files: Vec::new(), notes: self.notes.clone() };
        for (name, image) in given {
            let camera = self.interface.camera(&name).map_err(Failure::from)?;
            match image {
                GivenImage::File(path) => images.files.push((camera.clone(), path)),
                GivenImage::Array(array) => drop(images.pictures.insert(name, picture(camera, &array)?)),
            }
        }
        Ok(images)
    }

    fn task(&self, (instruction, goals): GivenTask<'_>) -> PyResult<impl FnOnce() -> Outcome<Task> + use<>> {
        let goals = self.images(goals)?;
        Ok(move || {
            let mut task = Task::default();
            (task.instruction, task.goals) = (instruction, goals.read()?);
            Ok(task)
        })
    }

    fn frame(
        &self,
        (images, proprio, is_real): GivenFrame<'_>,
    ) -> PyResult<impl FnOnce() -> Outcome<Observation> + use<>> {
        let images = self.images(images)?;
        Ok(move || {
            let mut observation = Observation::default();
            (observation.images, observation.proprio, observation.is_padding) = (images.read()?, proprio, !is_real);
            Ok(observation)
        })
    }

    fn frames(&self, given: Vec<GivenFrame<'_>>) -> PyResult<impl FnOnce() -> Outcome<Vec<Observation>> + use<>> {
        let frames = given.into_iter().map(|frame| self.frame(frame)).collect::<PyResult<Vec<_>>>()?;
        Ok(move || frames.into_iter().map(|frame| frame()).collect())
    }
}

fn arrays(Actions { next, chunk, .. }: Actions) -> (Array, Array) {
    (Array::of_floats(vec![next.len()], next), Array::of_rows(&chunk))
}

fn samples(episode: &mut relume::Episode, count: usize) -> Outcome<Array> {
    let chunks = episode.sample(count)?;
    Ok(Array::of_floats(vec![count, chunks[0].len(), chunks[0][0].len()], chunks.concat().concat()))
}

/// An episode or a batch of them, which one call uses at a time.
struct Running<T> {
    inner: ProcessLocal<Arc<Mutex<T>>>,
    inputs: Inputs,
}

impl<T: Send + 'static> Running<T> {
    fn start(py: Python<'_>, inputs: Inputs, start: impl FnOnce() -> Outcome<T> + Send + 'static) -> PyResult<Self> {
        let inner = work::run(py, &inputs.notes, move |_| start())?;
        Ok(Self { inner: ProcessLocal::new(Arc::new(Mutex::new(inner))), inputs })
    }

    fn run<R: Send + 'static>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut T) -> Outcome<R> + Send + 'static,
    ) -> PyResult<R> {
        let inner = self.inner.get()?.clone();
        work::run(py, &self.inputs.notes, move |_| work(&mut lock(&inner)))
    }
}

#[pyclass(frozen, module = "relume._native")]
pub struct Episode(Running<relume::Episode>);

#[pymethods]
impl Episode {
    #[new]
    fn new(model: &Model, task: GivenTask<'_>, options: &Bound<'_, PyDict>) -> PyResult<Self> {
        let (py, options, inputs) = (options.py(), options::episode(options)?, Inputs::of(model)?);
        let (policy, task) = (model.policy()?.clone(), inputs.task(task)?);
        Running::start(py, inputs, move || Ok(policy.episode(&task()?, &options)?)).map(Self)
    }

    fn reset(&self, py: Python<'_>, task: GivenTask<'_>) -> PyResult<()> {
        let task = self.0.inputs.task(task)?;
        self.0.run(py, move |episode| Ok(episode.reset(&task()?)?))
    }

    fn step(&self, py: Python<'_>, frame: GivenFrame<'_>) -> PyResult<(Array, Array)> {
        let frame = self.0.inputs.frame(frame)?;
        self.0.run(py, move |episode| Ok(arrays(episode.step(&frame()?)?)))
    }

    fn prepare(&self, py: Python<'_>) -> PyResult<()> {
        self.0.run(py, |episode| Ok(episode.prepare()?))
    }

    fn predict(&self, py: Python<'_>, window: Vec<GivenFrame<'_>>) -> PyResult<(Array, Array)> {
        let window = self.0.inputs.frames(window)?;
        self.0.run(py, move |episode| Ok(arrays(episode.predict(&window()?)?)))
    }

    fn sample(&self, py: Python<'_>, count: usize) -> PyResult<Array> {
        self.0.run(py, move |episode| samples(episode, count))
    }
}

#[pyclass(frozen, module = "relume._native")]
pub struct EpisodeBatch(Running<relume::EpisodeBatch>);

#[pymethods]
impl EpisodeBatch {
    #[new]
    fn new(model: &Model, tasks: Vec<GivenTask<'_>>, options: &Bound<'_, PyDict>) -> PyResult<Self> {
        let (py, options, inputs) = (options.py(), options::episode(options)?, Inputs::of(model)?);
        let (policy, tasks) = (model.policy()?.clone(), tasks.into_iter().map(|task| inputs.task(task)));
        let tasks = tasks.collect::<PyResult<Vec<_>>>()?;
        let start = move || {
            let tasks = tasks.into_iter().map(|task| task()).collect::<Outcome<Vec<_>>>()?;
            Ok(policy.episodes(&tasks, &options)?)
        };
        Running::start(py, inputs, start).map(Self)
    }

    fn reset(&self, py: Python<'_>, index: usize, task: GivenTask<'_>) -> PyResult<()> {
        let task = self.0.inputs.task(task)?;
        self.0.run(py, move |batch| {
            let episode = batch.episodes().get_mut(index);
            Ok(episode.ok_or_else(|| Failure::input(format!("there is no environment {index}")))?.reset(&task()?)?)
        })
    }

    fn step(&self, py: Python<'_>, frames: Vec<GivenFrame<'_>>) -> PyResult<Vec<(Array, Array)>> {
        let frames = self.0.inputs.frames(frames)?;
        self.0.run(py, move |batch| Ok(batch.step(&frames()?)?.into_iter().map(arrays).collect()))
    }

    fn sample(&self, py: Python<'_>, count: usize) -> PyResult<Vec<Array>> {
        self.0.run(py, move |batch| batch.episodes().iter_mut().map(|episode| samples(episode, count)).collect())
    }
}
