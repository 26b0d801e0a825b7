//! Versions 1.0 and 1.2: servers list their devices, and pods list their servers.

use std::collections::HashMap;
use std::hash::Hash;
use std::net::IpAddr;
use std::num::NonZeroU16;

use serde::Deserialize;

use super::list::{Entry, List};
use super::scalar::{Name, Scalar};
use super::{Listed, Place, RankEntry};
use crate::FileError;

#[derive(Deserialize)]
#[serde(expecting = "a server's object")]
pub(super) struct Server {
    server_id: Scalar<Name>,
    #[serde(default)]
    host_ip: Scalar<Option<IpAddr>>,
    /// In Kubernetes, the address of the pod in which the ranks run. The other two are the node's.
    #[serde(default)]
    container_ip: Scalar<Option<IpAddr>>,
    device: List<Device>,
}

#[derive(Deserialize)]
#[serde(expecting = "a device's object")]
struct Device {
    rank_id: Scalar<u32>,
    device_id: Scalar<u32>,
    #[serde(default)]
    device_ip: Scalar<Option<IpAddr>>,
    #[serde(default)]
    backup_device_ip: Scalar<Option<IpAddr>>,
    #[serde(default)]
    device_port: Scalar<Option<NonZeroU16>>,
    #[serde(default)]
    host_port: Scalar<Option<NonZeroU16>>,
}

#[derive(Deserialize)]
#[serde(expecting = "a pod's object")]
pub(super) struct Pod {
    super_pod_id: Scalar<Name>,
    server_list: List<Member>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with a server_id")]
struct Member {
    server_id: Scalar<Name>,
}

impl Entry for Server {
    fn ranks(&self) -> usize {
        self.device.len()
    }
}

impl Entry for Pod {
    fn ranks(&self) -> usize {
        self.server_list.len()
    }
}

impl Entry for Device {}
impl Entry for Member {}

pub(super) fn ranks(servers: &[Server], pods: &[Pod]) -> Result<Vec<Listed>, FileError> {
    let pod_of_server = pod_of_each(servers, pods)?;
    let mut listed = Vec::new();
    for (s, (server, pod)) in servers.iter().zip(pod_of_server).enumerate() {
        if server.device.is_empty() {
            return Err(FileError::at(format!("server_list[{s}].device"), "is empty"));
        }
        let host = server.server_id.as_str();
        let address = [server.container_ip.0, server.host_ip.0, host.parse().ok()]
            .into_iter()
            .flatten()
            .find(|address| !address.is_unspecified());
        listed.extend(server.device.iter().enumerate().map(|(d, device)| Listed {
            place: Place::Device { server: s, device: d },
            rank: device.rank_id.0 as usize,
            entry: RankEntry {
                host: host.to_owned(),
                pod: pod.map(str::to_owned),
                device_id: device.device_id.0,
                address,
                host_port: device.host_port.port(),
                device_addresses:
                    device.device_ip.0.into_iter().chain(device.backup_device_ip.0).collect(),
                device_port: device.device_port.port(),
            },
        }));
    }
    Ok(listed)
}

/// The name of each server's pod. If there are pods, each server must be in exactly one.
fn pod_of_each<'a>(servers: &[Server], pods: &'a [Pod]) -> Result<Vec<Option<&'a str>>, FileError> {
    // A node is listed once for each container on it.
    let containers = servers.iter().map(|it| (it.server_id.as_str(), it.container_ip.0));
    check_unique("server_list", "server_id", containers)?;
    let names = pods.iter().map(|it| (it.super_pod_id.as_str(), ()));
    check_unique("super_pod_list", "super_pod_id", names)?;

    let mut pod_of: HashMap<_, _> =
        servers.iter().map(|it| (it.server_id.as_str(), None)).collect();
    for (p, pod) in pods.iter().enumerate() {
        for (m, member) in pod.server_list.iter().enumerate() {
            let name = member.server_id.as_str();
            let bad_member = |problem| {
                FileError::at(format!("super_pod_list[{p}].server_list[{m}].server_id"), problem)
            };
            let Some(its_pod) = pod_of.get_mut(name) else {
                return Err(bad_member(format!("{name:?} is not in server_list")));
            };
            let this = pod.super_pod_id.as_str();
            if let Some(other) = its_pod.replace(this).filter(|&other| other != this) {
                return Err(bad_member(format!("{name:?} is already in pod {other:?}")));
            }
        }
    }
    let pod_of_server: Vec<_> = servers.iter().map(|it| pod_of[it.server_id.as_str()]).collect();
    if !pods.is_empty()
        && let Some(s) = pod_of_server.iter().position(Option::is_none)
    {
        let problem = format!("{:?} is in no pod of super_pod_list", servers[s].server_id.as_str());
        return Err(FileError::at(format!("server_list[{s}].server_id"), problem));
    }
    Ok(pod_of_server)
}

/// Refuses a name that stands twice in `list[..].field` with the same qualifier.
fn check_unique<'a>(
    list: &str,
    field: &str,
    names: impl Iterator<Item = (&'a str, impl Eq + Hash)>,
) -> Result<(), FileError> {
    let mut positions = HashMap::new();
    for (position, (name, qualifier)) in names.enumerate() {
        if let Some(first) = positions.insert((name, qualifier), position) {
            let problem = format!("{name:?} is also at {list}[{first}]");
            return Err(FileError::at(format!("{list}[{position}].{field}"), problem));
        }
    }
    Ok(())
}
