//! What each type of layer reads from the `.bin`, which has no names or sizes of its own.

use relume_tensor::element_count;

use super::{Parameters, binary};
use crate::error::Parsed;

/// One array of a layer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Array {
    /// What it is to its layer, such as `weight` or `bias`.
    pub role: &'static str,
    /// Outermost first.
    pub shape: Vec<usize>,
    /// Whether a tag before it gives its type. If not, it is f32.
    pub is_tagged: bool,
}

#[derive(Default)]
struct List(Vec<Array>);

impl List {
    fn tagged(&mut self, role: &'static str, shape: &[usize]) {
        self.0.push(Array { role, shape: shape.to_vec(), is_tagged: true });
    }

    fn raw(&mut self, roles: &[&'static str], length: usize) {
        self.0.extend(roles.iter().map(|role| Array { role, shape: vec![length], is_tagged: false }));
    }
}

/// Whether parameter 18 says that the matrices of a Gemm or an attention layer are bytes, which multiply activations
/// that are quantised on the fly.
pub fn has_int8_matrices(p: &Parameters) -> Result<bool, String> {
    match p.size(18, 0)? {
        0 => Ok(false),
        term @ (4..=6 | 400..) => Err(format!("parameter 18 is {term}: weights in blocks are not supported")),
        _ => Ok(true),
    }
}

pub fn of(kind: &str, p: &Parameters) -> Parsed<Option<Vec<Array>>> {
    if !binary::is_known(kind) || (matches!(kind, "Gemm" | "MultiHeadAttention") && has_int8_matrices(p).is_err()) {
        return Ok(None);
    }
    let mut list = List::default();
    match kind {
        "MemoryData" => {
            let shape = declared_shape(p)?;
            if shape.contains(&0) {
                return Err(format!("its shape is {shape:?}, which holds nothing"));
            }
            list.0.push(Array { role: "data", shape, is_tagged: !p.flag(21, true)? });
        }
        "Embed" => {
            let (width, ids) = (p.count(0, 0)?, p.count(1, 0)?);
            if missing_size(p, 3, &[width])? != ids {
                return Err(format!("parameter 3 counts {} weights, and not {ids} rows of {width}", p.size(3, 0)?));
            }
            list.tagged("weight", &[ids, width]);
            list.raw(bias_if(p.flag(2, false)?), width);
            if p.flag(18, false)? {
                list.raw(&["weight_scales"], 1);
            }
        }
        "Bias" => list.raw(&["bias"], p.count(0, 0)?),
        "Quantize" => list.raw(&["output_scale"], p.count(0, 1)?),
        "Dequantize" => {
            list.raw(&["input_scale"], p.count(0, 1)?);
            list.raw(bias_if(p.size(1, 0)? > 0), p.size(1, 0)?);
        }
        "Requantize" => {
            list.raw(&["input_scale"], p.count(0, 1)?);
            list.raw(&["output_scale"], p.count(1, 1)?);
            list.raw(bias_if(p.size(2, 0)? > 0), p.size(2, 0)?);
        }
        "PReLU" => list.raw(&["slope"], p.count(0, 0)?),
        "BatchNorm" => list.raw(&["scale", "mean", "variance", "bias"], p.count(0, 0)?),
        "Scale" if p.int(0, 0)? != -233 => {
            list.raw(&["scale"], p.count(0, 0)?);
            list.raw(bias_if(p.flag(1, false)?), p.count(0, 0)?);
        }
        "LayerNorm" | "InstanceNorm" if p.flag(2, true)? => list.raw(&["scale", "bias"], p.count(0, 0)?),
        "Normalize" => list.raw(&["scale"], p.count(3, 0)?),
        "RMSNorm" if p.flag(2, true)? => list.raw(&["scale"], p.count(0, 0)?),
        "GroupNorm" if p.flag(3, true)? => list.raw(&["scale", "bias"], p.count(1, 0)?),
        "Padding" if p.size(6, 0)? > 0 => list.raw(&["values"], p.size(6, 0)?),
        "InnerProduct" => {
            let outputs = p.count(0, 0)?;
            list.tagged("weight", &[outputs, missing_size(p, 2, &[outputs])?]);
            list.raw(bias_if(p.flag(1, false)?), outputs);
            if p.flag(8, false)? {
                list.raw(&["weight_scales"], outputs);
                list.raw(&["input_scale"], 1);
            }
        }
        "Gemm" => gemm(p, &mut list)?,
        "RNN" | "GRU" | "LSTM" => recurrent(kind, p, &mut list)?,
        "MultiHeadAttention" => attention(p, &mut list)?,
        _ if kind.contains("onvolution") || kind == "DeformableConv2D" => convolution(kind, p, &mut list)?,
        _ => {}
    }
    Ok(Some(list.0))
}

pub fn declared_shape(p: &Parameters) -> Parsed<Vec<usize>> {
    Ok(match [p.size(2, 0)?, p.size(11, 0)?, p.size(1, 0)?, p.size(0, 0)?] {
        [0, 0, 0, w] => vec![w],
        [0, 0, h, w] => vec![h, w],
        [c, 0, h, w] => vec![c, h, w],
        all => all.to_vec(),
    })
}

/// What optimisers note of the first top in parameter 30: its rank, then w, h, in newer files d, and c.
pub fn hinted_shape(p: &Parameters, tops: usize) -> Option<Vec<usize>> {
    let hints = p.ints(30).ok()?;
    let sizes = match *hints.get(..hints.len().checked_div(tops)?)? {
        [1, w, ..] => vec![w],
        [2, w, h, ..] => vec![h, w],
        [3, w, h, .., c] => vec![c, h, w],
        [4, w, h, d, c] => vec![c, d, h, w],
        _ => return None,
    };
    sizes.into_iter().map(|size| size.try_into().ok()).collect()
}

fn bias_if(present: bool) -> &'static [&'static str] {
    if present { &["bias"] } else { &[] }
}

