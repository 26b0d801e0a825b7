//! The collective algorithms, one file a family.
//!
//! Their costs are given for p ranks and n bytes, where a message costs α and a byte β, with
//! f = (p − 1)/p and L = ⌈log₂ p⌉. A *phase* is a reduce-scatter or an all-gather, and an
//! all-reduce is one of each.
//!
//! ```
//! use rankwise_templates::Ring;
//! use rankwise_templates::schedule::{Collective, Steps, Task};
//!
//! let steps = Steps::of(&Ring, Task::flat(Collective::ReduceScatter, 3), 0)?;
//! let lines: Vec<String> = steps.list().iter().map(ToString::to_string).collect();
//! assert_eq!(
//!     lines,
//!     [
//!         "chunk 2: local -> rank 1",
//!         "chunk 1: rank 2 + local -> local",
//!         "chunk 1: local -> rank 1",
//!         "chunk 0: rank 2 + local -> local",
//!     ]
//! );
//! # Ok::<(), rankwise_templates::schedule::Flaw>(())
//! ```
#![forbid(unsafe_code)]

mod bruck;
mod composed;
mod dissemination;
mod doubling;
mod mesh;
mod nhr;
mod pairwise;
mod phases;
mod ring;
mod star;
mod tree;

use std::sync::Arc;

pub use bruck::Bruck;
pub use composed::Composed;
pub use dissemination::Dissemination;
pub use doubling::{HalvingDoubling, RecursiveDoubling};
pub use mesh::{Mesh, MeshOneShot};
pub use nhr::Nhr;
pub use pairwise::Pairwise;
pub use rankwise_schedule as schedule;
use rankwise_schedule::Template;
pub use ring::{DoubleRing, Ring};
pub use star::Star;
pub use tree::Tree;

/// All of this crate's templates. Of two that are priced alike, the selector takes the earlier.
pub fn built_in() -> Vec<Arc<dyn Template>> {
    vec![
        Arc::new(MeshOneShot),
        Arc::new(Mesh),
        Arc::new(Star),
        Arc::new(Tree),
        Arc::new(Dissemination),
        Arc::new(RecursiveDoubling),
        Arc::new(HalvingDoubling),
        Arc::new(Nhr),
        Arc::new(Bruck),
        Arc::new(Pairwise),
        Arc::new(Ring),
        Arc::new(DoubleRing),
        Arc::new(Composed::hierarchical()),
        Arc::new(Composed::pipeline()),
        Arc::new(Composed::mesh_2d()),
        Arc::new(Composed::ahc()),
        Arc::new(Composed::staged()),
    ]
}

/// 1, 2, 4, … below `limit`.
fn powers_below(limit: usize) -> impl DoubleEndedIterator<Item = usize> {
    (0..limit.next_power_of_two().ilog2()).map(|exponent| 1 << exponent)
}
