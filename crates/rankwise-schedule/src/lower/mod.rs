//! From steps to a plan, in two passes, as a compiler would go.
//!
//! [`values`] follows each chunk through the steps and gives every write a name of its own, which
//! makes local copies vanish. [`assign`] then finds each value a home: the caller's output if it is
//! a final one, and else a cell of scratch.

mod assign;
mod values;

use crate::{Flaw, Plan, Steps};

impl Plan {
    /// Lowers one rank's steps, for a call whose output is its input's memory or one whose isn't.
    /// Either plan works with peers that chose the other.
    pub fn lower(steps: &Steps, in_place: bool) -> Result<Self, Flaw> {
        assign::plan(steps, values::trace(steps, in_place)?)
    }
}
