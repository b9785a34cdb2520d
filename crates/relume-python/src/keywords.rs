//! Keyword arguments, taken one at a time. Any that is left over is refused.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::failure::Failure;

pub struct Keywords<'py> {
    left: Bound<'py, PyDict>,
    known: Vec<&'static str>,
}

impl<'py> Keywords<'py> {
    /// Fills default options with `fill`.
    pub fn read<T: Default>(
        given: &Bound<'py, PyDict>,
        fill: impl FnOnce(&mut Self, &mut T) -> PyResult<()>,
    ) -> PyResult<T> {
        let (mut keywords, mut options) = (Self { left: given.copy()?, known: Vec::new() }, T::default());
        fill(&mut keywords, &mut options)?;
        match keywords.left.keys().iter().next() {
            None => Ok(options),
            Some(name) => {
                let known = keywords.known.join(", ");
                Err(PyTypeError::new_err(format!("there is no option {name} here; there are {known}")))
            }
        }
    }

    /// `None` stands for the default, as if it were not given.
    pub fn take<T: FromPyObjectOwned<'py>>(&mut self, name: &'static str) -> PyResult<Option<T>> {
        self.known.push(name);
        let value = self.left.call_method1("pop", (name, None::<bool>))?;
        if value.is_none() { Ok(None) } else { extract(name, &value).map(Some) }
    }

    /// Leaves `place` alone if it is not given.
    pub fn set<T: FromPyObjectOwned<'py>>(&mut self, name: &'static str, place: &mut T) -> PyResult<()> {
        if let Some(value) = self.take(name)? {
            *place = value;
        }
        Ok(())
    }
}

/// The error names the argument.
pub fn extract<'py, T: FromPyObjectOwned<'py>>(name: &str, value: &Bound<'py, PyAny>) -> PyResult<T> {
    value.extract::<T>().map_err(|error| {
        let error: PyErr = error.into();
        let cause = error.value(value.py());
        match error.is_instance_of::<PyTypeError>(value.py()) {
            true => PyTypeError::new_err(format!("{name}: {cause}")),
            false => Failure::input(format!("{name} is out of range: {cause}")).into(),
        }
    })
}
