//! A robot policy's run, as Octo's own script makes one.
//!
//! | module | its job |
//! |---|---|
//! | `options` | what a user may ask, and the recipe |
//! | `robot` | what the model is to take and give, from the dataset and the options |
//! | `examples` | windows of a dataset, or a ready batch |
//! | `cloning` | the objective: behaviour cloning |
//! | `prepare` | sets the run up |

mod cloning;
mod examples;
mod options;
mod prepare;
mod robot;

pub use self::options::{PolicyOptions, PolicyRecipe};
pub use self::prepare::prepare;
