//! Each robot's episode, and whose it is.

use std::net::IpAddr;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use relume::{Actions, Episode, Policy, Task};

use super::query::Query;
use crate::PolicyOptions;
use crate::failure::{Failure, Result};
use crate::listen::Connection;
use crate::shared::random;

/// Each has working memory of its own.
const MOST_ROBOTS: usize = 64;
/// A named episode is forgotten after so long without a request.
const NAME_LIFE: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Robot {
    /// With its dataset.
    episode: Option<(Episode, Option<String>)>,
    /// `None` until the next request starts the episode afresh.
    task: Option<Task>,
    /// For the next window that the client keeps itself.
    seed: u64,
    /// Whether the last request added to an earlier one's history, as the next then will.
    is_under_way: bool,
}

pub type Handle = Arc<tokio::sync::Mutex<Robot>>;

impl Robot {
    /// A request that fails leaves the history as it was, unless it was to start afresh.
    pub fn act(&mut self, policy: &Policy, options: &PolicyOptions, mut query: Query) -> Result<Actions> {
        if query.task.instruction.is_none() && query.task.goals.is_empty() {
            query.task.instruction.clone_from(&options.instruction);
        }
        let (task, dataset) = (query.task, query.dataset.or_else(|| options.episode.dataset.clone()));
        let is_same =
            self.task.as_ref().is_some_and(|old| (&old.instruction, &old.goals) == (&task.instruction, &task.goals));
        let (episode, is_new) = match &mut self.episode {
            Some((episode, old)) if *old == dataset && is_same && !query.reset => (episode, false),
            Some((episode, old)) if *old == dataset => episode.reset(&task).map(|()| (episode, true))?,
            other => {
                let mut options = options.episode.clone();
                options.dataset.clone_from(&dataset);
                (&mut other.insert((policy.episode(&task, &options)?, dataset)).0, true)
            }
        };
        (self.task, self.is_under_way) = (Some(task), !is_new && !query.has_history);
        if let Some(seed) = query.seed.or(is_new.then(|| options.seed.unwrap_or_else(random))) {
            self.seed = seed;
            episode.reseed(seed);
        }
        if !query.has_history {
            return Ok(episode.step(&query.frames[0])?);
        }
        episode.reseed(self.seed);
        self.seed = self.seed.wrapping_add(1);
        Ok(episode.predict(&query.frames)?)
    }

    /// Does ahead what it can of the next step. If that fails, so will the step, which has a client to tell.
    pub fn prepare(&mut self) {
        if let (Some((episode, _)), true) = (&mut self.episode, self.is_under_way) {
            let _ = episode.prepare();
        }
    }

    pub fn forget(&mut self) {
        self.task = None;
    }
}

enum Owner {
    Connection(Weak<Connection>),
    /// It outlives connections. The time is that of its last request.
    Named(IpAddr, String, Instant),
}

/// The least recently used first.
#[derive(Default)]
pub struct Robots(Mutex<Vec<(Owner, Handle)>>);

impl Robots {
    /// The robot of this `name` at the connection's address, or else the connection's own.
    pub fn find(&self, connection: &Arc<Connection>, name: Option<&str>) -> Result<Handle> {
        let mut robots = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let is_gone = |owner: &Owner| match owner {
            Owner::Connection(connection) => connection.strong_count() == 0,
            Owner::Named(.., used) => used.elapsed() > NAME_LIFE,
        };
        // A client that connects for each request takes over its last episode, and so has its instruction read once.
        let spare =
            robots.extract_if(.., |(owner, _)| is_gone(owner)).last().and_then(|(_, robot)| Arc::into_inner(robot));
        let is_wanted = |owner: &Owner| match owner {
            Owner::Connection(own) => name.is_none() && own.as_ptr() == Arc::as_ptr(connection),
            Owner::Named(peer, own, _) => *peer == connection.peer && Some(&**own) == name,
        };
        let found = robots.iter().position(|(owner, _)| is_wanted(owner));
        if found.is_none() && robots.len() == MOST_ROBOTS {
            let longest_unused = robots.iter().position(|(owner, _)| matches!(owner, Owner::Named(..)));
            robots.remove(longest_unused.ok_or_else(|| Failure::busy(&format!("{MOST_ROBOTS} robots are connected")))?);
        }
        let robot = match found {
            Some(index) => robots.remove(index).1,
            None => {
                let mut robot = spare.unwrap_or_default();
                robot.get_mut().forget();
                Arc::new(robot)
            }
        };
        let owner = match name {
            Some(name) => Owner::Named(connection.peer, name.into(), Instant::now()),
            None => Owner::Connection(Arc::downgrade(connection)),
        };
        robots.push((owner, robot.clone()));
        Ok(robot)
    }

    /// Whether an address has an episode of this name.
    pub fn has(&self, peer: IpAddr, name: &str) -> bool {
        let is_it = |owner: &Owner| match owner {
            Owner::Named(at, own, used) => *at == peer && own == name && used.elapsed() <= NAME_LIFE,
            Owner::Connection(_) => false,
        };
        self.0.lock().unwrap_or_else(PoisonError::into_inner).iter().any(|(owner, _)| is_it(owner))
    }
}
