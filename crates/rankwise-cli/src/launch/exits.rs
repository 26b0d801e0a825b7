//! Tells ranks that wait at start-up which others have exited, and so will never come.
//!
//! Only they know whether they wait for anyone. If so they fail, which ends the job.

use std::io::{self, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use rankwise::platform::Process;

/// The answer to each caller: the job's size and the ranks that have exited, each with a space.
pub(super) struct Exits(Arc<Mutex<String>>);

impl Exits {
    /// Listens beside the abstract socket `root`. The thread inherits the blocked signals.
    pub(super) fn serve(root: &str, size: usize) -> io::Result<Self> {
        let address = SocketAddr::from_abstract_name(format!("{root}-supervisor"))?;
        let listener = UnixListener::bind_addr(&address)?;
        let answer = Arc::new(Mutex::new(format!("{size} ")));
        let exits = Self(answer.clone());
        thread::Builder::new().spawn(move || {
            for mut caller in listener.incoming().map_while(Result::ok) {
                if Process::behind(&caller).is_ok_and(|it| it.is_same_user()) {
                    let answer = answer.lock().expect("no holder panics").clone();
                    // A rank that misses the answer asks again.
                    let _ = caller.set_write_timeout(Some(Duration::from_secs(1)));
                    let _ = caller.write_all(answer.as_bytes());
                }
            }
        })?;
        Ok(exits)
    }

    pub(super) fn add(&self, rank: usize) {
        *self.0.lock().expect("no holder panics") += &format!("{rank} ");
    }
}
