//! `relume._native`: the library's calls, made safe for an interpreter. `python/relume` gives them their public shape.

mod arrays;
mod cache;
mod checkpoint;
mod constraints;
mod datasets;
mod failure;
mod images;
mod jobs;
mod keywords;
mod model;
mod options;
mod policy;
mod stream;
mod training;
mod wording;
mod work;

use std::ffi::OsString;
use std::io::Write;
use std::panic;

use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::work::Notes;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    // A panic becomes an exception, which says it all. The hook is this library's alone, and not the process's.
    panic::set_hook(Box::new(|_| {}));
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<checkpoint::Checkpoint>()?;
    module.add_class::<datasets::Dataset>()?;
    module.add_class::<datasets::Errors>()?;
    module.add_class::<jobs::Job>()?;
    module.add_class::<model::Model>()?;
    module.add_class::<policy::Episode>()?;
    module.add_class::<policy::EpisodeBatch>()?;
    module.add_class::<stream::Chat>()?;
    module.add_class::<stream::Stream>()?;
    module.add_class::<training::Training>()?;
    module.add_function(wrap_pyfunction!(checkpoint::init, module)?)?;
    module.add_function(wrap_pyfunction!(datasets::set_bundled_ffmpeg, module)?)?;
    module.add_function(wrap_pyfunction!(cache::cached_models, module)?)?;
    module.add_function(wrap_pyfunction!(cache::pull, module)?)?;
    module.add_function(wrap_pyfunction!(cache::remove_cached, module)?)?;
    module.add_function(wrap_pyfunction!(jobs::classify, module)?)?;
    module.add_function(wrap_pyfunction!(jobs::text_metrics, module)?)?;
    module.add_function(wrap_pyfunction!(checkpoint::save, module)?)?;
    module.add_function(wrap_pyfunction!(images::prepare_image, module)?)?;
    module.add_function(wrap_pyfunction!(images::restore_image, module)?)?;
    module.add_function(wrap_pyfunction!(check_generation, module)?)?;
    module.add_function(wrap_pyfunction!(command, module)?)?;
    module.add_function(wrap_pyfunction!(devices, module)?)
}

/// Runs the `relume` command, and returns its exit code.
#[pyfunction]
fn command(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    const PANICKED: u8 = 101;
    drop(panic::take_hook());
    let code = py.detach(|| panic::catch_unwind(|| relume_cli::main(arguments)).unwrap_or(PANICKED));
    // Rust would do this after its own `main`.
    let _ = std::io::stdout().flush();
    code
}

#[pyfunction]
fn devices(py: Python<'_>) -> PyResult<String> {
    work::claim_gpus()?;
    work::run(py, &Notes::default(), |_| Ok(json(&relume::devices())))
}

#[pyfunction]
fn check_generation(options: &Bound<'_, PyDict>) -> PyResult<()> {
    options::generate(options).map(drop)
}

/// How a report crosses to Python.
fn json(value: &impl serde::Serialize) -> String {
    serde_json::to_string(value).expect("it is plain data")
}
