//! Reads and packs a naming's parameters on all threads, then hands them out by name.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::thread;

use relume_compute::{Backend, Linear, Norm, Part};
use relume_diagnostic::Diagnostic;
use relume_formats::{Checkpoint, StoredTensor};
use relume_tensor::{DType, Quantization, Tensor};

use crate::contract::layout::padded;
use crate::contract::naming::{Naming, Parameter, Role};

/// How weights are loaded.
#[derive(Clone, Copy, Debug)]
pub struct LoadOptions {
    /// What matrices are quantised to.
    pub quantize: Option<Quantization>,
    /// How many tensors are read at once.
    pub threads: usize,
    /// Whether an embedding may stay a view of its file.
    pub keep_mapped: bool,
}

/// A backend that holds a model's parameters itself, because it changes them. Names are the family's own.
pub trait ParameterStore: Backend {
    /// Of small parameters end to end, the values at `places` or else all, each plus `offset`.
    fn lend_vector(&self, names: &[&str], places: Option<&[usize]>, offset: f32) -> Self::Vector;
    /// An embedding.
    fn lend_table(&self, name: &str) -> Self::Table;
    /// The weights of a product.
    fn lend_matrix(&self, name: &str) -> Self::Matrix;
}

type LendVector<B> = fn(&B, &[&str], Option<&[usize]>, f32) -> <B as Backend>::Vector;

enum Loaded<B: Backend> {
    /// `is_quantized` is `None` for one that never is.
    Matrix {
        matrix: B::Matrix,
        low_rank: Option<[B::Matrix; 2]>,
        is_quantized: Option<bool>,
    },
    Table(B::Table),
    Values(Vec<f32>),
    /// Values that stay with a [`ParameterStore`].
    Lent(LendVector<B>),
}

/// A model's parameters, waiting to be taken. Asking for one that its own naming lacks is a bug, and panics.
pub struct Weights<B: Backend> {
    pub backend: Arc<B>,
    /// What was asked for, for a family that packs further matrices of its own.
    pub quantize: Option<Quantization>,
    pub quantized_matrices: usize,
    /// Does not count the thin matrices, which are never quantised.
    pub float_matrices: usize,
    loaded: HashMap<String, Loaded<B>>,
}

impl<B: Backend> Weights<B> {
    pub fn load(
        checkpoint: &Checkpoint,
        naming: &Naming,
        backend: Arc<B>,
        options: &LoadOptions,
    ) -> Result<Self, Diagnostic> {
        let mut by_tensor = BTreeMap::<&str, Vec<&Parameter>>::new();
        for parameter in &naming.parameters {
            by_tensor.entry(&parameter.stored.name).or_default().push(parameter);
        }
        let mut jobs: Vec<_> = checkpoint.parameters().filter_map(|t| Some((t, by_tensor.remove(&*t.name)?))).collect();
        // Largest first, so that threads end together, and the peak of memory is near the final size.
        jobs.sort_by_key(|(tensor, _)| Reverse(tensor.byte_count()));

        let loader = Loader { backend: &*backend, checkpoint, naming, options };
        let jobs = Mutex::new(jobs.iter());
        let next = || jobs.lock().expect("no loader has panicked").next();
        let work = || {
            let mut loaded = Vec::new();
            while let Some((tensor, parameters)) = next() {
                let outcome = loader.tensor(tensor, parameters, &mut loaded);
                outcome.inspect_err(|_| while next().is_some() {})?;
            }
            Ok::<_, Diagnostic>(loaded)
        };
        let loaded: HashMap<_, _> = thread::scope(|scope| {
            // A thread that cannot be had only leaves more for the others.
            let helpers: Vec<_> =
                (1..options.threads).filter_map(|_| thread::Builder::new().spawn_scoped(scope, work).ok()).collect();
            let joined = helpers.into_iter().map(|helper| helper.join().expect("no loader has panicked"));
            [work()].into_iter().chain(joined).collect::<Result<Vec<_>, _>>()
        })?
        .into_iter()
        .flatten()
        .collect();

        let count = |wanted| {
            loaded
                .values()
                .filter(|l| matches!(l, Loaded::Matrix { is_quantized, .. } if *is_quantized == Some(wanted)))
                .count()
        };
        Ok(Self {
            backend,
            quantize: options.quantize,
            quantized_matrices: count(true),
            float_matrices: count(false),
            loaded,
        })
    }

