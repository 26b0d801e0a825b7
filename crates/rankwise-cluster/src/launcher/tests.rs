use std::collections::HashMap;

use super::*;
use crate::root::Root;
use crate::ticket::Ticket;

const BARE: &str = "RANK=1 WORLD_SIZE=2 MASTER_ADDR=ash MASTER_PORT=29500";
const TORCH: &str =
    "RANK=1 WORLD_SIZE=2 MASTER_ADDR=ash MASTER_PORT=29500 TORCHELASTIC_RUN_ID=none";
const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3";
const PMI: &str = "PMI_RANK=3 PMI_SIZE=4 PMI_FD=9";
const SLURM: &str = "SLURM_PROCID=4 SLURM_STEP_NUM_TASKS=5 SLURM_JOB_ID=7 SLURM_STEP_ID=0 \
                     SLURM_STEP_NODELIST=127.0.0.[8-9]";

/// Of two values for a variable, the first counts.
fn pairs(variables: &str) -> HashMap<String, String> {
    let pairs = variables.rsplit(' ').filter_map(|pair| pair.split_once('='));
    pairs.map(|(name, value)| (name.into(), value.into())).collect()
}

/// Each of the `layers` is what a process has added to its parent's variables, from the inside. All
/// but the first run `command`, and their numbers are their places.
fn detect_under(layers: &[&str], command: &str) -> Result<Option<Launcher>> {
    let ancestor = |at: usize| Ancestor {
        pid: at as u32,
        variables: pairs(&layers[at..].join(" ")),
        command: command.split(' ').map(String::from).collect(),
    };
    let own = ancestor(0).variables;
    let ancestors = || (1..layers.len()).map(ancestor).collect();
    nesting::innermost(&|name| own.get(name).cloned(), &ancestors)
}

fn detect(variables: &str) -> Result<Option<Launcher>> {
    detect_under(&[variables], "")
}

fn launcher(variables: &str) -> Launcher {
    detect(variables).unwrap().unwrap()
}

fn size_under(layers: &[&str]) -> usize {
    detect_under(layers, "launcher").unwrap().unwrap().size
}

fn bootstrap(variables: &str, network: Network) -> Result<Bootstrap> {
    let launcher = launcher(variables);
    let mut ticket = Ticket::new(launcher.rank, launcher.size, Root::Launcher(launcher));
    ticket.network = network;
    Bootstrap::of(&ticket, &ticket.wait_policy())
}

#[test]
fn without_ancestors_the_usual_order_gives_both_rank_and_size() {
    let nested = [TORCH, OPEN_MPI, PMI, SLURM];
    for (at, name) in ["torchrun", "Open MPI", "PMI", "Slurm"].into_iter().enumerate() {
        let found = launcher(&nested[at..].join(" "));
        assert_eq!((found.name(), found.rank(), found.size()), (name, at + 1, at + 2));
    }
    assert_eq!(launcher(&format!("PMI_FD= {PMI} {SLURM}")).name(), "Slurm");
}

#[test]
fn ancestors_show_the_innermost_launcher_in_any_order() {
    let launchers = [TORCH, OPEN_MPI, PMI, SLURM];
    for (inner, size) in launchers.into_iter().zip(2..) {
        for outer in launchers.into_iter().filter(|&outer| outer != inner) {
            assert_eq!(size_under(&["", inner, outer, ""]), size, "{inner} in {outer}");
        }
    }
    // srun has copied the variables of the launcher around it.
    assert_eq!(size_under(&["", &format!("{SLURM} SLURM_TASK_PID=1 {TORCH}")]), 5);
}

