//! Compares two checkpoints: by their family's own parameters if they share a family, and else by stored names.

mod values;

use std::collections::HashSet;

use relume_diagnostic::{Diagnostic, Result};
use relume_models::export::Parameters;
use relume_tensor::Tensor;
use serde::Serialize;
use serde_json::{Map, Value};

use crate::{Progress, Source};

/// How two checkpoints differ. Each pair has the first one's side first. Optimizer state is not compared.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Comparison {
    /// Whether they are the same model: in all that decides the outputs, and with every tensor within the tolerance.
    pub equal: bool,
    /// The settings that differ.
    pub config: Vec<ConfigDifference>,
    /// The tensors that only the first has.
    pub only_in_a: Vec<String>,
    /// The tensors that only the second has.
    pub only_in_b: Vec<String>,
    /// How many tensors both have.
    pub shared: usize,
    /// How many of those were compared without their values, because one side is a manifest.
    pub unread: usize,
    /// Those that are not identical, the worst first.
    pub tensors: Vec<TensorDifference>,
}

/// A setting with two values.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ConfigDifference {
    /// Its name.
    pub field: String,
    /// Null on a side that lacks it.
    pub values: [Value; 2],
    /// False for such as the length of the context, which leave the logits alone.
    pub changes_outputs: bool,
}

/// A tensor with two values.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TensorDifference {
    /// The stored tensors that hold it, with the rows or the layer if it is only a part.
    pub names: [String; 2],
    /// Within a family, matrices are `[outputs, inputs]` however they are stored.
    pub shapes: [Vec<usize>; 2],
    /// max |a − b| / max(1, max |a|), which the tolerance bounds. `None` if the shapes differ, or NaNs or infinities do.
    pub error: Option<f64>,
    /// ‖a − b‖ / ‖a‖, where there is an `error`.
    pub relative_error: Option<f64>,
    /// What would make one of the other, such as transposing.
    pub hint: Option<&'static str>,
}

/// A checkpoint's tensors under the names that the comparison goes by.
struct Side<'a> {
    checkpoint: &'a Source<'a>,
    parameters: Option<Parameters<'a>>,
}

/// Compares two checkpoints, across formats.
pub fn diff(a: &Source<'_>, b: &Source<'_>, tolerance: f64, progress: &mut Progress<'_>) -> Result<Comparison> {
    let sides = Side::pair(a, b)?;
    let [own, its] = sides.each_ref().map(Side::names);
    let [in_own, in_its] = [&own, &its].map(|names| names.iter().copied().collect::<HashSet<_>>());
    let is_repeat = |name: &str| sides.iter().all(|side| side.is_tied_head(name));
    let shared: Vec<_> = own.iter().copied().filter(|name| in_its.contains(name) && !is_repeat(name)).collect();
    let mut comparison = Comparison {
        config: config_differences(&sides),
        only_in_a: sides[0].without(&own, &in_its),
        only_in_b: sides[1].without(&its, &in_own),
        shared: shared.len(),
        ..Comparison::default()
    };
    for (done, name) in shared.iter().enumerate() {
        if progress(done, shared.len()).is_break() {
            return Err(Diagnostic::file(a.about("interrupted before the comparison was complete")));
        }
        let names = sides.each_ref().map(|side| side.label(name));
        if a.stored.is_manifest() || b.stored.is_manifest() {
            comparison.unread += 1;
            if let [Some(a), Some(b)] = sides.each_ref().map(|side| side.shape(name))
                && a != b
            {
                comparison.tensors.push(values::of_shapes(names, [a, b]));
            }
        } else {
            comparison.tensors.extend(values::compare(names, &sides[0].read(name)?, &sides[1].read(name)?));
        }
    }
    let error = |tensor: &TensorDifference| tensor.error.unwrap_or(f64::INFINITY);
    comparison.tensors.sort_by(|a, b| error(b).total_cmp(&error(a)));
    comparison.equal = comparison.tensors.iter().all(|tensor| tensor.error.is_some_and(|error| error <= tolerance))
        && comparison.config.iter().all(|difference| !difference.changes_outputs)
        && (comparison.only_in_a.is_empty() && comparison.only_in_b.is_empty());
    Ok(comparison)
}

