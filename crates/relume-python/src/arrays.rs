//! Arrays cross as a type's name, a shape and flat data. What goes to Python becomes NumPy's without another copy.

use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;
use relume::Tensor;

use crate::failure::{Failure, Outcome};

/// As `relume._arrays.pack` makes it.
pub type Packed<'py> = (String, Vec<usize>, PyReadonlyArray1<'py, u8>);

/// Copies it, as Python may change an array while the work goes on.
pub fn tensor(name: &str, (dtype, shape, bytes): &Packed<'_>) -> PyResult<Tensor> {
    let tensor = Tensor::from_bytes(dtype, shape, bytes.as_slice()?.to_vec());
    Ok(tensor.map_err(|error| Failure::input(relume::message!("{name}: {}", error)))?)
}

/// An array on its way to Python, where `relume._arrays.unpack` gives it its type and shape.
pub struct Array {
    dtype: String,
    shape: Vec<usize>,
    data: Data,
}

enum Data {
    Floats(Vec<f32>),
    Bytes(Vec<u8>),
}

impl Array {
    pub fn of_floats(shape: Vec<usize>, values: Vec<f32>) -> Self {
        Self { dtype: "f32".into(), shape, data: Data::Floats(values) }
    }

    pub fn of_rows(rows: &[Vec<f32>]) -> Self {
        Self::of_floats(vec![rows.len(), rows.first().map_or(0, Vec::len)], rows.concat())
    }

    /// Keeps the tensor's type if NumPy has it, and else widens it to f32.
    pub fn of(tensor: &Tensor) -> Outcome<Self> {
        const SHARED: [&str; 13] =
            ["f16", "f32", "f64", "c64", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64", "bool"];
        let (dtype, shape) = (tensor.dtype(), tensor.shape().to_vec());
        if SHARED.contains(&dtype.as_str()) {
            return Ok(Self { dtype, shape, data: Data::Bytes(copy(tensor.bytes())?) });
        }
        std::hint::black_box(room::<f32>(shape.iter().product())?);
        Ok(Self::of_floats(shape, tensor.to_f32()))
    }

    pub fn of_bytes(tensor: &Tensor) -> Outcome<Self> {
        Ok(Self { dtype: "u8".into(), shape: vec![tensor.bytes().len()], data: Data::Bytes(copy(tensor.bytes())?) })
    }
}

/// A mapped tensor may be larger than memory, which must not end the interpreter.
fn room<T>(count: usize) -> Outcome<Vec<T>> {
    let mut room = Vec::new();
    let lack = |_| Failure::new("ComputeError", format!("there is no memory for an array of {count} elements"));
    room.try_reserve_exact(count).map(|()| room).map_err(lack)
}

fn copy(bytes: &[u8]) -> Outcome<Vec<u8>> {
    let mut copy = room(bytes.len())?;
    copy.extend_from_slice(bytes);
    Ok(copy)
}

impl<'py> IntoPyObject<'py> for Array {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        // The numpy crate would panic where an import fails.
        py.import("numpy")?;
        let flat = match self.data {
            Data::Floats(values) => PyArray1::from_vec(py, values).into_any(),
            Data::Bytes(bytes) => PyArray1::from_vec(py, bytes).into_any(),
        };
        py.import("relume._arrays")?.call_method1("unpack", (self.dtype, self.shape, flat))
    }
}
