//! Writes LoRA's factors as PEFT's folder, under the names that transformers gives the model's modules.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use relume_diagnostic::Result;
use relume_formats::write::{self, Entry};
use relume_formats::{Checkpoint, Format};
use relume_tensor::{DType, Tensor};
use serde_json::{Map, Value, json};

use super::config::object;
use super::export::{Parameters, Target};
use super::layout::Step;
use super::lora::IPEX_TRAINING_MODE;
use super::naming::{Naming, Parameter, Role};
use super::recognised::Recognised;

/// The pair of one of a family's matrices.
pub struct Factors {
    /// By which A, `[rank, inputs]`, and B, `[outputs, rank]`, are asked for.
    pub names: [String; 2],
    /// Their inner size.
    pub rank: usize,
    /// What their product is multiplied by.
    pub scale: f32,
}

/// A linear layer of transformers. Where it fuses several matrices, their As are stacked and its B is block-diagonal.
struct Module {
    name: String,
    shape: [usize; 2],
    /// Each pair, with its first row of the module.
    parts: Vec<(usize, Factors)>,
}

impl Module {
    fn rank(&self) -> usize {
        self.parts.iter().map(|(_, factors)| factors.rank).sum()
    }

    fn scale(&self) -> f32 {
        self.parts[0].1.scale
    }

    fn alpha(&self) -> Value {
        let alpha = self.scale() * self.rank() as f32;
        if alpha.fract() == 0.0 { (alpha as i64).into() } else { (f64::from(self.scale()) * self.rank() as f64).into() }
    }

    /// Without the columns of a matrix's padding, which only ever meet zeros. B loses those rows likewise.
    fn a(&self, values: &dyn Fn(&str) -> Tensor) -> Vec<f32> {
        let mut whole = Vec::new();
        for (_, Factors { names, rank, .. }) in &self.parts {
            let own = values(&names[0]).to_f32();
            whole.extend(own.chunks(own.len() / rank).flat_map(|row| &row[..self.shape[1]]));
        }
        whole
    }

    fn b(&self, values: &dyn Fn(&str) -> Tensor) -> Vec<f32> {
        let (mut whole, mut column) = (vec![0.0; self.shape[0] * self.rank()], 0);
        for (first, Factors { names, rank, scale }) in &self.parts {
            let gain = if *scale == self.scale() { 1.0 } else { scale / self.scale() };
            for (row, own) in whole.chunks_mut(self.rank()).skip(*first).zip(values(&names[1]).to_f32().chunks(*rank)) {
                row[column..].iter_mut().zip(own).for_each(|(value, own)| *value = gain * own);
            }
            column += rank;
        }
        whole
    }
}

/// An adapter, laid out for PEFT.
pub struct Peft {
    /// `adapter_config.json`.
    pub config: Map<String, Value>,
    modules: Vec<Module>,
}

impl Peft {
    /// `pairs` are by the family's names for their matrices.
    pub fn new(recognised: &Recognised, source: &Checkpoint, mut pairs: HashMap<String, Factors>) -> Result<Self> {
        let naming = naming(recognised, source)?;
        // An adapter is the original model's, and loading it over this base folds the factor in again.
        for (name, folded) in &recognised.sound()?.naming.folded {
            if let Some(factors) = pairs.get_mut(name) {
                factors.scale /= folded;
            }
        }
        let (mut modules, mut bare) = (Vec::<Module>::new(), Vec::new());
        for Parameter { name, stored, .. } in naming.parameters.iter().filter(|it| it.role != Role::Values) {
            let module = stored.name.trim_end_matches(".weight");
            let first = if let Some(Step::Rows(rows)) = stored.steps.first() { rows.start } else { 0 };
            match (pairs.remove(name), modules.iter_mut().find(|own| own.name == module)) {
                (None, _) => bare.push(module),
                (Some(factors), Some(fused)) => fused.parts.push((first, factors)),
                (Some(factors), None) => {
                    let shape = [stored.shape[0], stored.shape[1]];
                    modules.push(Module { name: module.into(), shape, parts: vec![(first, factors)] })
                }
            }
        }
        let usual = modules.iter().min_by_key(|module| module.rank()).filter(|_| pairs.is_empty());
        let usual = usual.ok_or("transformers has no modules for this adapter's factors")?;

        // The last part of a name stands for every module that has it, those of a vision tower too.
        let kind = |name: &str| name.rsplit('.').next().unwrap_or(name).to_owned();
        let is_all =
            |name: &str| !name.contains("language_model") && bare.iter().all(|other| kind(other) != kind(name));
        let targets = BTreeSet::from_iter(
            modules.iter().map(|Module { name, .. }| if is_all(name) { kind(name) } else { name.clone() }),
        );
        let pattern = |of: fn(&Module) -> Value| {
            let unusual = modules.iter().filter(|module| of(module) != of(usual));
            Map::from_iter(unusual.map(|module| (module.name.clone(), of(module))))
        };
        let mut config = object(json!({
            "peft_type": "LORA", "r": usual.rank(), "lora_alpha": usual.alpha(), "target_modules": targets,
            "rank_pattern": pattern(|module| module.rank().into()), "alpha_pattern": pattern(Module::alpha),
            "bias": "none", "inference_mode": true,
        }));
        let ipex_mode = source.adapter.as_ref().and_then(|adapter| adapter.config.get(IPEX_TRAINING_MODE));
        config.extend(ipex_mode.map(|mode| (IPEX_TRAINING_MODE.into(), mode.clone())));
        Ok(Self { config, modules })
    }

    /// Writes its two files into a folder that exists. `values` gives each factor by its name.
    pub fn write(&self, values: &dyn Fn(&str) -> Tensor, folder: &Path) -> Result<()> {
        let entries = |module: &Module| {
            let shapes = [("A", [module.rank(), module.shape[1]]), ("B", [module.shape[0], module.rank()])];
            shapes.map(|(side, shape)| {
                (format!("base_model.model.{}.lora_{side}.weight", module.name), DType::F32, shape.into())
            })
        };
        let layout: Vec<Entry> = self.modules.iter().flat_map(entries).collect();
        write::file(
            &folder.join("adapter_config.json"),
            format!("{:#}\n", Value::from(self.config.clone())).as_bytes(),
        )?;
        relume_formats::write_safetensors(&folder.join("adapter_model.safetensors"), false, &layout, |index| {
            let factor = if index % 2 == 0 { Module::a } else { Module::b };
            Ok(Tensor::from_f32(layout[index].2.clone(), factor(&self.modules[index / 2], values)))
        })
    }
}

/// Of the ways to name an adapter's modules, that of the source if it is transformers' own, and else that of what
/// converting it would write.
fn naming(recognised: &Recognised, source: &Checkpoint) -> Result<Naming> {
    let mut namings = recognised.sound()?.spec.adapter_namings(Format::Safetensors, source);
    let target = Target { format: Format::Safetensors, vocabulary: None, is_overridden: false };
    let converted =
        Parameters::stored(recognised, source)?.export(target).map(|(export, _)| export.tensors).unwrap_or_default();
    let first_with = |has: &dyn Fn(&str) -> bool| {
        namings
            .iter()
            .position(|naming| naming.parameters.iter().all(|it| it.role != Role::Matrix || has(&it.stored.name)))
    };
    let own = first_with(&|name| source.format != Format::IpexLowBit && source.get(name).is_some());
    let chosen = own.or_else(|| first_with(&|name| converted.iter().any(|tensor| tensor.name == name))).unwrap_or(0);
    if namings.is_empty() {
        return Err("this family takes no adapter; train the whole model".into());
    }
    Ok(namings.swap_remove(chosen))
}
