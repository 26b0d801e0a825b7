//! The last notes between ranks that have mapped one another's memory.

use std::time::Duration;

use rankwise_transport::{Envelope, Lane, Result, Span};

/// Its sender has made its last call, and closed its mapping of the receiver's memory. No call has
/// the number zero.
pub(super) const UNMAPPED: Envelope = Envelope([0, 1, 0]);

/// Enough for ranks that end together. Dropping a communicator must not wait for one that doesn't.
const TIME_LIMIT: Duration = Duration::from_millis(250);

/// Tells the `exporters` that this rank has closed its mappings, and returns whether all `importers`
/// have said the same. All calls on `lane` have succeeded.
pub(crate) fn teardown(mut lane: Lane, exporters: &[usize], importers: &[usize]) -> bool {
    let mut untold = exporters.to_vec();
    let mut unheard = importers.to_vec();
    let mut all_unmapped = true;
    lane.set_timeout(TIME_LIMIT);
    let ended = lane.wait_for(|lane| {
        untold.retain(|&peer| matches!(tell(lane, peer), Ok(false)));
        unheard.retain(|&peer| {
            let note = hear(lane, peer);
            let is_silent = matches!(note, Ok(None));
            all_unmapped &= is_silent || matches!(note, Ok(Some(UNMAPPED)));
            is_silent
        });
        Ok((untold.is_empty() && unheard.is_empty()).then_some(()))
    });
    ended.is_ok() && all_unmapped
}

fn tell(lane: &mut Lane, peer: usize) -> Result<bool> {
    let Some(port) = lane.open(peer)? else { return Ok(false) };
    // SAFETY: there are no bytes to read.
    unsafe { lane.send_copy(port, UNMAPPED, Span::EMPTY) }
}

fn hear(lane: &mut Lane, peer: usize) -> Result<Option<Envelope>> {
    let Some(port) = lane.open(peer)? else { return Ok(None) };
    Ok(lane.peek(port)?.map(|note| note.envelope))
}
