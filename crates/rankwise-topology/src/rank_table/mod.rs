//! Rank tables in HCCL's JSON formats.
//!
//! `servers` (1.0 and 1.2) and `layers` (2.0) each turn their format into a list of [`Listed`]
//! ranks. What holds for every format is checked here.

mod layers;
mod list;
mod report;
mod scalar;
mod servers;

use std::fmt::{self, Display};
use std::net::IpAddr;
use std::path::Path;

use serde::Deserialize;

use self::list::List;
use self::scalar::{Name, Scalar};
use crate::{FileError, Topology, file};

/// Which rank sits where, as one of HCCL's JSON files (version 1.0, 1.2 or 2.0) gives it.
///
/// It displays as a report of the pods, hosts, ranks and addresses.
///
/// ```
/// use rankwise_topology::RankTable;
///
/// let table = RankTable::parse(br#"{
///     "version": "1.0", "status": "completed", "server_count": "2",
///     "server_list": [
///         {"server_id": "10.0.0.1", "device": [{"rank_id": "1", "device_id": "0"}]},
///         {"server_id": "10.0.0.2", "device": [{"rank_id": "0", "device_id": "0"}]}
///     ]
/// }"#)?;
/// assert_eq!(table.topology().hosts().len(), 2);
/// assert_eq!(table.ranks()[0].address, Some([10, 0, 0, 2].into()));
/// # Ok::<(), rankwise_topology::FileError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RankTable {
    version: Version,
    topology: Topology,
    ranks: Vec<RankEntry>,
}

/// What a [`RankTable`] says of one rank. Names may hold any text: escape them to print them.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RankEntry {
    /// Its host: the `server_id`, or in 2.0 the `net_instance_id` of layer 0.
    pub host: String,
    /// Its pod: the `super_pod_id`, or in 2.0 the `net_instance_id` of the next layer.
    pub pod: Option<String>,
    /// The number of its device within the host.
    pub device_id: u32,
    /// Where TCP from a CPU reaches it: the first address of `container_ip`, `host_ip` and `server_id`.
    /// In 2.0, the first IP address of the outermost layer that has one.
    pub address: Option<IpAddr>,
    /// The port that goes with `address`.
    pub host_port: Option<u16>,
    /// `device_ip` and then `backup_device_ip`, which belong to an accelerator's own NIC.
    /// In 2.0, the IP addresses of all layers, innermost first.
    pub device_addresses: Vec<IpAddr>,
    /// The port that goes with `device_addresses`.
    pub device_port: Option<u16>,
}

impl RankTable {
    /// The size of the largest table, 128 MiB: 2 KiB a rank for 65,536 ranks.
    pub const MAX_BYTES: u64 = 128 << 20;

    /// Reads and checks the table in a file.
    pub fn read(path: impl AsRef<Path>) -> Result<Self, FileError> {
        file::read(path.as_ref(), Self::MAX_BYTES, Self::parse)
    }

    /// Reads and checks a table in UTF-8, or in UTF-16 with a byte-order mark.
    pub fn parse(bytes: &[u8]) -> Result<Self, FileError> {
        file::check_size(bytes.len() as u64, Self::MAX_BYTES)?;
        let text = file::decode(bytes)?;
        let document: Document = file::from_json(&text).map_err(|symptom| {
            // An unfinished table or a foreign version fails anywhere. Prefer to name that cause.
            let header = file::from_json::<Header>(&text).ok();
            header.and_then(|header| header.check().err()).unwrap_or(symptom)
        })?;

        let version = Header { version: document.version, status: document.status }.check()?;
        let ranks = match version {
            Version::V1_0 | Version::V1_2 => {
                let servers = entries("server_list", document.server_list)?;
                check_count("server_count", document.server_count, "server_list", servers.len())?;
                servers::ranks(&servers, document.super_pod_list.as_deref().unwrap_or_default())?
            }
            Version::V2_0 => {
                let ranks = entries("rank_list", document.rank_list)?;
                check_count("rank_count", document.rank_count, "rank_list", ranks.len())?;
                layers::ranks(&ranks)?
            }
        };
        let ranks = in_rank_order(ranks)?;
        Ok(Self { version, topology: topology(&ranks), ranks })
    }

