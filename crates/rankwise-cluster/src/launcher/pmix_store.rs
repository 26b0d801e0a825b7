//! The two ways in which a PMIx server carries rank 0's id.

use std::ffi::{CStr, CString};
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rankwise_platform::pmix::{Client, Outcome};

use crate::bootstrap::Fence;
use crate::store::{KEY, Store};
use crate::wait_policy::Backoff;

const VALUE: &CStr = c"rankwise.id";
/// How long a fence is awaited before rank 0 is asked directly, and again after a failure.
const FENCE_WAIT: Duration = Duration::from_secs(1);

/// `job` is a word that no other job of the server has.
pub(super) fn open(client: Client, job: String) -> (Arc<dyn Store>, Option<Arc<dyn Fence>>) {
    match client.lookup(VALUE) {
        Err(cause) if cause.kind() == ErrorKind::Unsupported => {
            let exchange = Arc::new(Exchange { client, progress: Mutex::default() });
            (exchange.clone(), Some(exchange))
        }
        _ => (Arc::new(NameService { client, job, published: Mutex::default() }), None),
    }
}

/// No rank waits for another here, so rank 0 can tell who is missing.
struct NameService {
    client: Client,
    job: String,
    published: Mutex<Vec<CString>>,
}

impl NameService {
    fn name(&self, key: &str) -> io::Result<CString> {
        Ok(CString::new(format!("{key}/{}", self.job))?)
    }
}

impl Store for NameService {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        let name = self.name(key)?;
        // An earlier program of this rank may have died while it waited.
        self.client.unpublish(&name);
        self.client.publish(&name, &CString::new(value)?)?;
        self.published.lock().push(name);
        Ok(())
    }

    fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        self.client.lookup(&self.name(key)?)
    }
}

impl Drop for NameService {
    fn drop(&mut self) {
        for name in self.published.get_mut().iter() {
            self.client.unpublish(name);
        }
    }
}

/// Slurm has no name service, so rank 0 puts its id, and a fence spreads it. That needs all ranks,
/// so those that wait long also ask for it directly, and rank 0 can tell who is missing. Asking
/// alone would not do: the answer may be from before the id was put, as after `MPI_Init`.
struct Exchange {
    client: Client,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    fence: Option<Outcome<bool>>,
    request: Option<Outcome<Option<Vec<u8>>>>,
    next_request: Option<Instant>,
    /// It may be an earlier program's, until it `is_current`.
    id: Option<Vec<u8>>,
    is_current: bool,
}

impl Exchange {
    fn advance(&self, progress: &mut Progress) -> io::Result<()> {
        if progress.fence.get_or_insert_with(|| self.client.fence()).get() == Some(&true) {
            progress.id = self.client.get(0, VALUE, progress.id.is_some())?;
            progress.is_current = progress.id.is_some();
            return Ok(());
        }
        let now = Instant::now();
        let is_due = now >= *progress.next_request.get_or_insert(now + FENCE_WAIT);
        match progress.request.map(|request| request.get()) {
            Some(Some(Some(id))) => progress.id = Some(id.clone()),
            None | Some(Some(None)) if is_due => {
                progress.request = Some(self.client.request(0, VALUE));
                progress.next_request = Some(now + FENCE_WAIT);
            }
            _ => {}
        }
        Ok(())
    }
}

/// It holds only the id. Once that is current, any refusal is rank 0's, so all keys give it.
impl Store for Exchange {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        if key == KEY {
            self.client.put(VALUE, &CString::new(value)?)?;
            self.progress.lock().fence = Some(self.client.fence());
        }
        Ok(())
    }

    fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        let mut progress = self.progress.lock();
        if !progress.is_current {
            self.advance(&mut progress)?;
        }
        Ok(progress.id.clone().filter(|_| key == KEY || progress.is_current))
    }
}

/// Rank 0 enters it as it sets its id, and the others as they first ask for that.
impl Fence for Exchange {
    fn is_over(&self) -> bool {
        self.progress.lock().fence.is_none_or(|fence| fence.get().is_some())
    }
}

impl Drop for Exchange {
    /// After a failed rendezvous some rank may never enter the fence.
    fn drop(&mut self) {
        let start = Instant::now();
        let mut backoff = Backoff::default();
        while !self.is_over() && start.elapsed() < FENCE_WAIT {
            backoff.sleep();
        }
    }
}
