//! A pipe over a TCP connection.

use std::io::{self, ErrorKind};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use rankwise_platform::{Interest, Span, host, socket};

use super::delivery::Delivery;
use crate::pipe::{LaneSet, Pipe};
use crate::progress::Registration;

pub(crate) struct TcpPipe {
    peer: usize,
    stream: TcpStream,
    registration: Arc<Registration>,
    /// Whether it is armed, and if so whether for output too.
    armed: Option<bool>,
    delivery: Delivery,
    /// The system's number for the error that broke the connection.
    failure: Option<i32>,
}

/// Whether the peer has closed the connection in good order. Linux reports a reset that follows
/// such a close as a broken pipe.
pub(super) fn is_farewell(cause: &io::Error) -> bool {
    matches!(cause.kind(), ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe)
}

impl TcpPipe {
    pub(crate) fn new(
        peer: usize,
        stream: TcpStream,
        probe_interval: Duration,
        registration: Arc<Registration>,
    ) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        socket::keep_alive(&stream, probe_interval)?;
        let delivery = Delivery::default();
        Ok(Self { peer, stream, registration, armed: None, delivery, failure: None })
    }

    pub(super) fn stream(&self) -> &TcpStream {
        &self.stream
    }

    /// Once we close, the peer's next frame would draw a reset, and the kernel would throw away what
    /// the peer's host has not acknowledged.
    pub(super) fn unacknowledged(&self) -> usize {
        socket::unacknowledged(&self.stream).unwrap_or(0)
    }

    pub(super) fn reset(self) {
        socket::reset(self.stream);
    }

    /// The kernel tells only one call of a reset or a time-out. To later ones it looks as if the
    /// peer had closed the connection.
    #[cold]
    fn first_cause(&mut self, cause: io::Error) -> io::Error {
        if !is_farewell(&cause) && host::shortage(&cause).is_none() {
            self.failure = self.failure.or(cause.raw_os_error());
        }
        self.failure.map_or(cause, io::Error::from_raw_os_error)
    }
}

impl Pipe for TcpPipe {
    unsafe fn write(&mut self, spans: &[Span]) -> io::Result<Option<usize>> {
        // SAFETY: the contracts are the same.
        unsafe { socket::write(&self.stream, spans) }.map_err(|cause| self.first_cause(cause))
    }

    unsafe fn read(&mut self, spans: &[Span]) -> io::Result<Option<usize>> {
        // SAFETY: the contracts are the same.
        unsafe { socket::read(&self.stream, spans) }.map_err(|cause| self.first_cause(cause))
    }

    fn arm(&mut self, _: LaneSet, output: bool) -> io::Result<()> {
        if self.armed < Some(output) {
            let interests = [Interest::Read, Interest::Write];
            self.registration.arm(&self.stream, &interests[..1 + usize::from(output)])?;
            self.armed = Some(output);
        }
        Ok(())
    }

    fn service(&mut self) -> io::Result<Option<Duration>> {
        self.armed = None;
        Ok(None)
    }

    fn close(&mut self) {
        // It fails only on a connection that has ended already.
        _ = self.stream.shutdown(Shutdown::Write);
    }

    fn round_trip(&self) -> Option<Duration> {
        Some(socket::statistics(&self.stream).ok()?.least_round_trip)
    }

    fn has_delivered(&mut self, written: u64, owed: u64) -> bool {
        written.saturating_sub(self.unacknowledged() as u64) >= owed
    }

    fn check_delivery(&mut self, written: u64, owed: u64, limit: Duration) -> io::Result<()> {
        let arrived = written.saturating_sub(self.unacknowledged() as u64);
        if arrived >= owed {
            return Ok(());
        }
        self.delivery.check(self.peer, &self.stream, arrived, limit)
    }
}
