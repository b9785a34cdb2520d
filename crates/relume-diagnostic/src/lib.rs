//! Errors, warnings and notes, as data.
//!
//! A [`Diagnostic`] keeps the paths, settings and commands that it mentions apart from its prose. Each front gives a
//! [`Wording`] that spells them its own way: `--max-tokens` on the command line, `max_tokens=` in Python, and no path
//! at all in a server's reply.
//!
//! ```
//! use relume_diagnostic::{Diagnostic, message, setting};
//!
//! let steps = 3;
//! let error = Diagnostic::at("run", format!("it has {steps} steps")).remedy(message!("give {}", setting("step")));
//! assert_eq!(error.to_string(), "run: it has 3 steps; give `step`");
//! ```

mod diagnostic;
mod message;
mod panic;
mod wording;

pub use diagnostic::{At, Diagnostic, Kind, Result, Subject};
#[doc(hidden)]
pub use message::Builder;
pub use message::{Message, Setting, command, config_field, setting};
pub use panic::{catch_panic, is_panic_caught};
pub use wording::{Library, Wording};
