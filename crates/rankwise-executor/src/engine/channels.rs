//! A call's channels as its tiles see them: each tile's messages in order, whatever lies between.
//!
//! A template is proved for tiles that go one by one. Tiles that run ahead may fill a channel that
//! the oldest one needs, or put their messages before its own. So a rank that is stuck *sets aside*
//! each message whose sender had yet to finish the rank's oldest tile. The oldest tile of all then
//! finds the room and the messages that the proof counts on. No more is set aside than its senders
//! have under way.

use rankwise_transport::{Channel, Lane, Message, Port};

use super::label::Label;
use super::plan::CachedPlan;
use crate::binding::Binding;
use crate::scratch::{Scratch, ScratchPool};
use crate::{Result, Signature};

#[derive(Default)]
pub(super) struct Channels {
    /// One for each of the plan's peers, or none if tiles go one by one.
    peers: Vec<Peer>,
    /// Whether a send has lacked room in this round of tries.
    pub(super) lacks_room: bool,
    pub(super) pool: ScratchPool,
}

#[derive(Default)]
struct Peer {
    /// How many of the call's messages have yet to be taken from its channel.
    owed: usize,
    /// In the order of their arrival.
    set_aside: Vec<SetAside>,
    /// Whether the message at the front is on its way into a tile's memory.
    is_claimed: bool,
    /// What this round of tries has found, since to ask again may take a system call.
    is_empty: bool,
    is_full: bool,
}

struct SetAside {
    label: Label,
    message: Message,
    bytes: Scratch,
}

// SAFETY: the message's pointer leads into the bytes.
unsafe impl Send for SetAside {}

impl Channels {
    #[inline]
    pub(super) fn start(&mut self, cached: &CachedPlan) {
        if !cached.overlaps_tiles() {
            return self.peers.clear();
        }
        self.peers.resize_with(cached.plan.peers().len(), Peer::default);
        for peer in &mut self.peers {
            peer.owed = 0;
            peer.is_claimed = false;
            peer.set_aside.clear();
        }
        let Binding { extents, tile, .. } = &cached.binding;
        for action in cached.plan.actions() {
            let longest = action.segments().iter().map(|it| extents[it.chunk].len).max();
            for &peer in action.receives() {
                self.peers[peer].owed += longest.unwrap_or(0).div_ceil(*tile).max(1);
            }
        }
    }

    #[inline]
    pub(super) fn overlaps_tiles(&self) -> bool {
        !self.peers.is_empty()
    }

    #[inline]
    pub(super) fn begin_round(&mut self) {
        self.lacks_room = false;
        for peer in &mut self.peers {
            peer.is_empty = false;
            peer.is_full = false;
        }
    }

    /// The next message from `peer` for `tile` of call `number`, or else the one at the front.
    #[inline]
    pub(super) fn peek(
        &mut self,
        channel: &mut Channel,
        peer: usize,
        number: u64,
        tile: usize,
    ) -> Result<Option<(Label, Message)>> {
        let Some(peer) = self.peers.get_mut(peer) else { return front(channel, number) };
        if let Some(found) = peer.set_aside.iter().find(|it| it.label.is_of(tile)) {
            return Ok(Some((found.label, found.message)));
        }
        peer.front(channel, number)
    }

    /// The message at the front must stay there until it is released.
    #[inline]
    pub(super) fn claim(&mut self, peer: usize) {
        if let Some(peer) = self.peers.get_mut(peer) {
            peer.is_claimed = true;
        }
    }

    /// Ends the use of what [`peek`](Self::peek) gave for `tile`.
    #[inline]
    pub(super) fn release(
        &mut self,
        channel: &mut Channel,
        peer: usize,
        tile: usize,
    ) -> Result<()> {
        if let Some(peer) = self.peers.get_mut(peer) {
            if let Some(place) = peer.set_aside.iter().position(|it| it.label.is_of(tile)) {
                self.pool.give(&mut peer.set_aside.remove(place).bytes);
                return Ok(());
            }
            peer.is_claimed = false;
            peer.owed = peer.owed.saturating_sub(1);
        }
        Ok(channel.release()?)
    }

    /// Whether an older tile waits for room there, and is to get it first.
    #[inline]
    pub(super) fn is_full(&self, peer: usize) -> bool {
        self.peers.get(peer).is_some_and(|peer| peer.is_full)
    }

    #[inline]
    pub(super) fn note_full(&mut self, peer: usize) {
        self.lacks_room = true;
        if let Some(peer) = self.peers.get_mut(peer) {
            peer.is_full = true;
        }
    }

    /// Sets aside a message of each peer that may be in the way of `oldest`. Returns whether it did.
    pub(super) fn set_aside(
        &mut self,
        lane: &mut Lane,
        ports: &[Port],
        number: u64,
        oldest: usize,
    ) -> Result<bool> {
        let mut moved = false;
        for (peer, &port) in self.peers.iter_mut().zip(ports) {
            if peer.owed == 0 || peer.is_claimed {
                continue;
            }
            let channel = lane.channel(port);
            // The tile that needs the message will meet the error.
            let Ok(Some((label, mut message))) = peer.front(channel, number) else { continue };
            let is_ours = Signature::unseal(message.envelope).0.number() == number;
            if !is_ours || !label.precedes_end_of(oldest) {
                continue;
            }
            let Some(payload) = channel.fetch()? else { continue };
            let mut bytes = self.pool.take(message.len.max(1))?;
            // SAFETY: the payload has that length until its release, and the bytes are new.
            unsafe { bytes.as_mut_ptr().copy_from_nonoverlapping(payload, message.len) };
            channel.release()?;
            peer.owed -= 1;
            message.payload = Some(bytes.as_mut_ptr());
            peer.set_aside.push(SetAside { label, message, bytes });
            moved = true;
        }
        Ok(moved)
    }
}

impl Peer {
    fn front(&mut self, channel: &mut Channel, number: u64) -> Result<Option<(Label, Message)>> {
        if self.is_empty {
            return Ok(None);
        }
        let front = front(channel, number)?;
        self.is_empty = front.is_none();
        Ok(front)
    }
}

#[inline]
fn front(channel: &mut Channel, number: u64) -> Result<Option<(Label, Message)>> {
    let Some(mut message) = channel.peek()? else { return Ok(None) };
    let (label, envelope) = Label::detach(message.envelope, number);
    message.envelope = envelope;
    Ok(Some((label, message)))
}
