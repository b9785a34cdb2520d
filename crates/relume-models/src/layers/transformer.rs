//! A transformer of any family: its embedding, its stacks and its head.

use std::sync::Arc;

use relume_compute::{Backend, CacheShape, Linear, Result, Span};

use super::passes::{logits_of, room_for, whole_spans};
use super::stack::{Decoder, Encoder, Length, Pass, Scratch};
use crate::contract::{Facts, Forced};

/// A bound model of any transformer family.
pub struct Transformer<B: Backend> {
    pub backend: Arc<B>,
    pub facts: Facts,
    pub embedding: B::Table,
    pub cache: CacheShape,
    pub encoder: Option<Box<dyn Encoder<B>>>,
    /// With the matrix that scores the vocabulary.
    pub decoder: Option<(Box<dyn Decoder<B>>, Linear<B>)>,
    pub logit_cap: Option<f32>,
}

impl<B: Backend> Transformer<B> {
    /// The logits of the wanted rows, from one pass over whole sequences.
    pub fn forward_whole(&self, Forced { sources, fed, wanted }: Forced<'_>) -> Result<Vec<f32>> {
        let (b, (decoder, head)) = (&*self.backend, self.decoder.as_ref().expect("only decoders have logits"));
        let (spans, of_sources, s) = (&whole_spans(fed), whole_spans(sources), &mut Scratch::default());
        let mut encoded = self.cache_for(self.cache.layers, &of_sources)?;
        if let Some(encoder) = &self.encoder {
            b.gather(&self.embedding, &sources.concat(), &mut s.stream);
            encoder.forward(b, &of_sources, &mut self.cache_for(1, &of_sources)?, s);
            decoder.read_source(b, &of_sources, &mut encoded, s);
        }
        let source_spans: &Vec<_> =
            &spans.iter().zip(of_sources).map(|(own, of)| Span { keys: of.keys, ..*own }).collect();
        // A sequence's last token is only a label, but it counts towards the length.
        let length = |prompt| Length { prompt, is_long: decoder.long_after().is_some_and(|limit| prompt > limit) };
        let lengths: &Vec<_> = &fed.iter().map(|ids| length(ids.len() + 1)).collect();
        let cache = &mut self.cache_for(self.cache.layers, spans)?;
        b.gather(&self.embedding, &fed.concat(), &mut s.stream);
        decoder.forward(b, &mut Pass { spans, lengths, cache, source_spans, sources: &encoded, wanted: None }, s);
        logits_of(b, head, self.logit_cap, &s.normed, wanted)
    }

    fn cache_for(&self, layers: usize, spans: &[Span]) -> Result<B::Cache> {
        let mut cache = self.backend.cache(CacheShape { layers, ..self.cache });
        for &Span { slot, rows, .. } in spans {
            self.backend.reserve(&mut cache, slot, room_for(rows))?;
        }
        Ok(cache)
    }
}
