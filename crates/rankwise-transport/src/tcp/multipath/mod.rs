//! A pipe over any number of connections, side by side and one after another.
//!
//! The stream is cut into *records*, each of which says where it belongs. The sender keeps a record
//! until a receipt covers it, and the receiver drops what it has had. So any record may go on any
//! connection, at any time and more than once. That one rule stripes a link over several paths, moves
//! its traffic off one that stalls, and resumes it after a reset.
//!
//! An end that gives a connection up resets it, and so an orderly close means that the peer has gone.

mod connection;
mod dialling;
mod gauge;
mod reassembly;
mod receiving;
mod record;
mod retained;
mod sending;
mod supervision;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use rankwise_platform::host::clock::Instant;
use rankwise_platform::{Socket, Span};

use self::connection::Connection;
use self::dialling::Dialling;
use self::reassembly::Reassembly;
use self::record::{Header, LONGEST};
use self::retained::{Carrier, Retained};
use super::delivery::Delivery;
use crate::connector::{Connector, Paths};
use crate::error::Error;
use crate::pipe::{LaneSet, Pipe};
use crate::pool::Pool;
use crate::progress::{Registration, Signal};
use crate::reconnect::{Action, Policy, Reconnector};

pub(crate) struct MultipathPipe {
    setup: Setup,
    connections: Vec<Connection>,
    /// How many it has had.
    numbers: u64,
    pool: Pool,
    retained: Retained,
    reassembly: Reassembly,
    receipts: Receipts,
    /// Gives it a connection when it has none.
    reconnector: Reconnector,
    is_calling: bool,
    /// The latest call's failure, if that was this rank's own lack of something.
    shortage: Option<Error>,
    dialling: Dialling,
    /// How often it has lost a connection and gone on over another.
    failovers: u64,
    measured: Instant,
    is_watching: bool,
    next_tick: Instant,
    delivery: Delivery,
    /// Whether the peer has ever sent a record. Until then it may not have opened its end.
    has_met: bool,
    /// Whether the peer has closed a connection since the latest was opened.
    has_heard_farewell: bool,
    failure: Option<Error>,
}

/// What a [`MultipathPipe`] is made with.
pub(crate) struct Setup {
    pub(crate) peer: usize,
    pub(crate) connector: Arc<dyn Connector>,
    pub(crate) paths: Paths,
    pub(crate) policy: Policy,
    pub(crate) probe_interval: Duration,
    /// The link's.
    pub(crate) signal: Arc<Signal>,
    pub(crate) registration: Arc<Registration>,
}

#[derive(Default)]
struct Receipts {
    /// What has come since the peer was last told.
    untold: usize,
    /// The place in the peer's stream for which it waits to get one.
    owed: Option<u64>,
    /// The same for ours, and whether the peer has yet to be asked.
    wanted: u64,
    must_ask: bool,
    /// What receipts covered at the last tick, and for how many before it that wasn't all.
    covered: u64,
    stuck_ticks: u32,
}

impl MultipathPipe {
    /// `first` is the connector's first answer.
    pub(crate) fn new(setup: Setup, first: io::Result<Socket>) -> io::Result<Self> {
        let now = Instant::now();
        let mut reconnector = Reconnector::new(setup.policy, now);
        assert_eq!(reconnector.poll(now), Action::Start);
        let Paths { pairs, dials_first, .. } = &setup.paths;
        let mut pipe = Self {
            connections: Vec::new(),
            numbers: 0,
            pool: Pool::new(LONGEST, 0)?,
            retained: Retained::default(),
            reassembly: Reassembly::default(),
            receipts: Receipts::default(),
            reconnector,
            is_calling: false,
            shortage: None,
            dialling: Dialling::new(pairs.clone(), setup.policy.wait, *dials_first),
            failovers: 0,
            measured: now,
            is_watching: false,
            next_tick: now + setup.policy.tick(),
            delivery: Delivery::default(),
            has_met: false,
            has_heard_farewell: false,
            failure: None,
            setup,
        };
        pipe.take_answer(first);
        Ok(pipe)
    }

    fn check_failure(&self) -> io::Result<()> {
        self.failure.clone().map_or(Ok(()), |failure| Err(io::Error::other(failure)))
    }

