//! What each type of layer means. Its options are read once, into a rule that lowers it for any shapes.
//!
//! A lowering's error continues the sentence "layer L is given these blobs, but …".

mod attention;
mod axes;
mod convolution;
mod cut;
mod deconvolution;
mod detection;
mod einsum;
mod elementwise;
mod expression;
mod indexing;
mod int8;
mod matrix;
mod norm;
mod patches;
mod pooling;
mod priors;
mod projection;
mod rearrange;
mod recurrent;
mod reduction;
mod regions;
mod reshape;
mod resize;
mod sampling;
mod spectrum;
mod statistics;

use std::ops::RangeInclusive;

use relume_formats::StoredTensor;
use relume_formats::ncnn::{Layer, Parameters};

use crate::Checked;
use crate::plan::{Plan, Value};

/// From the bottoms and the weights to the tops.
type Lowering = dyn Fn(&mut Plan, &[Value], &[Value]) -> Checked<Vec<Value>>;
/// How many blobs a layer may have on one side.
type Count = RangeInclusive<usize>;

const ANY: Count = 1..=usize::MAX;

pub struct Rule {
    bottoms: Count,
    tops: Count,
    /// How many of its last bottoms are a KV cache. The lowering is not given those that are empty.
    pub caches: usize,
    lowering: Box<Lowering>,
}

impl Rule {
    fn new(
        bottoms: Count,
        tops: Count,
        lowering: impl Fn(&mut Plan, &[Value], &[Value]) -> Checked<Vec<Value>> + 'static,
    ) -> Checked<Self> {
        Ok(Self { bottoms, tops, caches: 0, lowering: Box::new(lowering) })
    }

    /// With one top.
    fn joining(
        bottoms: Count,
        lowering: impl Fn(&mut Plan, &[Value], &[Value]) -> Checked<Value> + 'static,
    ) -> Checked<Self> {
        Self::new(bottoms, 1..=1, move |plan, bottoms, weights| Ok(vec![lowering(plan, bottoms, weights)?]))
    }

    /// With one bottom and one top.
    fn single(lowering: impl Fn(&mut Plan, Value, &[Value]) -> Checked<Value> + 'static) -> Checked<Self> {
        Self::joining(1..=1, move |plan, bottoms, weights| lowering(plan, bottoms[0], weights))
    }

    pub fn lower(&self, plan: &mut Plan, bottoms: &[Value], tensors: &[&StoredTensor]) -> Checked<Vec<Value>> {
        let weights = tensors.iter().map(|tensor| plan.stored(tensor)).collect::<Checked<Vec<_>>>()?;
        (self.lowering)(plan, bottoms, &weights)
    }
}

/// The options that change the maths and are not implemented: the layer's type, the id, and its meaning.
const REFUSED: [(&str, u8, &str); 5] = [
    ("Reshape", 3, "the retired permute flag"),
    ("ExpandDims", 0, "the retired flag for w"),
    ("ExpandDims", 1, "the retired flag for h"),
    ("ExpandDims", 2, "the retired flag for c"),
    ("ExpandDims", 11, "the retired flag for d"),
];

/// Fails with all that is wrong with the layer. `takes_int8` says that its bottom is quantised already.
pub fn rule(layer: &Layer, takes_int8: bool) -> Result<Rule, Vec<String>> {
    let kind = layer.kind.escape_debug();
    let Some(rule) = read(layer, takes_int8) else {
        return Err(vec![format!("the type {kind} is not one of ncnn's own, so only its application has its code")]);
    };
    let refused =
        REFUSED.iter().filter(|&&(of, id, _)| layer.kind == of && layer.parameters.flag(id, false) != Ok(false));
    let refusals: Vec<_> =
        refused.map(|(_, id, meaning)| format!("{kind} with {meaning} (parameter {id}) is not supported")).collect();
    if !refusals.is_empty() {
        return Err(refusals);
    }
    let rule = rule.map_err(|cause| vec![format!("{kind} cannot run: {cause}")])?;
    for (side, wanted, found) in
        [("bottoms", &rule.bottoms, layer.bottoms.len()), ("tops", &rule.tops, layer.tops.len())]
    {
        let wanted = match (*wanted.start(), *wanted.end()) {
            _ if wanted.contains(&found) => continue,
            (least, usize::MAX) => format!("{least} or more"),
            (least, most) if least < most => format!("{least} to {most}"),
            (count, _) => count.to_string(),
        };
        return Err(vec![format!("{kind} has {found} {side}, and with these options must have {wanted}")]);
    }
    Ok(rule)
}

