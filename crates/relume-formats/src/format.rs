use std::fmt;
use std::str::FromStr;

use crate::containers::CONTAINERS;

/// A way to store named tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Format {
    T5x,
    Orbax,
    IpexLowBit,
    Safetensors,
    Pytorch,
    Gguf,
    Flax,
    Ncnn,
}

impl Format {
    /// Its name on the command line and in JSON.
    pub const fn name(self) -> &'static str {
        match self {
            Self::T5x => "t5x",
            Self::Orbax => "orbax",
            Self::IpexLowBit => "ipex-low-bit",
            Self::Safetensors => "safetensors",
            Self::Pytorch => "pytorch",
            Self::Gguf => "gguf",
            Self::Flax => "flax",
            Self::Ncnn => "ncnn",
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Format {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let wanted = if name.eq_ignore_ascii_case("hf") { Self::Safetensors.name() } else { name };
        let formats = CONTAINERS.iter().map(|container| container.format);
        formats.clone().find(|format| format.name().eq_ignore_ascii_case(wanted)).ok_or_else(|| {
            let names: Vec<_> = formats.map(Self::name).collect();
            format!("unknown format {name:?}; the formats are {}", names.join(", "))
        })
    }
}
