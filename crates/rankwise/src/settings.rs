//! The one table of settings, which reads the environment and feeds the manual.

mod environment;
mod spelling;

use std::fmt::Display;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use rankwise_topology::MAX_RANKS;

use crate::{Config, Elastic, Secret, Transport};

const PREFIX: &str = "RANKWISE_";

type Parsed<T> = std::result::Result<T, String>;

/// An environment variable that sets a field of [`Config`].
#[derive(Debug)]
pub struct Setting {
    /// Its name after `RANKWISE_`.
    pub name: &'static str,
    /// What holds when it is unset or empty.
    pub default: &'static str,
    /// What it does, in Markdown.
    pub meaning: &'static str,
    apply: fn(&mut Config, &str) -> Parsed<()>,
}

impl Setting {
    /// Every setting.
    pub const ALL: &[Self] = &[
        Self {
            name: "RANK",
            default: "the launcher's, or 0",
            meaning: "This process's rank, from 0.",
            apply: |config, text| number(text, 0, MAX_RANKS - 1).map(|it| config.rank = it),
        },
        Self {
            name: "SIZE",
            default: "the launcher's, the rank table's, or 1",
            meaning: "The number of ranks, up to 1,048,576.",
            apply: |config, text| number(text, 1, MAX_RANKS).map(|it| config.size = it),
        },
        Self {
            name: "ELASTIC",
            default: "`off`",
            meaning: "With `on` the job [takes newcomers](elastic.md), and a rank that finds it running \
                      asks to join it. With `replace` a process only asks to join, under its rank, and \
                      with `join` under any.",
            apply: |config, text| {
                let newcomer =
                    one_of(text, &[("replace", Elastic::Replace), ("join", Elastic::Join)]);
                let switched =
                    || switch(text).map(|it| if it { Elastic::On } else { Elastic::Off });
                let elastic = newcomer.or_else(|_| switched());
                elastic
                    .map(|it| config.elastic = it)
                    .map_err(|_| "write off, on, replace or join".into())
            },
        },
        Self {
            name: "ROOT",
            default: "the launcher's or the rank table's",
            meaning: "Where rank 0 listens: `host:port`, or `@name` for a job on one host.",
            apply: |config, text| parse(text).map(|it| config.root = Some(it)),
        },
        Self {
            name: "SECRET",
            default: "the launcher's, or that in `~/.rankwise-secret`",
            meaning: "What each connection must prove that it knows.",
            apply: |config, text| {
                config.secret = Secret::new(text);
                Ok(())
            },
        },
        Self {
            name: "ENCRYPTION",
            default: "`on`",
            meaning: "Whether TCP between hosts is [encrypted](security.md). `off` is for trusted \
                      fabrics, and all ranks must agree.",
            apply: |config, text| switch(text).map(|it| config.encryption = it),
        },
        Self {
            name: "HOST",
            default: "none",
            meaning: "Ranks with different names here are treated as on different hosts.",
            apply: |config, text| parse(text).map(|it| config.host = it),
        },
        Self {
            name: "DOMAIN",
            default: "by cache or NUMA node",
            meaning: "A host's ranks with the same name here form a domain, which is a level of the \
                      composed templates. One name for all leaves hosts undivided.",
            apply: |config, text| parse(text).map(|it| config.domain = it),
        },
        Self {
            name: "POD",
            default: "none",
            meaning: "Hosts with the same name here form a pod.",
            apply: |config, text| parse(text).map(|it| config.pod = it),
        },
        Self {
            name: "IFNAME",
            default: "all that work",
            meaning: "The network interface for TCP, over which RDMA is set up too. A list, with \
                      commas, is [used side by side](networks.md).",
            apply: |config, text| parse(text).map(|it| config.ifname = Some(it)),
        },
        Self {
            name: "ADDRESS",
            default: "all of the host's",
            meaning: "The IP address at which peers are told to call this rank. Behind NAT it \
                      needn't be the host's own.",
            apply: |config, text| ip(text).map(|it| config.address = Some(it)),
        },
        Self {
            name: "PORTS",
            default: "any free port",
            meaning: "The TCP ports that ranks may listen on, as in `40000-40100`. Each rank of a \
                      host takes one.",
            apply: |config, text| ports(text).map(|it| config.ports = Some(it)),
        },
        Self {
            name: "TRANSPORT",
            default: "`auto`",
            meaning: "`auto` is shared memory within a host, and between hosts RDMA if all ranks \
                      have it and else TCP. `shm`, `tcp` or `rdma` uses that alone.",
            apply: |config, text| {
                use Transport::*;
                let choices = [("auto", Auto), ("shm", Shm), ("tcp", Tcp), ("rdma", Rdma)];
                one_of(text, &choices).map(|it| config.transport = it)
            },
        },
        Self {
            name: "SINGLE_COPY",
            default: "For windows, where ranks outnumber cores",
            meaning: "Whether peers on the host reach ordinary buffers by the kernel's copies, where \
                      it allows that: for large messages, and for MPI's windows.",
            apply: |config, text| switch(text).map(|it| config.single_copy = Some(it)),
        },
        Self {
            name: "RDMA_DEVICE",
            default: "all",
            meaning: "The RDMA ports to choose from: a list, with commas, of `DEVICE` or \
                      `DEVICE:PORT`, as in `mlx5_0,mlx5_2:1`.",
            apply: |config, text| {
                let names = text.split([',', ' ']).filter(|name| !name.is_empty());
                config.rdma_device = names.map(String::from).collect();
                Ok(())
            },
        },
        Self {
            name: "RDMA_GID_INDEX",
            default: "a routable GID, or the LID",
            meaning: "The entry of the port's GID table to send from, 0 to 255.",
            apply: |config, text| number(text, 0, 255).map(|it| config.rdma_gid_index = Some(it)),
        },
        Self {
            name: "RDMA_PKEY",
            default: "the first with full membership",
            meaning: "The entry of the port's table of partition keys to send with, 0 to 65535.",
            apply: |config, text| number(text, 0, u16::MAX).map(|it| config.rdma_pkey = Some(it)),
        },
        Self {
            name: "RDMA_TIMEOUT",
            default: "18",
            meaning: "A packet is sent again after 4.096 µs times 2 to this power, 1 to 31.",
            apply: |config, text| number(text, 1, 31).map(|it| config.rdma_timeout = it),
        },
        Self {
            name: "RDMA_RETRIES",
            default: "7",
            meaning: "How often a packet is sent again before the link fails, 0 to 7.",
            apply: |config, text| number(text, 0, 7).map(|it| config.rdma_retries = it),
        },
        Self {
            name: "RDMA_TRAFFIC_CLASS",
            default: "0",
            meaning: "On RoCE v2, the IP header's DSCP and ECN bits, 0 to 255.",
            apply: |config, text| number(text, 0, 255).map(|it| config.rdma_traffic_class = it),
        },
        Self {
            name: "RDMA_SERVICE_LEVEL",
            default: "0",
            meaning: "The packets' priority on the link, 0 to 15.",
            apply: |config, text| number(text, 0, 15).map(|it| config.rdma_service_level = it),
        },
        Self {
            name: "GPU_PEER_ACCESS",
            default: "`on`",
            meaning: "Whether peers on the host read this rank's device memory directly. With \
                      `off`, device data goes through host memory.",
            apply: |config, text| switch(text).map(|it| config.gpu_peer_access = it),
        },
        Self {
            name: "GPU_PLAN_KERNEL",
            default: "`on`, unless ranks take turns on a GPU",
            meaning: "Whether each call on a GPU is one kernel, which waits for those of its peers. \
                      Turn it on for processes that share a GPU under MPS.",
            apply: |config, text| switch(text).map(|it| config.gpu_plan_kernel = Some(it)),
        },
        Self {
            name: "GPU_WATCHDOG",
            default: "`on` under PyTorch, after 30 s under NCCL, and else `off`",
            meaning: "Whether a fault in a call on a GPU's stream ends the process, before the \
                      stream can go on with a wrong result.",
            apply: |config, text| switch(text).map(|it| config.gpu_watchdog = Some(it)),
        },
        Self {
            name: "RETRIES",
            default: "0, which is off",
            meaning: "How often a broken network link is tried anew, over a backup address or \
                      device if there is one, before its calls fail. Up to 1,000,000.",
            apply: |config, text| number(text, 0, 1_000_000).map(|it| config.retries = it),
        },
        Self {
            name: "RETRY_WAIT",
            default: "2",
            meaning: "The seconds that a connection may be silent before it counts as broken, and \
                      that each try has.",
            apply: |config, text| seconds(text).map(|it| config.retry_wait = it),
        },
        Self {
            name: "TEMPLATE",
            default: "the cheapest",
            meaning: "Forces templates: a list, with commas, of \
                      `[COLLECTIVE=]TEMPLATE[:LEVEL=TEMPLATE]…`, as in `ring` or \
                      `all_reduce=pipeline:host=mesh:pod=nhr,barrier=tree`. Without a collective \
                      it holds for each call that it suits. With one, a call that it doesn't suit \
                      is an error.",
            apply: |config, text| parse(text).map(|it| config.template = Some(it)),
        },
        Self {
            name: "REPRODUCIBLE",
            default: "`off`",
            meaning: "Reduces as a serial loop over the ranks would, so that the bits of a result \
                      depend only on the inputs, not on size, position, transport or placement.",
            apply: |config, text| switch(text).map(|it| config.reproducible = it),
        },
        Self {
            name: "WIRE_TYPE",
            default: "`f32`",
            meaning: "With `bf16` or `f16`, sums and averages of f32 \
                      [cross hosts as that type](networks.md#a-narrower-type), which is lossy.",
            apply: |config, text| parse(text).map(|it| config.wire_type = it),
        },
        Self {
            name: "TUNING",
            default: "built-in costs",
            meaning: "A file of link costs from `rankwise tune`, by which templates are priced.",
            apply: |config, text| parse(text).map(|it| config.tuning = Some(it)),
        },
        Self {
            name: "RANK_TABLE",
            default: "none",
            meaning: "A rank table, which gives each rank's `HOST`, `POD` and `ADDRESS`, and the \
                      job's `SIZE` and `ROOT`.",
            apply: |config, text| parse(text).map(|it| config.rank_table = Some(it)),
        },
        Self {
            name: "TIMEOUT",
            default: "1800",
            meaning: "The seconds that start-up or a call may go without progress.",
            apply: |config, text| seconds(text).map(|it| config.timeout = it),
        },
        Self {
            name: "WARN_AFTER",
            default: "60",
            meaning: "The seconds that start-up or a call may wait for other ranks to enter it \
                      before a warning names them.",
            apply: |config, text| seconds(text).map(|it| config.warn_after = it),
        },
        Self {
            name: "HEARTBEAT_TIMEOUT",
            default: "30",
            meaning: "The seconds that a rank may answer no heartbeat before it is lost, and at \
                      least 1. A rank answers while it computes, but not in a debugger.",
            apply: |config, text| seconds(text).map(|it| config.heartbeat_timeout = it),
        },
        Self {
            name: "LOG",
            default: "`warn`",
            meaning: "How much the command, the Python package and the MPI library log: `error`, `warn`, `info`, `debug` or `trace`.",
            apply: |config, text| parse(text).map(|it| config.log = it),
        },
        Self {
            name: "TRACE",
            default: "none",
            meaning: "A file for a [timeline](tracing.md) of all ranks, which Perfetto opens. It is \
                      overwritten.",
            apply: |config, text| parse(text).map(|it| config.trace = Some(it)),
        },
    ];
}

