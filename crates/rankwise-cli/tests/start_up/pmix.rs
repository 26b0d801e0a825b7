//! Under Open MPI's `mpirun` and `prterun`, whose `libpmix` is on no search path.

use std::ffi::{CStr, CString, c_int, c_void};
use std::path::Path;
use std::process::Command;
use std::{env, fs, mem};

use nix::libc;

use crate::hosts::Host;
use crate::rank::{self, as_rank, assert_failed, assert_job, installed, program};
use crate::slurm::Slurm;
use crate::support::{Running, command, finish, wait_until};

/// With no home, so that only the launcher can carry a secret.
///
/// PMIx 5.0.8's server answers `PMIx_Finalize` before it notes it. If the thread that sends the
/// answer preempts it there, the rank counts as lost, and a later fence hangs. `chrt` prevents that.
fn across(hosts: &[Host; 2], launcher: &str, words: &str) -> Command {
    let ssh = hosts[0].ssh_to(&hosts[1]);
    let words = format!(
        "HOME=/nowhere chrt --batch 0 {} --allow-run-as-root --prtemca plm_ssh_agent {ssh} \
         --prtemca prte_if_include lan0 --host node1:2,node2:2 --map-by node:oversubscribe {words}",
        installed("openmpi", launcher)
    );
    hosts[0].command(&words)
}

#[test]
#[ignore = "needs root and Open MPI"]
fn pmix_carries_address_and_secret_across_hosts() {
    as_rank(rank::join_twice);
    let hosts = Host::pair();
    hosts[0].add_many_addresses();
    for launcher in ["mpirun", "prterun"] {
        let finished = finish(across(&hosts, launcher, "-n 3").args(program()));
        assert_job(&[finished], &[&[0, 2], &[1]]);
    }
    let by_root = "-n 3 -x RANKWISE_ROOT=10.77.0.1:29500 -x RANKWISE_SECRET=sesame";
    assert_job(&[finish(across(&hosts, "mpirun", by_root).args(program()))], &[&[0, 2], &[1]]);
}

#[test]
#[ignore = "needs root and Open MPI"]
fn a_script_can_run_two_programs_in_turn() {
    as_rank(|| rank::exercise(&rankwise::Communicator::from_env()?));
    let hosts = Host::pair();
    // So rank 1 asks while only the first program has given an id.
    let script = r#""$@" > /dev/null && { [ $PMIX_RANK = 1 ] || sleep 0.5; } && "$@""#;
    let mut job = across(&hosts, "mpirun", "-n 2 sh -c");
    assert_job(&[finish(job.args([script, "sh"]).args(program()))], &[&[0], &[1]]);
}

#[test]
#[ignore = "needs root and Open MPI"]
fn late_ranks_are_named_in_warnings() {
    as_rank(|| {
        if env::var("PMIX_RANK") == env::var("LATE") {
            wait_until(|| Path::new(&env::var("NAMED").unwrap()).exists());
        }
        rank::join_twice()
    });
    let hosts = Host::pair();
    for late in [0, 1] {
        let named = hosts[0].path(&format!("named{late}")).display().to_string();
        let words = format!("-n 3 -x RANKWISE_WARN_AFTER=0.3 -x LATE={late} -x NAMED={named}");
        let job = Running::start(across(&hosts, "mpirun", &words).args(program()));
        job.await_complaint(&format!("at start-up for rank {late}"));
        fs::write(named, "").unwrap();
        assert_job(&[job.finish()], &[&[0, 2], &[1]]);
    }
}

/// Shows in a failed test's output where each rank of which job had got to.
fn announce(step: &str) {
    let launcher = if env::var_os("SLURM_JOB_ID").is_some() { "srun" } else { "mpirun" };
    let [rank, first] = ["PMIX_RANK", "FIRST"].map(|name| env::var(name).unwrap());
    // One write, so that the lines of ranks don't mix.
    let line = format!("rank {rank} under {launcher}, with {first} first: {step}\n");
    print!("{line}");
}

/// Calls a function of Open MPI's, with `MPI_COMM_WORLD` or else with null pointers.
fn mpi(function: &CStr, on_world: bool) {
    type Function = unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int;
    announce(function.to_str().unwrap());
    let path = CString::new(format!("{}/libmpi.so", env::var("MPI_FOLDER").unwrap())).unwrap();
    // SAFETY: it is an MPI library, and each function that is called takes at most these pointers.
    unsafe {
        let library = libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL);
        let function: Option<Function> = mem::transmute(libc::dlsym(library, function.as_ptr()));
        let world = on_world.then(|| libc::dlsym(library, c"ompi_mpi_comm_world".as_ptr()));
        assert_eq!(function.unwrap()(world.unwrap_or_default(), std::ptr::null_mut()), 0);
    }
}

#[test]
#[ignore = "needs root, Open MPI and Slurm"]
fn the_program_may_use_open_mpi_before_or_after_it_joins() {
    as_rank(|| {
        let is_mpi_first = env::var("FIRST").unwrap() == "mpi";
        if !is_mpi_first {
            rank::join_twice()?;
        }
        mpi(c"MPI_Init", false);
        if is_mpi_first {
            rank::join_twice()?;
        }
        mpi(c"MPI_Barrier", true);
        mpi(c"MPI_Finalize", false);
        announce("exit");
        Ok(())
    });
    let hosts = Host::pair();
    // Its server has an older `libpmix` than Open MPI needs.
    let slurm = Slurm::start(&hosts, &["10.77.0.1", "10.77.0.2"]);
    let folder = installed("openmpi", "mpirun").replace("bin/mpirun", "lib");
    for first in ["mpi", "rankwise"] {
        let variables = format!(
            "env FIRST={first} MPI_FOLDER={folder} OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,tcp \
             OMPI_MCA_btl_tcp_if_include=lan0"
        );
        for mut job in [across(&hosts, "mpirun", "-n 2"), slurm.on(0, "srun --mpi=pmix -N 2")] {
            assert_job(&[finish(job.args(variables.split(' ')).args(program()))], &[&[0], &[1]]);
        }
    }
}

#[test]
fn a_rank_that_cannot_reach_its_launcher_does_not_run_alone() {
    as_rank(rank::join_twice);
    let start = |variables: &str| finish(command("env").args(variables.split(' ')).args(program()));
    for variables in
        ["PMI_ID=1 PMI_PORT=localhost:1", "PALS_RANKID=0", "PMIX_RANK=0 PMIX_NAMESPACE=gone"]
    {
        assert_failed(&start(variables), "the job's other ranks can't be found");
        assert_job(&[start(&format!("{variables} RANKWISE_SIZE=1"))], &[&[0]]);
    }
}
