//! What a freshly initialised model is made of, before any container holds it.

use std::collections::HashSet;

use relume_tensor::Tensor;
use serde_json::{Map, Value};

use crate::draft::Result;
use crate::naming::{Naming, Parameter};
use crate::octo;

/// How a parameter's first values are drawn.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Initialiser {
    /// All are this.
    Constant(f32),
    /// Around zero, with this deviation.
    Normal(f32),
    /// From a normal cut off at twice its deviation, and stretched back to this one.
    TruncatedNormal(f32),
    /// Within this distance of zero.
    Uniform(f32),
}

/// One stored tensor of a fresh model.
#[derive(Clone, Debug)]
pub struct Planned {
    /// As the family's own framework names it.
    pub name: String,
    /// As that stores it.
    pub shape: Vec<usize>,
    /// As that draws it.
    pub initialiser: Initialiser,
}

/// A file that belongs beside the weights.
#[derive(Clone, Debug)]
pub enum SideFile {
    /// Settings.
    Json(Value),
    /// A tree of arrays, by their paths.
    Arrays(Vec<(String, Tensor)>),
}

/// A model that is yet to be drawn and written.
#[derive(Clone, Debug)]
pub struct Blueprint {
    /// The family's name.
    pub family: &'static str,
    /// Its parameters.
    pub tensors: Vec<Planned>,
    /// By name.
    pub side_files: Vec<(&'static str, SideFile)>,
}

/// Answers `None` to another family's config.
type Planner = fn(&Map<String, Value>) -> Option<Result<Blueprint>>;

const PLANNERS: [Planner; 1] = [octo::blueprint];

/// The model that a JSON config describes. `None` if its family cannot be initialised.
pub fn blueprint(config: &Map<String, Value>) -> Option<Result<Blueprint>> {
    PLANNERS.iter().find_map(|plan| plan(config))
}

/// A naming's stored tensors, each drawn as the first parameter in it says.
pub(crate) fn plan(naming: &Naming, initialiser: impl Fn(&Parameter) -> Initialiser) -> Vec<Planned> {
    let mut seen = HashSet::new();
    let firsts = naming.parameters.iter().filter(|parameter| seen.insert(&parameter.stored.name));
    firsts
        .map(|p| Planned { name: p.stored.name.clone(), shape: p.stored.shape.clone(), initialiser: initialiser(p) })
        .collect()
}
