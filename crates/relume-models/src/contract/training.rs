//! A model for a trainer: which of its parameters learn, and where their first values come from.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use relume_compute::Backend;
use relume_diagnostic::{Diagnostic, Result, command, message};
use relume_formats::write::Entry;
use relume_tensor::{DType, Quantization, Tensor};

use super::config::check;
use super::export::{Export, Parameters};
use super::initialiser::Initialiser;
pub use super::language::Forced;
use super::layout::LowRank;
use super::naming::{Naming, Parameter, Role};
use super::weights::{LoadOptions, Weights};

/// What learns.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Method {
    /// Every parameter, in f32.
    Whole,
    /// Two factors for each linear layer but the vocabulary's. If the checkpoint has an adapter, its own factors are
    /// carried on instead, with their own ranks and scales.
    Lora {
        /// The rank of new factors.
        rank: usize,
        /// Their product counts `alpha / rank` times.
        alpha: f32,
        /// Decides their first values.
        seed: u64,
        /// What the frozen matrices are quantised to.
        quantize: Option<Quantization>,
    },
}

/// A parameter that is trained.
#[derive(Clone, Debug)]
pub struct Master {
    /// The family's own name. A factor has its matrix's, and then `.lora_a` or `.lora_b`.
    pub name: String,
    /// The family's own shape. A is `[rank, inputs]`, and B is `[outputs, rank]`, without its scale.
    pub shape: Vec<usize>,
    /// What it is to the model.
    pub role: Role,
    /// Whether weight decay applies to it.
    pub decays: bool,
    /// Which of LoRA's factors it is, if any.
    pub factor: Option<Factor>,
    /// The name of the head, if the head is this embedding.
    pub tied: Option<String>,
    /// Whether a trainer holds it as `[inputs, outputs]`.
    pub transposed: bool,
    /// Its rows as a trainer holds it. A vector has one.
    pub rows: usize,
    /// Its columns as a trainer holds it.
    pub columns: usize,
    /// The stored tensor that has it, or its matrix.
    pub array: Entry,
    /// The axis along which that joins several, if it does. Stacked layers come in their order.
    pub layer_axis: Option<usize>,
}

/// One of the two factors of an adapted matrix. B follows its A.
#[derive(Clone, Debug)]
pub struct Factor {
    /// The matrix's name.
    pub of: String,
    /// Whether it is the one that reads the matrix's input.
    pub is_a: bool,
    /// What their product is multiplied by.
    pub scale: f32,
}

/// A parameter that is not trained.
#[derive(Clone, Debug)]
pub struct Frozen {
    /// The family's own name.
    pub name: String,
    /// The family's own shape.
    pub shape: Vec<usize>,
    /// What it is to the model.
    pub role: Role,
    /// The type that it is stored in.
    pub dtype: DType,
    /// What it is to be quantised to, if it has more bits.
    pub quantize: Option<Quantization>,
}

/// A frozen parameter, as a backend holds it.
pub enum Loaded<B: Backend> {
    /// Of [`Role::Values`].
    Values(Vec<f32>),
    /// Of [`Role::Embedding`].
    Table(B::Table),
    /// Of any other.
    Matrix(B::Matrix),
}

/// A model to be trained, yet to be read.
pub struct Trainable<'a> {
    /// It has tensors only if the masters are laid out for a container.
    pub(crate) export: Export<'a>,
    /// That container's description of the network.
    pub(crate) description: String,
    method: Method,
    masters: Vec<Master>,
    frozen: Vec<Parameter>,
    places: HashMap<String, usize>,
}

impl<'a> Trainable<'a> {
    /// An error says why the model cannot be trained so.
    pub fn new(parameters: Parameters<'a>, method: Method) -> Result<Self> {
        check(!parameters.info.is_policy, format!("it is a {}, and not a language model", parameters.info.name))?;
        parameters.spec.check_trainable()?;
        let (own, is_tied) = (&parameters.naming.parameters, parameters.naming.is_tied());
        let masters = match method {
            Method::Whole => whole(own.iter().filter(|it| !is_tied || it.role != Role::Head), false),
            Method::Lora { rank, alpha, .. } => factors(&parameters, rank, alpha)?,
        };
        Ok(Self::of(Export { tensors: Vec::new(), parameters }, String::new(), method, masters))
    }

