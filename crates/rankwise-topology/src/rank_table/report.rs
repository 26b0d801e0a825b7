//! A rank table, shown to a person.

use std::fmt::{self, Display, Formatter};
use std::net::{IpAddr, SocketAddr};

use super::{RankEntry, RankTable};
use crate::error::Printable;

/// A summary, and then a line for each pod, host and rank. No newline follows the last.
impl Display for RankTable {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let hosts = self.topology.hosts();
        let pods = self.topology.pods();
        let ranks = Count(self.ranks.len(), "rank");
        write!(f, "rank table {}: {ranks} on {}", self.version(), Count(hosts.len(), "host"))?;

        let has_pods = self.ranks.iter().any(|entry| entry.pod.is_some());
        if has_pods {
            write!(f, " in {}", Count(pods.len(), "pod"))?;
        }
        let indent = if has_pods { "  " } else { "" };
        let width = (self.ranks.len() - 1).to_string().len();
        let first_rank = |host: usize| &self.ranks[hosts[host][0]];

        for pod in pods {
            if has_pods {
                let name = first_rank(pod[0]).pod.as_deref().unwrap_or("(unnamed)");
                write!(f, "\npod {}: {}", Printable(name), Count(pod.len(), "host"))?;
            }
            for &host in pod {
                let name = Printable(&first_rank(host).host);
                write!(f, "\n{indent}host {name}: {}", Count(hosts[host].len(), "rank"))?;
                for &rank in &hosts[host] {
                    write!(f, "\n{indent}  rank {rank:>width$}")?;
                    write_entry(f, &self.ranks[rank])?;
                }
            }
        }
        Ok(())
    }
}

fn write_entry(f: &mut Formatter<'_>, entry: &RankEntry) -> fmt::Result {
    f.write_str("  tcp")?;
    if entry.address.is_none() {
        f.write_str(" -")?;
    }
    write_endpoints(f, entry.address.as_slice(), entry.host_port)?;
    write!(f, "  device {}", entry.device_id)?;
    if !entry.device_addresses.is_empty() {
        f.write_str(" at")?;
    }
    write_endpoints(f, &entry.device_addresses, entry.device_port)
}

fn write_endpoints(f: &mut Formatter<'_>, addresses: &[IpAddr], port: Option<u16>) -> fmt::Result {
    match (addresses, port) {
        ([], Some(port)) => write!(f, " port {port}"),
        (_, Some(port)) => {
            addresses.iter().try_for_each(|&ip| write!(f, " {}", SocketAddr::new(ip, port)))
        }
        (_, None) => addresses.iter().try_for_each(|ip| write!(f, " {ip}")),
    }
}

struct Count(usize, &'static str);

impl Display for Count {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self(count, noun) = *self;
        write!(f, "{count} {noun}{}", if count == 1 { "" } else { "s" })
    }
}
