//! The `.param.bin` that `ncnn2mem` writes: 32-bit words, with numbers for names.

use super::parameters::{self, LIST_KEY};
use super::{Graph, Layer, Parameters, Value};
use crate::encodings::cursor::Cursor;
use crate::error::Parsed;
use crate::limits;

pub const MAGIC: [u8; 4] = 7_767_517_i32.to_le_bytes();
const END_KEY: i32 = -233;
const TEXT_KEY: i32 = -23400;

/// Each type's number and name, and the ids whose words are floats.
#[rustfmt::skip]
const TYPES: &[(i32, &str, &[u8])] = &[
    (0, "AbsVal", &[]), (2, "BatchNorm", &[1]), (5, "Concat", &[]), (6, "Convolution", &[10, 18]), (7, "Crop", &[]),
    (8, "Deconvolution", &[10]), (9, "Dropout", &[0]), (10, "Eltwise", &[1]), (11, "ELU", &[0]), (12, "Embed", &[]),
    (13, "Exp", &[0, 1, 2]), (14, "Flatten", &[]), (15, "InnerProduct", &[10]), (16, "Input", &[]),
    (17, "Log", &[0, 1, 2]), (19, "MemoryData", &[]), (21, "Pooling", &[]), (22, "Power", &[0, 1, 2]),
    (23, "PReLU", &[]), (25, "Reduction", &[2]), (26, "ReLU", &[0]), (27, "Reshape", &[]), (29, "Scale", &[]),
    (30, "Sigmoid", &[]), (31, "Slice", &[]), (32, "Softmax", &[]), (33, "Split", &[]), (35, "TanH", &[]),
    (37, "Tile", &[]), (38, "RNN", &[]), (39, "LSTM", &[]), (40, "BinaryOp", &[2]), (41, "UnaryOp", &[]),
    (42, "ConvolutionDepthWise", &[10, 18]), (43, "Padding", &[5]), (44, "Squeeze", &[]), (45, "ExpandDims", &[]),
    (46, "Normalize", &[2]),
    (47, "Permute", &[]), (50, "Interp", &[1, 2]), (51, "DeconvolutionDepthWise", &[10]), (52, "ShuffleChannel", &[]),
    (53, "InstanceNorm", &[1]), (54, "Clip", &[0, 1]), (55, "Reorg", &[]), (65, "HardSigmoid", &[0, 1]),
    (67, "HardSwish", &[0, 1]), (68, "Noop", &[]), (69, "PixelShuffle", &[]), (71, "Mish", &[]), (73, "Swish", &[]),
    (74, "Gemm", &[0, 1]), (75, "GroupNorm", &[2]), (76, "LayerNorm", &[1]), (77, "Softplus", &[]), (78, "GRU", &[]),
    (79, "MultiHeadAttention", &[6]), (80, "GELU", &[]), (81, "Convolution1D", &[10, 18]), (82, "Pooling1D", &[]),
    (83, "ConvolutionDepthWise1D", &[10, 18]), (87, "MatMul", &[]), (88, "Deconvolution1D", &[10]),
    (89, "DeconvolutionDepthWise1D", &[10]), (94, "GLU", &[]), (100, "Erf", &[]), (104, "RMSNorm", &[1]),
    (108, "SDPA", &[6]), (109, "RotaryEmbed", &[]),
    (3, "Bias", &[]), (4, "BNLL", &[]), (18, "LRN", &[2, 3, 4]), (20, "MVN", &[2]), (24, "Proposal", &[4]),
    (28, "ROIPooling", &[2]), (36, "Threshold", &[0]), (48, "PriorBox", &[0, 1, 2, 3, 4, 5, 6, 11, 12, 13]),
    (49, "DetectionOutput", &[1, 4, 5, 6, 7, 8]), (56, "YoloDetectionOutput", &[2, 3, 4]), (57, "Quantize", &[]),
    (58, "Dequantize", &[]), (59, "Yolov3DetectionOutput", &[2, 3, 4, 5, 6]), (60, "PSROIPooling", &[2]),
    (61, "ROIAlign", &[2, 3]), (62, "Packing", &[]), (63, "Requantize", &[4]), (64, "Cast", &[]), (66, "SELU", &[0, 1]),
    (70, "DeepCopy", &[]), (72, "StatisticsPooling", &[]), (84, "Convolution3D", &[10, 18]),
    (85, "ConvolutionDepthWise3D", &[10, 18]), (86, "Pooling3D", &[]), (90, "Deconvolution3D", &[10]),
    (91, "DeconvolutionDepthWise3D", &[10]), (92, "Einsum", &[]), (93, "DeformableConv2D", &[10]), (95, "Fold", &[]),
    (96, "Unfold", &[18]), (97, "GridSample", &[]), (98, "CumulativeSum", &[]), (99, "CopyTo", &[]), (101, "Diag", &[]),
    (102, "CELU", &[0]), (103, "Shrink", &[0, 1]), (105, "Spectrogram", &[]), (106, "InverseSpectrogram", &[]),
    (107, "Flip", &[]),
];