    fn receipt(&self) -> Header {
        let Receipts { wanted: offset, must_ask: asks, .. } = self.receipts;
        Header { offset, len: 0, received: self.reassembly.received(), asks }
    }

    /// Tells whether a record has reached the peer's host, as of now.
    fn arrival_test(&self) -> impl Fn(Carrier) -> bool + use<> {
        let acknowledged: smallvec::SmallVec<[_; 8]> =
            self.connections.iter().map(|it| (it.number, it.acknowledged())).collect();
        move |carrier| {
            acknowledged.iter().any(|it| it.0 == carrier.connection && carrier.end <= it.1)
        }
    }
}

impl Pipe for MultipathPipe {
    unsafe fn write(&mut self, spans: &[Span]) -> io::Result<Option<usize>> {
        self.push();
        // SAFETY: the contracts are the same.
        let written = unsafe { self.send_new(spans)? };
        // What is written goes on to count as sent, so a failure in its wake must show at once.
        self.check_failure().map(|()| written)
    }

    unsafe fn read(&mut self, spans: &[Span]) -> io::Result<Option<usize>> {
        if !self.reassembly.is_readable() {
            self.receive();
        }
        // SAFETY: the contracts are the same.
        let Some(bytes) = (unsafe { self.reassembly.read(spans, &mut self.pool) }) else {
            return self.check_failure().map(|()| None);
        };
        // The reader may stop here, and no descriptor tells of the rest.
        if self.reassembly.is_readable() || self.connections.iter().any(Connection::has_read_ahead)
        {
            self.setup.signal.defer();
        }
        Ok(Some(bytes))
    }

    fn is_backlogged(&self) -> bool {
        let has_waiting = self.retained.has_stranded() || self.is_receipt_due();
        self.connections.iter().any(|it| has_waiting || !it.is_ready())
    }

    fn push(&mut self) {
        self.send_backlog();
    }

    fn arm(&mut self, lanes: LaneSet, _: bool) -> io::Result<()> {
        // A write is refused only by a connection that isn't ready.
        self.connections.iter_mut().try_for_each(|it| it.socket.arm(lanes, !it.is_ready()))
    }

    fn service(&mut self) -> io::Result<Option<Duration>> {
        for connection in &mut self.connections {
            connection.socket.service()?;
        }
        Ok(self.supervise())
    }

    fn round_trip(&self) -> Option<Duration> {
        let working = self.connections.iter().filter(|it| !it.is_silent);
        working.filter_map(|it| it.socket.round_trip()).max()
    }

    fn reconnections(&self) -> u64 {
        self.reconnector.reconnections() + self.failovers
    }

    fn close(&mut self) {
        self.fail(Error::Lost { peer: self.setup.peer, was_reset: false });
    }

    fn has_delivered(&mut self, written: u64, owed: u64) -> bool {
        if written < owed || self.retained.receipted() >= owed {
            return written >= owed;
        }
        // What only the peer's host has may go with its connection, while the link goes on. But no
        // receipt comes from a peer that has gone.
        let outlives_connections = self.setup.policy.is_on() || self.numbers > 1;
        if !outlives_connections || matches!(self.failure, Some(Error::Lost { .. })) {
            return self.retained.first_missing(owed, self.arrival_test()).is_none();
        }
        if self.receipts.wanted < owed {
            self.receipts.wanted = self.retained.end();
            self.receipts.must_ask = true;
        }
        false
    }

    fn check_delivery(&mut self, _: u64, owed: u64, limit: Duration) -> io::Result<()> {
        let Some(missing) = self.retained.first_missing(owed, self.arrival_test()) else {
            return Ok(());
        };
        let number = missing.carrier().map(|carrier| carrier.connection);
        let Some(carrier) = self.connections.iter().find(|it| Some(it.number) == number) else {
            return Ok(());
        };
        self.delivery.check(self.setup.peer, carrier.socket.stream(), missing.offset, limit)
    }
}

/// Closing with bytes unread would only reset the connections, and the peer would try again.
impl Drop for MultipathPipe {
    fn drop(&mut self) {
        self.close();
    }
}
