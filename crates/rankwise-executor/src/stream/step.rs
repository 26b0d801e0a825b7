//! What a stream and its proxy agree on.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use rankwise_schedule::Form;
use rankwise_transport::Span;

use crate::signature::Signature;

/// The messages that may be under way to a peer, as the checker assumes.
pub(crate) const SLOTS: usize = 2;

/// The numbers of the last step that may run, and of the last that has. Steps are numbered from 1.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Counters {
    pub(super) go: AtomicU64,
    /// The two have different writers, so they get different cache lines.
    _gap: [u64; 15],
    pub(super) done: AtomicU64,
}

pub(crate) type SharedCounters = Arc<dyn AsRef<Counters> + Send + Sync>;

/// The messages of one pass.
#[derive(Clone)]
pub(super) struct Step {
    pub(super) receives: Vec<ProxyOp>,
    pub(super) sends: Vec<ProxyOp>,
    /// It may run only when all earlier steps have, and what they read is known to be good.
    pub(super) is_gate: bool,
}

impl Step {
    /// The step that ends a call.
    pub(super) fn last(is_gate: bool) -> Self {
        Self { receives: Vec::new(), sends: Vec::new(), is_gate }
    }

    pub(super) fn has_messages(&self) -> bool {
        !(self.receives.is_empty() && self.sends.is_empty())
    }
}

/// A message that the proxy sends or receives, and its place in a slot.
#[derive(Clone, Copy)]
pub(super) struct ProxyOp {
    pub(super) peer: usize,
    pub(super) signature: Signature,
    pub(super) form: Form,
    pub(super) bytes: Span,
    pub(super) staged: bool,
}
