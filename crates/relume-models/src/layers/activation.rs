//! Activations by name.

use relume_compute::Activation;
use serde::{Deserialize, Serialize};

/// An activation as a config shows it and an override gives it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "&'static str")]
pub struct Named(pub Activation);

/// Ours first. Plain `gelu` is missing because the frameworks disagree about it.
const NAMES: [(&str, Activation); 10] = [
    ("linear", Activation::Identity),
    ("relu", Activation::Relu),
    ("gelu_tanh", Activation::GeluTanh),
    ("gelu_erf", Activation::GeluErf),
    ("silu", Activation::Silu),
    ("swish", Activation::Silu),
    ("gelu_new", Activation::GeluTanh),
    ("gelu_fast", Activation::GeluTanh),
    ("gelu_pytorch_tanh", Activation::GeluTanh),
    ("gelu_python", Activation::GeluErf),
];

impl Named {
    /// As a framework names it whose plain `gelu` means `gelu`.
    pub fn parse(name: &str, gelu: Activation, file: &str) -> relume_diagnostic::Result<Self> {
        let named = if name == "gelu" { Ok(Self(gelu)) } else { Self::try_from(name.to_owned()) };
        Ok(named.map_err(|cause| format!("{file}: {cause}"))?)
    }

    /// As a paper writes it.
    pub fn title(self) -> &'static str {
        match self.0 {
            Activation::GeluTanh | Activation::GeluErf => "GELU",
            Activation::Relu => "ReLU",
            Activation::Silu => "SiLU",
            _ => self.into(),
        }
    }

    pub fn in_transformers(self) -> &'static str {
        match self.0 {
            Activation::GeluTanh => "gelu_new",
            Activation::GeluErf => "gelu",
            _ => self.into(),
        }
    }
}

impl TryFrom<String> for Named {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        NAMES.iter().find(|(known, _)| *known == name).map(|&(_, activation)| Self(activation)).ok_or_else(|| {
            format!("the activation {name:?} is not implemented (there are linear, relu, gelu_tanh, gelu_erf and silu)")
        })
    }
}

impl From<Named> for &'static str {
    fn from(named: Named) -> Self {
        NAMES.iter().find(|(_, activation)| *activation == named.0).expect("each has a name").0
    }
}
