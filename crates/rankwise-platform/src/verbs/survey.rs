//! What devices this host has, as plain data.

use std::net::Ipv6Addr;
use std::path::Path;
use std::{fs, io};

use ibverbs_sys as sys;

use super::context::{Context, DeviceList, Listed};

/// `IBV_QPF_GRH_REQUIRED`, which the bindings lack.
const GRH_REQUIRED: u8 = 1;

/// An RDMA device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceInfo {
    /// The name that [`Device::open`](super::Device::open) takes, such as `mlx5_0`.
    pub name: String,
    /// The NUMA node to which it is attached, if the kernel knows.
    pub numa_node: Option<usize>,
    /// Its ports, or none if it has a fault.
    pub ports: Vec<PortInfo>,
    /// Why it can't be used.
    pub fault: Option<String>,
}

/// A port of a device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortInfo {
    /// Counted from 1.
    pub number: u8,
    /// Whether the link is up and carries data.
    pub active: bool,
    /// The kind of network.
    pub link_layer: LinkLayer,
    /// Its address within an InfiniBand subnet. It means nothing on Ethernet.
    pub lid: u16,
    /// Whether peers must be addressed by GID even within the subnet, as on a virtual port.
    pub needs_gid: bool,
    /// The most bytes in a packet, as the link is set now.
    pub mtu: u32,
    /// The most bytes in a work request.
    pub message_limit: u32,
    /// The valid entries of its GID table, whose indices may have holes.
    pub gids: Vec<Gid>,
}

/// The kind of network behind a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkLayer {
    /// Peers are found by LID, and by GID in other subnets.
    InfiniBand,
    /// RoCE: peers are found by GID alone.
    Ethernet,
}

/// A global address of a port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gid {
    /// Its place in the port's table.
    pub index: u8,
    /// On RoCE it is an address of the interface, with IPv4 mapped into IPv6.
    pub address: Ipv6Addr,
    /// The protocol of the packets that are sent from it.
    pub kind: GidKind,
    /// The network interface from which it comes, on RoCE.
    pub interface: Option<String>,
}

/// The protocol that goes with a GID. Both ends must use the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GidKind {
    /// Native InfiniBand.
    InfiniBand,
    /// Bare Ethernet frames, which no router forwards.
    RoceV1,
    /// UDP over IP.
    RoceV2,
}

/// Describes each device. One that can't be opened or queried is listed with its `fault`.
///
/// It fails with `NotFound` where the library is missing, and with `Unsupported` where the kernel
/// has no RDMA.
pub fn devices() -> io::Result<Vec<DeviceInfo>> {
    Ok(DeviceList::get()?.iter().map(|device| describe(&device)).collect())
}

fn describe(device: &Listed<'_>) -> DeviceInfo {
    let (ports, fault) = match ports(device) {
        Ok(ports) => (ports, None),
        Err(fault) => (Vec::new(), Some(fault.to_string())),
    };
    // An unknown node reads as -1, which doesn't parse.
    let numa_node = attribute(device.folder(), "device/numa_node").and_then(|it| it.parse().ok());
    DeviceInfo { name: device.name(), numa_node, ports, fault }
}

fn ports(device: &Listed<'_>) -> io::Result<Vec<PortInfo>> {
    let context = device.open()?;
    let numbers = 1..=context.limits()?.phys_port_cnt;
    numbers.map(|number| port(&context, device.folder(), number)).collect()
}

fn port(context: &Context, device_folder: &Path, number: u8) -> io::Result<PortInfo> {
    let port = context.port(number)?;
    // Drivers from before RoCE leave the link layer unspecified.
    let link_layer = match port.link_layer.into() {
        sys::IBV_LINK_LAYER_ETHERNET => LinkLayer::Ethernet,
        _ => LinkLayer::InfiniBand,
    };
    let folder = device_folder.join(format!("ports/{number}/gid_attrs"));
    // A table may be longer than 256 entries, but a route can't name the rest.
    let gids = (0..=u8::MAX)
        .take(port.gid_tbl_len as usize)
        .filter_map(|index| gid(&folder, link_layer, index, context.gid(number, index)?));
    Ok(PortInfo {
        number,
        active: port.state == sys::ibv_port_state::IBV_PORT_ACTIVE,
        link_layer,
        lid: port.lid,
        needs_gid: port.flags & GRH_REQUIRED != 0,
        mtu: 128 << port.active_mtu.min(sys::IBV_MTU_4096),
        message_limit: port.max_msg_sz,
        gids: gids.collect(),
    })
}

/// The kind and the interface come from sysfs, since only newer libraries have a verb for them.
fn gid(folder: &Path, link_layer: LinkLayer, index: u8, address: Ipv6Addr) -> Option<Gid> {
    // On InfiniBand, an unused entry still has the subnet's prefix.
    if address.segments()[4..] == [0; 4] {
        return None;
    }
    let kind = match (link_layer, attribute(folder, &format!("types/{index}")).as_deref()) {
        (LinkLayer::InfiniBand, _) => GidKind::InfiniBand,
        (LinkLayer::Ethernet, Some("RoCE v2")) => GidKind::RoceV2,
        (LinkLayer::Ethernet, _) => GidKind::RoceV1,
    };
    Some(Gid { index, address, kind, interface: attribute(folder, &format!("ndevs/{index}")) })
}

fn attribute(folder: &Path, name: &str) -> Option<String> {
    Some(fs::read_to_string(folder.join(name)).ok()?.trim().to_owned())
}
