//! Writes a model that is being trained: in f32, as one file of weights, and without its tokenizer.

use std::ops::ControlFlow;
use std::path::Path;

use relume_diagnostic::Result;
use relume_formats::Format;
use relume_models::export::Parameters;

use crate::plan::Plan;
use crate::tokenizer::OutputTokenizer;
use crate::writers::Writer;
use crate::{ConvertOptions, Source};

/// The trainers' own formats come first. A graph holds what those cannot, such as an RWKV without ln0.
const FORMATS: [Format; 3] = [Format::Pytorch, Format::Safetensors, Format::Ncnn];

/// The first format that can hold the model. The error is the first format's.
pub fn trained_format(source: &Source<'_>) -> Result<Format> {
    let recognised = source.recognised.expect("only a family is trained");
    let attempt = |format| plan(source, Parameters::stored(recognised, source.stored)?, format).map(|_| format);
    let mut attempts = FORMATS.into_iter().filter(|format| recognised.info.formats.contains(format)).map(attempt);
    let first = attempts.next().unwrap_or_else(|| Err(source.about("it has no format for a trained model")));
    first.or_else(|error| attempts.flatten().next().ok_or(error))
}

/// Fills an empty `folder`, and reads it back.
pub fn write_trained<'a>(
    source: &'a Source<'a>,
    parameters: Parameters<'a>,
    format: Format,
    folder: &Path,
) -> Result<()> {
    let plan = plan(source, parameters, format)?;
    let file = plan.writer.extensions.first().map(|extension| folder.join(format!("model.{extension}")));
    plan.write(file.as_deref().unwrap_or(folder), &mut |_, _| ControlFlow::Continue(()))
}

fn plan<'a>(source: &'a Source<'a>, parameters: Parameters<'a>, format: Format) -> Result<Plan<'a>> {
    let writer = Writer::of(format);
    let options = ConvertOptions {
        dtype: Some("f32".into()),
        shard_bytes: writer.shard_bytes.map(|_| u64::MAX),
        ..Default::default()
    };
    Plan::new(source, parameters, writer, &options, OutputTokenizer::default())
}
