//! The file that all ranks write in turns: a JSON array of trace events, one a line.
//!
//! | Part | What it holds | On each turn |
//! |---|---|---|
//! | head | The verdict, the trace's id, and where the tail begins | rewritten in place, last |
//! | body | Slices that are over | grows |
//! | tail | Slices under way, the ledger, and the closing bracket | cut off and written anew |
//!
//! A rank that is killed on its turn leaves the file cut short, which Perfetto accepts. The head
//! then still tells the next rank where the body ended.

use std::fs::{File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{self, Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::ledger::Ledger;
use super::slice::Line;

/// Within a page, so that no signal can part its write.
const HEAD: usize = 512;
const CLOSING: &[u8] = b"\n]\n";
const RETRY: Duration = Duration::from_micros(500);

pub(super) struct TraceFile {
    path: PathBuf,
    job: String,
    size: usize,
}

/// The arguments of the event that names the verdict's process.
#[derive(Serialize, Deserialize)]
struct Head {
    name: String,
    job: String,
    tail: u64,
    /// The first and last offset of the ledger's event.
    ledger: [u64; 2],
}

#[derive(Deserialize)]
struct Arguments<T> {
    args: T,
}

/// The locked file.
pub(super) struct LockedFile {
    file: FileLock,
    head: Head,
    size: usize,
}

struct FileLock(File);

impl Drop for FileLock {
    fn drop(&mut self) {
        // Closing wouldn't do if a child has been forked meanwhile.
        let _ = self.0.unlock();
    }
}

impl TraceFile {
    pub(super) fn new(path: &Path, job: u64, size: usize) -> io::Result<Self> {
        Ok(Self { path: path::absolute(path)?, job: format!("{job:x}"), size })
    }

    /// A rank's first turn. It starts the file afresh unless a rank of this job has.
    pub(super) fn lock_first(&self, deadline: Instant) -> io::Result<LockedFile> {
        let file = self.open(true, deadline)?;
        let name = String::new();
        let job = self.job.clone();
        let head =
            self.head(&file.0).unwrap_or(Head { name, job, tail: HEAD as u64, ledger: [0; 2] });
        Ok(LockedFile { file, head, size: self.size })
    }

    /// Fails with `WouldBlock` if the file stays locked.
    pub(super) fn lock(&self, deadline: Instant) -> io::Result<LockedFile> {
        let file = self.open(false, deadline)?;
        let taken = || io::Error::other(format!("{} has been overwritten", self.path.display()));
        Ok(LockedFile { head: self.head(&file.0).ok_or_else(taken)?, file, size: self.size })
    }

    /// The file is opened for each turn, so that no forked child holds it and NFS shows it fresh.
    fn open(&self, create: bool, deadline: Instant) -> io::Result<FileLock> {
        let open = || File::options().read(true).write(true).create(create).open(&self.path);
        let file = rankwise_platform::above_stdio(open)?;
        if !file.metadata()?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(FileLock(file)),
                Err(TryLockError::WouldBlock) if Instant::now() < deadline => thread::sleep(RETRY),
                Err(TryLockError::WouldBlock) => {
                    return Err(io::Error::new(ErrorKind::WouldBlock, "it stays locked"));
                }
                Err(TryLockError::Error(cause)) => {
                    return Err(io::Error::other(format!("it can't be locked: {cause}")));
                }
            }
        }
    }

    /// `None` unless it is this job's.
    fn head(&self, file: &File) -> Option<Head> {
        let mut bytes = [0; HEAD];
        file.read_exact_at(&mut bytes, 0).ok()?;
        let event = bytes.strip_prefix(b"[")?.trim_ascii_end().strip_suffix(b",")?;
        let Arguments::<Head> { args } = serde_json::from_slice(event).ok()?;
        (args.job == self.job).then_some(args)
    }
}

impl LockedFile {
    /// The bytes before the tail.
    pub(super) fn len(&self) -> u64 {
        self.head.tail
    }

    /// `None` if the file is new, or the last turn was cut short.
    pub(super) fn ledger(&self) -> Option<Ledger> {
        let [start, end] = self.head.ledger;
        let file = &self.file.0;
        if file.metadata().ok()?.len().checked_sub(CLOSING.len() as u64) != Some(end) {
            return None;
        }
        let mut bytes = vec![0; end.checked_sub(start)? as usize];
        file.read_exact_at(&mut bytes, start).ok()?;
        serde_json::from_slice(&bytes).ok().map(|Arguments { args }| args)
    }

    /// Adds `body`, and replaces the tail. After an error it may be tried again.
    pub(super) fn write(&mut self, body: &[&[u8]], ledger: &Ledger) -> io::Result<()> {
        let file = &self.file.0;
        let mut offset = self.head.tail;
        let mut tail = Vec::new();
        let name = ledger.write_findings(self.size, &mut tail);
        let findings = tail.len();
        Line::new("M", "ledger", self.size, ledger).write(&mut tail);
        tail.truncate(tail.len() - b",\n".len());
        let ledger = [findings, tail.len()];
        tail.extend(CLOSING);

        file.set_len(offset)?;
        for part in body {
            file.write_all_at(part, offset)?;
            offset += part.len() as u64;
        }
        file.write_all_at(&tail, offset)?;

        let ledger = ledger.map(|it| offset + it as u64);
        let head = Head { name, job: self.head.job.clone(), tail: offset, ledger };
        let mut line = b"[".to_vec();
        Line::new("M", "process_name", self.size, &head).write(&mut line);
        line.pop();
        debug_assert!(line.len() < HEAD, "a verdict names only a few ranks");
        line.resize(HEAD - 1, b' ');
        line.push(b'\n');
        file.write_all_at(&line, 0)?;
        self.head = head;
        Ok(())
    }
}
