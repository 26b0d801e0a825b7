//! Finds the rank at fault, tells all others, and brings the survivors together.
//!
//! Each rank has a *monitor*: a thread with connections of its own, so that it answers while the
//! rank computes. It trades heartbeats with a few neighbours, over which gossip reaches all ranks,
//! and compares each group's calls with those of another member.
//!
//! Only [`monitor`], [`connections`] and [`status`] do I/O. The rest is a [`state::MonitorState`],
//! which is told the messages and the time. Subgroups come and go in the [`registry`], which has a
//! lock of its own. The program holds the monitor by a [`Member`], and each group by a [`Watch`].

mod agreement;
mod connections;
mod context;
mod detector;
mod drain;
mod entry;
mod fault;
mod formation;
mod group;
mod investigation;
mod limits;
mod member;
mod membership;
mod message;
mod monitor;
mod outbox;
mod registry;
mod relay;
mod stall_check;
mod state;
mod status;
mod subject;
#[cfg(test)]
mod tests;
mod watch;

pub use self::fault::{Fault, Loss};
pub use self::investigation::Clue;
pub use self::limits::Limits;
pub use self::member::Member;
pub use self::status::{GroupStatus, RankStatus};
pub use self::subject::{CallWords, Subject};
pub use self::watch::{ExpectedSubgroup, Watch};
