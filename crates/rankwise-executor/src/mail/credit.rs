//! What bounds the memory of unexpected messages.

/// What keeping a message costs besides its bytes.
const OVERHEAD: usize = 128;

/// The eager messages between a rank and one peer. The sums only grow, so any note may carry the
/// latest and none needs an answer.
#[derive(Clone, Copy, Default)]
pub(super) struct Credit {
    /// The longest message that goes without an offer. It is the same on all ranks.
    eager: usize,
    /// The most that one peer's unexpected messages may cost. So is this.
    limit: u64,

    /// The cost of all our eager messages, and of those that the peer no longer keeps.
    spent: u64,
    regained: u64,
    /// The same for the peer's, and how much of the latter it has been told.
    charged: u64,
    freed: u64,
    reported: u64,
}

impl Credit {
    pub(super) fn new(ranks: usize, slot_size: usize) -> Self {
        let limit = ((8 << 20) / ranks).clamp(16 << 10, 512 << 10);
        let eager = (limit / 4).min(64 << 10).min(slot_size);
        Self { eager, limit: limit as u64, ..Self::default() }
    }

    /// Whether a message of `len` bytes may go eagerly.
    #[inline]
    pub(super) fn affords(&self, len: usize) -> bool {
        len <= self.eager && self.spent + cost(len) - self.regained <= self.limit
    }

    /// Whether a message would be eager but for credit, which may be waiting in the channel.
    #[inline]
    pub(super) fn lacks(&self, len: usize) -> bool {
        len <= self.eager && !self.affords(len)
    }

    /// Returns whether a message may go eagerly, and if so counts it.
    #[inline]
    pub(super) fn spend(&mut self, len: usize) -> bool {
        let affordable = self.affords(len);
        self.spent += if affordable { cost(len) } else { 0 };
        affordable
    }

    /// The peer says that it has freed this much in all.
    #[inline]
    pub(super) fn regain(&mut self, freed: u64) {
        self.regained = freed.max(self.regained).min(self.spent);
    }

    /// Counts a message of the peer's, and returns whether it had the credit.
    #[inline]
    pub(super) fn charge(&mut self, len: usize) -> bool {
        self.charged += cost(len);
        self.charged - self.freed <= self.limit
    }

    /// An eager message has been received. A rank's own needs no word to be sent.
    #[inline]
    pub(super) fn free(&mut self, len: usize, is_own: bool) {
        *(if is_own { &mut self.regained } else { &mut self.freed }) += cost(len);
    }

    /// What the next note tells the peer.
    #[inline]
    pub(super) fn freed(&self) -> u64 {
        self.freed
    }

    /// Such a note has gone.
    #[inline]
    pub(super) fn mark_reported(&mut self) {
        self.reported = self.freed;
    }

    /// Whether enough is unreported to be worth a note of its own.
    #[inline]
    pub(super) fn is_due(&self) -> bool {
        self.freed - self.reported >= self.limit / 2
    }
}

#[inline]
fn cost(len: usize) -> u64 {
    (len + OVERHEAD) as u64
}