pub fn is_known(kind: &str) -> bool {
    TYPES.iter().any(|(_, name, _)| *name == kind)
}

pub fn parse(bytes: &[u8]) -> Parsed<Graph> {
    let mut words = Cursor(bytes);
    words.take(MAGIC.len())?;
    let (layer_count, blob_count) = (count(&mut words)?, count(&mut words)?);
    let mut layers = Vec::new();
    while !words.0.is_empty() && layers.len() < layer_count.min(limits::TENSORS) {
        let index = layers.len();
        layers.push(layer(&mut words, index).map_err(|cause| format!("layer {index}: {cause}"))?);
    }
    if layers.len() != layer_count || layer_count == 0 {
        return Err(format!("its header counts {layer_count} layers, but it has {}", layers.len()));
    }
    Graph::assemble(layers, blob_count)
}

fn int(words: &mut Cursor<'_>) -> Parsed<i32> {
    words.array().map(i32::from_le_bytes)
}

fn count(words: &mut Cursor<'_>) -> Parsed<usize> {
    let count = int(words)?;
    count.try_into().map_err(|_| format!("it has the count {count}"))
}

fn layer(words: &mut Cursor<'_>, index: usize) -> Parsed<Layer> {
    let (number, bottoms, tops) = (int(words)?, count(words)?, count(words)?);
    let (kind, floats) = match TYPES.iter().find(|(own, ..)| *own == number) {
        Some(&(_, name, floats)) => (name.to_owned(), floats),
        None => (format!("type-{number}"), &[][..]),
    };
    let mut blobs = |count| (0..count).map(|_| Ok(int(words)?.to_string())).collect::<Parsed<Vec<_>>>();
    let (bottoms, tops) = (blobs(bottoms)?, blobs(tops)?);
    let parameters = parameters(words, floats)?;
    Ok(Layer { kind, name: index.to_string(), bottoms, tops, parameters, tensors: Vec::new() })
}

fn parameters(words: &mut Cursor<'_>, floats: &[u8]) -> Parsed<Parameters> {
    let float = |word: i32| f32::from_bits(word.cast_unsigned());
    let mut parameters = Parameters::default();
    loop {
        match int(words)? {
            END_KEY => return Ok(parameters),
            key @ ..=TEXT_KEY => {
                let length = count(words)?;
                let text = String::from_utf8_lossy(&words.take(length.next_multiple_of(4))?[..length]);
                parameters.set(parameters::id(TEXT_KEY - key)?, Value::Text(text.into()));
            }
            key @ ..=LIST_KEY => {
                let id = parameters::id(LIST_KEY - key)?;
                let items = (0..count(words)?).map(|_| int(words)).collect::<Parsed<Vec<_>>>()?;
                let is_float = floats.contains(&id) && !items.is_empty();
                let as_floats = || Value::Floats(items.iter().copied().map(float).collect());
                parameters.set(id, if is_float { as_floats() } else { Value::Ints(items) });
            }
            key => {
                let (id, word) = (parameters::id(key)?, int(words)?);
                parameters.set(id, if floats.contains(&id) { Value::Float(float(word)) } else { Value::Int(word) });
            }
        }
    }
}
