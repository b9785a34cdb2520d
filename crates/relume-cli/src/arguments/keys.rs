//! Which keys of a robot dataset play which part.

use anyhow::Result;
use clap::Args;
use clap::builder::BoolishValueParser;
use relume::Keys;

use super::UsageError;

#[derive(Args)]
pub struct DatasetKeys {
    /// The key of a camera, as in wrist=image_1; a bare key is primary's [default: by the keys' names]
    #[arg(long, value_name = "NAME=KEY", help_heading = "Robot datasets")]
    camera: Vec<String>,
    /// The action's key, or its pieces, as in 'delta(state[:6]),binarize(action[6])' [default: action]
    #[arg(long, value_name = "PIECES", help_heading = "Robot datasets")]
    action_key: Option<String>,
    /// The same for proprioception, or none [default: the state]
    #[arg(long, value_name = "PIECES", help_heading = "Robot datasets")]
    proprio_key: Option<String>,
    /// The instruction's key, or none [default: the task or the language instruction]
    #[arg(long, value_name = "KEY", help_heading = "Robot datasets")]
    instruction_key: Option<String>,
    /// One instruction for every episode, in place of the dataset's
    #[arg(long, value_name = "TEXT", conflicts_with = "instruction_key", help_heading = "Robot datasets")]
    instruction: Option<String>,
    /// One of Octo's standardisations: bridge, rt1 or none
    #[arg(long, value_name = "PRESET", help_heading = "Robot datasets")]
    standardize: Option<String>,
    /// Which numbers of the action are normalised, as in 1,1,1,0 for a gripper at the end [default: all]
    #[arg(long, value_name = "BITS", value_delimiter = ',', value_parser = BoolishValueParser::new(), hide_possible_values = true, help_heading = "Robot datasets")]
    action_mask: Option<Vec<bool>>,
    /// Hold out this fraction of the training episodes, from the end [default: the val split, or else 0.05]
    #[arg(long, value_name = "FRACTION", help_heading = "Robot datasets")]
    held_out: Option<f64>,
}

impl DatasetKeys {
    pub fn keys(&self) -> Result<Keys> {
        let mut keys = Keys::default();
        for camera in &self.camera {
            let (name, key) = camera.split_once('=').unwrap_or(("primary", camera));
            if keys.cameras.insert(name.into(), key.into()).is_some() {
                return Err(UsageError(format!("--camera names {name} twice; give each as NAME=KEY")).into());
            }
        }
        keys.action_key.clone_from(&self.action_key);
        keys.proprio_key.clone_from(&self.proprio_key);
        keys.instruction_key.clone_from(&self.instruction_key);
        keys.instruction.clone_from(&self.instruction);
        keys.standardize.clone_from(&self.standardize);
        keys.action_mask.clone_from(&self.action_mask);
        keys.held_out = self.held_out;
        Ok(keys)
    }
}
