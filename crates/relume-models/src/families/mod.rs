//! A module for each family, and the one list of them.

pub mod gemma;
pub mod llama;
pub mod octo;
pub mod phi;
pub mod pi0;
pub mod qwen3;
mod rwkv;
pub mod rwkv6;
pub mod rwkv7;
pub mod t5;

/// Hands every family to another macro, in the order in which they try a checkpoint.
macro_rules! with_families {
    ($then:ident) => {
        $then! {
            pi0::Pi0,
            octo::Config,
            rwkv7::Config,
            rwkv6::Config,
            t5::Config,
            phi::Phi,
            llama::Llama,
            qwen3::Qwen3,
            gemma::Gemma,
        }
    };
}
pub(crate) use with_families;
