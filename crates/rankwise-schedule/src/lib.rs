//! An algorithm is data: a [`Template`] writes one rank's [`Steps`], and those are lowered to the
//! [`Plan`] that the engine runs. [`verify`] proves plans right, and a [`Model`] of a cluster prices them.
//!
//! A template sees the call's data as numbered *chunks*. Each rank has a working copy of each,
//! [`Local`](Place::Local), which starts as its input and ends as its output. There is one kind of
//! step: k sources, reduced in order, written to m destinations.
//!
//! ```
//! use rankwise_schedule::Place::{Local, Peer};
//! use rankwise_schedule::{Collective, Outline, Plan, Steps, Task, Template};
//!
//! /// Two ranks swap their vectors, and both add them up.
//! struct Swap;
//!
//! impl Template for Swap {
//!     fn name(&self) -> &str {
//!         "swap"
//!     }
//!
//!     fn outline(&self, task: &Task) -> Option<Outline> {
//!         (task.collective() == Collective::AllReduce && task.size() == 2).then(Outline::whole)
//!     }
//!
//!     fn steps(&self, s: &mut Steps) {
//!         s.send([0], s.after(1));
//!         s.reduce([0], [s.share_of(0), s.share_of(1)], [Local]);
//!     }
//! }
//!
//! let steps = Steps::of(&Swap, Task::flat(Collective::AllReduce, 2), 0)?;
//! assert_eq!(steps.list()[0].destinations(), [Peer(1)]);
//! assert_eq!(Plan::lower(&steps, false)?.actions().len(), 2);
//! rankwise_schedule::verify(&Swap, 1..=8)?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![forbid(unsafe_code)]

mod bounds;
mod check;
mod collective;
mod estimate;
mod flaw;
mod lower;
mod model;
mod outline;
mod plan;
mod simulate;
mod step;
mod steps;
mod task;

pub use check::{Counterexample, verify};
pub use collective::{Collective, UnknownCollective};
pub use flaw::{Flaw, FlawKind};
pub use model::{Model, Volume};
pub use outline::{Order, Outline};
pub use plan::{Action, Form, Operand, Plan, Segment, Strand};
pub use rankwise_topology as topology;
pub use simulate::Simulation;
pub use step::{Place, Step};
pub use steps::{Steps, Template};
pub use task::Task;
