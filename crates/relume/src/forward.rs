//! One pass, with named tensors in and out.

use std::path::Path;

use relume_formats::write::TensorFile;
use relume_models::{Feed, Kind, Output};
use relume_tensor::{DType, Tensor};

use crate::tensor::{Outputs, unwrapped, wrapped};
use crate::{Checkpoint, Error, ErrorKind, ForwardInputs, LoadOptions, Model, Result, TokenizerUse, setting};

const INPUT_IDS: &str = "input_ids";
const DECODER_INPUT_IDS: &str = "decoder_input_ids";

/// How one pass is to run.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ForwardOptions {
    /// How the model is loaded.
    pub load: LoadOptions,
    /// The dataset whose units a policy's `actions_unnormalized` is in, where it has several.
    pub dataset: Option<String>,
    /// The blobs that an ncnn graph gives, which may be inner ones. By default they are those that no layer reads.
    pub blobs: Vec<String>,
    /// Replaces an existing file.
    pub force: bool,
}

impl Checkpoint {
    /// Loads the model, runs it once on files of named tensors, and writes its f32 outputs to a file: safetensors, unless
    /// its name ends in `.npz`, `.npy`, `.pth` or `.pt`, or for a graph that gives a picture in `.png` or `.jpg`.
    ///
    /// The names are those of [`Model::forward`], [`Policy::forward`](crate::Policy::forward) and
    /// [`Graph::forward`](crate::Graph::forward), which do the same in memory.
    pub fn forward(&self, inputs: &ForwardInputs, outputs: &Path, options: &ForwardOptions) -> Result<()> {
        let is_policy = self.recognised.as_ref().is_some_and(|model| model.info.is_policy);
        if options.dataset.is_some() && !is_policy {
            return Err(Error::of_setting(setting("dataset"), "is for robot policies; leave it out"));
        }
        if self.is_plain_graph() || !options.blobs.is_empty() {
            return self.passes(inputs, Some(outputs), options)?.try_for_each(|pass| pass.map(drop));
        }
        inputs.files.iter().try_for_each(|(_, input)| self.protect_input(input, outputs))?;
        let load = LoadOptions { tokenizer: TokenizerUse::Never, keep_mapped: true, ..options.load.clone() };
        let format = TensorFile::named(outputs)?;
        let results = match &inputs.files[..] {
            [(None, file)] if !inputs.prepares_images() => self.forward_file(file, is_policy, &load, options)?,
            _ => {
                return Err(Error::input(
                    "this model takes one safetensors file; images and several inputs are for ncnn graphs",
                ));
            }
        };
        write_tensors(format, &results, outputs, options.force)
    }

    fn forward_file(
        &self,
        file: &Path,
        is_policy: bool,
        load: &LoadOptions,
        options: &ForwardOptions,
    ) -> Result<Outputs> {
        let given = relume_formats::read_safetensors(file).map_err(Error::file)?;
        let results = if is_policy {
            self.load_policy(load)?.run_batch(&given, options.dataset.as_deref())
        } else {
            self.load(load)?.run(&given)
        };
        results.map_err(|error| match error.kind() {
            ErrorKind::Input | ErrorKind::ContextFull => Error::at(file, error),
            _ => error,
        })
    }

    /// Fails if writing `output` would replace `input`, or a file of the checkpoint.
    fn protect_input(&self, input: &Path, output: &Path) -> Result<()> {
        if output.canonicalize().is_ok_and(|out| input.canonicalize().is_ok_and(|input| input == out)) {
            return Err(Error::input(Error::at(output, "it is the input too; choose another name")));
        }
        self.stored.check_output(output)
    }
}

pub(crate) fn write_tensors(format: TensorFile, results: &Outputs, path: &Path, force: bool) -> Result<()> {
    let layout: Vec<_> = results.iter().map(|(name, t)| (name.clone(), DType::F32, t.shape().to_vec())).collect();
    format.write(path, force, &layout, &mut |index| Ok(results[index].1.0.clone()))
}