    /// Trains every parameter the way round that a container has it.
    pub(crate) fn laid_out(export: Export<'a>, description: String) -> Self {
        let masters = whole(export.tensors.iter().flat_map(|tensor| &tensor.parts), true);
        Self::of(export, description, Method::Whole, masters)
    }

    /// Trains some parameters, the way round that they are stored, over others that are `frozen`. Those that are
    /// neither play no part in the trainer's passes.
    pub(crate) fn in_part(
        parameters: Parameters<'a>,
        trained: &[Parameter],
        frozen: Vec<Parameter>,
        decays: fn(&Parameter) -> bool,
    ) -> Self {
        let master = |own: &Parameter| Master {
            decays: decays(own),
            ..Master::of(own, own.shape.clone(), own.stored.transposed)
        };
        let export = Export { tensors: Vec::new(), parameters };
        Self { frozen, ..Self::of(export, String::new(), Method::Whole, trained.iter().map(master).collect()) }
    }

    fn quantize(&self) -> Option<Quantization> {
        if let Method::Lora { quantize, .. } = self.method { quantize } else { None }
    }

    fn of(export: Export<'a>, description: String, method: Method, masters: Vec<Master>) -> Self {
        let places = export.parameters.naming.parameters.iter().map(|it| it.name.clone()).zip(0..).collect();
        let frozen = if method == Method::Whole { Vec::new() } else { export.parameters.naming.parameters.clone() };
        Self { export, description, method, masters, frozen, places }
    }

    /// The checkpoint's path.
    pub fn path(&self) -> &Path {
        &self.parameters().source.path
    }

    /// The checkpoint's parameters.
    pub fn parameters(&self) -> &Parameters<'a> {
        &self.export.parameters
    }

    /// The parameters that learn, in the order in which they are best read.
    pub fn masters(&self) -> Vec<Master> {
        self.masters.clone()
    }

    /// The first values of one of the [`masters`](Self::masters), in their stored type.
    pub fn read(&self, master: &Master) -> Result<Tensor> {
        let (Some(Factor { of, is_a, .. }), Method::Lora { seed, .. }) = (&master.factor, self.method) else {
            return self.parameters().shaped(&master.name, &master.shape, master.transposed);
        };
        let mut matrix = self.parameters().naming.parameters[self.places[of]].clone();
        matrix.low_rank.iter_mut().for_each(|factors| factors.scale = 1.0);
        if let Some([a, b]) = matrix.factors(self.parameters().source)? {
            return Ok(if *is_a { a } else { b });
        }
        let limit = (master.columns as f32).sqrt().recip();
        let initialiser = if *is_a { Initialiser::Uniform(limit) } else { Initialiser::Constant(0.0) };
        let too_large = || Diagnostic::at(self.path(), format!("there is not enough memory for {}", master.name));
        initialiser.draw(&master.shape, seed, self.places[of]).ok_or_else(too_large)
    }

    /// The parameters that a pass reads and does not train, such as all of the base under an adapter.
    pub fn frozen(&self) -> Vec<Frozen> {
        let frozen = |Parameter { name, shape, role, stored, .. }: &Parameter| Frozen {
            name: name.clone(),
            shape: shape.clone(),
            role: *role,
            dtype: self.parameters().source.get(&stored.name).and_then(|tensor| tensor.dtype).unwrap_or(DType::F32),
            quantize: self.quantize().filter(|_| matches!(role, Role::Matrix | Role::Head)),
        };
        self.frozen.iter().map(frozen).collect()
    }

    /// Reads and packs the [`frozen`](Self::frozen) ones, which come in the same order.
    pub fn load_frozen<B: Backend>(&self, backend: Arc<B>, threads: usize) -> Result<Vec<Loaded<B>>> {
        let mut naming = Naming { parameters: self.frozen.clone(), ..Naming::default() };
        for parameter in &mut naming.parameters {
            // All logits are wanted, so the head needs nothing that speeds up an argmax.
            parameter.role = if parameter.role == Role::Head { Role::Matrix } else { parameter.role };
            parameter.low_rank = None;
        }
        let options = LoadOptions { quantize: self.quantize(), threads, keep_mapped: true };
        let mut weights = Weights::load(self.parameters().source, &naming, backend, &options)?;
        let take = |Parameter { name, role, .. }: &Parameter| match role {
            Role::Values => Loaded::Values(weights.values(name)),
            Role::Embedding => Loaded::Table(weights.table(name)),
            _ => Loaded::Matrix(weights.matrix(name)),
        };
        Ok(naming.parameters.iter().map(take).collect())
    }
}

