//! T5 for a trainer: its parameters as T5X lays them out, and its maths over whole inputs and targets.

use std::any::Any;
use std::sync::Arc;

use relume_compute::{Backend, CacheShape, Capacity, Epilogue, Span};
use relume_diagnostic::{Diagnostic, Result, message};
use relume_formats::Format;
use relume_formats::write::Entry;
use relume_tensor::{DType, Tensor};

use super::config::Config;
use super::{model, state};
use crate::contract::export::{Export, Extras, Parameters, SideFile, Target};
use crate::contract::{Kind, Parameter, ParameterStore, Weights, check};
use crate::layers::stack::{Pass, Scratch};
use crate::layers::transformer::Transformer;

/// A T5 with both its sides, yet to be read.
pub struct Trainable<'a> {
    export: Export<'a>,
    config: Config,
    gin: String,
}

/// A parameter that is trained, as a matrix the way round that T5X has it.
#[derive(Clone, Debug)]
pub struct Master {
    /// The family's own name for it.
    pub name: String,
    /// That of the head, if the head is this one's transpose.
    pub tied: Option<String>,
    /// One, for a vector. For a product, its inputs.
    pub rows: usize,
    /// For a product, its outputs.
    pub columns: usize,
    /// The T5X array that holds it.
    pub array: Entry,
    /// The axis along which that stacks layers, if it does. Its masters come in the order of their layers.
    pub layer_axis: Option<usize>,
}

impl<'a> Trainable<'a> {
    /// `vocabulary` is as in a [`Target`]. An error says why the model cannot be trained.
    pub fn new(parameters: Parameters<'a>, vocabulary: Option<(&str, usize)>) -> Result<Self> {
        let config_of = |parameters: &Parameters<'_>| (&*parameters.spec as &dyn Any).downcast_ref::<Config>().cloned();
        let other_family = format!("it is of the family {}, and relume trains only T5", parameters.info.name);
        let config = config_of(&parameters).ok_or(other_family)?;
        check(config.decoder_layers > 0, "it has no decoder, so it has no loss; train the whole model")?;
        let target = Target { format: Format::T5x, vocabulary, is_overridden: true };
        let (export, extras) = parameters.export(target).map_err(not_for_t5x)?;
        let (Some(config), Some((_, SideFile::Text(gin)))) =
            (config_of(&export.parameters), extras.files.into_iter().find(|(name, _)| *name == "config.gin"))
        else {
            unreachable!("a T5 is exported as one, with a new gin file")
        };
        Ok(Self { export, config, gin })
    }

    /// A gin file that describes the network, and nothing of a run.
    pub fn gin(&self) -> &str {
        &self.gin
    }

    /// Whether a T5X folder with this gin file would compute the same.
    pub fn check_gin(&self, gin: &str) -> Result<()> {
        let layout: Vec<_> =
            self.export.tensors.iter().map(|t| (t.name.clone(), DType::F32, t.shape.clone())).collect();
        let extras = Extras { files: vec![("config.gin", SideFile::Text(gin.into()))], ..Extras::default() };
        self.export.dry_run(Format::T5x, &layout, &extras).map_err(not_for_t5x)
    }

    /// Where stacked layers have their axis.
    pub fn scan_axis(&self) -> usize {
        state::scan_axis(self.export.parameters.source.settings.gin.as_ref())
    }

    /// The ids that there are, the most tokens of a sequence, and the id that ends one.
    pub fn limits(&self) -> (usize, usize, Option<u32>) {
        let c = &self.config;
        (c.vocabulary, c.context, c.end_tokens.first().copied().filter(|&id| (id as usize) < c.vocabulary))
    }

    /// The results that a pass works out for each token of an input, and of a target.
    pub fn floats_per_token(&self) -> [usize; 2] {
        let c = &self.config;
        let (joined, mlp) = (c.heads * c.head_size, (c.activations.len() + 1) * c.hidden);
        let encoder = c.encoder_layers * (4 * c.width + 4 * joined + mlp) + c.decoder_layers * 2 * joined;
        [encoder, c.decoder_layers * (6 * c.width + 6 * joined + mlp) + c.vocabulary]
    }

