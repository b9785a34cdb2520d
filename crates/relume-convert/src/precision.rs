//! The type that each tensor is written in. Unless another is asked for, it is one that changes no value.

use relume_diagnostic::{Diagnostic, Result, message, setting};
use relume_formats::Format;
use relume_formats::write::is_gguf_type;
use relume_models::export::{Planned, Role};
use relume_tensor::BlockType::{self, *};
use relume_tensor::DType::{self, BF16, Blocks, F16, F32};

use crate::ConvertOptions;
use crate::writers::Writer;

/// IPEX-LLM's types, and GGUF's that have the same codes.
const TWINS: [(BlockType, BlockType); 6] =
    [(SymInt4, Q4_0), (AsymInt4, Q4_1), (SymInt5, Q5_0), (AsymInt5, Q5_1), (SymInt8, Q8_0), (IpexQ4K, Q4K)];

#[derive(Clone, Copy)]
pub struct Precision {
    pub writer: &'static Writer,
    dtype: Option<DType>,
    pub blocks: Option<BlockType>,
}

impl Precision {
    /// `formats` are those that the model can be written as.
    pub fn new(
        writer: &'static Writer,
        formats: &[Format],
        options: &ConvertOptions,
        tensors: &[Planned],
    ) -> Result<Self> {
        let Writer { name, floats, blocks: types, .. } = *writer;
        let refusal = |option, wanted: &str, known: Vec<String>| {
            let known = known.join(", ").to_lowercase();
            Diagnostic::input(message!(
                "{name} cannot be written with {}; it takes {known}",
                setting(option).to(wanted)
            ))
        };
        if options.quantize.is_some() && types.is_empty() {
            return Err(holds_no_blocks(name, formats));
        }
        let dtype = options.dtype.as_deref().map(|wanted| {
            let found = floats.iter().copied().find(|dtype| dtype.to_string() == wanted);
            found.ok_or_else(|| refusal("dtype", wanted, floats.iter().map(DType::to_string).collect()))
        });
        let blocks = options.quantize.as_deref().map(|wanted| {
            let found = match wanted {
                "q4" => types.first(),
                "q8" => types.last(),
                _ => types.iter().find(|blocks| blocks.name().eq_ignore_ascii_case(wanted)),
            };
            found.copied().ok_or_else(|| refusal("quantize", wanted, types.iter().map(|b| b.name().into()).collect()))
        });
        let mut blocks = blocks.transpose()?;
        if writer.always_quantizes {
            // A model that is in one of its types already is not quantised again.
            let own = tensors.iter().find(|tensor| tensor.role == Role::Matrix).map(|tensor| tensor.dtype);
            blocks = blocks.or(types.iter().copied().find(|&blocks| own == Some(Blocks(blocks)))).or(Some(types[0]));
        }
        Ok(Self { writer, dtype: dtype.transpose()?, blocks })
    }

    /// For floats that are never quantised.
    pub fn of_floats(&self, own: DType) -> DType {
        let is_held =
            self.writer.floats.contains(&own) || (own == DType::F64 && self.writer.format == Format::Safetensors);
        self.dtype.unwrap_or(if is_held { own } else { F32 })
    }

    /// The blocks that were asked for, if they divide the tensor's rows.
    fn quantized(&self, tensor: &Planned) -> Option<DType> {
        self.blocks.map(Blocks).filter(|blocks| blocks.byte_count(&tensor.shape).is_some())
    }

    /// What the user should know about a tensor that gets the type `to`.
    pub fn note(&self, tensor: &Planned, to: DType) -> Option<Diagnostic> {
        let format = self.writer.name;
        Some(Diagnostic::note(match (tensor.dtype, to) {
            (Blocks(SymInt8), Blocks(Q8_0)) => "sym_int8 keeps its codes, but Q8_0 rounds their scales to f16".into(),
            (Blocks(own), Blocks(other)) if own == other || TWINS.contains(&(own, other)) => return None,
            (Blocks(_), Blocks(_)) => {
                return Some(Diagnostic::warning(format!(
                    "quantised weights are quantised again, as {to}, which can add error"
                )));
            }
            (_, Blocks(_)) => return None,
            _ if self.blocks.is_some() && tensor.role == Role::Matrix => {
                message!(
                    "matrices whose rows are not a multiple of {} long stay floats",
                    self.blocks?.weights().to_string()
                )
            }
            (Blocks(_), _) if self.dtype.is_none() && !self.writer.always_quantizes => {
                let smaller = if self.writer.blocks.is_empty() {
                    setting("dtype").to("f16")
                } else {
                    setting("quantize").to("q8")
                };
                message!(
                    "{format} lacks the type of some quantised weights, so they become f32; {} is smaller",
                    smaller
                )
            }
            _ => return None,
        }))
    }
}

/// Points to those of the model's `formats` that do hold quantised weights.
fn holds_no_blocks(name: &str, formats: &[Format]) -> Diagnostic {
    let others = formats.iter().map(|&format| Writer::of(format)).filter(|writer| !writer.blocks.is_empty());
    Diagnostic::input(match &Vec::from_iter(others.map(|writer| writer.name))[..] {
        [first, rest @ ..] => {
            let rest = String::from_iter(rest.iter().map(|other| format!(" or {other}")));
            message!("{name} holds no quantised weights; use {}{rest}", setting("to").to(first))
        }
        [] => message!(
            "no format of this model holds quantised weights; leave out {}, and give it when the model is loaded",
            setting("quantize")
        ),
    })
}

pub fn for_gguf(precision: &Precision, tensor: &Planned, fits: &dyn Fn(DType) -> bool) -> DType {
    match (tensor.role, tensor.dtype, precision.quantized(tensor)) {
        (Role::Values, ..) => F32,
        (.., Some(blocks)) => blocks,
        (_, own @ Blocks(blocks), _) if precision.dtype.is_none() => {
            let twin = TWINS.into_iter().find(|&(low_bit, _)| low_bit == blocks).map(|(_, twin)| Blocks(twin));
            let twin = twin.filter(|&twin| blocks != IpexQ4K || fits(twin));
            if is_gguf_type(own) { own } else { twin.unwrap_or(F32) }
        }
        (_, own, _) => precision.of_floats(own),
    }
}

pub fn for_ipex(precision: &Precision, tensor: &Planned, _: &dyn Fn(DType) -> bool) -> DType {
    let is_bias_of_matrix = tensor.name.strip_suffix(".bias").is_some_and(|module| !module.ends_with("norm"));
    match (tensor.role, tensor.dtype, precision.quantized(tensor)) {
        (Role::Matrix | Role::Head, _, Some(blocks)) => blocks,
        // IPEX-LLM widens every float but the biases of the layers that it quantises.
        (Role::Values, own @ (F16 | BF16), _) if is_bias_of_matrix => own,
        (_, own, _) => precision.of_floats(own),
    }
}
