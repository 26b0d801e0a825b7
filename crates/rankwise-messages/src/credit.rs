//! What bounds the memory of unexpected messages.

/// What keeping a message costs besides its bytes. It is all that a rendezvous costs.
const OVERHEAD: usize = 256;
/// The longest eager message.
const EAGER: usize = 64 << 10;

/// The messages between a rank and one peer that no receive has matched. The sums only grow, so any
/// packet may carry the latest and none needs an answer.
#[derive(Clone, Copy, Default)]
pub(crate) struct Credit {
    /// The longest message that goes without a rendezvous. It is the same on all ranks.
    pub(crate) eager: usize,
    /// The most that one sender's may cost. So is this.
    pub(crate) budget: u64,

    /// The cost of all our messages, and of those that the peer no longer keeps.
    spent: u64,
    regained: u64,
    /// The same for the peer's, and how much of the latter it has been told.
    charged: u64,
    freed: u64,
    reported: u64,
}

impl Credit {
    pub(crate) fn new(ranks: usize, slot_size: usize) -> Self {
        let budget = ((1 << 30) / ranks as u64).clamp(32 << 20, 256 << 20);
        Self { eager: EAGER.min(slot_size), budget, ..Self::default() }
    }

    /// Whether the budget has room for a message of which the peer may have to keep `len` bytes.
    #[inline]
    pub(crate) fn affords(&self, len: usize) -> bool {
        self.spent + cost(len) - self.regained <= self.budget
    }

    #[inline]
    pub(crate) fn spend(&mut self, len: usize) {
        self.spent += cost(len);
    }

    /// The peer says that it has freed this much in all.
    #[inline]
    pub(crate) fn regain(&mut self, freed: u64) {
        self.regained = freed.max(self.regained).min(self.spent);
    }

    /// Counts a message of the peer's, and returns whether it had the credit.
    #[inline]
    pub(crate) fn charge(&mut self, len: usize) -> bool {
        self.charged += cost(len);
        self.charged - self.freed <= self.budget
    }

    /// A receive has matched such a message. A rank's own needs no word to be sent.
    #[inline]
    pub(crate) fn free(&mut self, len: usize, is_own: bool) {
        *(if is_own { &mut self.regained } else { &mut self.freed }) += cost(len);
    }

    /// What the next packet tells the peer.
    #[inline]
    pub(crate) fn freed(&self) -> u64 {
        self.freed
    }

    /// Such a packet has gone.
    #[inline]
    pub(crate) fn mark_reported(&mut self) {
        self.reported = self.freed;
    }

    /// Whether it is worth a packet of its own: much is unreported, or the peer may be waiting.
    #[inline]
    pub(crate) fn is_due(&self) -> bool {
        let unreported = self.freed - self.reported;
        unreported >= self.budget / 2
            || unreported > 0 && self.charged - self.reported + cost(self.eager) > self.budget
    }
}

#[inline]
fn cost(len: usize) -> u64 {
    (len + OVERHEAD) as u64
}
