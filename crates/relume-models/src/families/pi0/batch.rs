//! One pass over a batch that is prepared already: resized, tokenised and normalised.

use relume_compute::Backend;
use relume_diagnostic::{Diagnostic, Result, setting};
use relume_tensor::{DType, Tensor};

use super::model::{Inputs, Model};
use super::robot::CAMERAS;
use crate::contract::check;
use crate::contract::policy::{Key, Tensors};

const IDS: &str = "task/language_instruction/input_ids";
const ATTENDED: &str = "task/language_instruction/attention_mask";
const STATE: &str = "observation/proprio";
const SEED: &str = "seed";

/// Gives `actions`, still normalised.
pub fn forward<B: Backend>(model: &Model<B>, given: &Tensors, dataset: Option<&str>) -> Result<Vec<(String, Tensor)>> {
    let (c, input) = (&model.config, |cause: String| Diagnostic::input(cause));
    check(dataset.is_none(), Diagnostic::of_setting(setting("dataset"), "plays no part in pi0's pass; leave it out"))?;
    let images = CAMERAS.map(|camera| format!("observation/image_{camera}"));
    let masks = CAMERAS.map(|camera| format!("observation/pad_mask_dict/image_{camera}"));
    let known = Vec::from_iter(images.iter().chain(&masks).map(String::as_str).chain([STATE, IDS, ATTENDED, SEED]));
    if let Some((name, _)) = given.iter().find(|(name, _)| !known.contains(&&**name)) {
        return Err(input(format!("the model has no input {name}; it takes {}", known.join(", "))));
    }
    let find = |name: &str| given.iter().find(|(given, _)| given == name).map(|(_, tensor)| tensor);
    let shaped = |name: &str, shape: &[usize]| match find(name) {
        Some(tensor) if tensor.shape() != shape => {
            Err(input(format!("{name} is {:?}, and must be {shape:?}", tensor.shape())))
        }
        tensor => Ok(tensor),
    };
    let mask = |name: &str, shape: &[usize]| {
        let bits = shaped(name, shape)?.map_or_else(|| vec![1.0; shape.iter().product()], Tensor::to_f32);
        Ok::<_, Diagnostic>(Vec::from_iter(bits.into_iter().map(|bit| bit != 0.0)))
    };

    let (Some(&[rows @ 1..=usize::MAX, tokens]), Some(ids)) =
        (find(IDS).map(Tensor::shape), find(IDS).and_then(Tensor::to_i64))
    else {
        return Err(input(format!("{IDS} is required, as whole numbers [batch, tokens]")));
    };
    check(tokens > 0, input(format!("{IDS} has no tokens")))?;
    let ids: Vec<u32> = (ids.into_iter().map(|id| id.try_into().ok()).collect::<Option<_>>())
        .ok_or_else(|| input(format!("{IDS} must be whole numbers from 0")))?;
    let attended = mask(ATTENDED, &[rows, tokens])?;
    let states = match shaped(STATE, &[rows, c.action_dim])? {
        None if c.is_pi05() => vec![0.0; rows * c.action_dim],
        states => states.ok_or_else(|| input(format!("{STATE} is required")))?.to_f32(),
    };
    check(states.iter().all(|value| value.is_finite()), input(format!("{STATE} holds NaN or infinity")))?;
    let mut cameras = Vec::new();
    for (name, mask_name) in images.iter().zip(&masks) {
        if let Some(pictures) = shaped(name, &[rows, c.image_size, c.image_size, 3])? {
            check(pictures.dtype() == DType::U8, input(format!("{name} is {}, and must be u8", pictures.dtype())))?;
            cameras.push((pictures, mask(mask_name, &[rows])?));
        }
    }
    let seed = shaped(SEED, &[1])?.map_or(Some(vec![0]), Tensor::to_i64);
    let key = Key::new(seed.ok_or_else(|| input("seed must be an integer".into()))?[0].cast_unsigned(), true);

    let (work, mut actions) = (&mut model.workspace(), Vec::new());
    for (row, state) in states.chunks_exact(c.action_dim).enumerate() {
        let pictures = &Vec::from_iter(cameras.iter().filter(|(_, is_real)| is_real[row]).map(|(all, _)| all.row(row)));
        let prompt = &Vec::from_iter((row * tokens..(row + 1) * tokens).filter(|&at| attended[at]).map(|at| ids[at]));
        model.observe(Inputs { pictures, prompt, state }, work)?;
        actions.extend(model.sample(key, row, rows, work)?);
    }
    Ok(vec![("actions".into(), Tensor::from_f32(vec![rows, c.horizon, c.action_dim], actions))])
}
