//! A checkpoint as one HTML page that needs no other file and no network. Its scripts draw what this module lists.

use std::io::Write;
use std::ops::ControlFlow;
use std::path::Path;

use relume_diagnostic::{At, Diagnostic, Result};
use relume_formats::{AtomicFile, Checkpoint, StoredTensor};
use relume_models::Recognised;
use relume_tensor::Tensor;
use serde_json::{Value, json};

use crate::statistics::with_values;
use crate::{Statistics, tensors};

const PAGE: &str = include_str!("page.html");
const STYLE: &str = include_str!("page.css");
const SCRIPTS: [&str; 10] = [
    include_str!("common.js"),
    include_str!("search.js"),
    include_str!("layers.js"),
    include_str!("outline.js"),
    include_str!("diagram.js"),
    include_str!("treemap.js"),
    include_str!("table.js"),
    include_str!("storage.js"),
    include_str!("graph.js"),
    include_str!("main.js"),
];
const BINS: usize = 48;

/// Reads every tensor, and writes the page. `report` is what `inspect` says, as JSON.
pub fn write_html(
    stored: &Checkpoint,
    recognised: Option<&Recognised>,
    report: &Value,
    out: &Path,
    force: bool,
    mut progress: impl FnMut(usize, usize) -> ControlFlow<()>,
) -> Result<()> {
    stored.check_output(out)?;
    relume_formats::extension::check_file(out, &["html", "htm"])?;
    // Its refusals come before the work.
    drop(AtomicFile::create(out, force)?);
    stored.download()?;
    let describe = |(done, (info, tensor))| {
        progress(done, stored.tensors.len()).continue_value()?;
        let mut entry = json!(info);
        entry["values"] = values(tensor);
        Some(entry)
    };
    let tensors: Option<Vec<_>> = tensors(stored).into_iter().zip(&stored.tensors).enumerate().map(describe).collect();
    let tensors = tensors.ok_or_else(|| Diagnostic::at(out, "interrupted; nothing was written"))?;
    let places = recognised.iter().flat_map(|recognised| recognised.parameters());
    let layers = stored.graph.iter().flat_map(|graph| &graph.layers).map(|layer| {
        json!({
            "kind": layer.kind, "name": layer.name, "bottoms": layer.bottoms, "tops": layer.tops,
            "options": layer.parameters.to_string(), "tensors": layer.tensors,
        })
    });
    let data = json!({
        "report": report, "tensors": tensors, "parameters": places.collect::<Vec<_>>(),
        "outline": recognised.map(|recognised| recognised.outline()).unwrap_or_default(),
        "layers": layers.collect::<Vec<_>>(), "version": env!("CARGO_PKG_VERSION"),
    });
    // Without this character, no name can end the element that holds the data. It goes in last, for the same reason.
    let data = data.to_string().replace('<', "\\u003c");
    let page = PAGE.replacen("/* style */", STYLE, 1).replacen("/* scripts */", &SCRIPTS.concat(), 1);
    let mut file = AtomicFile::create(out, force)?;
    file.write_all(page.replacen("/* data */", &data, 1).as_bytes()).at(out)?;
    file.commit()
}

fn values(stored: &StoredTensor) -> Value {
    let values = with_values(stored, |tensor| {
        let statistics = Statistics::of(tensor);
        let mut values = json!(statistics);
        if statistics.min.is_finite() {
            let (range, counts) = histogram(tensor, &statistics);
            (values["range"], values["counts"]) = (json!(range), json!(counts));
        }
        values
    });
    values.map_or_else(|error| json!({"error": error.to_string()}), Option::unwrap_or_default)
}

/// Over four deviations each way, so that a few outliers do not flatten the rest. They count in the bins at the ends.
fn histogram(tensor: &Tensor, of: &Statistics) -> ([f32; 2], Vec<u64>) {
    let reach = 4.0 * of.standard_deviation;
    let (low, high) = (of.min.max((of.mean - reach) as f32), of.max.min((of.mean + reach) as f32));
    let mut counts = vec![0; BINS];
    let (start, per_unit) = if high > low { (0.0, BINS as f32 / (high - low)) } else { (BINS as f32 / 2.0, 0.0) };
    tensor.for_each_run(|values| {
        for value in values.iter().filter(|value| value.is_finite()) {
            counts[((start + (value - low) * per_unit) as usize).min(BINS - 1)] += 1;
        }
    });
    ([low, high], counts)
}
