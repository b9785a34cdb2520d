//! Freshly initialised models: the config that a file describes, and how its framework draws each parameter.

mod draw;

use relume_formats::{Checkpoint, Format, Settings};
use relume_tensor::element_count;

pub use self::draw::Initialiser;
use crate::draft::{Draft, Result, check};
use crate::family::{Architecture, Family, Recognised, recognise};
use crate::naming::{Naming, Parameter, Role};
use crate::{octo, rwkv, t5};

/// The most elements in one parameter, which is held in memory: the embedding of the largest Llama.
const MOST_ELEMENTS: usize = 1 << 31;

/// The model that a checkpoint's shapes describe, or its settings where it has no tensors, named by its own framework.
///
/// `overrides` are fields of the config.
pub fn describe(source: &Checkpoint, overrides: &[(String, String)]) -> Result<Recognised> {
    let by_settings = || {
        (t5::fresh::config(source).map(|config| config.map(Architecture::T5)))
            .or_else(|| rwkv::fresh::config(source).map(|config| config.map(Architecture::Rwkv)))
            .or_else(|| octo::fresh::config(source).map(|config| config.map(Architecture::Octo)))
    };
    let by_shapes = |source: &Checkpoint| {
        let recognised = recognise(&mut source.clone(), overrides)?;
        let Recognised { plan, assumptions, problems, .. } = recognised;
        Some(plan.map(|plan| (plan, assumptions)).ok_or_else(|| problems[0].to_string()))
    };
    let unknown = "it describes none of the families that can be initialised (T5, Phi, Llama, RWKV-6 and Octo)";
    let ((mut architecture, naming), assumptions) = match source.tensors.is_empty().then(by_settings).flatten() {
        Some(architecture) => ((overruled(architecture?, overrides)?, Naming::default()), Vec::new()),
        None => by_shapes(source).ok_or(unknown)??,
    };
    let blank = Checkpoint::of_settings(&source.path, Format::Pytorch, Settings::default());
    let naming = match &mut architecture {
        Architecture::T5(config) => t5::fresh::naming(config),
        Architecture::Rwkv(config) => rwkv::fresh::naming(config, &blank),
        Architecture::Octo(config) => octo::fresh::naming(config)?,
        Architecture::Phi(_) | Architecture::Llama(_) => naming,
    };
    for Parameter { stored, .. } in &naming.parameters {
        let fits = element_count(&stored.shape).is_some_and(|count| count <= MOST_ELEMENTS);
        check(fits, format!("it makes {} {:?}, which is over 8 GiB", stored.name, stored.shape))?;
    }
    let (family, config) = (architecture.family(), architecture.fields());
    Ok(Recognised { config, assumptions, plan: Some((architecture, naming)), ..family })
}

fn overruled(architecture: Architecture, overrides: &[(String, String)]) -> Result<Architecture> {
    fn finish<F: Family>(draft: &Draft) -> Result<Architecture> {
        let config = draft.finish()?;
        F::check(&config).map(|()| F::architecture(config))
    }
    let mut draft = Draft::default();
    draft.fields = architecture.fields();
    overrides.iter().try_for_each(|(field, value)| draft.overrule(field, value))?;
    match architecture {
        _ if overrides.is_empty() => Ok(architecture),
        Architecture::T5(_) => finish::<t5::Origin>(&draft),
        Architecture::Rwkv(_) => finish::<rwkv::Origin>(&draft),
        Architecture::Octo(_) => finish::<octo::Origin>(&draft),
        Architecture::Phi(_) | Architecture::Llama(_) => unreachable!("they are recognised, with the overrides"),
    }
}

pub fn initialiser(architecture: &Architecture, source: &Checkpoint, parameter: &Parameter) -> Initialiser {
    match architecture {
        Architecture::T5(config) => t5::fresh::initialiser(config, parameter),
        Architecture::Rwkv(config) => rwkv::fresh::initialiser(config, parameter),
        Architecture::Octo(config) => octo::fresh::initialiser(config, parameter),
        Architecture::Phi(_) | Architecture::Llama(_) => of_transformers(source, parameter),
    }
}

fn of_transformers(source: &Checkpoint, parameter: &Parameter) -> Initialiser {
    let deviation = source.settings.config.as_ref().and_then(|config| config.get("initializer_range")?.as_f64());
    match parameter.role {
        Role::Values => Initialiser::Constant(if parameter.name.ends_with(".bias") { 0.0 } else { 1.0 }),
        _ => Initialiser::Normal(deviation.unwrap_or(0.02) as f32),
    }
}
