//! A model's values under its family's own names, wherever they come from.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};

use relume_diagnostic::{Diagnostic, Result};
use relume_formats::{Checkpoint, StoredTensor};
use relume_tensor::{DType, Tensor};

use super::initialiser::Initialiser;
use super::layout::padded;
use super::naming::{Naming, Parameter};

/// A step of the maths that a container wants folded into a parameter.
#[derive(Clone, Debug)]
pub(crate) enum Change {
    Scaled(f32),
    /// The same for weights that stand for one more than their value.
    ScaledAboveOne(f32),
    /// Each row goes through the layer norm that has this name and epsilon.
    Normalised(&'static str, f32),
}

type Initialisers<'a> = Box<dyn Fn(&Parameter) -> Initialiser + 'a>;
type Given<'a> = Box<dyn Fn(&str) -> Tensor + 'a>;

/// Fetches each parameter of a naming: from a checkpoint, or freshly drawn.
pub struct ParameterReader<'a> {
    pub(crate) naming: Naming,
    pub(crate) source: &'a Checkpoint,
    pub(crate) changes: HashMap<String, Change>,
    /// The shapes of those that are padded with zeros to be compared.
    pub(crate) padded: HashMap<String, Vec<usize>>,
    /// With a seed and initialisers, values are drawn and not read.
    fresh: Option<(u64, Initialisers<'a>)>,
    /// If it is there, values come from it and are not read.
    pub(super) given: Option<Given<'a>>,
    places: HashMap<String, usize>,
    tensors: HashMap<&'a str, &'a StoredTensor>,
    /// Several parameters in a row often come from one tensor.
    last_read: RefCell<Option<(String, Tensor)>>,
}

impl<'a> ParameterReader<'a> {
    pub(super) fn new(naming: Naming, source: &'a Checkpoint) -> Self {
        Self {
            places: naming.parameters.iter().map(|parameter| parameter.name.clone()).zip(0..).collect(),
            tensors: source.parameters().map(|tensor| (&*tensor.name, tensor)).collect(),
            fresh: None,
            given: None,
            changes: HashMap::new(),
            padded: HashMap::new(),
            last_read: None.into(),
            naming,
            source,
        }
    }

    pub(super) fn draw_with(&mut self, seed: u64, initialisers: impl Fn(&Parameter) -> Initialiser + 'a) {
        self.fresh = Some((seed, Box::new(initialisers)));
    }

    /// Whether they are drawn and not read.
    pub fn is_fresh(&self) -> bool {
        self.fresh.is_some()
    }

    /// The names of those that are stored and not folded into another, then of the tensors that have no place.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let is_folded = |name: &str| matches!(self.changes.get("embedding"), Some(Change::Normalised(norm, _)) if name.starts_with(norm));
        let Naming { parameters, unused, .. } = &self.naming;
        let own = parameters.iter().filter(move |p| self.tensors.contains_key(&*p.stored.name) && !is_folded(&p.name));
        let placed: HashSet<_> =
            parameters.iter().flat_map(Parameter::tensors).map(|stored| &stored.name).chain(unused).collect();
        let strays = self.source.parameters().map(|tensor| &tensor.name).filter(move |name| !placed.contains(name));
        own.map(|parameter| &parameter.name).chain(strays).map(String::as_str)
    }

    /// The tensor that holds one of [`names`](Self::names), and which part of it that is.
    pub fn label(&self, name: &str) -> String {
        self.places.get(name).map_or_else(|| name.into(), |&place| self.naming.parameters[place].stored.label())
    }

    /// Whether `name` is a head that only repeats the embedding.
    pub fn is_tied_head(&self, name: &str) -> bool {
        name == "head" && self.naming.is_tied()
    }