fn parse<T: FromStr<Err: ToString>>(text: &str) -> Parsed<T> {
    text.parse().map_err(|why: T::Err| why.to_string())
}

fn number<T: FromStr + PartialOrd + Display>(text: &str, least: T, most: T) -> Parsed<T> {
    let number = text.parse().ok().filter(|number| least <= *number && *number <= most);
    number.ok_or_else(|| format!("write a whole number from {least} to {most}"))
}

fn ip(text: &str) -> Parsed<IpAddr> {
    let ip = text.trim_matches(['[', ']']).parse().ok();
    ip.filter(|ip: &IpAddr| !ip.is_unspecified()).ok_or_else(|| {
        "write an IP address that peers can call, without a port, as in 10.0.0.7 or fd00::7".into()
    })
}

fn ports(text: &str) -> Parsed<RangeInclusive<u16>> {
    let ends = ["-", ":", "..", " "].iter().find_map(|between| text.split_once(between));
    let (first, last) = ends.unwrap_or((text, text));
    match [first, last].map(|end| end.trim().parse()) {
        [Ok(first @ 1..), Ok(last)] if first <= last => Ok(first..=last),
        _ => Err("write the first and last port, from 1 to 65535, as in 40000-40100".into()),
    }
}

fn seconds(text: &str) -> Parsed<Duration> {
    let seconds = text.strip_suffix('s').unwrap_or(text).trim_end().parse().ok();
    let duration = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration
        .filter(|it| !it.is_zero())
        .ok_or_else(|| "write seconds above zero, as in 30 or 0.5".into())
}

