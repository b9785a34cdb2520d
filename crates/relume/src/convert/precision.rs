//! The type that each tensor is written in. Unless another is asked for, it is one that changes no value.

use relume_formats::Format;
use relume_formats::write::is_gguf_type;
use relume_models::export::{Planned, Role};
use relume_tensor::BlockType::{self, *};
use relume_tensor::DType::{self, BF16, Blocks, F16, F32};

use super::{ConvertOptions, flag_name};
use crate::{Error, Result};

/// IPEX-LLM's types, and GGUF's that have the same codes.
const TWINS: [(BlockType, BlockType); 6] =
    [(SymInt4, Q4_0), (AsymInt4, Q4_1), (SymInt5, Q5_0), (AsymInt5, Q5_1), (SymInt8, Q8_0), (IpexQ4K, Q4K)];

pub struct Precision {
    format: Format,
    dtype: Option<DType>,
    pub blocks: Option<BlockType>,
}

fn floats(format: Format) -> &'static [DType] {
    match format {
        Format::T5x => &[F32, BF16],
        Format::Ncnn => &[F32, F16],
        Format::IpexLowBit => &[F32],
        _ => &[F32, F16, BF16],
    }
}

fn block_types(format: Format) -> Vec<BlockType> {
    let side = |(low_bit, gguf)| match format {
        Format::IpexLowBit => Some(low_bit),
        Format::Gguf => Some(gguf),
        _ => None,
    };
    TWINS.into_iter().filter_map(side).filter(|blocks| blocks.is_writable()).collect()
}

impl Precision {
    pub fn new(format: Format, options: &ConvertOptions, tensors: &[Planned]) -> Result<Self> {
        let (name, types) = (flag_name(format), block_types(format));
        let refusal = |flag: &str, wanted: &str, known: Vec<String>| match known.join(", ").to_lowercase() {
            known if known.is_empty() => {
                Error::input(format!("{name} holds no quantised weights; use --to gguf or ipex-low-bit"))
            }
            known => Error::input(format!("{name} cannot be written with {flag} {wanted}; it takes {known}")),
        };
        let dtype = options.dtype.as_deref().map(|wanted| {
            let found = floats(format).iter().copied().find(|dtype| dtype.to_string() == wanted);
            found.ok_or_else(|| refusal("--dtype", wanted, floats(format).iter().map(DType::to_string).collect()))
        });
        let blocks = options.quantize.as_deref().map(|wanted| {
            let found = match wanted {
                "q4" => types.first(),
                "q8" => types.last(),
                _ => types.iter().find(|blocks| blocks.name().eq_ignore_ascii_case(wanted)),
            };
            found.copied().ok_or_else(|| refusal("--quantize", wanted, types.iter().map(|b| b.name().into()).collect()))
        });
        let mut blocks = blocks.transpose()?;
        if format == Format::IpexLowBit {
            // A model that is in one of its types already is not quantised again.
            let own = tensors.iter().find(|tensor| tensor.role == Role::Matrix).map(|tensor| tensor.dtype);
            blocks = blocks.or(types.into_iter().find(|&blocks| own == Some(Blocks(blocks)))).or(Some(SymInt4));
        }
        Ok(Self { format, dtype: dtype.transpose()?, blocks })
    }

    /// For floats that are never quantised.
    pub fn of_floats(&self, own: DType) -> DType {
        let is_held = floats(self.format).contains(&own) || (own == DType::F64 && self.format == Format::Safetensors);
        self.dtype.unwrap_or(if is_held { own } else { F32 })
    }

    /// `fits` says whether the tensor's values can be had in a type, where that depends on them.
    pub fn of(&self, tensor: &Planned, fits: impl Fn(DType) -> bool) -> DType {
        let quantized = self.blocks.map(Blocks).filter(|blocks| blocks.byte_count(&tensor.shape).is_some());
        match (self.format, tensor.role, tensor.dtype, quantized) {
            (Format::Gguf, Role::Values, ..) => F32,
            (Format::Gguf, .., Some(blocks)) | (_, Role::Matrix | Role::Head, _, Some(blocks)) => blocks,
            (Format::Gguf, _, own @ Blocks(blocks), _) if self.dtype.is_none() => {
                let twin = TWINS.into_iter().find(|&(low_bit, _)| low_bit == blocks).map(|(_, twin)| Blocks(twin));
                let twin = twin.filter(|&twin| blocks != IpexQ4K || fits(twin));
                if is_gguf_type(own) { own } else { twin.unwrap_or(F32) }
            }
            // IPEX-LLM widens every float but the biases of the layers that it quantises.
            (Format::IpexLowBit, Role::Values, own @ (F16 | BF16), _) if is_bias_of_matrix(&tensor.name) => own,
            (.., own, _) => self.of_floats(own),
        }
    }

    /// What the user should know about a tensor that gets the type `to`.
    pub fn remark(&self, tensor: &Planned, to: DType) -> Option<Error> {
        let format = flag_name(self.format);
        Some(Error::note(match (tensor.dtype, to) {
            (Blocks(SymInt8), Blocks(Q8_0)) => "sym_int8 keeps its codes, but Q8_0 rounds their scales to f16".into(),
            (Blocks(own), Blocks(other)) if own == other || TWINS.contains(&(own, other)) => return None,
            (Blocks(_), Blocks(_)) => {
                return Some(Error::warning(format!(
                    "quantised weights are quantised again, as {to}, which can add error"
                )));
            }
            (_, Blocks(_)) => return None,
            _ if self.blocks.is_some() && tensor.role == Role::Matrix => {
                format!("matrices whose rows are not a multiple of {} long stay floats", self.blocks?.weights())
            }
            (Blocks(_), _) if self.dtype.is_none() && self.format != Format::IpexLowBit => {
                let smaller = if self.format == Format::Gguf { "--quantize q8" } else { "--dtype f16" };
                format!("{format} lacks the type of some quantised weights, so they become f32; {smaller} is smaller")
            }
            _ => return None,
        }))
    }
}

fn is_bias_of_matrix(name: &str) -> bool {
    name.strip_suffix(".bias").is_some_and(|module| !module.ends_with("norm"))
}

/// llama.cpp's number for a file whose matrices are mostly of this type.
pub fn gguf_file_type(dtype: DType) -> u32 {
    match dtype {
        F16 => 1,
        Blocks(Q4_0) => 2,
        Blocks(Q4_1) => 3,
        Blocks(Q8_0) => 7,
        Blocks(Q5_0) => 8,
        Blocks(Q5_1) => 9,
        Blocks(Q4K) => 15,
        Blocks(Q5K) => 17,
        Blocks(Q6K) => 18,
        BF16 => 32,
        _ => 0,
    }
}
