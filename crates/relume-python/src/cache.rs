//! The hub models on this machine.

use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::work::{self, Notes};
use crate::{json, options};

#[pyfunction]
pub fn cached_models(py: Python<'_>) -> PyResult<String> {
    work::run(py, &Notes::default(), |_| Ok(json(&relume::cached_models()?)))
}

#[pyfunction]
pub fn pull(name: String, options: &Bound<'_, PyDict>) -> PyResult<PathBuf> {
    let (mut opening, notes) = (options::open(options)?, Notes::default());
    opening.observer = Some(notes.observer());
    work::run(options.py(), &notes, move |_| Ok(relume::pull(&name, &opening)?))
}

#[pyfunction]
pub fn remove_cached(py: Python<'_>, names: Vec<String>) -> PyResult<String> {
    work::run(py, &Notes::default(), move |_| Ok(json(&relume::remove_cached(&names)?)))
}
