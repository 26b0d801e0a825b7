//! How a rank becomes a [`Member`]: the rounds of the rendezvous, and what it tells in them.

mod namespace;

use std::collections::BTreeMap;
use std::io;

use rankwise_platform::host;
use rankwise_topology::Topology;
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::namespace::NamespaceProbe;
use crate::acceptor::Acceptor;
use crate::connections::{
    ADVICE, CallLimits, ConnectionManager, ConnectionThread, Directory, Listing,
};
use crate::error::{Error, Result};
use crate::health::{Limits, Member};
use crate::layout::{self, Layout, Load, PeerInfo, RankMap};
use crate::network::{Contact, Reach};
use crate::paths::Attachment;
use crate::rendezvous::Rendezvous;
use crate::ticket::Ticket;
use crate::{descriptors, secret};

impl Member {
    /// Meets the job's other ranks. It returns once all have come, in whatever order they start.
    pub fn join(ticket: &Ticket) -> Result<Self> {
        Self::join_and_agree(ticket, |_| (), |_| ()).map(|(member, ())| member)
    }

    /// As [`join`](Self::join), with a question settled on the way. Once the layout is known each
    /// rank makes a `report`. Rank 0 gets them in rank order, and all get what it `decide`s.
    ///
    /// Both travel without field names, so serde's `untagged`, `flatten` and skipping won't do.
    pub fn join_and_agree<R, D>(
        ticket: &Ticket,
        report: impl FnOnce(&Layout) -> R,
        decide: impl FnOnce(Vec<R>) -> D,
    ) -> Result<(Self, D)>
    where
        R: Serialize + DeserializeOwned,
        D: Serialize + DeserializeOwned,
    {
        let &Ticket { rank, size, .. } = ticket;
        if rank >= size || size > rankwise_topology::MAX_RANKS {
            return Err(Error::Conflict(format!("there can be no rank {rank} of {size}")));
        }
        rankwise_platform::Process::remember_user();
        let allowance = descriptors::Allowance::for_rendezvous(size)?;
        let lost = || Error::system("learn where this rank is");
        let probe = NamespaceProbe::open(rank).map_err(lost())?;
        let info = info(ticket, &probe).map_err(lost())?;
        let policy = ticket.wait_policy();
        let warner = policy.warner(rank);
        let thread = ConnectionThread::spawn(move || warner.tick());
        let thread = thread.map_err(Error::system("start a thread"))?;
        let (mut rendezvous, secret) = Rendezvous::start(ticket, policy)?;
        let mut infos = Vec::new();
        let probe_targets = rendezvous.decide(Ok(info), |all| {
            infos = all;
            layout::probe_targets(&infos)
        })?;
        let namespace = probe.find_first(&probe_targets).map_err(lost());
        let (rank_map, attempt, job) = rendezvous.decide(namespace, |namespaces| {
            Ok((RankMap::of(&infos, &namespaces), nonce()?, job_name()?))
        })?;
        drop(probe);
        let other_size = || Error::Conflict("rank 0 described a job of another size".into());
        let layout = rank_map.layout(size).ok_or_else(other_size)?;

        // A rank of an earlier attempt has the job's secret, but not this one.
        let mut ours = ticket.credentials(secret.and(&attempt));
        let topology = &layout.topology;
        let on_host = topology.hosts()[topology.host_of(rank)].len();
        let neighbours = if ticket.network_only { 0 } else { on_host - 1 };
        let listen = || {
            allowance.check_links(neighbours)?;
            let reach = if !ticket.network_only && topology.hosts().len() == 1 {
                Reach::Nowhere
            } else if layout.one_loopback {
                Reach::Loopback
            } else {
                Reach::Hosts { proven: rendezvous.own_ip() }
            };
            ticket.network.listen(!ticket.network_only, reach, ticket.root.port())
        };
        let opened: Result<_> = listen();
        let contact = opened.as_ref().map_err(Error::clone).and_then(|(contact, _)| {
            let own = if contact.ips.is_empty() { Ok(Vec::new()) } else { host::addresses() };
            let own = own.map_err(Error::system("list this host's addresses"))?;
            Ok((contact.clone(), Attachment::of(&contact.ips, &own)))
        });
        let (contacts, decision) =
            rendezvous.decide(contact.map(|it| (it, report(&layout))), |reports| {
                let (contacts, reports): (Vec<_>, _) = reports.into_iter().unzip();
                Ok((contacts, decide(reports)))
            })?;
        if contacts.len() != size {
            return Err(other_size());
        }
        let (contacts, attachments): (Vec<Contact>, _) = contacts.into_iter().unzip();
        let stays_on_loopback = layout.one_loopback
            && contacts.iter().flat_map(|contact| &contact.ips).all(|ip| ip.is_loopback());
        ours.encrypts = ticket.encryption && !stays_on_loopback;
        let (_, listeners) = opened?;
        let acceptor = Acceptor::new(listeners, ours.clone());
        let Limits { timeout, silence, outage, .. } = ticket.limits;
        let limits = CallLimits::new(timeout, silence, outage);
        let listing = Some(Listing {
            ours,
            contacts,
            attachments,
            one_loopback: layout.one_loopback,
            limits,
            connections_per_link: allowance.connections_per_link(size - 1 - neighbours, neighbours),
        });
        let directory = Directory { rank, topology: layout.topology.clone(), listing };
        let connections =
            thread.serve(directory, acceptor).map_err(Error::system("make an event descriptor"));
        let member =
            connections.and_then(|it| Self::start(job, layout, it, Some(thread), ticket.limits));
        // While the rendezvous lasts, it shows that a rank which can't be reached is alive.
        let failures = member.as_ref().map_err(Error::clone).and_then(|member| {
            member.monitor().call_neighbours().map_err(Error::system("call its neighbours"))
        });
        rendezvous.decide(failures, |failures| check_reach(&failures))?;
        drop(rendezvous);
        let member = member?;
        member.monitor().await_neighbours();
        Ok((member, decision))
    }

