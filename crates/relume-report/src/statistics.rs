//! Looks at a tensor's values.

use relume_diagnostic::Result;
use relume_formats::StoredTensor;
use relume_tensor::Tensor;
use serde::Serialize;

/// A summary of a tensor's values. All but the counts are over the finite ones, and NaN if there are none.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Statistics {
    pub min: f32,
    pub max: f32,
    pub mean: f64,
    pub standard_deviation: f64,
    pub nan: u64,
    pub infinite: u64,
    /// False for a tensor with no elements.
    pub all_zero: bool,
}

impl Statistics {
    /// Reads and summarises a tensor. `None` if it has no data here, or no shape.
    #[doc(hidden)]
    pub fn read(stored: &StoredTensor) -> Result<Option<Self>> {
        with_values(stored, Self::of)
    }

    pub(crate) fn of(tensor: &Tensor) -> Self {
        let mut result = Self { min: f32::INFINITY, max: f32::NEG_INFINITY, ..Self::default() };
        let (mut sum, mut squares) = (0.0, 0.0);
        tensor.for_each_run(|values| {
            for &value in values {
                if value.is_finite() {
                    (result.min, result.max) = (result.min.min(value), result.max.max(value));
                    sum += f64::from(value);
                    squares += f64::from(value).powi(2);
                } else if value.is_nan() {
                    result.nan += 1;
                } else {
                    result.infinite += 1;
                }
            }
        });
        let finite = tensor.elements() as u64 - result.nan - result.infinite;
        if finite == 0 {
            return Self { min: f32::NAN, max: f32::NAN, mean: f64::NAN, standard_deviation: f64::NAN, ..result };
        }
        result.mean = sum / finite as f64;
        result.standard_deviation = (squares / finite as f64 - result.mean.powi(2)).max(0.0).sqrt();
        result.all_zero = squares == 0.0 && finite == tensor.elements() as u64;
        result
    }
}

/// What `look` makes of a tensor's values, if it has any that can be read.
pub(crate) fn with_values<T>(stored: &StoredTensor, look: impl Fn(&Tensor) -> T) -> Result<Option<T>> {
    if !stored.has_data() || stored.is_unshaped() {
        return Ok(None);
    }
    let tensor = stored.read()?;
    let seen = look(&tensor);
    tensor.bytes().release();
    Ok(Some(seen))
}
