//! Files of rows, classification and metrics.

use std::num::NonZeroUsize;
use std::ops::ControlFlow::Continue;
use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use relume::{JobOptions, TextMetrics, Work};

use crate::keywords::{Keywords, extract};
use crate::model::{Model, each};
use crate::work::{self, Notes};
use crate::{json, options};

#[pyclass(frozen, module = "relume._native")]
pub struct Job {
    input: PathBuf,
    options: JobOptions,
}

impl Job {
    fn observed_by(&self, model: &Model) -> (PathBuf, JobOptions) {
        let mut options = self.options.clone();
        options.observer = Some(model.notes.observer());
        (self.input.clone(), options)
    }

    /// On Ctrl-C it waits until the progress is unlocked, so that the same call can go on at once.
    fn run(&self, py: Python<'_>, model: &Model, work: Work) -> PyResult<String> {
        let ((input, options), language) = (self.observed_by(model), model.language()?.clone());
        work::run_with_cleanup(py, &model.notes, move |stop| {
            let job = relume::Job::open(&input, work, &options)?;
            Ok(json(&job.run(&stop.interruptible(&language), |_| Continue(()))?))
        })
    }
}

fn answering(labels: Option<Vec<String>>, options: &Bound<'_, PyDict>) -> PyResult<Work> {
    match labels {
        Some(labels) => Keywords::read(options, |_, _: &mut ()| Ok(())).map(|()| Work::Classify { labels }),
        None => Ok(Work::Generate(options::generate(options)?.into())),
    }
}

#[pymethods]
impl Job {
    #[new]
    fn new(input: PathBuf, options: &Bound<'_, PyDict>) -> PyResult<Self> {
        let options = Keywords::read(options, |keywords, options: &mut JobOptions| {
            keywords.set("output", &mut options.output)?;
            keywords.set("force", &mut options.force)?;
            keywords.set("column", &mut options.columns.prompt)?;
            keywords.set("template", &mut options.columns.template)?;
            keywords.set("target_column", &mut options.columns.target)?;
            keywords.set("batch", &mut options.batch)?;
            options.bad_rows = options::named(keywords, "bad_rows")?.unwrap_or_default();
            options.chat = framing(keywords)?;
            Ok(())
        })?;
        Ok(Self { input, options })
    }

    fn answer(&self, model: &Model, labels: Option<Vec<String>>, options: &Bound<'_, PyDict>) -> PyResult<String> {
        self.run(options.py(), model, answering(labels, options)?)
    }

    fn score(&self, py: Python<'_>, model: &Model, target: Option<String>) -> PyResult<String> {
        self.run(py, model, Work::Score { target })
    }

    fn embed(&self, py: Python<'_>, model: &Model, pooling: &str, normalize: bool) -> PyResult<String> {
        self.run(py, model, Work::Embed { pooling: crate::model::pooling(pooling)?, normalize })
    }

    fn evaluate(
        &self,
        model: &Model,
        against: Option<&Model>,
        labels: Option<Vec<String>>,
        generation: &Bound<'_, PyDict>,
    ) -> PyResult<String> {
        let ((input, options), work) = (self.observed_by(model), answering(labels, generation)?);
        let (first, second) = (model.language()?.clone(), against.map(Model::language).transpose()?.cloned());
        work::run_with_cleanup(generation.py(), &model.notes, move |stop| {
            let job = relume::Job::open_with_targets(&input, work, &options)?;
            let (first, second) = (stop.interruptible(&first), second.map(|model| stop.interruptible(&model)));
            Ok(json(&job.evaluate(&first, second.as_ref(), stop.progress())?))
        })
    }
}

/// Takes the keywords of `Framing`.
fn framing(keywords: &mut Keywords<'_>) -> PyResult<Option<relume::Framing>> {
    let (is_chat, mut framing) = (keywords.take("chat")?.unwrap_or(false), relume::Framing::default());
    keywords.set("system", &mut framing.system)?;
    keywords.set("prefill", &mut framing.prefill)?;
    if let Some(variables) = keywords.take::<Bound<'_, PyAny>>("chat_template_kwargs")? {
        framing.chat_template_kwargs = crate::constraints::from_json("chat_template_kwargs", &variables)?;
    }
    Ok((is_chat || framing != relume::Framing::default()).then_some(framing))
}

/// Each text's probability for each label.
#[pyfunction]
pub fn classify(
    model: &Model,
    texts: Vec<String>,
    labels: Vec<String>,
    batch: &Bound<'_, PyAny>,
    options: &Bound<'_, PyDict>,
) -> PyResult<Vec<(usize, Vec<f64>)>> {
    let chat = Keywords::read(options, |keywords, chat: &mut Option<_>| framing(keywords).map(|own| *chat = own))?;
    let size = extract::<NonZeroUsize>("batch", batch)?;
    model.run(batch.py(), move |model| {
        let rows = each(texts, |text| Ok(model.candidates(&text, chat.as_ref(), &labels)?))?;
        let mut found = Vec::new();
        for batch in rows.chunks(size.get()) {
            found.extend(model.classify(batch)?.into_iter().map(|it| (it.best, it.probabilities)));
        }
        Ok(found)
    })
}

#[pyfunction]
pub fn text_metrics(py: Python<'_>, pairs: Vec<(String, String)>) -> PyResult<String> {
    work::run(py, &Notes::default(), move |_| Ok(json(&TextMetrics::of(pairs.iter().map(|(a, b)| (&**a, &**b))))))
}
