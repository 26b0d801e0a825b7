//! When to try a connection, and when to give up. It does no I/O and reads no clock.
//!
//! TCP and RDMA both report [`Event`]s and do the [`Action`]s that they get. The first connection is
//! the first attempt. Its failure, like that of any later connection, starts an *outage*, which gets
//! the policy's tries.

#[cfg(test)]
mod tests;

use std::time::Duration;

use rankwise_platform::host::clock::Instant;

/// The waits that an outage may last beyond its tries, since one end may notice it later.
const SPARE_WAITS: u32 = 2;
/// The rest after an attempt that was [interrupted](Event::Interrupted).
const PAUSE: Duration = Duration::from_millis(5);

/// [`Options::retries`](crate::Options::retries) and [`retry_wait`](crate::Options::retry_wait).
#[derive(Clone, Copy, Debug)]
pub(crate) struct Policy {
    pub(crate) tries: u32,
    pub(crate) wait: Duration,
}

impl Policy {
    pub(crate) fn new(tries: u32, wait: Duration) -> Self {
        // Within these bounds the worker doesn't spin, and no deadline overflows.
        Self { tries, wait: wait.clamp(Duration::from_millis(10), Duration::from_secs(86_400)) }
    }

    pub(crate) fn is_on(self) -> bool {
        self.tries > 0
    }

    /// How often a sound connection is looked at.
    pub(crate) fn tick(self) -> Duration {
        self.wait / 4
    }
}

#[derive(Clone, Debug)]
#[cfg_attr(not(any(test, feature = "rdma")), expect(dead_code))]
pub(crate) enum Event {
    /// The attempt has a way to the peer's host, whose failure would show. So the peer itself may
    /// take as long as it likes.
    Reached,
    /// The attempt has given a connection that works.
    Established,
    /// The attempt or the connection has failed, for this reason.
    Failed(String),
    /// The same, but it uses up no try: the peer may have given this one up for the next.
    Interrupted(String),
    /// This end or the peer has given a sound connection up. Another follows, even with retry off.
    Replaced,
    /// The peer has started an attempt, so resting would only keep it waiting.
    PeerStarted,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    /// Start an attempt.
    Start,
    /// Ask again after the next event, and at this moment if there is one.
    Wait(Option<Instant>),
    /// Tell the user that an outage is over.
    Recovered { after: Duration, cause: String },
    /// Fail the link, with this text.
    GiveUp(String),
}

pub(crate) struct Reconnector {
    policy: Policy,
    state: State,
    outage: Option<Outage>,
    reconnections: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Resting { until: Instant },
    Trying,
    Reached,
    Up,
}

struct Outage {
    since: Instant,
    cause: String,
    failed_tries: u32,
    last_failure: Option<String>,
}

impl Reconnector {
    pub(crate) fn new(policy: Policy, now: Instant) -> Self {
        Self { policy, state: State::Resting { until: now }, outage: None, reconnections: 0 }
    }

    pub(crate) fn reconnections(&self) -> u64 {
        self.reconnections
    }

    /// Gives each outage this many tries, unless it has more.
    #[cfg(feature = "rdma")]
    pub(crate) fn allow(&mut self, tries: u32) {
        self.policy.tries = self.policy.tries.max(tries);
    }

    #[cfg(feature = "rdma")]
    pub(crate) fn has_tries(&self) -> bool {
        self.policy.is_on()
    }

    pub(crate) fn is_up(&self) -> bool {
        self.state == State::Up
    }

    pub(crate) fn handle(&mut self, event: Event, now: Instant) {
        let rest = |until| State::Resting { until };
        self.state = match (event, &mut self.outage) {
            (Event::Reached, _) => State::Reached,
            (Event::Established, _) => State::Up,
            (Event::PeerStarted, _) if matches!(self.state, State::Resting { .. }) => rest(now),
            (Event::PeerStarted, _) => self.state,
            (Event::Replaced, _) => rest(now),
            (Event::Failed(cause) | Event::Interrupted(cause), outage)
                if outage.is_none() || self.state == State::Up =>
            {
                *outage = Some(Outage::new(cause, now));
                rest(now)
            }
            // It may have been sound for any length of time.
            (Event::Interrupted(cause), outage) if self.state == State::Reached => {
                *outage = Some(Outage::new(cause, now));
                rest(now + PAUSE)
            }
            (Event::Failed(cause), Some(outage)) => {
                outage.failed_tries += 1;
                outage.last_failure = Some(cause);
                rest(outage.since + self.policy.wait * outage.failed_tries)
            }
            (Event::Failed(_) | Event::Interrupted(_), _) => rest(now + PAUSE),
        };
    }

    /// What to do next. Ask until it is to wait or to give up.
    pub(crate) fn poll(&mut self, now: Instant) -> Action {
        if self.state == State::Up
            && let Some(Outage { since, cause, .. }) = self.outage.take()
        {
            self.reconnections += 1;
            return Action::Recovered { after: now - since, cause };
        }
        let patience = self.policy.wait * self.policy.tries.saturating_add(SPARE_WAITS);
        let deadline = self.outage.as_ref().map(|outage| outage.since + patience);
        let is_late = self.state == State::Trying && deadline.is_some_and(|end| now >= end);
        if let Some(outage) = &self.outage
            && (is_late || outage.failed_tries >= self.policy.tries)
        {
            return Action::GiveUp(outage.verdict(self.policy.tries, now));
        }
        match self.state {
            State::Resting { until } if now < until => Action::Wait(Some(until)),
            State::Resting { .. } => {
                self.state = State::Trying;
                Action::Start
            }
            State::Trying => Action::Wait(deadline),
            State::Reached | State::Up => Action::Wait(None),
        }
    }
}

impl Outage {
    fn new(cause: String, since: Instant) -> Self {
        Self { since, cause, failed_tries: 0, last_failure: None }
    }

    fn verdict(&self, tries: u32, now: Instant) -> String {
        let Self { since, cause, last_failure, .. } = self;
        if tries == 0 {
            return cause.clone();
        }
        let noun = if tries == 1 { "try" } else { "tries" };
        let last = last_failure.as_ref().map_or(String::new(), |it| format!("; the last: {it}"));
        format!("{cause}, and {tries} {noun} in {:.1?} did not reconnect it{last}", now - *since)
    }
}