    /// The shape that the config gives one of [`names`](Self::names).
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        let own = self.places.get(name).map(|&place| &self.naming.parameters[place].shape);
        self.padded.get(name).or(own).map(Vec::as_slice)
    }

    /// One of [`names`](Self::names), in the type that it is stored in where that is possible.
    pub fn get(&self, name: &str) -> Result<Tensor> {
        self.shape(name).map_or_else(|| self.tensors[name].read(), |shape| self.shaped(name, shape, false))
    }

    pub(super) fn stored_name(&self, name: &str) -> &str {
        &self.parameter(name).stored.name
    }

    fn parameter(&self, name: &str) -> &Parameter {
        &self.naming.parameters[self.places[name]]
    }

    /// The type that [`shaped`](Self::shaped) gives for another naming's parameter.
    pub(super) fn dtype(&self, wanted: &Parameter) -> DType {
        let own = self.parameter(&wanted.name);
        let is_stored = !self.is_fresh()
            && self.given.is_none()
            && !own.is_computed()
            && !self.changes.contains_key(&own.name)
            && own.shape == wanted.shape;
        match self.tensors.get(&*own.stored.name).and_then(|tensor| tensor.dtype).filter(|_| is_stored) {
            Some(DType::Blocks(_)) if own.stored.transposed != wanted.stored.transposed => DType::F32,
            dtype => dtype.unwrap_or(DType::F32),
        }
    }

    /// Padded with zeros to `shape`, and then transposed if that is wanted.
    pub(crate) fn shaped(&self, name: &str, shape: &[usize], transposed: bool) -> Result<Tensor> {
        let parameter = self.parameter(name);
        let (mut tensor, mut is_transposed) = self.fetch(parameter)?;
        let change = self.changes.get(name);
        if change.is_some() || shape != parameter.shape {
            let mut values = if is_transposed { tensor.turned() } else { tensor }.to_f32();
            let width = parameter.shape[parameter.shape.len() - 1];
            match change {
                Some(&Change::Scaled(factor)) => values.iter_mut().for_each(|value| *value *= factor),
                Some(&Change::ScaledAboveOne(factor)) => {
                    values.iter_mut().for_each(|value| *value = (1.0 + *value) * factor - 1.0)
                }
                Some(&Change::Normalised(norm, epsilon)) => {
                    let (scale, bias) = (self.get(norm)?.to_f32(), self.get(&format!("{norm}.bias"))?.to_f32());
                    values.chunks_mut(width).for_each(|row| normalise(row, &scale, &bias, epsilon));
                }
                None => values = padded(&Tensor::from_f32(parameter.shape.clone(), values), shape).to_f32(),
            }
            (tensor, is_transposed) = (Tensor::from_f32(shape.to_vec(), values), false);
        }
        Ok(if is_transposed == transposed { tensor } else { tensor.turned() })
    }

    /// The tensor, and whether it is transposed.
    fn fetch(&self, parameter: &Parameter) -> Result<(Tensor, bool)> {
        let Parameter { stored, .. } = parameter;
        if let Some(given) = &self.given {
            return Ok((given(&parameter.name), false));
        }
        if let Some((seed, initialiser)) = &self.fresh {
            // A tied head is drawn as the embedding is.
            let parameter = if self.is_tied_head(&parameter.name) { self.parameter("embedding") } else { parameter };
            let drawn = initialiser(parameter).draw(&parameter.shape, *seed, self.places[&parameter.name]);
            let too_large =
                || Diagnostic::at(&self.source.path, format!("there is not enough memory for {}", stored.name));
            return Ok((drawn.ok_or_else(too_large)?, false));
        }
        let mut last_read = self.last_read.borrow_mut();
        if let Some((_, earlier)) = last_read.take_if(|(name, _)| *name != stored.name) {
            // Mapped pages count as memory.
            earlier.bytes().release();
        }
        let (_, whole) = match &mut *last_read {
            Some(read) => read,
            none => none.insert((stored.name.clone(), self.tensors[&*stored.name].read()?)),
        };
        Ok(match whole.shape() {
            shape if shape == stored.shape => (parameter.merged(whole, self.source)?, stored.transposed),
            misshapen => (whole.clone(), stored.transposed && misshapen.len() == 2),
        })
    }
}

fn normalise(row: &mut [f32], scale: &[f32], bias: &[f32], epsilon: f32) {
    let mean = row.iter().map(|&value| f64::from(value)).sum::<f64>() / row.len() as f64;
    let variance = row.iter().map(|&value| (f64::from(value) - mean).powi(2)).sum::<f64>() / row.len() as f64;
    let gain = (variance + f64::from(epsilon)).sqrt().recip();
    for ((value, &scale), &bias) in row.iter_mut().zip(scale).zip(bias) {
        *value = ((f64::from(*value) - mean) * gain * f64::from(scale) + f64::from(bias)) as f32;
    }
}
