//! What joins a family to a container: for each of the family's parameters, where it is stored and how.

use std::collections::{HashMap, HashSet};

use relume_diagnostic::{Diagnostic, Result, message};
use relume_formats::{Checkpoint, Format, Settings, StoredTensor};
use relume_tensor::Tensor;

use super::layout::{LowRank, Step, Stored, padded};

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
    /// A fine-tune's update.
    pub low_rank: Option<LowRank>,
}

impl Parameter {
    /// The stored tensors that it is made from.
    pub fn tensors(&self) -> impl Iterator<Item = &Stored> {
        [&self.stored].into_iter().chain(self.low_rank.iter().flat_map(|factors| [&factors.a, &factors.b]))
    }

    /// Whether its values are worked out in f32, and not only picked from the stored ones.
    pub fn is_computed(&self) -> bool {
        self.low_rank.is_some() || self.stored.steps.iter().any(|step| matches!(step, Step::Subtract(_)))
    }

    /// Its factors in f32, `[rank, inputs]` and `[outputs, rank]`, with their scale in the second.
    pub fn factors(&self, checkpoint: &Checkpoint) -> Result<Option<[Tensor; 2]>> {
        let Some(LowRank { a, b, rank, scale, shape }) = &self.low_rank else { return Ok(None) };
        let read = |stored: &Stored, shape: [usize; 2], scale: f32| {
            let found = checkpoint.get(&stored.name).filter(|tensor| tensor.shape.as_ref() == Some(&stored.shape));
            let missing = || Diagnostic::at(&checkpoint.path, format!("the factor {} is missing", stored.name));
            let factor = stored.extract(&found.ok_or_else(missing)?.read()?, &shape);
            let values = if stored.transposed { factor.turned() } else { factor }.to_f32();
            Ok::<_, Diagnostic>(Tensor::from_f32(shape.into(), values.into_iter().map(|value| scale * value).collect()))
        };
        let (a, b) = (read(a, [*rank, shape[1]], 1.0)?, read(b, [shape[0], *rank], *scale)?);
        Ok(Some([padded(&a, &[*rank, self.shape[1]]), padded(&b, &[self.shape[0], *rank])]))
    }

    /// Makes it from the `whole` of its stored tensor, with any factors merged. It stays transposed if it was stored so.
    pub fn merged(&self, whole: &Tensor, checkpoint: &Checkpoint) -> Result<Tensor> {
        let weights = self.stored.extract(whole, &self.shape);
        let Some([a, b]) = self.factors(checkpoint)? else { return Ok(weights) };
        let (rank, columns, mut values) = (a.shape()[0], weights.shape()[1], weights.to_f32());
        let [left, right] =
            if self.stored.transposed { [a.turned(), b.turned()] } else { [b, a] }.map(|it| it.to_f32());
        for (row, factors) in values.chunks_mut(columns).zip(left.chunks(rank)) {
            for (factor, other) in factors.iter().zip(right.chunks(columns)) {
                row.iter_mut().zip(other).for_each(|(value, other)| *value += factor * other);
            }
        }
        Ok(Tensor::from_f32(weights.shape().to_vec(), values))
    }
}

/// Every parameter of one config, as one origin stores them.
#[derive(Clone, Debug, Default)]
pub struct Naming {
    pub parameters: Vec<Parameter>,
    /// Stored tensors that may be there and play no part: copies, derived data and known leftovers.
    pub unused: Vec<String>,
    /// A tensor with one of these in its name is of a part that is not run, such as a vision tower.
    pub ignored_scopes: &'static [&'static str],
    /// The tensors of several modules that share one embedding, which an adapter can therefore change only together.
    pub shared_embedding: &'static [&'static str],
    /// The parameters into which a conversion has folded a factor, which an adapter's update then needs too.
    pub folded: HashMap<String, f32>,
    /// The shapes that some parameters are padded to with zeros as they are quantised, so that rows are whole blocks.
    pub padded_for_blocks: HashMap<String, Vec<usize>>,
}

impl Naming {
    pub fn add(&mut self, name: impl Into<String>, shape: &[usize], role: Role, stored: Stored) -> &mut Parameter {
        self.parameters.push(Parameter { name: name.into(), shape: shape.to_vec(), role, stored, low_rank: None });
        self.parameters.last_mut().expect("it was just added")
    }