    /// In the order in which they are best read.
    pub fn masters(&self) -> Vec<Master> {
        let master = |Parameter { name, shape, stored, .. }: &Parameter| {
            let (outputs, inputs) = (shape[..shape.len() - 1].iter().product(), shape[shape.len() - 1]);
            let (rows, columns) = if stored.transposed { (inputs, outputs) } else { (outputs, inputs) };
            let tied = (self.config.tied && name == "embedding").then(|| "head".into());
            let array = (stored.name.clone(), DType::F32, stored.shape.clone());
            Master { name: name.clone(), tied, rows, columns, array, layer_axis: stored.joined_along() }
        };
        self.parts().map(master).collect()
    }

    /// The values of one of the [`masters`](Self::masters), in their stored type.
    pub fn read(&self, master: &Master) -> Result<Tensor> {
        let part = self.parts().find(|part| part.name == master.name).expect("it is one of this model's");
        self.export.parameters.shaped(&part.name, &part.shape, part.stored.transposed)
    }

    /// The model, on a backend that holds the masters.
    pub fn bind<B: ParameterStore>(&self, backend: Arc<B>) -> TeacherForcing<B> {
        TeacherForcing(model::bind(&self.config, Weights::lent(&self.export.parameters.naming, backend)))
    }

    fn parts(&self) -> impl Iterator<Item = &Parameter> {
        self.export.tensors.iter().flat_map(|tensor| &tensor.parts)
    }
}

fn not_for_t5x(cause: Diagnostic) -> Diagnostic {
    message!("training writes T5X checkpoints, and this model cannot be one: {}", cause).into()
}

/// A T5 whose decoder is fed the right answers, and so takes all their positions in one pass.
pub struct TeacherForcing<B: Backend>(Transformer<B>);

/// Inputs that have been through the encoder.
pub struct Encoded<B: Backend> {
    sources: B::Cache,
    spans: Vec<Span>,
}

impl<B: Backend> TeacherForcing<B> {
    /// No input may be empty.
    pub fn encode(&self, inputs: &[&[u32]]) -> Result<Encoded<B>> {
        let Transformer { backend: b, embedding, encoder: Some(encoder), decoder: Some((decoder, _)), .. } = &self.0
        else {
            unreachable!("it has both sides")
        };
        let (spans, s) = (spans(inputs), &mut Scratch::default());
        let (mut cache, mut sources) = (self.cache(1, &spans)?, self.cache(self.0.cache.layers, &spans)?);
        b.gather(embedding, &inputs.concat(), &mut s.stream);
        encoder.forward(b, &spans, &mut cache, s);
        decoder.read_source(b, &spans, &mut sources, s);
        Ok(Encoded { sources, spans })
    }

    /// A row for each token of each input's target, given the tokens before it. No target may be empty.
    pub fn logits(&self, encoded: &Encoded<B>, targets: &[&[u32]]) -> Result<B::Buffer> {
        let (Transformer { backend: b, embedding, decoder: Some((decoder, head)), .. }, Kind::EncoderDecoder { start }) =
            (&self.0, self.0.facts.kind)
        else {
            unreachable!("it has both sides")
        };
        let fed: Vec<_> = targets.iter().flat_map(|ids| [&[start], &ids[..ids.len() - 1]].concat()).collect();
        let (spans, s, mut logits) = (&spans(targets), &mut Scratch::default(), B::Buffer::default());
        let source_spans: Vec<_> =
            spans.iter().zip(&encoded.spans).map(|(own, of)| Span { keys: of.keys, ..*own }).collect();
        let (cache, sources) = (&mut self.cache(self.0.cache.layers, spans)?, &encoded.sources);
        let is_long = &vec![false; spans.len()];
        b.gather(embedding, &fed, &mut s.stream);
        decoder.forward(b, &mut Pass { spans, is_long, cache, source_spans: &source_spans, sources, wanted: None }, s);
        b.linear(head, &s.normed, Epilogue::Store(&mut logits));
        Ok(logits)
    }

    fn cache(&self, layers: usize, spans: &[Span]) -> Result<B::Cache> {
        let mut cache = self.0.backend.cache(CacheShape { layers, ..self.0.cache });
        for &Span { slot, rows, .. } in spans {
            self.0.backend.reserve(&mut cache, slot, Capacity { held: 0, certain: rows, possible: rows })?;
        }
        Ok(cache)
    }
}

fn spans(sequences: &[&[u32]]) -> Vec<Span> {
    let span = |(slot, ids): (usize, &&[u32])| Span { rows: ids.len(), position: 0, slot, keys: ids.len() };
    sequences.iter().enumerate().map(span).collect()
}
