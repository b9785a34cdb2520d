//! Robot datasets, and a policy's error on them.

use std::path::PathBuf;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use relume::{ActionErrors, EvalOptions, TokenizerUse, Values};

use crate::arrays::Array;
use crate::checkpoint::Checkpoint;
use crate::failure::Outcome;
use crate::keywords::Keywords;
use crate::wording::AsKeywords;
use crate::work::{self, Notes};
use crate::{json, options};

#[pyclass(frozen, module = "relume._native")]
pub struct Dataset(relume::Dataset);

#[derive(IntoPyObject)]
enum Read {
    Array(Array),
    Texts(Vec<String>),
    Text(String),
}

#[pymethods]
impl Dataset {
    #[new]
    fn new(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        work::run(py, &Notes::default(), move |_| Ok(Self(relume::Dataset::open(path)?)))
    }

    fn episodes(&self) -> usize {
        self.0.episodes()
    }

    fn keys(&self) -> Vec<&str> {
        self.0.keys()
    }

    fn report(&self, options: &Bound<'_, PyDict>) -> PyResult<String> {
        let (dataset, keys) = (self.0.clone(), Keywords::read(options, options::keys)?);
        work::run(options.py(), &Notes::default(), move |_| Ok(json(&dataset.report_in(&keys, &AsKeywords)?)))
    }

    fn read(&self, py: Python<'_>, episode: usize, keys: Vec<String>) -> PyResult<Vec<(String, Read)>> {
        let convert = |(key, values)| -> Outcome<_> {
            Ok(match values {
                Values::Array(tensor) => (key, Read::Array(Array::of(&tensor)?)),
                Values::Texts(texts) => (key, Read::Texts(texts)),
                Values::Text(text) => (key, Read::Text(text)),
            })
        };
        let dataset = self.0.clone();
        work::run(py, &Notes::default(), move |_| {
            dataset.read(episode, &Vec::from_iter(keys.iter().map(String::as_str)))?.into_iter().map(convert).collect()
        })
    }
}

#[pyclass(frozen, module = "relume._native")]
pub struct Errors(ActionErrors);

#[pymethods]
impl Errors {
    #[new]
    fn new(
        checkpoint: &Checkpoint,
        data: PathBuf,
        loading: &Bound<'_, PyDict>,
        options: &Bound<'_, PyDict>,
    ) -> PyResult<Self> {
        let (py, mut loading) = (options.py(), options::load(loading)?.options);
        let options = Keywords::read(options, |keywords, options: &mut EvalOptions| {
            keywords.set("episodes", &mut options.episodes)?;
            keywords.set("goal", &mut options.goal)?;
            keywords.set("dataset", &mut options.dataset)?;
            keywords.set("seed", &mut options.seed)?;
            options::keys(keywords, &mut options.keys)
        })?;
        if loading.device != relume::Device::Cpu {
            work::claim_gpus()?;
        }
        loading.tokenizer = if options.goal { TokenizerUse::Never } else { TokenizerUse::IfPresent };
        checkpoint.run(py, move |checkpoint, stop| {
            Ok(Self(checkpoint.evaluate(data, &loading, &options, stop.progress())?))
        })
    }

    fn summary(&self) -> String {
        json(&self.0)
    }

    /// Each episode's number, its demonstrated actions and its predicted ones.
    fn replays(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let replays = self.0.replays.iter();
        let arrays = replays.map(|it| (it.episode, Array::of_rows(&it.demonstrated), Array::of_rows(&it.predicted)));
        arrays.collect::<Vec<_>>().into_py_any(py)
    }

    fn plot(&self, py: Python<'_>, path: PathBuf, force: bool) -> PyResult<()> {
        let errors = self.0.clone();
        work::run(py, &Notes::default(), move |_| Ok(errors.plot(&path, force)?))
    }
}

#[pyfunction]
pub fn set_bundled_ffmpeg(program: PathBuf) {
    relume::set_bundled_ffmpeg(program);
}