    /// Whether the head is the embedding, and no adapter has made them differ.
    pub fn is_tied(&self) -> bool {
        let of = |role| self.parameters.iter().find(|it| it.role == role).filter(|it| it.low_rank.is_none());
        of(Role::Embedding)
            .zip(of(Role::Head))
            .is_some_and(|(embedding, head)| embedding.stored.name == head.stored.name)
    }

    /// Gives unshaped tensors their shapes, and says what is missing, misshapen or unexplained.
    pub fn apply(&self, checkpoint: &mut Checkpoint) -> Vec<Diagnostic> {
        let mut tensors: HashMap<String, &mut StoredTensor> =
            checkpoint.tensors.iter_mut().filter(|t| !t.is_state).map(|t| (t.name.clone(), t)).collect();
        let (mut missing, mut misfits, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
        for stored in self.parameters.iter().flat_map(Parameter::tensors) {
            if seen.insert(&stored.name) {
                match tensors.get_mut(&stored.name) {
                    Some(tensor) => misfits.extend(fit(tensor, stored).err()),
                    None => missing.push(format!("the parameter {} {:?} is missing", stored.name, stored.shape).into()),
                }
            }
        }
        seen.extend(&self.unused);
        let unexplained = checkpoint.parameters().filter(|tensor| !seen.contains(&tensor.name)).map(|tensor| {
            format!("the tensor {} has no place in this model, so running without it would be wrong", tensor.name)
                .into()
        });
        let missing = first_of(missing)
            .map(|fault| fault.remedy("check that all weights are here, and that the config is theirs"));
        [first_of(misfits), missing, first_of(unexplained.collect())].into_iter().flatten().collect()
    }
}

fn fit(tensor: &mut StoredTensor, stored: &Stored) -> Result<()> {
    if tensor.is_unshaped() {
        *tensor = tensor.with_shape(&stored.shape).map_err(|error| error.explanation())?;
    }
    let Stored { name, shape: wanted, .. } = stored;
    match (&tensor.shape, tensor.dtype) {
        (Some(found), _) if found != wanted => {
            Err(format!("the parameter {name} is {found:?}, but the model's config wants {wanted:?}").into())
        }
        (_, Some(dtype)) if !dtype.is_real() => {
            Err(format!("the parameter {name} is stored as {dtype}, a quantisation that relume does not implement")
                .into())
        }
        (_, Some(dtype))
            if dtype.unit().0 > 1
                && (stored.steps.iter().any(|step| matches!(step, Step::Select { .. })) || stored.shape.len() != 2) =>
        {
            Err(format!("the parameter {name} is stored as {dtype}, which only a plain matrix can be").into())
        }
        _ => Ok(()),
    }
}

/// One fault usually causes many like it.
fn first_of(problems: Vec<Diagnostic>) -> Option<Diagnostic> {
    let (first, others) = problems.split_first()?;
    let more = others.len();
    Some(if more == 0 { first.clone() } else { message!("{} (and {more} more like it)", first).into() })
}

/// The checkpoint to enumerate a naming for when its tensors are yet to be written.
pub fn no_tensors(format: Format) -> Checkpoint {
    Checkpoint::of_settings("".as_ref(), format, Settings::default())
}

/// `None` if the tensor is absent or unshaped.
pub fn shape_of<'a>(checkpoint: &'a Checkpoint, name: &str) -> Option<&'a [usize]> {
    checkpoint.get(name)?.shape.as_deref()
}

/// One more than the highest N for which a tensor's name starts with `prefix` and N.
pub fn count_layers(checkpoint: &Checkpoint, prefix: &str) -> usize {
    let index = |name: &str| name.strip_prefix(prefix)?.split(['.', '/']).next()?.parse::<usize>().ok();
    checkpoint.parameters().filter_map(|tensor| index(&tensor.name)).max().map_or(0, |last| last.saturating_add(1))
}

/// More than any real model has. A naming lists every layer, so a config must not ask for millions.
pub const MOST_LAYERS: usize = 1024;
