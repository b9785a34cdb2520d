//! One padded batch of ids, as T5X's feature converter makes it.

use std::path::Path;

use relume_diagnostic::{At, Diagnostic, Result, config_field, message};
use relume_tensor::Tensor;

use super::{Batch, Data, Example, Source};
use crate::random::Fingerprint;

const NAMES: [&str; 2] = ["encoder_input_tokens", "decoder_target_tokens"];

pub fn read(path: &Path, vocabulary: usize, context: usize) -> Result<Data> {
    let batch = parse(&relume_formats::read_safetensors(path)?, vocabulary, context).at(path)?;
    let (mut fingerprint, mut longest) = (Fingerprint::new(), [0, 0]);
    for example in &batch.examples {
        for (ids, longest) in [&example.inputs, &example.targets].into_iter().zip(&mut longest) {
            fingerprint.add(ids);
            *longest = ids.len().max(*longest);
        }
    }
    Ok(Data { source: Source::Ready(batch), fingerprint: fingerprint.text(), longest })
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
        examples.push(Example { inputs, targets });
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