/// If no parameter is the head, the embedding is.
fn whole<'p>(parameters: impl Iterator<Item = &'p Parameter> + Clone, is_as_stored: bool) -> Vec<Master> {
    let is_tied = parameters.clone().all(|parameter| parameter.role != Role::Head);
    let master = |parameter: &Parameter| Master {
        tied: (is_tied && parameter.role == Role::Embedding).then(|| "head".into()),
        ..Master::of(parameter, parameter.shape.clone(), is_as_stored && parameter.stored.transposed)
    };
    parameters.map(master).collect()
}

fn factors(parameters: &Parameters<'_>, rank: usize, alpha: f32) -> Result<Vec<Master>> {
    let (adapter, mut masters) = (parameters.source.adapter.as_ref(), Vec::new());
    let is_adapters = |tensor: &String| adapter.is_some_and(|adapter| adapter.tensors.contains(tensor));
    for parameter @ Parameter { name, shape, role, stored, low_rank } in &parameters.naming.parameters {
        let refusal = |cause: String| {
            Err(Diagnostic::file(cause).remedy(message!("merge it with {}, and train the result", command("convert"))))
        };
        let (rank, scale) = match low_rank {
            _ if is_adapters(&stored.name) => {
                return refusal(format!("its adapter has a whole {}, and only factors can be carried on", stored.name));
            }
            Some(factors) if !is_adapters(&factors.a.name) => {
                return refusal(format!("it has a LoRA of its own for {}, so it cannot be a frozen base", stored.name));
            }
            Some(_) if *role == Role::Embedding => {
                return refusal("its adapter has factors for the embedding, which cannot be carried on".into());
            }
            Some(LowRank { rank, scale, .. }) => (*rank, *scale),
            None if adapter.is_none() && *role == Role::Matrix => (rank, alpha / rank as f32),
            None => continue,
        };
        check(rank > 0, "LoRA's rank must be at least 1")?;
        masters.extend([("a", vec![rank, shape[1]]), ("b", vec![shape[0], rank])].map(|(side, shape)| Master {
            name: format!("{name}.lora_{side}"),
            role: Role::LowRank,
            factor: Some(Factor { of: name.clone(), is_a: side == "a", scale }),
            ..Master::of(parameter, shape, false)
        }));
    }
    check(!masters.is_empty(), "its adapter has no factors to carry on").map(|()| masters)
}

impl Master {
    fn of(Parameter { name, role, stored, .. }: &Parameter, shape: Vec<usize>, transposed: bool) -> Self {
        let (outputs, inputs) = (shape[..shape.len() - 1].iter().product(), shape[shape.len() - 1]);
        let (rows, columns) = if transposed { (inputs, outputs) } else { (outputs, inputs) };
        let (array, layer_axis) = ((stored.name.clone(), DType::F32, stored.shape.clone()), stored.joined_along());
        Self {
            name: name.clone(),
            shape,
            role: *role,
            decays: *role != Role::Values,
            factor: None,
            tied: None,
            transposed,
            rows,
            columns,
            array,
            layer_axis,
        }
    }
}
