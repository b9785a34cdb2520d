//! What a family provides, and what the library does with any family. Nothing here names one.

pub mod adapt;
mod config;
pub mod export;
mod family;
pub mod graph;
mod initialiser;
mod language;
mod layout;
mod lora;
mod naming;
pub mod outline;
mod output;
pub mod peft;
pub mod policy;
pub mod random;
mod reader;
pub mod recognised;
mod refusals;
pub mod scopes;
pub mod training;
mod weights;

pub use self::config::*;
pub use self::family::*;
pub use self::initialiser::*;
pub use self::language::*;
pub use self::layout::*;
pub use self::lora::IPEX_TRAINING_MODE;
pub use self::naming::*;
pub use self::output::*;
pub use self::reader::*;
pub use self::refusals::check_causal;
pub use self::weights::*;
