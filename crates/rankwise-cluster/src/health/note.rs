//! What monitors say to one another.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{CallWords, Fault, Loss};

/// The same on all members of a group, and on no other group of the job.
pub(crate) type GroupId = u64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Note {
    Ping,
    Pong,
    /// The sender is about to close its connections, and that is no fault.
    Goodbye,
    News(News),
    About(GroupId, Word),
}

/// What every rank of the job is to learn. None of it is ever taken back.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum News {
    Lost(usize, Loss),
    Broken(GroupId, Fault),
    Shrunk(GroupId, Survivors),
}

/// From one member of a group to another. Each may be lost or repeated.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Word {
    /// Calls to compare with, each with the rank that made it.
    Calls(Vec<(usize, CallWords)>),
    /// This rank has dropped the group, after completing that call.
    Left(usize, Option<u64>),
    Ask,
    /// The answer to `Ask`: the sender's last calls, and any error that it is looking into.
    Position(Vec<CallWords>, Doubt),
    /// Asks for a census of who has entered a call.
    Stuck(Complaint),
    /// What a census has found, if the complaint was not fatal.
    Warning(Fault),
    Ready(Readiness),
    Propose(Proposal),
    Accept(Ballot),
    /// Only these ranks can be brought together, of so many that may live.
    Denied(Vec<usize>, usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Doubt {
    Nothing,
    /// The link to this rank has failed.
    Peer(usize),
    Other,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Complaint {
    pub(super) call: CallWords,
    pub(super) after: Duration,
    /// If the wait has ended in an error: the fault to give when no rank is absent.
    pub(super) otherwise: Option<Fault>,
}

/// The leader's place in the group, and the number of its proposal.
pub(super) type Ballot = (usize, u64);

/// The sender has called `shrink`, and heeds no leader before this one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Readiness {
    pub(super) completed: u64,
    pub(super) accepted: Option<Proposal>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Proposal {
    pub(super) ballot: Ballot,
    pub(super) survivors: Survivors,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Survivors {
    /// In the group's order.
    pub(super) ranks: Vec<usize>,
    /// The last call that all of them completed.
    pub(super) completed: u64,
}