#[test]
fn a_containers_variables_yield_to_a_launcher_and_a_scripts_do_not() {
    for (launcher, size) in [(OPEN_MPI, 3), (PMI, 4), (SLURM, 5)] {
        for container in ["RANK=0 WORLD_SIZE=1", "RANK=0 WORLD_SIZE=8", "RANK=x WORLD_SIZE=", BARE]
        {
            assert_eq!(size_under(&[launcher, container]), size);
            assert_eq!(size_under(&[&format!("{launcher} {container}")]), size);
        }
        assert_eq!(size_under(&["RANK=0 WORLD_SIZE=1", launcher]), size);
        assert_eq!(size_under(&[BARE, launcher]), 2);
    }
    let repeated = format!("RANK=4 WORLD_SIZE=5 {BARE}");
    for layers in [&["", &repeated, SLURM][..], &[&format!("{repeated} {SLURM}")]] {
        assert_eq!(detect_under(layers, "wrapper").unwrap().unwrap().name, "Slurm");
    }
    let one_task = format!("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 {SLURM}");
    assert_eq!(size_under(&[&format!("{BARE} {one_task}")]), 2);
    assert_eq!(size_under(&["PMI_RANK=0 PMI_SIZE=1 PMI_FD=9", BARE]), 1);
    assert_eq!(size_under(&[BARE]), 2);
}

#[test]
fn a_launcher_that_tells_no_size_forbids_running_alone() {
    for mark in ["PMI_ID", "PMI_RANK", "PALS_RANKID", "ALPS_APP_PE"] {
        let found = launcher(&format!("{mark}=0 RANK=0 WORLD_SIZE=1"));
        let failure = found.check_size().unwrap_err().to_string();
        assert!(failure.contains(mark) && failure.contains("RANKWISE_SIZE=1"), "{failure}");
    }
    assert_eq!(launcher(&format!("PALS_RANKID=4 {SLURM}")).size(), 5);
    assert_eq!(launcher("FLUX_TASK_RANK=1 FLUX_JOB_SIZE=6").size(), 6);
}

#[test]
fn only_what_is_typed_at_a_steps_prompt_runs_alone() {
    let step = format!("SLURM_PROCID=0 SLURM_PTY_PORT=4000 SLURM_TASK_PID=1 {SLURM}");
    let size = |command| detect_under(&["", &step], command).unwrap().unwrap().size;
    assert_eq!(
        ["/bin/bash", "-zsh", "bash -il", "bash --rcfile x", "python3.12"].map(size),
        [1; 5]
    );
    assert_eq!(["bash job.sh", "sh -c ./job", "python3 job.py", "./job"].map(size), [5; 4]);
}

#[test]
fn attempts_differ_where_all_ranks_are_told_so() {
    let one_node = format!("LOCAL_WORLD_SIZE=2 {TORCH}");
    let changes = [
        (&*one_node, "TORCHELASTIC_RESTART_COUNT=1"),
        (TORCH, "TORCHELASTIC_RUN_ID=other"),
        (OPEN_MPI, "PMIX_NAMESPACE=other"),
        (SLURM, "SLURM_RESTART_COUNT=1"),
        (SLURM, "SLURM_STEP_ID=1"),
    ];
    for (job, change) in changes {
        assert_ne!(launcher(job).attempt, launcher(&format!("{change} {job}")).attempt, "{change}");
    }
    let error_file = "TORCHELASTIC_ERROR_FILE=/logs/attempt_1/0/error.json";
    let restarted = launcher(&format!("TORCHELASTIC_RESTART_COUNT=1 {error_file} {TORCH}"));
    assert_eq!(restarted.attempt, launcher(TORCH).attempt);
    assert_eq!(restarted.next_attempt, Some("/logs/attempt_2".into()));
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
    assert_eq!(launcher(BARE).way, Way::At(Address::network("ash", 29500)));
}

#[test]
fn a_step_has_ports_of_its_own_within_those_allowed() {
    let ports = |change: &str, allowed| {
        let network = Network { ports: allowed, ..Network::default() };
        let Ok(Bootstrap::FirstFree { addresses, .. }) =
            bootstrap(&format!("{change} {SLURM}"), network)
        else {
            panic!("it has several hosts");
        };
        assert!(addresses.iter().all(|it| it.to_string().starts_with("127.0.0.8:")));
        let mut ports: Vec<_> = addresses.iter().filter_map(Address::port).collect();
        ports.sort();
        ports
    };
    assert_ne!(ports("", None), ports("SLURM_STEP_ID=1", None));
    assert_ne!(ports("", None), ports("SLURM_JOB_ID=8", None));
    assert_eq!(ports("SLURM_STEP_RESV_PORTS=12000-12001,12010", None), [12000, 12001]);
    assert_eq!(ports("", Some(5000..=5002)), [5000, 5001, 5002]);
}