    /// The members of a job whose ranks are threads of this process, in rank order. Their pretend
    /// hosts, and with `network_only` all ranks, connect over loopback.
    pub fn in_process(layout: &Layout, network_only: bool, limits: Limits) -> Result<Vec<Self>> {
        let all = ConnectionManager::in_process(&layout.topology, network_only);
        let all = all.map_err(Error::system("make an event descriptor"))?;
        let job = job_name()?;
        all.into_iter().map(|it| Self::start(job, layout.clone(), it, None, limits)).collect()
    }
}

impl Layout {
    /// Ranks that are threads of this process.
    pub fn of_threads(topology: Topology) -> Self {
        let cores = host::allowed_cores().unwrap_or_default();
        let info = PeerInfo { cores, quotas: quotas(), ..PeerInfo::default() };
        let load = Load::of(std::iter::repeat_n(&info, topology.size()));
        Self { throttled: load.is_throttled, ..Self::on_one_machine(topology, load.crowding) }
    }
}

/// Fails if there are two neighbours neither of which can call the other. Each rank has told what
/// happened to its calls that failed.
fn check_reach(failures: &[BTreeMap<usize, String>]) -> Result<()> {
    for (rank, own) in failures.iter().enumerate() {
        for (&peer, there) in own {
            if let Some(back) = failures.get(peer).and_then(|theirs| theirs.get(&rank)) {
                let cause = format!(
                    "both run, but rank {rank} could not reach rank {peer} {there}; \
                     nor could rank {peer} reach rank {rank} {back}; {ADVICE}"
                );
                let action = format!("connect ranks {rank} and {peer}");
                return Err(Error::system(action)(io::Error::other(cause)));
            }
        }
    }
    Ok(())
}

fn quotas() -> Vec<(u64, f64)> {
    host::cpu_quotas().into_iter().map(|quota| (quota.cgroup, quota.cores)).collect()
}

fn nonce() -> Result<secret::Nonce> {
    secret::nonce().map_err(Error::system("draw a nonce"))
}

/// Tells the job from others on a host. It is no secret.
fn job_name() -> Result<u64> {
    Ok(u128::from_le_bytes(nonce()?) as u64)
}

fn info(ticket: &Ticket, probe: &NamespaceProbe) -> io::Result<PeerInfo> {
    let mut terms = ticket.terms.clone();
    terms.insert("RANKWISE_ENCRYPTION".into(), if ticket.encryption { "on" } else { "off" }.into());
    Ok(PeerInfo {
        kernel: host::kernel_id()?,
        sharing_domain: host::sharing_domain()?,
        nonce: probe.nonce,
        cores: host::allowed_cores()?,
        quotas: quotas(),
        numa_node: host::numa_node(),
        host: ticket.host.clone(),
        pod: ticket.pod.clone(),
        terms,
    })
}
