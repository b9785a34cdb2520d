//! Robot policies: from pictures and an instruction to actions in the robot's units.

mod batch;
mod bench;
mod episode;
mod inputs;

use std::sync::Arc;

pub use relume_models::policy::{Camera, PolicyInterface, ProprioPart};
use relume_models::policy::{Facts, PolicyModel, Tensors};
use relume_text::Tokenizer;

pub use self::batch::EpisodeBatch;
pub use self::episode::{Actions, Episode, EpisodeOptions};
pub use self::inputs::{Observation, Task};
use crate::engine::Engine;
use crate::tensor::{Outputs, unwrapped};
use crate::vocabulary::size_warning;
use crate::{
    Checkpoint, Error, Event, LoadOptions, Observer, Quantize, Result, Tensor, TokenizerUse, command, message, setting,
};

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
    /// Or why there is none.
    tokenizer: Result<Tokenizer>,
    engine: Engine,
    observer: Option<Observer>,
}

impl Checkpoint {
    /// Reads and packs a policy's weights. Unless told never to, it fetches the tokenizer that the config names.
    pub fn load_policy(&self, options: &LoadOptions) -> Result<Policy> {
        self.load_policy_telling(self.options.observer.clone(), options)
    }

    /// `observer` is told what comes up in its episodes.
    pub(crate) fn load_policy_telling(&self, observer: Option<Observer>, options: &LoadOptions) -> Result<Policy> {
        if let Some(problem) = self.problems().first() {
            return Err(Error::file(problem));
        }
        let Some(facts) = self.policy_facts() else {
            return Err(Error::input(self.about("it is not a robot policy"))
                .remedy(message!("{} says what it is", command("inspect"))));
        };
        let source = match options.tokenizer {
            TokenizerUse::Never => Err(Error::input("this policy was loaded without its tokenizer")),
            _ if facts.interface.instruction_tokens.is_none() => Err(Error::input("this policy reads no instruction")),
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
        let doubt = tokenizer.as_ref().ok().zip(facts.vocabulary).and_then(|(own, rows)| size_warning(own, rows));
        doubt.iter().for_each(|doubt| self.options.tell(Event::Note(doubt)));
        if options.quantize == Some(Quantize::Q4) {
            self.options
                .warn(message!("{} changes a policy's actions a lot, and q8 is as fast", setting("quantize").to("q4")));
        }
        Ok(Policy(Arc::new(Shared { network, facts, tokenizer, engine, observer })))
    }

    pub(crate) fn policy_facts(&self) -> Option<Facts> {
        self.recognised.as_ref()?.policy()
    }

    /// What it takes and gives, if it is a policy whose config is whole. No weights are read.
    pub fn policy_interface(&self) -> Option<PolicyInterface> {
        self.policy_facts().map(|facts| facts.interface)
    }

    /// Fails if it is a policy that cannot drive a robot until more is said, such as which robot. No weights are read.
    pub fn check_robot(&self) -> Result<()> {
        let readiness = self.policy_facts().map_or(Ok(()), |facts| facts.readiness);
        readiness
            .map_err(|cause| if cause.path().is_some() { cause } else { Error::new(cause.kind(), self.about(cause)) })
    }

    pub(crate) fn statistics_problem(&self) -> Option<Error> {
        self.policy_facts()?.statistics.err().map(|problem| self.about(problem))
    }
}

impl Policy {
    /// What it takes and gives.
    pub fn interface(&self) -> &PolicyInterface {
        &self.0.facts.interface
    }

    /// One pass over a batch as the policy's own framework has it, with no resizing and no scaling of the inputs.
    /// `observation/…`, `task/…` and `seed` give `actions`, and what else the family reports. Those in a robot's units
    /// are in the units of `dataset`, which must be named if there are several. The outputs are f32.
    pub fn forward(&self, inputs: &[(&str, Tensor)], dataset: Option<&str>) -> Result<Vec<(String, Tensor)>> {
        self.run_batch(&unwrapped(inputs)?, dataset)
    }

    pub(crate) fn run_batch(&self, batch: &Tensors, dataset: Option<&str>) -> Result<Outputs> {
        let outputs = self.0.network.forward(batch, dataset, &|note| self.tell(&note))?;
        Ok(outputs.into_iter().map(|(name, tensor)| (name, Tensor(tensor))).collect())
    }

    fn tell(&self, note: &Error) {
        self.0.observer.iter().for_each(|observer| observer(Event::Note(note)));
    }

    /// Fails if its GPU was lost, after which nothing runs until it is loaded again.
    pub fn check_device(&self) -> Result<()> {
        self.0.engine.check()
    }
}
