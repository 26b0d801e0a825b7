//! Where a rank listens, and which addresses it tells the others.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::sync::Arc;

use rankwise_platform::host;
use serde::{Deserialize, Serialize};

use crate::listener::Listener;
use crate::secret::{self, Nonce};
use crate::{Address, Error, Result};

/// The most addresses that a rank tells. With these, a job's id still fits a PMI value.
pub(crate) const MOST_ADDRESSES: usize = 24;

/// Where a rank listens for other hosts. By default it offers all its addresses, on any free port,
/// and each peer finds one that works.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Network {
    /// The one interface to listen on.
    pub interface: Option<String>,
    /// The one address to tell peers. Behind NAT it needn't be this host's own.
    pub address: Option<IpAddr>,
    /// The ports to choose from.
    pub ports: Option<RangeInclusive<u16>>,
}

/// From where TCP must reach a rank.
#[derive(Clone, Copy)]
pub(crate) enum Reach {
    Nowhere,
    Loopback,
    /// `proven` is an address of ours over which some rank has been reached.
    Hosts {
        proven: Option<IpAddr>,
    },
}

/// Where a rank can be called.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Contact {
    pub(crate) local: Option<Nonce>,
    /// The likeliest first.
    pub(crate) ips: Vec<IpAddr>,
    pub(crate) port: u16,
}

impl Contact {
    pub(crate) fn local(&self) -> Option<Address> {
        self.local.map(|name| Address::local(format!("rankwise-{}", hex::encode(name))))
    }

    pub(crate) fn network(&self) -> Vec<Address> {
        self.ips.iter().take(MOST_ADDRESSES).map(|ip| Address::network(ip, self.port)).collect()
    }
}

impl Network {
    /// Listens, on a local socket too if `locally`, and leaves the port `reserved` alone.
    pub(crate) fn listen(
        &self,
        locally: bool,
        reach: Reach,
        reserved: Option<u16>,
    ) -> Result<(Contact, Arc<[Listener]>)> {
        let (mut contact, mut listeners) = (Contact::default(), Vec::new());
        let name = locally.then(secret::nonce).transpose();
        contact.local = name.map_err(Error::system("name a local socket"))?;
        if let Some(address) = contact.local() {
            listeners
                .push(address.listen().map_err(Error::system(format!("listen at {address}")))?);
        }
        if !matches!(reach, Reach::Nowhere) {
            let all = host::addresses().map_err(Error::system("list this host's addresses"))?;
            let own = self.choose(&all, reach)?;
            let only = if let [only] = own[..] { Some(only) } else { None };
            let listener = self.bind(only, reserved)?;
            contact.ips = self.address.map_or(own, |address| vec![address]);
            contact.port = listener.port().unwrap_or_default();
            listeners.push(listener);
        }
        Ok((contact, listeners.into()))
    }

    /// The addresses to listen on, the likeliest first, out of `all` that this host has.
    fn choose(&self, all: &[(String, IpAddr)], reach: Reach) -> Result<Vec<IpAddr>> {
        // A link-local address means nothing without the caller's own name for the link.
        let usable =
            all.iter().filter(|it| !matches!(it.1, IpAddr::V6(ip) if ip.is_unicast_link_local()));
        let has = |ip: IpAddr| all.iter().any(|it| it.1 == ip);
        match (&self.interface, self.address, reach) {
            (Some(name), address, _) => {
                let own = usable.filter(|it| it.0 == *name).map(|it| it.1);
                own.min_by_key(|&ip| (Some(ip) != address, ip.is_ipv6()))
                    .map(|ip| vec![ip])
                    .ok_or_else(|| {
                        let known: Vec<_> =
                            all.iter().map(|(name, ip)| format!("{name} ({ip})")).collect();
                        let cause =
                            format!("it has no address; this host has {}", known.join(", "));
                        Error::system(format!("use the interface {name:?}"))(io::Error::other(
                            cause,
                        ))
                    })
            }
            (None, Some(address), _) => Ok(vec![address]),
            (None, None, Reach::Hosts { proven }) => {
                let mut own: Vec<_> =
                    usable.map(|it| it.1).filter(|ip| !ip.is_loopback()).collect();
                own.sort_by_key(|&ip| (Some(ip) != proven, ip.is_ipv6()));
                own.truncate(MOST_ADDRESSES);
                if own.is_empty() { self.choose(all, Reach::Loopback) } else { Ok(own) }
            }
            _ if has(Ipv4Addr::LOCALHOST.into()) => Ok(vec![Ipv4Addr::LOCALHOST.into()]),
            _ => Ok(vec![Ipv6Addr::LOCALHOST.into()]),
        }
    }

    fn bind(&self, ip: Option<IpAddr>, reserved: Option<u16>) -> Result<Listener> {
        let place = ip.map_or("all addresses".into(), |ip| ip.to_string());
        let Some(ports) = &self.ports else {
            return Listener::network(ip, 0).map_err(Error::system(format!("listen on {place}")));
        };
        // Twice round, since two ranks that go for a port at the same moment may both lose it.
        let twice = ports.clone().chain(ports.clone()).filter(|&port| Some(port) != reserved);
        let taken = |cause: &io::Error| cause.kind() == io::ErrorKind::AddrInUse;
        let mut attempts = twice.map(|port| Listener::network(ip, port));
        let all_taken =
            || Err(io::Error::other("all are taken, and each rank of a host needs one"));
        let action = format!("listen on {place} at a port in {}-{}", ports.start(), ports.end());
        let outcome = attempts.find(|attempt| !attempt.as_ref().is_err_and(taken));
        outcome.unwrap_or_else(all_taken).map_err(Error::system(action))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(network: &Network, reach: Reach) -> String {
        let all = [
            ("lo", "127.0.0.1"),
            ("docker0", "172.17.0.1"),
            ("eth0", "fe80::1"),
            ("eth0", "fd00::1"),
            ("eth0", "10.0.0.1"),
        ];
        let all = all.map(|(name, ip)| (name.to_owned(), ip.parse().unwrap()));
        format!("{:?}", network.choose(&all, reach).unwrap())
    }

    #[test]
    fn the_address_that_reached_rank_0_comes_first_unless_it_is_loopback() {
        let with = |ip: &str| chosen(&Network::default(), Reach::Hosts { proven: ip.parse().ok() });
        assert_eq!(with("fd00::1"), "[fd00::1, 172.17.0.1, 10.0.0.1]");
        assert_eq!(with("127.0.0.1"), "[172.17.0.1, 10.0.0.1, fd00::1]");
    }

    #[test]
    fn pretend_hosts_stay_on_loopback_unless_an_interface_is_named() {
        assert_eq!(chosen(&Network::default(), Reach::Loopback), "[127.0.0.1]");
        let named = Network { interface: Some("eth0".into()), ..Network::default() };
        assert_eq!(chosen(&named, Reach::Loopback), "[10.0.0.1]");
    }
}
