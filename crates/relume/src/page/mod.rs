//! A checkpoint as one HTML page that needs no other file and no network. Its scripts draw what this module lists.

use std::io::Write;
use std::ops::ControlFlow;
use std::path::Path;

use relume_formats::{AtomicFile, StoredTensor};
use relume_tensor::Tensor;
use serde_json::{Value, json};

use crate::export::INTERRUPTED;
use crate::statistics::for_each_run;
use crate::{Checkpoint, Error, Result, Statistics};

const PAGE: &str = include_str!("page.html");
const STYLE: &str = include_str!("page.css");
const SCRIPTS: [&str; 9] = [
    include_str!("common.js"),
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

impl Checkpoint {
    /// Reads every tensor, and writes a page with the architecture, a treemap, and each tensor's histogram.
    ///
    /// `progress` is given how many tensors are done and how many there are, and may break off. `force` replaces an
    /// earlier page.
    pub fn write_html(
        &self,
        out: &Path,
        force: bool,
        progress: impl FnMut(usize, usize) -> ControlFlow<()>,
    ) -> Result<()> {
        self.protect(out)?;
        relume_formats::extension::check_file(out, &["html", "htm"])?;
        drop(AtomicFile::create(out, force)?);
        self.stored.download()?;
        let page = self.html(progress).ok_or_else(|| Error::at(out, INTERRUPTED))?;
        let mut file = AtomicFile::create(out, force)?;
        let written = file.write_all(page.as_bytes()).map_err(|cause| Error::io(out, cause));
        written.and_then(|()| file.commit()).map_err(Error::file)
    }

    /// `None` if it is broken off.
    fn html(&self, mut progress: impl FnMut(usize, usize) -> ControlFlow<()>) -> Option<String> {
        let describe = |(done, (info, stored))| {
            progress(done, self.stored.tensors.len()).continue_value()?;
            let mut entry = json!(info);
            entry["values"] = values(stored);
            Some(entry)
        };
        let tensors = self.tensors().into_iter().zip(&self.stored.tensors).enumerate().map(describe);
        let tensors: Vec<_> = tensors.collect::<Option<_>>()?;
        let places = self.recognised.iter().flat_map(|recognised| recognised.parameters());
        let layers = self.stored.graph.iter().flat_map(|graph| &graph.layers).map(|layer| {
            json!({
                "kind": layer.kind, "name": layer.name, "bottoms": layer.bottoms, "tops": layer.tops,
                "options": layer.parameters.to_string(), "tensors": layer.tensors,
            })
        });
        let data = json!({
            "report": self.report(), "tensors": tensors, "parameters": places.collect::<Vec<_>>(),
            "outline": self.recognised.as_ref().map(|recognised| recognised.outline()).unwrap_or_default(),
            "layers": layers.collect::<Vec<_>>(), "version": env!("CARGO_PKG_VERSION"),
        });
        // Without this character, no name can end the element that holds the data. It goes in last, for the same reason.
        let data = data.to_string().replace('<', "\\u003c");
        let page = PAGE.replacen("/* style */", STYLE, 1).replacen("/* scripts */", &SCRIPTS.concat(), 1);
        Some(page.replacen("/* data */", &data, 1))
    }
}

fn values(stored: &StoredTensor) -> Value {
    if !stored.has_data() || stored.is_unshaped() {
        return Value::Null;
    }
    match stored.read() {
        Ok(tensor) => {
            let statistics = Statistics::of(&tensor);
            let (mut values, (range, counts)) = (json!(statistics), histogram(&tensor, &statistics));
            (values["range"], values["counts"]) = (json!(range), json!(counts));
            tensor.bytes().release();
            values
        }
        Err(error) => json!({"error": error.to_string()}),
    }
}

/// Over four deviations each way, so that a few outliers do not flatten the rest. They count in the bins at the ends.
fn histogram(tensor: &Tensor, of: &Statistics) -> ([f32; 2], Vec<u64>) {
    let reach = 4.0 * of.standard_deviation;
    let (low, high) = (of.min.max((of.mean - reach) as f32), of.max.min((of.mean + reach) as f32));
    let mut counts = vec![0; BINS];
    let (start, per_unit) = if high > low { (0.0, BINS as f32 / (high - low)) } else { (BINS as f32 / 2.0, 0.0) };
    for_each_run(tensor, |values| {
        for value in values.iter().filter(|value| value.is_finite()) {
            counts[((start + (value - low) * per_unit) as usize).min(BINS - 1)] += 1;
        }
    });
    ([low, high], counts)
}