fn switch(text: &str) -> Parsed<bool> {
    let pairs = [["on", "off"], ["1", "0"], ["true", "false"], ["yes", "no"]];
    one_of(text, pairs.map(|[on, off]| [(on, true), (off, false)]).as_flattened())
}

fn one_of<T: Copy>(text: &str, choices: &[(&str, T)]) -> Parsed<T> {
    let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
    chosen.map(|&(_, value)| value).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
        format!("write one of {}", names.join(", "))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Error, Result};

    fn read(variables: &[(&str, &str)]) -> Result<Config> {
        let variable = |name: &str| variables.iter().find(|it| it.0 == name).map(|it| it.1.into());
        Config::from_variables(variable, || Ok(None))
    }

    #[test]
    fn ports_and_addresses_read_as_other_programs_write_them() {
        for text in ["400-410", "400 - 410", "400:410", "400..410", "400 410"] {
            assert_eq!(read(&[("PORTS", text)]).unwrap().ports, Some(400..=410), "{text}");
        }
        assert_eq!(read(&[("PORTS", "400")]).unwrap().ports, Some(400..=400));
        assert_eq!(read(&[("ADDRESS", "[fd00::7]")]).unwrap().address, "fd00::7".parse().ok());
    }

    #[test]
    fn values_read_the_same_with_spaces_quotes_and_capitals() {
        let variables = [
            ("RANK", " 1\r"),
            ("SIZE", "\"4\""),
            ("TRANSPORT", "TCP"),
            ("TIMEOUT", "2.5s"),
            ("ROOT", ""),
            ("RDMA_DEVICE", "mlx5_0, mlx5_2:1,"),
        ];
        let config = read(&variables).unwrap();
        assert_eq!((config.rank, config.size, config.transport), (1, 4, Transport::Tcp));
        assert_eq!((config.timeout, config.root), (Duration::from_millis(2500), None));
        assert_eq!(config.rdma_device, ["mlx5_0", "mlx5_2:1"]);
    }

    #[test]
    fn a_malformed_value_is_named_with_its_variable() {
        let malformed = [
            ("RANK", "-1"),
            ("SIZE", "0"),
            ("SIZE", "99999999"),
            ("ELASTIC", "grow"),
            ("ROOT", "node1"),
            ("ADDRESS", "0.0.0.0"),
            ("ADDRESS", "10.0.0.7:80"),
            ("PORTS", "410-400"),
            ("PORTS", "0-10"),
            ("PORTS", "400,410"),
            ("TRANSPORT", "udp"),
            ("SINGLE_COPY", "maybe"),
            ("TIMEOUT", "0"),
            ("TIMEOUT", "nan"),
            ("TIMEOUT", "5ms"),
            ("LOG", "loud"),
            ("RDMA_GID_INDEX", "256"),
            ("RDMA_TIMEOUT", "0"),
            ("RDMA_TIMEOUT", "32"),
            ("RDMA_RETRIES", "8"),
            ("RDMA_TRAFFIC_CLASS", "-1"),
            ("RDMA_SERVICE_LEVEL", "16"),
            ("ENCRYPTION", "tls"),
            ("RETRIES", "-1"),
            ("RETRY_WAIT", "0"),
        ];
        for (name, value) in malformed {
            let message = read(&[(name, value)]).unwrap_err().to_string();
            assert!(
                message.starts_with(&format!("RANKWISE_{name}: {value:?} won't do; ")),
                "{message}"
            );
        }
    }

    #[test]
    fn rank_and_size_come_together() {
        assert!(matches!(read(&[("RANK", "0")]), Err(Error::Setting { name: "SIZE", .. })));
        assert!(matches!(read(&[("SIZE", "2")]), Err(Error::Setting { name: "RANK", .. })));
    }
}
