//! Who gets a place in the batch, and memory for its keys and values.
//!
//! The next turn is that of the group with the fewest answers under way. If nothing is free, a group that has at least
//! two more gives way with its newest answer: that is paused for a place, or preempted for memory.

use relume_diagnostic::Diagnostic;

use super::{Progress, Scheduler, Ticket};
use crate::Completion;
use crate::answer::{Answer, Request};

pub enum Waiting<'m> {
    New(Box<Request<'m>>),
    /// Its cursor names a sequence that it no longer has.
    Preempted(Box<Answer<'m>>),
}

impl<'m> Waiting<'m> {
    pub fn request(&self) -> &Request<'m> {
        match self {
            Self::New(request) => request,
            Self::Preempted(answer) => &answer.request,
        }
    }

    fn generated(&self) -> usize {
        match self {
            Self::New(_) => 0,
            Self::Preempted(answer) => answer.tokens().len(),
        }
    }

    pub fn withdraw(self) -> Completion {
        match self {
            Self::New(request) => request.withdraw(),
            Self::Preempted(answer) => answer.into_completion(),
        }
    }
}

/// An index into `running`, or into `waiting`. Between equal groups, the lesser goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Turn {
    Resume(usize),
    Start(usize),
}

impl<'m> Scheduler<'m> {
    pub(super) fn active(&self) -> impl Iterator<Item = &Answer<'m>> {
        self.running.iter().filter(|answer| !answer.is_paused)
    }

    pub(super) fn admit(&mut self, on_progress: &mut impl FnMut(Ticket, Progress<'_>)) {
        let mut has_memory = true;
        while let Some((turn, request)) = self.next_turn(has_memory) {
            let (group, has_place) = (request.group, self.has_place(request));
            let rival = self.giving_way(Some(group), |answer| !answer.is_paused).filter(|_| !has_place);
            match (turn, rival) {
                (_, None) if !has_place => break,
                (Turn::Start(index), _) if !self.fits(index) && self.free_memory(Some(group)) => {}
                // Alone, a request always fits.
                (Turn::Start(index), _) if !self.running.is_empty() && !self.fits(index) => has_memory = false,
                (_, Some(rival)) => self.running[rival].is_paused = true,
                (Turn::Resume(index), None) => self.running[index].is_paused = false,
                (Turn::Start(index), None) => self.start(index, on_progress),
            }
        }
    }

    /// Makes sure that the running answers can grow by a step.
    pub(super) fn keep_within_budget(&mut self) {
        while !self.can_step() && self.free_memory(None) {}
    }

    /// A request whose prompt another is prefilling waits for that prefix, and others may pass it.
    fn next_turn(&self, may_start: bool) -> Option<(Turn, &Request<'m>)> {
        let paused = self.running.iter().enumerate().filter(|(_, answer)| answer.is_paused);
        let paused = paused.map(|(index, answer)| (Turn::Resume(index), &answer.request));
        let mut last_group = None;
        let waiting = self.waiting.iter().map(Waiting::request).enumerate().filter(|(_, request)| {
            let is_first = may_start
                && last_group != Some(request.group)
                && !self.prefix_cache.is_being_prefilled(request, &self.running);
            last_group = if is_first { Some(request.group) } else { last_group };
            is_first
        });
        let under_way = |group| self.active().filter(|answer| answer.request.group == group).count();
        let turns = paused.chain(waiting.map(|(index, request)| (Turn::Start(index), request)));
        turns.min_by_key(|(turn, request)| (under_way(request.group), *turn))
    }

    fn has_place(&self, request: &Request<'_>) -> bool {
        let (beams, taken) =
            (request.rules.options.beams, self.active().map(|answer| answer.request.rules.options.beams));
        match self.active().count() {
            0 => true,
            // A search cannot give up one of its places.
            1 if beams == 1 && self.max_batch > 1 => true,
            _ => beams + taken.sum::<usize>() <= self.max_batch,
        }
    }

    /// Of the answers that `count`, the newest of the largest group, if that has at least two more than `group`.
    /// Without a group, any answer but the very last will do.
    fn giving_way(&self, group: Option<Ticket>, counts: impl Fn(&Answer<'_>) -> bool) -> Option<usize> {
        let counted = || self.running.iter().enumerate().filter(|(_, answer)| counts(answer));
        let size = |group| counted().filter(|(_, answer)| answer.request.group == group).count();
        let (index, answer) =
            counted().max_by_key(|(_, answer)| (size(answer.request.group), answer.request.ticket))?;
        group.map_or(self.running.len() > 1, |group| size(answer.request.group) >= size(group) + 2).then_some(index)
    }

    fn can_step(&self) -> bool {
        self.budget.as_ref().is_none_or(|budget| budget.allows_step(&*self.session, &self.running))
    }

    fn fits(&self, index: usize) -> bool {
        let (waiting, session, running) = (&self.waiting[index], &*self.session, &self.running);
        self.budget.as_ref().is_none_or(|budget| {
            let prefix = self.prefix_cache.find(session, waiting.request(), running);
            budget.admits(session, running, waiting.request(), waiting.generated(), prefix)
        })
    }

    /// Gives up what costs least to lose, for the sake of `group` or of all. Returns whether there was anything.
    fn free_memory(&mut self, group: Option<Ticket>) -> bool {
        let held = self.session.cached_tokens();
        self.session.release_ended();
        if self.session.cached_tokens() < held || self.prefix_cache.evict(&mut *self.session) {
            return true;
        }
        let Some(index) = self.giving_way(group, |_| true) else { return false };
        let answer = self.remove(index);
        self.session.release(answer.cursor.sequence);
        self.workload.preemptions += 1;
        let place = self.waiting.partition_point(|other| other.request().ticket < answer.request.ticket);
        self.waiting.insert(place, Waiting::Preempted(Box::new(answer)));
        true
    }

    fn start(&mut self, index: usize, on_progress: &mut impl FnMut(Ticket, Progress<'_>)) {
        let waiting = self.waiting.remove(index).expect("it was just seen");
        let (ticket, prefix) =
            (waiting.request().ticket, self.prefix_cache.find(&*self.session, waiting.request(), &self.running));
        let (cursor, inherited) = match self.prefix_cache.open(&mut *self.session, waiting.request(), prefix) {
            Ok(opened) => opened,
            Err(error) => return on_progress(ticket, Progress::Ended(Err(Diagnostic::from(error)))),
        };
        let mut answer = match waiting {
            Waiting::New(request) => {
                on_progress(ticket, Progress::Started { cached_tokens: prefix.map_or(0, |prefix| prefix.tokens) });
                Answer::new(*request, cursor)
            }
            Waiting::Preempted(mut answer) => {
                answer.restart(cursor);
                *answer
            }
        };
        (answer.unencoded, answer.inherited) = (prefix.map_or(answer.unencoded, |_| 0), inherited);
        self.running.push(answer);
    }
}
