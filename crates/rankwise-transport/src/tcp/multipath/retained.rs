//! The records that have been sent, and that no receipt covers yet.

use std::collections::VecDeque;

use crate::pool::Pool;

/// With buffers of this size in all, the sender waits for receipts.
pub(super) const MOST_BYTES: u64 = 256 << 20;

#[derive(Default)]
pub(super) struct Retained {
    /// In the order of the stream.
    records: VecDeque<Record>,
    /// How many of them have no carrier.
    stranded: usize,
    /// Where the latest ends.
    end: u64,
    /// The size of their buffers.
    bytes: u64,
}

pub(super) struct Record {
    pub(super) offset: u64,
    buffer: Vec<u8>,
    len: usize,
    /// Without one it is *stranded*, and waits to be sent.
    carrier: Option<Carrier>,
    /// Whether the host of the peer is known to have had it from an earlier carrier.
    has_arrived: bool,
}

/// The connection that a record was last given to, and where it ends among that one's bytes.
#[derive(Clone, Copy)]
pub(super) struct Carrier {
    pub(super) connection: u64,
    pub(super) end: u64,
}

impl Record {
    pub(super) fn bytes(&self) -> &[u8] {
        &self.buffer[..self.len]
    }

    pub(super) fn carrier(&self) -> Option<Carrier> {
        self.carrier
    }
}

impl Retained {
    pub(super) fn end(&self) -> u64 {
        self.end
    }

    /// How much of the stream receipts cover.
    pub(super) fn receipted(&self) -> u64 {
        self.records.front().map_or(self.end, |record| record.offset)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    pub(super) fn is_full(&self) -> bool {
        self.bytes >= MOST_BYTES
    }

    /// The stream goes on with the first `len` bytes of `buffer`. Gives the new record's place.
    pub(super) fn push(&mut self, buffer: Vec<u8>, len: usize) -> usize {
        let offset = self.end;
        self.bytes += buffer.len() as u64;
        self.records.push_back(Record { offset, buffer, len, carrier: None, has_arrived: false });
        self.stranded += 1;
        self.end += len as u64;
        self.records.len() - 1
    }

    pub(super) fn get(&self, place: usize) -> &Record {
        &self.records[place]
    }

    pub(super) fn has_stranded(&self) -> bool {
        self.stranded > 0
    }

    pub(super) fn first_stranded(&self) -> Option<usize> {
        self.has_stranded().then(|| self.records.iter().position(|it| it.carrier.is_none()))?
    }

    /// The stranded record at `place` has been sent.
    pub(super) fn assign(&mut self, place: usize, carrier: Carrier) {
        self.records[place].carrier = Some(carrier);
        self.stranded -= 1;
    }

    /// Takes its records from `connection`, of whose bytes so many are `acknowledged`. Those that the
    /// peer's host has are left to it, unless it `is_lost`.
    pub(super) fn strand(&mut self, connection: u64, acknowledged: u64, is_lost: bool) {
        for record in &mut self.records {
            let Some(carrier) = record.carrier.filter(|it| it.connection == connection) else {
                continue;
            };
            let has_arrived = carrier.end <= acknowledged;
            if is_lost || !has_arrived {
                record.has_arrived |= has_arrived;
                record.carrier = None;
                self.stranded += 1;
            }
        }
    }

    /// Has the oldest record sent again if it has reached the peer's host.
    pub(super) fn repeat_oldest(&mut self, has_arrived: impl Fn(Carrier) -> bool) {
        if let Some(oldest) = self.records.front_mut()
            && oldest.carrier.take_if(|carrier| has_arrived(*carrier)).is_some()
        {
            oldest.has_arrived = true;
            self.stranded += 1;
        }
    }

    /// The first record that starts before `owed` and hasn't reached the peer's host.
    pub(super) fn first_missing(
        &self,
        owed: u64,
        has_arrived: impl Fn(Carrier) -> bool,
    ) -> Option<&Record> {
        let mut owed = self.records.iter().take_while(|record| record.offset < owed);
        owed.find(|record| !record.has_arrived && !record.carrier.is_some_and(&has_arrived))
    }

    /// Frees the records within the stream's first `bytes`. The error is the peer's offence.
    pub(super) fn acknowledge(&mut self, bytes: u64, pool: &mut Pool) -> Result<(), &'static str> {
        if bytes > self.end {
            return Err("it acknowledged bytes that weren't sent");
        }
        while let Some(record) = self.records.pop_front_if(|it| it.offset + it.len as u64 <= bytes)
        {
            self.stranded -= usize::from(record.carrier.is_none());
            self.bytes -= record.buffer.len() as u64;
            pool.give(record.buffer);
        }
        Ok(())
    }
}
