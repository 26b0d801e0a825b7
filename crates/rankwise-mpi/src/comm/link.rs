//! The life of a communicator's link.
//!
//! In MPI a rank that frees a communicator neither waits for the others nor affects their pending
//! calls. Dropping a link may do both, so it is kept until all ranks have freed theirs.

use std::sync::OnceLock;
use std::time::Duration;

use parking_lot::Mutex;
use rankwise::{Communicator, Operation, Request};

use crate::process;

/// Links that this rank has freed, each with a barrier that ends once all have.
static RETIRED: Mutex<Vec<(Communicator, Request<()>)>> = Mutex::new(Vec::new());

/// It is empty until a non-blocking duplication has ended.
#[derive(Default)]
pub(super) struct Link {
    pub(super) cell: OnceLock<Communicator>,
    /// It carries collectives alone, and each rank may free it at any time or never.
    pub(super) is_private: bool,
}

impl From<Communicator> for Link {
    fn from(link: Communicator) -> Self {
        Self { cell: link.into(), is_private: false }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        let must_stay =
            |it: &Communicator| !self.is_private && it.size() > 1 && process::is_running();
        let Some(link) = self.cell.take().filter(must_stay) else { return };
        _ = link.set_timeout(Duration::MAX);
        let barrier = link.start(Operation::barrier());
        let mut retired = RETIRED.lock();
        let unneeded = Vec::from_iter(retired.extract_if(.., |it| it.1.test()));
        retired.push((link, barrier));
        drop((retired, unneeded));
    }
}

/// Ends the links that are kept for other ranks, once all have come to `MPI_Finalize`.
pub(crate) fn end_retired_links() {
    let retired = std::mem::take(&mut *RETIRED.lock());
    retired.iter().filter(|it| !it.1.test()).for_each(|it| it.0.abort("MPI has ended"));
}
