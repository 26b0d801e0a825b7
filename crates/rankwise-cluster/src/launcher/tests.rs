use super::*;
use crate::{Network, Root};

const TORCH: &str = "RANK=1 WORLD_SIZE=2 MASTER_ADDR=ash MASTER_PORT=29500";
const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3";
const PMI: &str = "PMI_RANK=3 PMI_SIZE=4 PMI_FD=9";
const SLURM: &str = "SLURM_PROCID=4 SLURM_STEP_NUM_TASKS=5 SLURM_JOB_ID=7 SLURM_STEP_ID=0 \
                     SLURM_STEP_NODELIST=node[08-11]";

/// Of two values for a variable, the first counts.
fn detect(variables: &str) -> Result<Option<Launcher>> {
    let pairs = || variables.split(' ').filter_map(|pair| pair.split_once('='));
    Launcher::among(&|name| pairs().find(|pair| pair.0 == name).map(|pair| pair.1.into()))
}

fn launcher(variables: &str) -> Launcher {
    detect(variables).unwrap().unwrap()
}

fn venue(variables: &str, network: Network) -> Result<Venue> {
    let launcher = launcher(variables);
    let mut ticket = Ticket::new(launcher.rank, launcher.size, Root::Launcher(launcher));
    ticket.network = network;
    Venue::of(&ticket)
}

#[test]
fn the_innermost_launcher_gives_both_rank_and_size() {
    let nested = [TORCH, OPEN_MPI, PMI, SLURM];
    for (at, name) in ["torchrun", "Open MPI", "PMI", "Slurm"].into_iter().enumerate() {
        let found = launcher(&nested[at..].join(" "));
        assert_eq!((found.name(), found.rank(), found.size()), (name, at + 1, at + 2));
    }
    assert_eq!(launcher(&format!("PMI_FD= {PMI} {SLURM}")).name(), "Slurm");
}

#[test]
fn a_batch_script_or_a_stray_variable_is_no_job() {
    let interactive = format!("SLURM_STEP_ID=4294967290 {SLURM}");
    let batch = "SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_ID=7";
    for variables in ["", batch, &interactive, "RANK=captain", "WORLD_SIZE=large", "PMI_FD=x"] {
        assert_eq!(detect(variables).unwrap(), None, "{variables}");
    }
}

#[test]
fn a_malformed_variable_is_named() {
    let failure = |change: &str| detect(&format!("{change} {TORCH}")).unwrap_err().to_string();
    assert_eq!(failure("RANK=-1"), r#"under torchrun, RANK is "-1", which is no number in range"#);
    assert!(failure("MASTER_PORT=70000").contains(r#"MASTER_PORT is "70000""#));
    assert!(failure("RANK=2").ends_with("there can be no rank 2 of 2"));
    assert_eq!(launcher(&format!("RANK=\"1\"\r {TORCH}")), launcher(TORCH));
}

#[test]
fn without_an_agent_rank_0_takes_the_master_port() {
    assert_eq!(launcher(TORCH).way, Way::At(Address::network("ash", 29500)));
}

#[test]
fn open_mpi_across_hosts_asks_for_a_root() {
    let spread = format!("{OPEN_MPI} OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_NAMESPACE=job");
    assert!(!launcher(&spread).can_meet());
    let failure = venue(&spread, Network::default()).err().unwrap().to_string();
    assert!(failure.contains("-x RANKWISE_ROOT=HOST:PORT"), "{failure}");
}

#[test]
fn the_first_host_is_found_in_each_form_of_list() {
    let lists = [
        ("ash", "ash"),
        ("ash,elm[1-2]", "ash"),
        ("node[001,007-015]", "node001"),
        ("gpu-a[09-12],gpu-b3", "gpu-a09"),
        ("rack[1-2]-node[3,5].ib,login", "rack1-node3.ib"),
    ];
    for (list, host) in lists {
        assert_eq!(slurm::first_host(list).as_deref(), Some(host));
    }
    assert_eq!(["", "node[1-"].map(slurm::first_host), [None, None]);
}

#[test]
fn a_step_has_ports_of_its_own_within_those_allowed() {
    let ports = |change: &str, allowed| {
        let network = Network { ports: allowed, ..Network::default() };
        let Ok(Venue::FirstFree { addresses, .. }) = venue(&format!("{change} {SLURM}"), network)
        else {
            panic!("it has several hosts");
        };
        assert!(addresses.iter().all(|it| it.to_string().starts_with("node08:")));
        let mut ports: Vec<_> = addresses.iter().filter_map(Address::port).collect();
        ports.sort();
        ports
    };
    assert_ne!(ports("", None), ports("SLURM_STEP_ID=1", None));
    assert_ne!(ports("", None), ports("SLURM_JOB_ID=8", None));
    assert_eq!(ports("SLURM_STEP_RESV_PORTS=12000-12001,12010", None), [12000, 12001]);
    assert_eq!(ports("", Some(5000..=5002)), [5000, 5001, 5002]);
}
