//! Takes records off the connections.

use std::io;

use super::MultipathPipe;
use super::record::Header;
use crate::error::Error;
use crate::frame::SMALL;

impl MultipathPipe {
    /// Reads until the stream has grown, or nothing more has come.
    pub(super) fn receive(&mut self) {
        let mut place = 0;
        while place < self.connections.len() && !self.reassembly.is_readable() {
            match self.receive_on(place) {
                Ok(true) => {}
                Ok(false) => place += 1,
                Err(cause) => self.lose(place, cause),
            }
        }
        if self.is_receipt_due() {
            self.send_due_receipt();
            // If it is still due, a connection that gets room or a word of the peer's will wake the link.
            if !self.is_receipt_due() && self.connections.iter().any(|it| !it.is_ready()) {
                self.setup.signal.defer();
            }
        }
    }

    /// Returns whether a record had come. It changes no connection's place.
    pub(super) fn receive_on(&mut self, place: usize) -> io::Result<bool> {
        let peer = self.setup.peer;
        let Some((header, buffer)) = self.connections[place].receive(peer, &mut self.pool)? else {
            return Ok(false);
        };
        if !self.connections[place].is_confirmed {
            self.confirm(place);
        }
        let taken = self.take_record(header, buffer);
        taken.map(|()| true).map_err(|what| io::Error::other(Error::Protocol { peer, what }))
    }

    fn take_record(&mut self, header: Header, buffer: Vec<u8>) -> Result<(), &'static str> {
        let Header { offset, len, received, asks } = header;
        self.retained.acknowledge(received, &mut self.pool)?;
        if asks {
            self.receipts.owed = Some(offset);
        }
        if len > 0 {
            // The sender has a whole buffer for even the shortest.
            self.receipts.untold += len.max(SMALL);
            self.reassembly.insert(offset, buffer, len, &mut self.pool)?;
        }
        Ok(())
    }
}
