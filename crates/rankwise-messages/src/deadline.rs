//! The time limit of one call that waits, and its warning.

use std::time::Duration;

use rankwise_platform::host::clock::Instant;
use rankwise_transport as transport;
use rankwise_transport::progress::Handle;

use crate::state::State;
use crate::transfer::Record;

/// How long a call's own transfers may stand still, whatever others do.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub(crate) timeout: Duration,
    pub(crate) warning: Duration,
}

/// The clock of one wait. It runs from the first look, so a quick call never reads the time.
#[derive(Debug, Default)]
pub struct Deadline {
    /// The count of the call's steps, and since when it has been that.
    still: Option<(u64, Instant)>,
    next_look: Option<Instant>,
    has_warned: bool,
}

impl Deadline {
    /// Warns, or fails all transfers, when it is time. It says how soon to call it again.
    ///
    /// `steps` grows as the call advances. A warning is about `first_open`.
    pub(crate) fn check<'a>(
        &mut self,
        engine: &Handle<State>,
        Limits { timeout, warning }: Limits,
        steps: impl Fn() -> u64,
        first_open: impl FnOnce() -> Option<&'a Record>,
    ) -> Duration {
        let now = Instant::now();
        // Counting takes long for a large batch.
        if let Some(next) = self.next_look.filter(|&next| now < next) {
            return next - now;
        }
        let count = steps();
        let since = self.still.filter(|still| still.0 == count).map_or(now, |still| still.1);
        self.still = Some((count, since));
        if now - since >= timeout
            && let Some(mut state) = engine.lock().filter(|_| steps() == count)
        {
            let peers = state.awaited();
            state.fail(transport::Error::Timeout { peers, after: timeout }.into());
        } else if now - since >= warning && !std::mem::replace(&mut self.has_warned, true) {
            let text = engine.lock().zip(first_open()).map(|it| describe(&it.0, it.1, warning));
            if let Some(text) = text {
                tracing::warn!("{text}");
            }
        }
        let pause =
            (timeout.min(warning) / 32).clamp(Duration::from_millis(1), Duration::from_secs(1));
        self.next_look = Some(now + pause);
        pause
    }
}

fn describe(state: &State, record: &Record, waited: Duration) -> String {
    let start = format!("rank {} has waited {waited:?}", state.name_of(state.rank));
    if record.is_send && record.address.source.is_none() {
        return format!("{start} to close, for ranks {:?} to take its messages", state.awaited());
    }
    let tag = match record.address.tag.map(u32::try_from) {
        Some(Ok(tag)) => format!("with tag {tag}"),
        Some(Err(_)) => "of the library's own".into(),
        None => "with any tag".into(),
    };
    let Some(peer) = record.address.source else {
        return format!("{start} for a message {tag} from any rank");
    };
    let name = state.name_of(peer);
    match state.known(peer).filter(|peer| peer.is_over_budget()) {
        _ if !record.is_send => format!("{start} for a message {tag} from rank {name}"),
        Some(peer) => format!(
            "{start} to send a message {tag} to rank {name}, which has yet to receive earlier ones: \
             they have used up the budget of {} MiB for unexpected messages",
            peer.credit.budget >> 20
        ),
        None => format!("{start} for rank {name} to receive a message {tag}"),
    }
}