    pub fn lent(naming: &Naming, backend: Arc<B>) -> Self
    where
        B: ParameterStore,
    {
        let lend = |Parameter { name, role, .. }: &Parameter| match role {
            Role::Values => Loaded::Lent(B::lend_vector),
            Role::Embedding => Loaded::Table(backend.lend_table(name)),
            _ => Loaded::Matrix { matrix: backend.lend_matrix(name), low_rank: None, is_quantized: None },
        };
        let loaded = naming.parameters.iter().map(|parameter| (parameter.name.clone(), lend(parameter))).collect();
        Self { backend, quantize: None, quantized_matrices: 0, float_matrices: 0, loaded }
    }

    /// Takes the parameters whose names start with `scope`, which then go by the rest of their names.
    pub fn within(&mut self, scope: &str) -> Self {
        let own = self.loaded.extract_if(|name, _| name.starts_with(scope));
        let loaded = own.map(|(name, loaded)| (name[scope.len()..].to_owned(), loaded)).collect();
        Self { backend: self.backend.clone(), loaded, ..*self }
    }

    pub fn has(&self, name: &str) -> bool {
        self.loaded.contains_key(name)
    }

    pub fn values(&mut self, name: &str) -> Vec<f32> {
        let Some(Loaded::Values(values)) = self.loaded.remove(name) else { panic!("{name} is not named as values") };
        values
    }

    pub fn vector(&mut self, name: &str) -> B::Vector {
        self.picked(name, None)
    }

    /// The values at `places`, or else all of them.
    pub fn picked(&mut self, name: &str, places: Option<&[usize]>) -> B::Vector {
        self.derived(&[name], places, 0.0)
    }

    /// Several vectors end to end.
    pub fn joined(&mut self, names: &[&str]) -> B::Vector {
        self.derived(names, None, 0.0)
    }

    /// One more than each value.
    pub fn plus_one(&mut self, name: &str) -> B::Vector {
        self.derived(&[name], None, 1.0)
    }

    fn derived(&mut self, names: &[&str], places: Option<&[usize]>, offset: f32) -> B::Vector {
        if let Some(Loaded::Lent(lend)) = self.loaded.get(names[0]) {
            return lend(&self.backend, names, places, offset);
        }
        let values: Vec<_> = names.iter().flat_map(|name| self.values(name)).map(|value| value + offset).collect();
        let picked = places.map(|places| places.iter().map(|&place| values[place]).collect());
        self.backend.vector(picked.unwrap_or(values))
    }

    /// Without its bias or its factors.
    pub fn matrix(&mut self, name: &str) -> B::Matrix {
        let Some(Loaded::Matrix { matrix, .. }) = self.loaded.remove(name) else { panic!("{name} is not a matrix") };
        matrix
    }

    pub fn table(&mut self, name: &str) -> B::Table {
        let Some(Loaded::Table(table)) = self.loaded.remove(name) else { panic!("{name} is not named as a table") };
        table
    }

    /// The matrices `scope` + each of `parts`, with their `.bias` where they have one.
    pub fn linear(&mut self, scope: &str, parts: &[&str]) -> Linear<B> {
        let part = |part: &&str| {
            let name = format!("{scope}{part}");
            let Some(Loaded::Matrix { matrix, low_rank, .. }) = self.loaded.remove(&name) else {
                panic!("{name} is not named as a matrix")
            };
            Part { bias: self.bias(&name), name, matrix, low_rank }
        };
        Linear { parts: parts.iter().map(part).collect(), dropout: None }
    }

    pub fn rms_norm(&mut self, name: &str, epsilon: f32) -> Norm<B> {
        Norm { scale: self.vector(name), bias: self.bias(name), centred: false, epsilon }
    }

