//! From a checkpoint to a family's config and naming, with whatever is wrong on the way.

use relume_diagnostic::{Diagnostic, Result};
use relume_formats::Checkpoint;
use relume_tensor::element_count;

use super::adapt;
use super::config::{ConfigBuilder, Fields, Overrides, check};
use super::family::{Family, Info, Member, Spec};
use super::naming::Naming;
use super::outline::Outline;
use super::policy;
use super::refusals::check_loading_keys;

/// The most elements in one fresh parameter, which is held in memory: 8 GiB of f32.
const MOST_ELEMENTS: usize = 1 << 31;

/// What a checkpoint is, as far as that can be told, and what keeps it from running.
#[derive(Clone, Debug)]
pub struct Recognised {
    /// Its family.
    pub info: &'static Info,
    /// The member of the family, in a few words. Empty if the config is not whole.
    pub title: String,
    /// Every field that can be overridden. What is unknown is null.
    pub config: Fields,
    /// The fields that had to be guessed.
    pub assumptions: Vec<Diagnostic>,
    /// What keeps it from loading, besides the checkpoint's own problems.
    pub problems: Vec<Diagnostic>,
    /// Absent if the config is not whole.
    pub(crate) model: Option<Model>,
    /// Recognises another checkpoint as the same family.
    pub(crate) recognise: fn(&mut Checkpoint, &Overrides) -> Option<Self>,
}

/// A config, and where its parameters are stored.
#[derive(Clone, Debug)]
pub(crate) struct Model {
    pub spec: Box<dyn Spec>,
    pub naming: Naming,
}

impl Recognised {
    /// `None` if the checkpoint is of another family. Unshaped tensors get their shapes.
    pub(crate) fn of<F: Family>(checkpoint: &mut Checkpoint, overrides: &Overrides) -> Option<Self> {
        let grown = adapt::vocabulary(checkpoint).map(|rows| ("vocabulary".to_owned(), rows.to_string()));
        let overrides = [grown.as_slice(), overrides].concat();
        let mut config = ConfigBuilder::new(&overrides);
        let member = F::recognise(checkpoint, &mut config)?;
        let member = check_loading_keys(checkpoint).and(member).and_then(|mut member| {
            if let Some(adapter) = &checkpoint.adapter {
                adapt::adapt(adapter, checkpoint, &mut member.spec, &mut member.naming)?;
            }
            Ok(member)
        });
        Some(match member {
            Ok(Member { spec, naming, title }) => {
                let problems = naming.apply(checkpoint);
                Self { title, problems, model: Some(Model { spec: Box::new(spec), naming }), ..Self::new::<F>(config) }
            }
            Err(problem) => Self { problems: vec![problem], ..Self::new::<F>(config) },
        })
    }

    /// A model to be initialised: only its config must be whole.
    pub(crate) fn for_init<F: Family>(source: &Checkpoint, overrides: &Overrides) -> Option<Result<Self>> {
        let mut config = ConfigBuilder::new(overrides);
        let found = match source.tensors.is_empty().then(|| F::from_settings(source, &mut config)).flatten() {
            Some(spec) => spec.map(|spec| (spec, Naming::default())),
            None => F::recognise(source, &mut config)?.map(|member| (member.spec, member.naming)),
        };
        Some(found.and_then(|(mut spec, naming)| {
            let naming = spec.fresh_naming()?.unwrap_or(naming);
            for stored in naming.parameters.iter().map(|parameter| &parameter.stored) {
                let fits = element_count(&stored.shape).is_some_and(|count| count <= MOST_ELEMENTS);
                check(fits, format!("it makes {} {:?}, which is over 8 GiB", stored.name, stored.shape))?;
            }
            Ok(Self { model: Some(Model { spec: Box::new(spec), naming }), ..Self::new::<F>(config) })
        }))
    }

    fn new<F: Family>(config: ConfigBuilder<'_>) -> Self {
        Self {
            info: const { &F::INFO },
            title: String::new(),
            assumptions: config.assumptions(),
            config: config.fields,
            problems: Vec::new(),
            model: None,
            recognise: Self::of::<F>,
        }
    }

    /// Each of the family's parameters: its own name, its shape, and the tensor that holds it.
    pub fn parameters(&self) -> impl Iterator<Item = (&str, &[usize], &str)> {
        let parameters = self.model.iter().flat_map(|model| &model.naming.parameters);
        parameters.map(|parameter| (&*parameter.name, &*parameter.shape, &*parameter.stored.name))
    }

    /// Its diagram, which is empty if the config is not whole.
    pub fn outline(&self) -> Outline {
        self.model.as_ref().map(|model| model.spec.outline()).unwrap_or_default()
    }

    /// What it takes and gives, if it is a policy whose config is whole.
    pub fn policy(&self) -> Option<policy::Facts> {
        self.model.as_ref()?.spec.policy()
    }

    /// The model, or else the first problem.
    pub(crate) fn sound(&self) -> Result<&Model> {
        self.model.as_ref().filter(|_| self.problems.is_empty()).ok_or_else(|| self.problems[0].clone())
    }
}