fn read(layer: &Layer, takes_int8: bool) -> Option<Checked<Rule>> {
    let (kind, p, bottoms, tops) = (&*layer.kind, &layer.parameters, layer.bottoms.len(), layer.tops.len());
    Some(match kind {
        "MemoryData" => Rule::joining(0..=0, |_, _, weights| Ok(weights[0])),
        "Split" => Rule::new(1..=1, ANY, move |_, bottoms, _| Ok(vec![bottoms[0]; tops])),
        "Noop" => Rule::new(tops..=usize::MAX, 0..=usize::MAX, |_, bottoms, _| Ok(bottoms.to_vec())),
        "DeepCopy" | "Packing" => Rule::single(|_, x, _| Ok(x)),
        "BinaryOp" => elementwise::binary(p),
        "Eltwise" => elementwise::eltwise(p, bottoms),
        "GLU" => elementwise::glu(p),
        "PReLU" => elementwise::prelu(),
        "BatchNorm" => norm::batch(p),
        "Scale" => norm::scale(p),
        "LayerNorm" | "RMSNorm" => norm::inner(kind, p),
        "GroupNorm" | "InstanceNorm" => norm::group(kind, p),
        "Normalize" => norm::unit_length(p),
        "Bias" => statistics::bias(),
        "LRN" => statistics::local_response(p),
        "MVN" => statistics::mean_variance(p),
        "StatisticsPooling" => statistics::moments(p),
        "Quantize" | "Dequantize" | "Requantize" => int8::rescale(kind, p),
        "Softmax" => norm::softmax(p),
        "Reduction" => reduction::reduction(p),
        "Reshape" => reshape::reshape(p, bottoms),
        "Flatten" => Rule::single(|plan, x, _| plan.flatten(x)),
        "Squeeze" => reshape::squeeze(p),
        "ExpandDims" => reshape::expand(p),
        "Permute" => rearrange::permute(p),
        "Tile" => rearrange::tile(p),
        "ShuffleChannel" => rearrange::shuffle_channels(p),
        "PixelShuffle" => rearrange::pixel_shuffle(p),
        "Reorg" => rearrange::reorg(p),
        "Flip" => indexing::flip(p),
        "CopyTo" => indexing::copy_to(p),
        "Diag" => indexing::diagonal(p),
        "CumulativeSum" => indexing::cumulative_sum(p),
        "Concat" => cut::concatenate(p),
        "Slice" => cut::slice(p, tops),
        "Crop" => cut::crop(p, bottoms),
        "Padding" => cut::pad(p),
        "Interp" => resize::resize(p, bottoms),
        "GridSample" => sampling::grid(p),
        "DeformableConv2D" => sampling::deformable(p),
        "Unfold" => patches::unfold(p),
        "Fold" => patches::fold(p),
        "Convolution3D" | "ConvolutionDepthWise3D" => patches::convolution(kind, p),
        "Deconvolution3D" | "DeconvolutionDepthWise3D" => patches::deconvolution(kind, p),
        "Convolution" | "ConvolutionDepthWise" | "Convolution1D" | "ConvolutionDepthWise1D" => {
            match p.flag(19, false) {
                Ok(false) => convolution::convolution(kind, p, takes_int8),
                _ => patches::convolution(kind, p),
            }
        }
        "Deconvolution" | "DeconvolutionDepthWise" | "Deconvolution1D" | "DeconvolutionDepthWise1D" => {
            match p.flag(28, false) {
                Ok(false) => deconvolution::deconvolution(kind, p),
                _ => patches::deconvolution(kind, p),
            }
        }
        "Pooling" | "Pooling1D" => pooling::pooling(kind, p),
        "Pooling3D" => pooling::volume(p),
        "Embed" => matrix::embed(p),
        "InnerProduct" => matrix::inner_product(p, takes_int8),
        "Gemm" => matrix::gemm(p),
        "MatMul" => matrix::matmul(p),
        "Einsum" => einsum::einsum(p),
        "RNN" | "GRU" | "LSTM" => recurrent::recurrent(kind, p, bottoms),
        "MultiHeadAttention" => attention::multi_head(p, bottoms),
        "SDPA" => attention::scaled_dot_product(p),
        "RotaryEmbed" => attention::rotary(p),
        "PriorBox" => priors::prior_box(p, bottoms),
        "DetectionOutput" => detection::ssd(p),
        "YoloDetectionOutput" | "Yolov3DetectionOutput" => detection::yolo(kind, p, bottoms),
        "Proposal" => detection::proposal(p),
        "ROIPooling" => regions::max(p),
        "PSROIPooling" => regions::position_sensitive(p),
        "ROIAlign" => regions::align(p),
        "Spectrogram" => spectrum::forward(p),
        "InverseSpectrogram" => spectrum::inverse(p),
        _ => match elementwise::functions(kind, p).transpose()? {
            Ok(functions) => Rule::single(move |plan, x, _| plan.apply(x, &functions)),
            Err(cause) => Err(cause),
        },
    })
}

/// The choice that a parameter makes among numbered ones.
fn choose<T: Clone>(p: &Parameters, id: u8, choices: &[T]) -> Checked<T> {
    let number = p.int(id, 0)?;
    let choice = usize::try_from(number).ok().and_then(|number| choices.get(number)).cloned();
    choice.ok_or_else(|| format!("parameter {id} is {number}, and only 0 to {} are supported", choices.len() - 1))
}
