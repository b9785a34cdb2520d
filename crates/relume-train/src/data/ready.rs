//! One padded batch of ids: as T5X's feature converter makes it, or for a decoder as transformers takes it.

use std::path::Path;

use relume_diagnostic::{At, Diagnostic, Result, config_field, message};
use relume_models::{Facts, Kind};
use relume_tensor::Tensor;

use super::{Batch, Data, Example, Limits, Source};
use crate::random::Fingerprint;
use crate::tape::IGNORED;

const NAMES: [&str; 2] = ["encoder_input_tokens", "decoder_target_tokens"];
const DECODER_NAMES: [&str; 3] = ["input_ids", "labels", "attention_mask"];
/// transformers' label for a position without a loss.
const NO_LABEL: i64 = -100;

pub fn read(path: &Path, &Facts { kind, vocabulary, context, .. }: &Facts) -> Result<Data> {
    let tensors = relume_formats::read_safetensors(path)?;
    let (batch, limits) = match kind {
        Kind::Decoder => {
            (parse_labelled(&tensors, vocabulary, context), Limits::Together { total: context, input: context })
        }
        _ => (parse(&tensors, vocabulary, context), Limits::Apart([context; 2])),
    };
    let (batch, mut fingerprint, mut longest) = (batch.at(path)?, Fingerprint::new(), [0, 0]);
    for Example { inputs, targets, labels } in &batch.examples {
        [inputs, targets].into_iter().chain(labels).for_each(|ids| fingerprint.add(ids));
        let lengths = limits.by_stack([inputs.len(), targets.len()]);
        longest = [longest[0].max(lengths[0]), longest[1].max(lengths[1])];
    }
    Ok(Data { source: Source::Ready(batch), limits, fingerprint: fingerprint.text(), longest })
}

/// Position t predicts the label at t + 1. What follows a row's last label plays no part.
fn parse_labelled(tensors: &[(String, Tensor)], vocabulary: usize, context: usize) -> Result<Batch> {
    let [ids, labels, mask] = DECODER_NAMES.map(|wanted| tensors.iter().find(|(name, _)| name == wanted));
    let (ids, labels) = ids.zip(labels).ok_or("a batch for this model is input_ids and labels; give it both")?;
    if let Some((other, _)) = tensors.iter().find(|(name, _)| !DECODER_NAMES.contains(&&**name)) {
        return Err(format!("it has {other:?}, which would be ignored; keep only input_ids and labels").into());
    }
    let values = |(name, tensor): &(String, Tensor)| match (tensor.shape(), tensor.to_i64()) {
        (&[(1..), (1..)], Some(values)) if tensor.shape() == ids.1.shape() => Ok(values),
        _ => Err(format!(
            "{name} is {} {:?}; make all integers of one shape, [rows, length]",
            tensor.dtype(),
            tensor.shape()
        )),
    };
    let (all_ids, all_labels, mask) = (values(ids)?, values(labels)?, mask.map(values).transpose()?);
    let (length, mut examples) = (ids.1.shape()[1], Vec::new());
    for (row, (ids, labels)) in all_ids.chunks(length).zip(all_labels.chunks(length)).enumerate() {
        let mut labelled = (1..length).filter(|&at| labels[at] != NO_LABEL);
        let Some(first) = labelled.next() else { continue };
        let end = labelled.next_back().unwrap_or(first) + 1;
        let mut used = ids[..end].iter().chain(labels[first..end].iter().filter(|&&label| label != NO_LABEL));
        if let Some(id) = used.find(|id| !(0..vocabulary as i64).contains(id)) {
            return Err(format!("it has the id {id} in row {row}; keep ids from 0 to {}", vocabulary - 1).into());
        } else if mask.as_ref().is_some_and(|mask| mask[row * length..][..end].contains(&0)) {
            let remedy = format!("pad on the right, with labels of {NO_LABEL}");
            return Err(Diagnostic::file(format!("row {row} has padding before its last label")).remedy(remedy));
        } else if end > context {
            let cause = format!("it has {end} tokens in row {row}, and the model's context is {context}");
            return Err(Diagnostic::file(cause).remedy(message!("raise it with {}", config_field("context", "N"))));
        }
        let [inputs, targets, labels] = [&ids[..first], &ids[first..end], &labels[first..end]]
            .map(|ids| Vec::from_iter(ids.iter().map(|&id| u32::try_from(id).unwrap_or(IGNORED))));
        examples.push(Example { inputs, targets, labels: Some(labels) });
    }
    if examples.is_empty() {
        return Err(format!("all its labels after the first are {NO_LABEL}; fill some in").into());
    }
    Ok(Batch { examples, padded_targets: all_ids.len() })
}

fn parse(tensors: &[(String, Tensor)], vocabulary: usize, context: usize) -> Result<Batch> {
    let [inputs, targets] = NAMES.map(|wanted| {
        let found = tensors.iter().find(|(name, _)| name == wanted);
        let (_, tensor) =
            found.ok_or_else(|| format!("it has no {wanted}; a batch is {} and {}", NAMES[0], NAMES[1]))?;
        rows(tensor, vocabulary, context).map_err(|fault| Diagnostic::file(message!("{wanted} {}", fault)))
    });
    let ((inputs, _), (targets, padded_targets)) = (inputs?, targets?);
    // Segments or weights would change the loss.
    if let Some((other, _)) = tensors.iter().find(|(name, _)| !NAMES.contains(&&**name)) {
        return Err(format!("it has {other:?}, which would be ignored; keep only {} and {}", NAMES[0], NAMES[1]).into());
    }
    if inputs.len() != targets.len() {
        return Err(format!("it has {} inputs and {} targets; give each input one", inputs.len(), targets.len()).into());
    }
    let mut examples = Vec::new();
    for (row, (inputs, targets)) in inputs.into_iter().zip(targets).enumerate().filter(|(_, (_, t))| !t.is_empty()) {
        if inputs.is_empty() {
            return Err(format!("row {row} has a target and no input; give it at least the end token").into());
        }
        examples.push(Example::new(inputs, targets));
    }
    if examples.is_empty() {
        Err("all its targets are padding; fill some in".into())
    } else {
        Ok(Batch { examples, padded_targets })
    }
}

/// Each row without its padding, and the size with it.
fn rows(tensor: &Tensor, vocabulary: usize, context: usize) -> Result<(Vec<Vec<u32>>, usize)> {
    let (&[(1..), length @ (1..)], Some(ids)) = (tensor.shape(), tensor.to_i64()) else {
        return Err(format!("is {} {:?}; make it integers of [rows, length]", tensor.dtype(), tensor.shape()).into());
    };
    let row = |(row, ids): (usize, &[i64])| {
        let ids = &ids[..ids.iter().rposition(|&id| id != 0).map_or(0, |last| last + 1)];
        match ids.iter().find(|&&id| !(1..vocabulary as i64).contains(&id)) {
            Some(0) => Err(format!("has padding in the middle of row {row}; move it to the end").into()),
            Some(id) => Err(format!("has the id {id} in row {row}; keep ids from 0 to {}", vocabulary - 1).into()),
            None if ids.len() > context => {
                let cause = format!("has {} tokens in row {row}, and the model's context is {context}", ids.len());
                Err(Diagnostic::file(cause).remedy(message!("raise it with {}", config_field("context", "N"))))
            }
            None => Ok(ids.iter().map(|&id| id as u32).collect()),
        }
    };
    Ok((ids.chunks_exact(length).enumerate().map(row).collect::<Result<_>>()?, ids.len()))
}
