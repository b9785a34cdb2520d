//! What joins a family to a container: for each of the family's parameters, where it is stored and how.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use relume_formats::{Checkpoint, StoredTensor};
use relume_tensor::Tensor;

/// What a backend makes of a parameter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// `[outputs, inputs]`.
    Matrix,
    /// A thin matrix, which quantising would harm and hardly shrink.
    LowRank,
    /// The matrix that scores the vocabulary.
    Head,
    /// `[ids, width]`.
    Embedding,
    /// Small, and kept in f32.
    Values,
}

/// One of a family's parameters, in the family's own name and shape.
#[derive(Clone, Debug)]
pub struct Parameter {
    pub name: String,
    pub shape: Vec<usize>,
    pub role: Role,
    pub stored: Stored,
}

/// Where a parameter is. The steps from the stored tensor to the parameter are in the order of the fields.
#[derive(Clone, Debug, Default)]
pub struct Stored {
    pub name: String,
    pub shape: Vec<usize>,
    /// The axis along which layers are stacked, and this one's place on it.
    pub layer: Option<(usize, usize)>,
    /// This parameter's share of a fused tensor.
    pub rows: Option<Range<usize>>,
    /// The size of heads whose two halves have been shuffled together, row by row.
    pub interleaved: Option<usize>,
    pub transposed: bool,
}

impl Stored {
    pub fn plain(name: impl Into<String>, shape: &[usize]) -> Self {
        Self { name: name.into(), shape: shape.to_vec(), ..Self::default() }
    }

    pub fn transposed(name: impl Into<String>, shape: &[usize]) -> Self {
        Self { name: name.into(), shape: shape.iter().rev().copied().collect(), transposed: true, ..Self::default() }
    }

    /// The same, as layer `index` of `count` along a new axis.
    pub fn stacked(mut self, axis: usize, index: usize, count: usize) -> Self {
        let axis = axis.min(self.shape.len());
        self.shape.insert(axis, count);
        Self { layer: Some((axis, index)), ..self }
    }
}

impl Parameter {
    /// Cuts it out of its stored tensor, which has the stored shape. It is left transposed if it was stored so.
    pub fn extract(&self, whole: &Tensor) -> Tensor {
        let Stored { layer, rows, interleaved, transposed, .. } = &self.stored;
        let mut tensor = layer.map_or_else(|| whole.clone(), |(axis, index)| whole.select(axis, index));
        if let Some(rows) = rows {
            tensor = tensor.rows(rows.clone());
        }
        if let &Some(size) = interleaved {
            let stored_row = |row: usize| row - row % size + 2 * (row % (size / 2)) + row % size / (size / 2);
            tensor = tensor.gather_rows((0..self.shape[0]).map(stored_row));
        }
        let mut shape = self.shape.clone();
        if *transposed {
            shape.reverse();
        }
        tensor.reshape(&shape).expect("a naming's shapes agree")
    }
}

/// Every parameter of one config, as one origin stores them.
#[derive(Clone, Debug, Default)]
pub struct Naming {
    pub parameters: Vec<Parameter>,
    /// Stored tensors that may be there and play no part: copies, derived data and known leftovers.
    pub unused: Vec<String>,
}

impl Naming {
    pub fn add(&mut self, name: impl Into<String>, shape: &[usize], role: Role, stored: Stored) {
        self.parameters.push(Parameter { name: name.into(), shape: shape.to_vec(), role, stored });
    }

    /// Gives unshaped tensors their shapes, and says what is missing, misshapen or unexplained.
    pub fn apply(&self, checkpoint: &mut Checkpoint) -> Vec<String> {
        let mut tensors: HashMap<String, &mut StoredTensor> =
            checkpoint.tensors.iter_mut().filter(|t| !t.is_state).map(|t| (t.name.clone(), t)).collect();
        let (mut missing, mut misfits, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
        for Parameter { stored, .. } in &self.parameters {
            if seen.insert(&stored.name) {
                match tensors.get_mut(&stored.name) {
                    Some(tensor) => misfits.extend(fit(tensor, stored).err()),
                    None => missing.push(format!("the parameter {} {:?} is missing", stored.name, stored.shape)),
                }
            }
        }
        seen.extend(&self.unused);
        let unexplained = checkpoint.parameters().filter(|tensor| !seen.contains(&tensor.name)).map(|tensor| {
            format!("the tensor {} has no place in this model, so running without it would be wrong", tensor.name)
        });
        let missing = first_of(missing)
            .map(|fault| format!("{fault}; check that all weights are here, and that the config is theirs"));
        [first_of(misfits), missing, first_of(unexplained.collect())].into_iter().flatten().collect()
    }
}

fn fit(tensor: &mut StoredTensor, stored: &Stored) -> Result<(), String> {
    if tensor.is_unshaped() {
        *tensor = tensor.with_shape(&stored.shape).map_err(|error| error.to_string())?;
    }
    let Stored { name, shape: wanted, .. } = stored;
    match (&tensor.shape, tensor.dtype) {
        (Some(found), _) if found != wanted => {
            Err(format!("the parameter {name} is {found:?}, but the model's config wants {wanted:?}"))
        }
        (_, Some(dtype)) if !dtype.is_real() => {
            Err(format!("the parameter {name} is stored as {dtype}, a quantisation that relume does not implement"))
        }
        (_, Some(dtype)) if dtype.unit().0 > 1 && (stored.layer.is_some() || stored.shape.len() != 2) => {
            Err(format!("the parameter {name} is stored as {dtype}, which only a plain matrix can be"))
        }
        _ => Ok(()),
    }
}

/// One fault usually causes many like it.
fn first_of(problems: Vec<String>) -> Option<String> {
    let (first, others) = problems.split_first()?;
    Some(if others.is_empty() { first.clone() } else { format!("{first} (and {} more like it)", others.len()) })
}

/// The shape of the first of `names` that is stored with one.
pub fn shape_of<'a>(checkpoint: &'a Checkpoint, names: &[&str]) -> Option<&'a [usize]> {
    names.iter().find_map(|name| checkpoint.get(name)?.shape.as_deref())
}

/// One more than the highest N for which a tensor's name starts with `prefix` and N.
pub fn count_layers(checkpoint: &Checkpoint, prefix: &str) -> usize {
    let index = |name: &str| name.strip_prefix(prefix)?.split(['.', '/']).next()?.parse::<usize>().ok();
    checkpoint.parameters().filter_map(|tensor| index(&tensor.name)).max().map_or(0, |last| last.saturating_add(1))
}

/// More than any real model has. A naming lists every layer, so a config must not ask for millions.
pub const MOST_LAYERS: usize = 1024;
