//! Each robot's episode, and whose it is.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use relume::{Actions, Episode, Policy, Task, message, setting};

use super::query::Query;
use crate::failure::{Failure, Result};
use crate::listen::Connection;
use crate::shared::random;
use crate::{History, PolicyOptions};

/// Each robot has working memory of its own.
const MOST_ROBOTS: usize = 64;
/// A named episode is forgotten after so long without a request.
const NAME_LIFE: Duration = Duration::from_secs(600);
/// So many of the forgotten names are still known to have had a history.
const MOST_FORGOTTEN: usize = 1 << 17;

#[derive(Default)]
pub struct Robot {
    /// The episode, and the dataset that it was started with.
    episode: Option<(Episode, Option<String>)>,
    /// `None` until the next request starts the episode afresh.
    task: Option<Task>,
    /// The seed of the next request that brings its own window.
    seed: u64,
    /// Whether the last request added to an earlier one's history, as the next then will.
    is_under_way: bool,
}

pub type Handle = Arc<tokio::sync::Mutex<Robot>>;

impl Robot {
    /// A request that fails leaves the history as it was, unless it was to start afresh.
    pub fn act(&mut self, policy: &Policy, options: &PolicyOptions, mut query: Query) -> Result<Actions> {
        let keeps_history = query.episode.is_some() || options.history.is_some();
        if options.episode.ensemble.is_some() && !keeps_history && !query.has_history {
            return Err(Failure::invalid(message!(
                "{} averages over an episode, and this request is in none; send an episode name, or use {}",
                setting("ensemble"),
                setting("history")
            )));
        }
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
        (self.task, self.is_under_way) = (Some(task), keeps_history && !is_new && !query.has_history);
        if let Some(seed) = query.seed.or(is_new.then(|| options.seed.unwrap_or_else(random))) {
            self.seed = seed;
            episode.reseed(seed);
        }
        if !keeps_history {
            episode.clear_history();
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

    pub fn reset(&mut self) {
        self.task = None;
    }
}

/// An episode that outlives connections: an address, and the name that was given there, if any.
type Name = (IpAddr, Option<String>);

enum Owner {
    Connection(Weak<Connection>, IpAddr),
    /// The name, and the time of its last request.
    Named(Name, Instant),
}

pub struct Robots {
    history: Option<History>,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    /// The least recently used first.
    open: Vec<(Owner, Handle)>,
    /// The hashes of the names whose history was dropped, the oldest first.
    forgotten: VecDeque<u64>,
    hasher: RandomState,
}

impl Robots {
    pub fn new(history: Option<History>) -> Self {
        Self { history, table: Mutex::default() }
    }

    /// The robot of this `episode` at the connection's address, or else the connection's own. An episode that was
    /// forgotten is an error, unless the request `resets` it.
    pub fn find(&self, connection: &Arc<Connection>, episode: Option<&str>, resets: bool) -> Result<Handle> {
        let is_named = episode.is_some() || self.history == Some(History::Address);
        let name = is_named.then(|| (connection.peer, episode.map(String::from)));
        let mut table = self.table.lock().unwrap_or_else(PoisonError::into_inner);
        let spare = table.sweep(connection.peer);
        let is_wanted = |(owner, _): &(Owner, _)| match owner {
            Owner::Connection(own, _) => name.is_none() && own.as_ptr() == Arc::as_ptr(connection),
            Owner::Named(own, _) => name.as_ref() == Some(own),
        };
        let robot = match table.open.iter().position(is_wanted) {
            Some(index) => table.open.remove(index).1,
            None => {
                name.iter().try_for_each(|name| table.reopen(name, resets))?;
                table.make_room(self.history == Some(History::Connection))?;
                let mut robot = spare.unwrap_or_default();
                robot.get_mut().reset();
                Arc::new(robot)
            }
        };
        let owner = name.map_or(Owner::Connection(Arc::downgrade(connection), connection.peer), |name| {
            Owner::Named(name, Instant::now())
        });
        table.open.push((owner, robot.clone()));
        Ok(robot)
    }
}

impl Table {
    /// Drops the robots that have gone, and returns one of `peer`'s for its working memory. A client that connects for
    /// each request thus has its instruction read once. Another's would show, by the time saved, what that one was told.
    fn sweep(&mut self, peer: IpAddr) -> Option<tokio::sync::Mutex<Robot>> {
        let is_gone = |(owner, _): &(Owner, _)| match owner {
            Owner::Connection(connection, _) => connection.strong_count() == 0,
            Owner::Named(_, used) => used.elapsed() > NAME_LIFE,
        };
        let mut spare = None;
        while let Some(index) = self.open.iter().position(is_gone) {
            let (Owner::Connection(_, address) | Owner::Named((address, _), _)) = self.open[index].0;
            spare = Arc::into_inner(self.forget(index)).filter(|_| address == peer).or(spare);
        }
        spare
    }

    fn forget(&mut self, index: usize) -> Handle {
        let (owner, robot) = self.open.remove(index);
        if let Owner::Named(name, _) = owner {
            if self.forgotten.len() == MOST_FORGOTTEN {
                self.forgotten.pop_front();
            }
            self.forgotten.push_back(self.hasher.hash_one(name));
        }
        robot
    }

    /// A robot must not go on in the belief that the policy still sees its earlier frames.
    fn reopen(&mut self, name: &Name, resets: bool) -> Result<()> {
        let hash = self.hasher.hash_one(name);
        let Some(index) = self.forgotten.iter().rposition(|&forgotten| forgotten == hash) else { return Ok(()) };
        if !resets {
            let minutes = NAME_LIFE.as_secs() / 60;
            let message = format!(
                "the episode was forgotten, after {minutes} minutes without a request or to make room for others; \
                 start it again with \"reset\": true"
            );
            return Err(Failure::new(StatusCode::GONE, message));
        }
        self.forgotten.remove(index);
        Ok(())
    }

    /// What has no history goes first. A connection that has one keeps it.
    fn make_room(&mut self, connections_have_history: bool) -> Result<()> {
        if self.open.len() == MOST_ROBOTS {
            let oldest =
                |named: bool| self.open.iter().position(|(owner, _)| matches!(owner, Owner::Named(..)) == named);
            let index = oldest(false).filter(|_| !connections_have_history).or(oldest(true));
            self.forget(index.ok_or_else(|| Failure::busy(&format!("{MOST_ROBOTS} robots are connected")))?);
        }
        Ok(())
    }
}
