//! What is done with a checkpoint that is not loaded.

use std::path::PathBuf;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::arrays::{self, Array, Packed};
use crate::failure::Outcome;
use crate::wording::AsKeywords;
use crate::work::{self, Cancellation, Notes};
use crate::{json, options};

#[pyclass(frozen, module = "relume._native")]
pub struct Checkpoint {
    pub inner: Arc<relume::Checkpoint>,
    pub notes: Notes,
}

impl Checkpoint {
    pub fn run<T: Send + 'static>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&relume::Checkpoint, &Cancellation) -> Outcome<T> + Send + 'static,
    ) -> PyResult<T> {
        let inner = self.inner.clone();
        work::run(py, &self.notes, move |stop| work(&inner, stop))
    }
}

#[pymethods]
impl Checkpoint {
    #[new]
    fn new(py: Python<'_>, path: PathBuf, options: &Bound<'_, PyDict>) -> PyResult<Self> {
        let (mut options, notes) = (options::open(options)?, Notes::default());
        options.observer = Some(notes.observer());
        let inner = work::run(py, &notes, move |_| Ok(relume::Checkpoint::open(path, &options)?))?;
        Ok(Self { inner: Arc::new(inner), notes })
    }

    fn report(&self, py: Python<'_>) -> PyResult<String> {
        self.run(py, |checkpoint, _| Ok(json(&checkpoint.report_in(&AsKeywords))))
    }

    fn tensors(&self, py: Python<'_>) -> PyResult<String> {
        self.run(py, |checkpoint, _| Ok(json(&checkpoint.tensors())))
    }

    fn read(&self, py: Python<'_>, name: String) -> PyResult<Array> {
        self.run(py, move |checkpoint, _| Array::of(&checkpoint.read(&name)?))
    }

    fn read_bytes(&self, py: Python<'_>, name: String) -> PyResult<Array> {
        self.run(py, move |checkpoint, _| Array::of_bytes(&checkpoint.read(&name)?))
    }

    fn convert(&self, py: Python<'_>, out: PathBuf, options: &Bound<'_, PyDict>) -> PyResult<()> {
        let (inner, options) = (self.inner.clone(), options::convert(options)?);
        work::run_with_cleanup(py, &self.notes, move |stop| Ok(inner.convert(&out, &options, stop.progress())?))
    }

    fn export_raw(&self, py: Python<'_>, out: PathBuf, options: &Bound<'_, PyDict>) -> PyResult<()> {
        let (inner, options) = (self.inner.clone(), options::export(options)?);
        work::run_with_cleanup(py, &self.notes, move |stop| Ok(inner.export_raw(&out, &options, stop.progress())?))
    }

    fn diff(&self, py: Python<'_>, other: &Self, tolerance: f64) -> PyResult<String> {
        let other = other.inner.clone();
        self.run(py, move |checkpoint, stop| Ok(json(&checkpoint.diff(&other, tolerance, stop.progress())?)))
    }
}

#[pyfunction]
pub fn save(tensors: Vec<(String, Packed<'_>)>, out: PathBuf, options: &Bound<'_, PyDict>) -> PyResult<()> {
    let tensors = tensors.iter().map(|(name, array)| Ok((name.clone(), arrays::tensor(name, array)?)));
    let (tensors, export) = (tensors.collect::<PyResult<Vec<_>>>()?, options::export(options)?);
    work::run_with_cleanup(options.py(), &Notes::default(), move |stop| {
        let tensors = Vec::from_iter(tensors.iter().map(|(name, tensor)| (&**name, tensor.clone())));
        Ok(relume::save(&tensors, &out, &export, stop.progress())?)
    })
}

#[pyfunction]
pub fn init(
    config: PathBuf,
    out: PathBuf,
    seed: &Bound<'_, PyAny>,
    opening: &Bound<'_, PyDict>,
    output: &Bound<'_, PyDict>,
) -> PyResult<()> {
    let (mut options, opening, notes) = (relume::InitOptions::default(), options::open(opening)?, Notes::default());
    (options.seed, options.output) = (crate::keywords::extract("seed", seed)?, options::convert(output)?);
    (options.tokenizer, options.overrides) = (opening.tokenizer, opening.overrides);
    options.observer = Some(notes.observer());
    work::run_with_cleanup(output.py(), &notes, move |stop| Ok(relume::init(&config, &out, &options, stop.progress())?))
}