/// The one size of an array that only its count of weights, in parameter `id`, gives.
fn missing_size(p: &Parameters, id: u8, others: &[usize]) -> Parsed<usize> {
    let count = p.count(id, 0)?;
    let size = element_count(others).filter(|&product| count.is_multiple_of(product)).map(|product| count / product);
    let factors = others.iter().map(usize::to_string).collect::<Vec<_>>().join(" × ");
    size.ok_or_else(|| format!("parameter {id} counts {count} weights, which is not a multiple of {factors}"))
}

fn convolution(kind: &str, p: &Parameters, list: &mut List) -> Parsed<()> {
    let (is_forward, is_line, is_volume) = (kind.starts_with("Conv"), kind.ends_with("1D"), kind.ends_with("3D"));
    if !is_volume && p.flag(if is_forward { 19 } else { 28 }, false)? {
        return Ok(()); // The weights are bottoms.
    }
    let (outputs, width) = (p.count(0, 0)?, p.count(1, 0)?);
    let mut shape = if is_line { vec![outputs, width] } else { vec![outputs, p.count(11, width)?, width] };
    if is_volume {
        shape.insert(1, p.count(21, width)?);
    }
    shape.insert(1, missing_size(p, 6, &shape)?);
    list.tagged("weight", &shape);
    list.raw(bias_if(p.flag(5, false)?), outputs);

    let int8 = if is_forward && !is_line && !is_volume { p.int(8, 0)? } else { 0 };
    let scales = match (int8, kind) {
        (0, _) => return Ok(()),
        (_, "Convolution") => outputs,
        (1 | 101, _) => p.count(7, 1)?,
        (2 | 102, _) => 1,
        _ => return Err(format!("parameter 8 is {int8}, and must be 0, 1, 2, 101 or 102")),
    };
    list.raw(&["weight_scales"], scales);
    list.raw(if int8 > 100 { &["input_scale", "output_scale"] } else { &["input_scale"] }, 1);
    Ok(())
}

fn gemm(p: &Parameters, list: &mut List) -> Parsed<()> {
    let (m, n, k) = (|| p.count(7, 0), || p.count(8, 0), || p.count(9, 0));
    if p.flag(4, false)? {
        list.tagged("a", &if p.flag(2, false)? { [k()?, m()?] } else { [m()?, k()?] });
    }
    if p.flag(5, false)? {
        list.tagged("b", &if p.flag(3, false)? { [n()?, k()?] } else { [k()?, n()?] });
    }
    if p.flag(6, false)? {
        match p.int(10, 0)? {
            -1 => {}
            0 => list.tagged("c", &[1]),
            1 | 2 => list.tagged("c", &[m()?]),
            3 => list.tagged("c", &[m()?, n()?]),
            4 => list.tagged("c", &[n()?]),
            other => return Err(format!("parameter 10 is {other}, and must be from -1 to 4")),
        }
    }
    if has_int8_matrices(p)? {
        if p.flag(4, false)? {
            list.raw(&["a_scales"], m()?);
        }
        if p.flag(5, false)? {
            list.raw(&["b_scales"], 1);
        }
    }
    Ok(())
}

fn recurrent(kind: &str, p: &Parameters, list: &mut List) -> Parsed<()> {
    let (outputs, directions) = (p.count(0, 0)?, if p.int(2, 0)? == 2 { 2 } else { 1 });
    let (gates, biases, hidden) = match kind {
        "RNN" => (1, 1, outputs),
        "GRU" => (3, 4, outputs),
        _ => (4, 4, p.count(3, outputs)?),
    };
    list.tagged("input_weight", &[directions, gates, hidden, missing_size(p, 1, &[directions, gates, hidden])?]);
    list.tagged("bias", &[directions, biases, hidden]);
    list.tagged("state_weight", &[directions, gates, hidden, outputs]);
    if hidden != outputs {
        list.tagged("projection", &[directions, outputs, hidden]);
    }
    if p.flag(8, false)? {
        list.raw(&["input_weight_scales", "state_weight_scales"], directions * gates * hidden);
    }
    Ok(())
}

fn attention(p: &Parameters, list: &mut List) -> Parsed<()> {
    let width = p.count(0, 0)?;
    let query_width = missing_size(p, 2, &[width])?;
    for (weight, bias, shape) in [
        ("query_weight", "query_bias", [width, query_width]),
        ("key_weight", "key_bias", [width, p.count(3, width)?]),
        ("value_weight", "value_bias", [width, p.count(4, width)?]),
        ("output_weight", "output_bias", [query_width, width]),
    ] {
        list.tagged(weight, &shape);
        list.raw(&[bias], shape[0]);
    }
    if has_int8_matrices(p)? {
        list.raw(&["query_scales", "key_scales", "value_scales"], width);
        list.raw(&["output_scales"], 1);
    }
    Ok(())
}
