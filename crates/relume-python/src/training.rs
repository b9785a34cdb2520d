//! A run of training, a half step at a time.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use pyo3::types::PyDict;
use relume::Share;

use crate::checkpoint::Checkpoint;
use crate::failure::{Failure, Outcome};
use crate::work::{self, Notes, ProcessLocal, lock};
use crate::{json, options};

/// The address of the first number, and how many there are.
type Span = (usize, usize);

#[pyclass(module = "relume._native")]
pub struct Training {
    /// `None` once it is closed.
    inner: Option<ProcessLocal<Arc<Mutex<relume::Training>>>>,
    notes: Notes,
}

impl Training {
    /// A call that follows an interrupted one waits for that to end, so that a step is never torn.
    fn run<T: Send + 'static>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut relume::Training) -> Outcome<T> + Send + 'static,
    ) -> PyResult<T> {
        let inner = self.inner.as_ref().ok_or_else(|| Failure::input("this run is closed"))?.get()?.clone();
        work::run(py, &self.notes, move |_| work(&mut lock(&inner)))
    }
}

#[pymethods]
impl Training {
    #[new]
    fn new(
        checkpoint: &Checkpoint,
        data: PathBuf,
        out: PathBuf,
        share: (usize, usize),
        options: &Bound<'_, PyDict>,
    ) -> PyResult<Self> {
        let (py, mut options) = (options.py(), options::train(options)?);
        if options.evaluate_every.is_some() && options.evaluation.is_none() && !data.is_dir() {
            return Err(Failure::input("eval_every needs eval").into());
        }
        options.share = Share { worker: share.0, workers: share.1 };
        let inner = checkpoint.run(py, move |checkpoint, _| Ok(checkpoint.train(data, out, &options)?))?;
        Ok(Self { inner: Some(ProcessLocal::new(Arc::new(Mutex::new(inner)))), notes: checkpoint.notes.clone() })
    }

    fn plan(&self, py: Python<'_>) -> PyResult<String> {
        self.run(py, |training| Ok(json(training.plan())))
    }

    fn step(&self, py: Python<'_>) -> PyResult<String> {
        self.run(py, |training| Ok(json(&training.step()?)))
    }

    /// Where the f32 gradients and the f64 totals are, for a collective library to sum in place before `apply`.
    fn gradients(&self, py: Python<'_>) -> PyResult<Option<(Span, Span)>> {
        fn span<T>(numbers: &mut [T]) -> Span {
            (numbers.as_mut_ptr().expose_provenance(), numbers.len())
        }
        self.run(py, |training| Ok(training.gradients()?.map(|found| (span(found.values), span(found.totals)))))
    }

    fn apply(&self, py: Python<'_>) -> PyResult<String> {
        self.run(py, |training| Ok(json(&training.apply()?)))
    }

    fn evaluate(&self, py: Python<'_>) -> PyResult<String> {
        self.run(py, |training| Ok(json(&training.evaluate()?)))
    }

    fn save(&self, py: Python<'_>) -> PyResult<u64> {
        self.run(py, |training| Ok(training.save()?))
    }

    /// Frees the memory and the folder's lock now, even if a traceback keeps this object alive.
    fn close(&mut self) {
        self.inner = None;
    }
}