impl Model {
    /// One pass over one sequence. `input_ids` `[T]` gives `logits` `[T, V]`. For T5 it gives `encoder_output`
    /// `[S, D]`, and `decoder_input_ids` then give `logits`. The outputs are f32.
    ///
    /// ```
    /// # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/llama-3-tied/model");
    /// # let checkpoint = relume::Checkpoint::open(path, &Default::default())?;
    /// let model = checkpoint.load(&Default::default())?;
    /// let ids = relume::Tensor::from_i64(&[3], vec![5, 15, 39])?;
    /// let (name, logits) = model.forward(&[("input_ids", ids)])?.remove(0);
    /// assert_eq!((name.as_str(), logits.shape()[0]), ("logits", 3));
    /// # Ok::<(), relume::Error>(())
    /// ```
    pub fn forward(&self, inputs: &[(&str, crate::Tensor)]) -> Result<Vec<(String, crate::Tensor)>> {
        self.run(&unwrapped(inputs)?)
    }

    fn run(&self, given: &[(String, Tensor)]) -> Result<Outputs> {
        let (ids, decoder_ids) = self.read_ids(given)?;
        self.pass(&ids, decoder_ids.as_deref()).map(wrapped).map_err(Error::from)
    }

    /// `input_ids`, and `decoder_input_ids` if there are any.
    fn read_ids(&self, given: &[(String, Tensor)]) -> Result<(Vec<u32>, Option<Vec<u32>>)> {
        let count = if matches!(self.facts().kind, Kind::EncoderDecoder { .. }) { 2 } else { 1 };
        let known = &[INPUT_IDS, DECODER_INPUT_IDS][..count];
        if let Some((name, _)) = given.iter().find(|(name, _)| !known.contains(&name.as_str())) {
            return Err(Error::input(format!("the model has no input {name}; it takes {}", known.join(" and "))));
        }
        let read = |name: &str| {
            let (_, tensor) = given.iter().find(|(given, _)| given == name)?;
            let Some(values) = tensor.to_i64().filter(|_| tensor.shape().len() == 1) else {
                let found = format!("{} {:?}", tensor.dtype(), tensor.shape());
                return Some(Err(Error::input(format!("{name} is {found}, and must be integers on one axis"))));
            };
            let ids = values.into_iter().map(|id| relume_generate::check_id(self.facts(), name, id));
            Some(ids.collect::<Result<Vec<_>>>().and_then(|ids| self.check(name, &ids).map(|()| ids)))
        };
        let first = read(INPUT_IDS).unwrap_or_else(|| Err(Error::input(format!("{INPUT_IDS} is missing"))))?;
        Ok((first, read(DECODER_INPUT_IDS).transpose()?))
    }

    fn pass(&self, ids: &[u32], decoder_ids: Option<&[u32]>) -> relume_compute::Result<Vec<(&'static str, Tensor)>> {
        let (facts, mut session, mut results) = (self.facts(), self.session(), Vec::new());
        if facts.kind != Kind::Decoder {
            let states = session.hidden_states(&[ids])?;
            results.push(("encoder_output", Tensor::from_f32(vec![ids.len(), facts.width], states)));
        }
        if let Some(fed) = decoder_ids.or((facts.kind == Kind::Decoder).then_some(ids)) {
            let sequence = session.begin(&[ids], decoder_ids.map_or(0, <[u32]>::len))?[0];
            let feed = Feed { sequence, tokens: fed.len(), outputs: fed.len() };
            let (mut logits, count) = (Vec::new(), fed.len() * facts.vocabulary);
            logits.try_reserve_exact(count).map_err(|_| relume_compute::Error::OutOfMemory(4 * count))?;
            session.step(&[feed], fed, Output::Logits(&mut |row| logits.extend_from_slice(row)))?;
            results.push(("logits", Tensor::from_f32(vec![fed.len(), facts.vocabulary], logits)));
        }
        Ok(results)
    }
}