    pub fn layer_norm(&mut self, name: &str, epsilon: f32) -> Norm<B> {
        Norm { centred: true, ..self.rms_norm(name, epsilon) }
    }

    fn bias(&mut self, owner: &str) -> Option<B::Vector> {
        let name = format!("{owner}.bias");
        self.has(&name).then(|| self.vector(&name))
    }
}

struct Loader<'a, B: Backend> {
    backend: &'a B,
    checkpoint: &'a Checkpoint,
    naming: &'a Naming,
    options: &'a LoadOptions,
}

impl<B: Backend> Loader<'_, B> {
    /// Appends the parameters that come from one stored tensor.
    fn tensor(
        &self,
        stored: &StoredTensor,
        parameters: &[&Parameter],
        out: &mut Vec<(String, Loaded<B>)>,
    ) -> Result<(), Diagnostic> {
        // A stack of layers can be a third of the model, so it is read layer by layer.
        let in_slices: Option<Vec<_>> = parameters.iter().map(|parameter| parameter.stored.within_slice()).collect();
        if let Some(places) = in_slices {
            return stored.for_each_slice(|index, slice| {
                for (parameter, (_, place)) in parameters.iter().zip(&places).filter(|(_, place)| place.0 == index) {
                    out.push((parameter.name.clone(), self.pack(parameter, place.extract(&slice, &parameter.shape))?));
                }
                Ok(())
            });
        }
        let whole = stored.read()?;
        if parameters.iter().any(|parameter| parameter.role != Role::Embedding) {
            whole.bytes().prefetch();
        }
        for parameter in parameters {
            // A matrix keeps its factors apart, so that it stays in its own type.
            let tensor = match parameter.role {
                Role::Embedding => parameter.merged(&whole, self.checkpoint)?,
                _ => parameter.stored.extract(&whole, &parameter.shape),
            };
            out.push((parameter.name.clone(), self.pack(parameter, tensor)?));
        }
        // Mapped pages count as memory.
        whole.bytes().release();
        Ok(())
    }

    /// `tensor` is still transposed if it was stored so.
    fn pack(&self, parameter: &Parameter, mut tensor: Tensor) -> Result<Loaded<B>, Diagnostic> {
        let (Self { backend, options, .. }, transposed) = (self, parameter.stored.transposed);
        if let Some(shape) = self.naming.padded_for_blocks.get(&parameter.name).filter(|_| options.quantize.is_some()) {
            tensor = padded(&tensor, &if transposed { vec![shape[1], shape[0]] } else { shape.clone() });
        }
        let upright = || if transposed { tensor.transposed() } else { tensor.clone() };
        Ok(match parameter.role {
            Role::Values => Loaded::Values(upright().to_f32()),
            Role::Embedding if options.keep_mapped => Loaded::Table(backend.table(upright())),
            Role::Embedding => {
                let lack = |_| relume_compute::Error::OutOfMemory(tensor.bytes().len());
                Loaded::Table(backend.table(upright().owned().map_err(lack)?))
            }
            Role::Matrix | Role::LowRank | Role::Head => {
                let (is_head, is_wide) = (parameter.role == Role::Head, parameter.role != Role::LowRank);
                let quantize = options.quantize.filter(|_| is_wide);
                let weights = relume_compute::Weights { tensor: &tensor, transposed, quantize, is_head };
                let is_quantized = weights.quantization().is_some() || matches!(tensor.dtype(), DType::Blocks(_));
                let pack = |tensor| {
                    backend.matrix(&relume_compute::Weights {
                        tensor,
                        transposed: false,
                        quantize: None,
                        is_head: false,
                    })
                };
                let factors = parameter.factors(self.checkpoint)?;
                let low_rank = if let Some([a, b]) = &factors { Some([pack(a)?, pack(b)?]) } else { None };
                Loaded::Matrix {
                    matrix: backend.matrix(&weights)?,
                    low_rank,
                    is_quantized: is_wide.then_some(is_quantized),
                }
            }
        })
    }
}
