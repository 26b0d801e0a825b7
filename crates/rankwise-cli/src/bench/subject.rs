//! What `rankwise bench` can time.

use std::str::FromStr;

use anyhow::{Error, Result, anyhow};
use rankwise::Collective;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Subject {
    Collective(Collective),
    /// Each rank sends to the next and receives from the one before, as in nccl-tests.
    SendRecv,
}

pub(super) const BARRIER: Subject = Subject::Collective(Collective::Barrier);

impl Subject {
    pub(super) fn collective(self) -> Option<Collective> {
        match self {
            Self::Collective(collective) => Some(collective),
            Self::SendRecv => None,
        }
    }

    pub(super) fn name(self) -> &'static str {
        self.collective().map_or("send_recv", Collective::name)
    }
}

impl FromStr for Subject {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.trim().replace(['_', '-'], "").eq_ignore_ascii_case("sendrecv") {
            return Ok(Self::SendRecv);
        }
        text.parse().map(Self::Collective).map_err(|unknown| anyhow!("{unknown}, or send_recv"))
    }
}