    /// The format's version: `"1.0"`, `"1.2"` or `"2.0"`.
    pub fn version(&self) -> &'static str {
        match self.version {
            Version::V1_0 => "1.0",
            Version::V1_2 => "1.2",
            Version::V2_0 => "2.0",
        }
    }

    /// The ranks, grouped into hosts and pods.
    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    /// Each rank's entry, in rank order. There is at least one.
    pub fn ranks(&self) -> &[RankEntry] {
        &self.ranks
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Version {
    V1_0,
    V1_2,
    V2_0,
}

/// The fields of all versions, so that one pass reads a table wherever its `version` stands.
#[derive(Deserialize)]
#[serde(expecting = "a rank table's object")]
struct Document {
    version: Option<Scalar<Name>>,
    status: Option<Scalar<Name>>,
    server_count: Option<Scalar<u32>>,
    server_list: Option<List<servers::Server>>,
    super_pod_list: Option<List<servers::Pod>>,
    rank_count: Option<Scalar<u32>>,
    rank_list: Option<List<layers::Rank>>,
}

#[derive(Deserialize)]
struct Header {
    version: Option<Scalar<Name>>,
    status: Option<Scalar<Name>>,
}

impl Header {
    fn check(self) -> Result<Version, FileError> {
        // The status comes first: a table that is still being written may have nothing else.
        if let Some(Scalar(Name(status))) = &self.status
            && !status.eq_ignore_ascii_case("completed")
        {
            let problem = format!("is {status:?}, not \"completed\"; wait for the finished table");
            return Err(FileError::at("status", problem));
        }
        let unknown =
            |what| FileError::at("version", format!("is {what}; expected 1.0, 1.2 or 2.0"));
        let Scalar(Name(version)) = self.version.ok_or_else(|| unknown("missing".to_owned()))?;
        let version = match version.parse() {
            Ok(1.0) => Version::V1_0,
            Ok(1.2) => Version::V1_2,
            Ok(2.0_f64) => Version::V2_0,
            _ => return Err(unknown(format!("{version:?}"))),
        };
        if self.status.is_none() && version != Version::V2_0 {
            return Err(FileError::at("status", "is missing; expected \"completed\""));
        }
        Ok(version)
    }
}

/// A rank as the file lists it.
struct Listed {
    place: Place,
    rank: usize,
    entry: RankEntry,
}

/// Where in the file a rank is listed.
#[derive(Clone, Copy)]
enum Place {
    Device { server: usize, device: usize },
    Rank(usize),
}

impl Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Device { server, device } => write!(f, "server_list[{server}].device[{device}]"),
            Self::Rank(index) => write!(f, "rank_list[{index}]"),
        }
    }
}

fn entries<T>(field: &str, list: Option<List<T>>) -> Result<List<T>, FileError> {
    match list {
        None => Err(FileError::at(field, "is missing, and this version lists its ranks there")),
        Some(list) if list.is_empty() => Err(FileError::at(field, "is empty")),
        Some(list) => Ok(list),
    }
}

fn check_count(
    field: &str,
    count: Option<Scalar<u32>>,
    list: &str,
    length: usize,
) -> Result<(), FileError> {
    match count {
        Some(Scalar(count)) if count as usize != length => {
            Err(FileError::at(field, format!("is {count}, but {list} has {length}")))
        }
        _ => Ok(()),
    }
}

/// Checks that the ranks count up from zero, once each.
fn in_rank_order(mut listed: Vec<Listed>) -> Result<Vec<RankEntry>, FileError> {
    let bad_rank = |at: &Listed, problem| FileError::at(format!("{}.rank_id", at.place), problem);

    // The sort is stable, so of two duplicates the later one is blamed. Duplicates are sought
    // first, because each also leaves a gap.
    listed.sort_by_key(|listed| listed.rank);
    if let Some([first, again]) = listed.array_windows().find(|[a, b]| a.rank == b.rank) {
        return Err(bad_rank(again, format!("rank {} is also at {}", again.rank, first.place)));
    }
    if let Some((missing, next)) = listed.iter().enumerate().find(|(at, it)| it.rank != *at) {
        let rank = next.rank;
        let last = listed.len() - 1;
        let problem = format!("is {rank}, but rank {missing} is missing; ranks run 0 to {last}");
        return Err(bad_rank(next, problem));
    }
    Ok(listed.into_iter().map(|listed| listed.entry).collect())
}

fn topology(ranks: &[RankEntry]) -> Topology {
    let hosts = Topology::from_places(ranks.iter().map(|entry| &entry.host));
    if ranks.iter().all(|entry| entry.pod.is_none()) {
        return hosts;
    }
    // A host outside every named pod shares that level with no other.
    hosts.with_pods(|rank| ranks[rank].pod.as_ref().ok_or(rank))
}
