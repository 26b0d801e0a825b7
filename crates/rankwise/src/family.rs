//! What all of a rank's communicators of one job share, and what becomes of them at an exit.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use rankwise_cluster::{Layout, Watch};
use rankwise_executor::{ScratchPool, Selector};
use rankwise_messages::MessageEngine;
use rankwise_platform::exit::{self, AtExit};
use rankwise_topology::Costs;
use rankwise_transport::Endpoint;
use rustc_hash::FxHashMap;

use crate::config::Config;
use crate::health::KnownFaults;
#[cfg(feature = "cuda")]
use crate::watchdog::Watchdog;

/// A communicator, its subgroups and its successors.
pub(crate) struct Family {
    pub(crate) config: Config,
    /// The tuning file as it was read, since all ranks must go on pricing alike.
    tuned: Option<Costs>,
    #[cfg(feature = "cuda")]
    pub(crate) watchdog: Arc<Watchdog>,
    pub(crate) scratch: ScratchPool,
    pub(crate) known_faults: Arc<KnownFaults>,
    /// By address.
    members: Mutex<FxHashMap<usize, Weak<Outlet>>>,
}

/// The parts of a communicator that an exit needs. They are dropped in this order.
pub(crate) struct Outlet {
    pub(crate) messages: MessageEngine,
    /// After all that makes calls, since its drop tells the peers which was the last.
    pub(crate) watch: Arc<Watch>,
    pub(crate) endpoint: Endpoint,
}

impl Family {
    pub(crate) fn of(config: &Config, tuned: Option<Costs>) -> Arc<Self> {
        let family = Arc::new(Self {
            config: config.clone(),
            tuned,
            #[cfg(feature = "cuda")]
            watchdog: Arc::new(Watchdog::new(config)),
            scratch: ScratchPool::default(),
            known_faults: Arc::default(),
            members: Mutex::default(),
        });
        exit::register(Arc::<Self>::downgrade(&family));
        family
    }

    pub(crate) fn selector_for(&self, layout: &Layout, slot_size: usize) -> Selector {
        let selector = self.config.tuned_selector(layout, slot_size, self.tuned);
        selector.expect("the settings were checked at the start")
    }

    pub(crate) fn add(&self, member: &Arc<Outlet>) {
        self.members.lock().insert(Arc::as_ptr(member).addr(), Arc::downgrade(member));
    }

    pub(crate) fn remove(&self, member: &Arc<Outlet>) {
        self.members.lock().remove(&Arc::as_ptr(member).addr());
    }
}

/// What has been sent leaves, whatever the status. Only with 0 has the rank left in good order.
impl AtExit for Family {
    fn at_exit(&self, status: i32) {
        let Some(locked) = self.members.try_lock_for(Duration::from_secs(1)) else { return };
        let members: Vec<_> = locked.values().filter_map(Weak::upgrade).collect();
        // A flush may end in the drop of a communicator that was released.
        drop(locked);
        for member in &members {
            member.messages.flush(member.endpoint.options().linger);
        }
        let undelivered =
            Endpoint::flush_all(&Vec::from_iter(members.iter().map(|it| &it.endpoint)));
        // Without a goodbye this rank counts as dead, which breaks the survivors' communicators too.
        // That is right only if a peer would otherwise wait for a message in vain.
        let strands = |(member, peers): (&Arc<Outlet>, Vec<usize>)| {
            peers.iter().any(|&peer| member.watch.may_be_awaited_by(peer))
        };
        if let (0, Some(any)) = (status, members.first())
            && !members.iter().zip(undelivered).any(strands)
        {
            any.watch.exit(members.iter().map(|member| &*member.watch));
        }
        // Another thread may have dropped its communicator meanwhile.
        std::mem::forget(members);
    }
}
