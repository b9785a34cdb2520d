//! Robot policies: from pictures and an instruction to actions in the robot's units.

mod bench;
mod datasets;
mod episode;
mod forward;
mod prepare;
mod resize;

use std::sync::Arc;

use relume_models::policy::{self, Facts, PolicyModel};
use relume_text::Tokenizer;
use serde::Serialize;

use self::datasets::Datasets;
pub use self::episode::{Actions, Episode, EpisodeOptions};
pub use self::prepare::{Observation, Task};
use crate::engine::Engine;
use crate::{Checkpoint, Error, LoadOptions, OpenOptions, Quantize, Result, TokenizerUse};

/// A loaded policy. Its weights never change, and clones share them; all that does change is in an [`Episode`].
///
/// ```
/// use relume::{Checkpoint, EpisodeOptions, LoadOptions, Observation, OpenOptions, Picture, Task, TokenizerUse};
///
/// # let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/octo-15-wrist-goal-padded/model");
/// # let camera = || Picture::new(64, 48, vec![90; 64 * 48 * 3]);
/// let mut loading = LoadOptions::default();
/// loading.tokenizer = TokenizerUse::Never; // Only an instruction needs one.
/// let policy = Checkpoint::open(folder, &OpenOptions::default())?.load_policy(&loading)?;
///
/// let (mut task, mut options) = (Task::default(), EpisodeOptions::default());
/// task.goals.insert("primary".into(), camera()?);
/// options.dataset = Some("short_arm".into());
/// let mut episode = policy.episode(&task, &options)?;
/// for _ in 0..3 {
///     let mut observation = Observation::default();
///     observation.images.insert("primary".into(), camera()?);
///     assert_eq!(episode.step(&observation)?.next.len(), 5);
/// }
/// # Ok::<(), relume::Error>(())
/// ```
#[derive(Clone)]
pub struct Policy(Arc<Shared>);

struct Shared {
    network: Arc<dyn PolicyModel>,
    facts: Facts,
    interface: PolicyInterface,
    datasets: Datasets,
    /// Or why there is none.
    tokenizer: Result<Tokenizer>,
    engine: Engine,
    opened_with: OpenOptions,
}

/// What a policy takes and gives.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PolicyInterface {
    /// An observation needs at least one of them.
    pub cameras: Vec<Camera>,
    /// The numbers of proprioception in an observation. May be 0.
    pub proprio: usize,
    /// The tokens that an instruction is cut to, if it reads one.
    pub instruction_tokens: Option<usize>,
    /// The frames that it sees at once.
    pub window: usize,
    /// The actions in a chunk.
    pub horizon: usize,
    /// The numbers in an action. A dataset may use fewer.
    pub action_dim: usize,
    /// Those that it has statistics of. The one dataset of a fine-tune has no name.
    pub datasets: Vec<String>,
}

/// A camera that a policy was trained with. Pictures of any size are resized to its.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Camera {
    /// Such as `primary` or `wrist`.
    pub name: String,
    /// In pixels.
    pub width: usize,
    /// In pixels.
    pub height: usize,
    /// Whether a picture of the goal can be given for it.
    pub takes_goal: bool,
    /// The share of a picture's area, around its middle, that the policy is shown, if that is not all.
    pub crop: Option<f32>,
}

/// Starts the name of a camera's array.
const IMAGE: &str = "image_";

impl PolicyInterface {
    fn new(facts: &Facts, datasets: Option<&Datasets>) -> Self {
        let camera = |input: &policy::Input| {
            let [height, width, 3] = input.shape[..] else { return None };
            let name: String = input.name.strip_prefix(IMAGE)?.into();
            let crop = facts.crops.get(&name).map(|crop| crop.scale.min(1.0));
            Some(Camera { name, width, height, takes_goal: facts.goals.contains(input), crop })
        };
        Self {
            cameras: facts.observations.iter().filter_map(camera).collect(),
            proprio: prepare::lists(facts).map(|(_, length)| length).sum(),
            instruction_tokens: facts.language.as_ref().map(|language| language.tokens),
            window: facts.window,
            horizon: facts.horizon,
            action_dim: facts.action_dim,
            datasets: datasets.iter().flat_map(|datasets| datasets.names()).map(String::from).collect(),
        }
    }

    /// The camera of this name. The error lists those that there are.
    pub fn camera(&self, name: &str) -> Result<&Camera> {
        self.cameras.iter().find(|camera| camera.name == name).ok_or_else(|| {
            let names: Vec<_> = self.cameras.iter().map(|camera| &*camera.name).collect();
            let names = if names.is_empty() { "none".into() } else { names.join(", ") };
            Error::input(format!("the policy has no camera {name:?}; it has {names}"))
        })
    }
}

impl Checkpoint {
    /// Reads and packs a policy's weights. Unless told never to, it fetches the tokenizer that the config names.
    pub fn load_policy(&self, options: &LoadOptions) -> Result<Policy> {
        if let Some(problem) = self.problems().first() {
            return Err(Error::file(problem));
        }
        let Some(facts) = self.policy_facts() else {
            return Err(Error::input(self.about("it is not a robot policy; `relume inspect` says what it is")));
        };
        let source = match options.tokenizer {
            TokenizerUse::Never => Err(Error::input("this policy was loaded without its tokenizer")),
            _ if facts.language.is_none() => Err(Error::input("this policy reads no instruction")),
            TokenizerUse::Required => Ok(self.find_tokenizer(true)?),
            TokenizerUse::IfPresent => self.find_tokenizer(true),
        };
        let (engine, was_found) = (self.engine(options)?, source.is_ok());
        let (network, tokenizer) = std::thread::scope(|scope| {
            let tokenizer = source.map(|source| scope.spawn(move || self.read_tokenizer(&source)));
            let network = self.load_network(&engine, options);
            (network, tokenizer.and_then(|thread| thread.join().expect("the tokenizer's reader does not panic")))
        });
        let relume_models::Network::Policy(network) = network? else { unreachable!("only a policy comes here") };
        let tokenizer =
            if was_found && options.tokenizer == TokenizerUse::Required { Ok(tokenizer?) } else { tokenizer };
        if options.quantize == Some(Quantize::Q4) {
            self.options.warn("--quantize q4 changes a policy's actions a lot, and q8 is as fast");
        }
        let datasets = Datasets::of(self, &facts)?;
        let (interface, opened_with) = (PolicyInterface::new(&facts, Some(&datasets)), self.options.clone());
        Ok(Policy(Arc::new(Shared { network, facts, interface, datasets, tokenizer, engine, opened_with })))
    }

    pub(crate) fn policy_facts(&self) -> Option<Facts> {
        self.recognised.as_ref()?.policy()
    }

    /// What it takes and gives, if it is a policy whose config is whole. No weights are read.
    pub fn policy_interface(&self) -> Option<PolicyInterface> {
        self.policy_facts().map(|facts| PolicyInterface::new(&facts, Datasets::of(self, &facts).ok().as_ref()))
    }

    pub(crate) fn statistics_problem(&self) -> Option<String> {
        Datasets::of(self, &self.policy_facts()?).err().map(|error| error.to_string())
    }
}

impl Policy {
    /// What it takes and gives.
    pub fn interface(&self) -> &PolicyInterface {
        &self.0.interface
    }

    /// Fails if its GPU was lost, after which nothing runs until it is loaded again.
    pub fn check_device(&self) -> Result<()> {
        self.0.engine.check()
    }
}