impl<'a> Side<'a> {
    fn pair(a: &'a Source<'a>, b: &'a Source<'a>) -> Result<[Self; 2]> {
        let damaged = [a, b].into_iter().filter(|side| !side.stored.is_manifest());
        if let Some(problem) = damaged.flat_map(|side| &side.stored.problems).next() {
            return Err(Diagnostic::file(problem));
        }
        let parameters = match [a, b].map(|side| Parameters::as_found(side.recognised?, side.stored)) {
            [Some(mut own), Some(mut its)] if own.info.name == its.info.name => {
                own.align_with(&its);
                its.align_with(&own);
                [Some(own), Some(its)]
            }
            _ => [None, None],
        };
        let [own, its] = parameters;
        Ok([Self { checkpoint: a, parameters: own }, Self { checkpoint: b, parameters: its }])
    }

    fn names(&self) -> Vec<&str> {
        match &self.parameters {
            Some(parameters) => parameters.names().collect(),
            None => self.checkpoint.stored.parameters().map(|tensor| &*tensor.name).collect(),
        }
    }

    /// The stored names of those of `names` that are not among `others`.
    fn without(&self, names: &[&str], others: &HashSet<&str>) -> Vec<String> {
        names.iter().filter(|name| !others.contains(*name)).map(|name| self.label(name)).collect()
    }

    fn label(&self, name: &str) -> String {
        self.parameters.as_ref().map_or_else(|| name.into(), |parameters| parameters.label(name))
    }

    fn is_tied_head(&self, name: &str) -> bool {
        self.parameters.as_ref().is_some_and(|parameters| parameters.is_tied_head(name))
    }

    fn shape(&self, name: &str) -> Option<Vec<usize>> {
        match &self.parameters {
            Some(parameters) => parameters.shape(name).map(<[usize]>::to_vec),
            None => self.checkpoint.stored.get(name)?.shape.clone(),
        }
    }

    fn read(&self, name: &str) -> Result<Tensor> {
        match &self.parameters {
            Some(parameters) => parameters.get(name),
            None => self.checkpoint.stored.get(name).expect("it gave the name").read(),
        }
    }

    fn settings(&self) -> Settings {
        let Source { stored, recognised, .. } = self.checkpoint;
        let shown = recognised.as_ref().map(|recognised| recognised.config.clone());
        let Some(parameters) = &self.parameters else {
            let family = ("family".to_owned(), recognised.as_ref().map(|recognised| recognised.info.name).into());
            let lines = stored.graph.iter().flat_map(|graph| &graph.layers);
            let layers = lines.map(|layer| (format!("layer {}", layer.name), layer.to_string().into()));
            let config = shown.or(stored.settings.config.clone()).unwrap_or_default();
            return Settings { maths: [family].into_iter().chain(config).chain(layers).collect(), others: Map::new() };
        };
        let mut others = shown.unwrap_or_default();
        others.retain(|field, _| matches!(&**field, "context" | "end_tokens"));
        let mut settings = Settings { maths: parameters.maths(), others };
        if let Some(Ok(statistics)) = recognised.and_then(|model| Some(model.policy()?.statistics)) {
            add_statistics("", &statistics, &mut settings);
        }
        settings
    }
}

struct Settings {
    /// The settings that decide the outputs.
    maths: Map<String, Value>,
    /// Those that are listed, and do not count.
    others: Map<String, Value>,
}

/// A policy's statistics give its actions their units, so each array is a setting. The counts beside them play no part.
fn add_statistics(prefix: &str, statistics: &Map<String, Value>, settings: &mut Settings) {
    // 1 and 1.0 are the same number.
    let number = |value: &Value| value.as_f64().map_or_else(|| value.clone(), Value::from);
    for (key, value) in statistics {
        let (field, is_count) = (format!("{prefix}{key}"), value.is_number());
        let value = match value {
            Value::Object(inner) => {
                add_statistics(&format!("{field}."), inner, settings);
                continue;
            }
            Value::Array(values) => values.iter().map(number).collect(),
            other => other.clone(),
        };
        let group = if is_count { &mut settings.others } else { &mut settings.maths };
        group.insert(field, value);
    }
}

fn config_differences(sides: &[Side<'_>; 2]) -> Vec<ConfigDifference> {
    let ([own, its], mut differences) = (sides.each_ref().map(Side::settings), Vec::new());
    for (a, b, changes_outputs) in [(own.maths, its.maths, true), (own.others, its.others, false)] {
        for field in a.keys().chain(b.keys().filter(|&field| !a.contains_key(field))) {
            let values = [&a, &b].map(|side| side.get(field).cloned().unwrap_or_default());
            if values[0] != values[1] {
                differences.push(ConfigDifference { field: field.clone(), values, changes_outputs });
            }
        }
    }
    differences
}
