//! `rankwise run`, with shell scripts as ranks.

use std::io::{self, Write};
use std::process::{Command, Stdio};

use nix::sched::{CpuSet, sched_getaffinity};
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, getpgid};

use crate::support::{RANKWISE, Running, command, finish, rankwise, sorted, state, wait_until};

fn run(flags: &str, script: &str) -> Command {
    let mut command = rankwise(&format!("run {flags} -- sh -c"));
    command.arg(script);
    command
}

#[test]
fn each_rank_learns_its_place_and_no_outer_jobs() {
    let script = "echo $RANKWISE_RANK/$RANKWISE_SIZE ${RANKWISE_HOST-none} $OTHER";
    let outer = [("RANKWISE_RANK", "7"), ("RANKWISE_HOST", "7"), ("OTHER", "kept")];
    let lines = sorted(finish(run("-n 2", script).envs(outer)).success());
    assert_eq!(lines, ["0/2 none kept", "1/2 none kept"]);
}

#[test]
fn hosts_and_pods_are_numbered() {
    let script = "echo $RANKWISE_RANK/$RANKWISE_SIZE $RANKWISE_HOST $RANKWISE_POD";
    let lines = sorted(finish(&mut run("--hosts 2,1/1", script)).success());
    assert_eq!(lines, ["0/4 0 0", "1/4 0 0", "2/4 1 0", "3/4 2 1"]);
}

#[test]
fn each_job_has_a_root_and_a_secret_of_its_own() {
    for (variable, start) in [("ROOT", "@rankwise-"), ("SECRET", "")] {
        let job = || finish(&mut run("-n 2", &format!("echo $RANKWISE_{variable}"))).success();
        let (first, second) = (job(), job());
        assert_eq!(first[0], first[1]);
        assert_ne!(first[0], second[0]);
        let random = first[0].strip_prefix(start).unwrap();
        assert!(random.len() >= 16 && random.chars().all(|c| c.is_ascii_hexdigit()));
    }
}

#[test]
fn arguments_and_both_outputs_pass_through() {
    let script = r#"printf '<%s>\n' "$@"; echo oops >&2"#;
    let finished = finish(run("-n 1", script).args(["sh", "a b", "", "--", "--bind"]));
    assert_eq!(finished.stdout, ["<a b>", "<>", "<-->", "<--bind>"]);
    assert_eq!(finished.stderr, ["oops"]);
}

#[test]
fn only_rank_0_gets_the_input() {
    let script = r#"read line; echo "$RANKWISE_RANK:$line""#;
    let mut job = Running::start(run("-n 3", script).stdin(Stdio::piped()));
    assert_eq!(job.lines(2), ["1:", "2:"]);
    writeln!(job.child.stdin.as_mut().unwrap(), "hello").unwrap();
    assert_eq!(job.finish().success(), ["0:hello"]);
}

#[test]
fn a_failure_gives_the_others_time_then_term_then_kill() {
    let script = "case $RANKWISE_RANK in
        0) trap 'echo reported; exit 9' USR1; echo $RANKWISE_RANK $$; sleep 600 & wait;;
        1) trap 'echo terminated; exit' TERM; echo $RANKWISE_RANK $$; sleep 600 & wait;;
        2) trap '' TERM USR1; echo $RANKWISE_RANK $$; exec sleep 600;;
        3) trap 'exit 3' USR1; echo $RANKWISE_RANK $$; sleep 600 & wait;;
    esac";
    let job = Running::start(&mut run("-n 4", script));
    let ranks: Vec<_> = job.pids(4).into_iter().skip(1).step_by(2).collect();
    kill(ranks[3], Signal::SIGUSR1).unwrap();
    wait_until(|| state(ranks[3]).is_none());
    kill(ranks[0], Signal::SIGUSR1).unwrap();

    let finished = job.finish();
    assert_eq!(finished.code, Some(3));
    assert_eq!(sorted(finished.stdout), ["reported", "terminated"]);
    assert_eq!(finished.stderr, ["rankwise: rank 3 exited with code 3; ending the other ranks"]);
    assert_eq!(state(ranks[2]), None);
}

#[test]
fn the_first_failure_counts_even_when_two_are_seen_at_once() {
    let job = Running::start(&mut run("-n 2", "echo $RANKWISE_RANK $$ $PPID; exec sleep 600"));
    let [_, rank_0, supervisor, _, rank_1, _] = job.pids(2)[..] else { panic!() };
    wait_until(|| getpgid(Some(supervisor)) == Ok(supervisor));
    kill(supervisor, Signal::SIGSTOP).unwrap();
    wait_until(|| state(supervisor) == Some('T'));
    for (rank, signal) in [(rank_1, Signal::SIGKILL), (rank_0, Signal::SIGTERM)] {
        kill(rank, signal).unwrap();
        wait_until(|| state(rank) == Some('Z'));
    }
    kill(supervisor, Signal::SIGCONT).unwrap();
    assert_eq!(job.finish().code, Some(128 + 9));
}

#[test]
fn death_by_a_signal_is_128_and_its_number() {
    for (signal, text) in [(9, "signal 9 (SIGKILL)"), (40, "signal 40")] {
        let finished = finish(&mut run("-n 1", &format!("kill -{signal} $$")));
        assert_eq!(finished.code, Some(128 + signal));
        assert_eq!(finished.stderr, [format!("rankwise: rank 0 was killed by {text}")]);
    }
}

#[test]
fn keep_going_lets_the_others_finish() {
    // Rank 0 outlasts the time that it would otherwise be given.
    let script = "[ $RANKWISE_RANK = 1 ] && exit 5; sleep 2; echo finished; exit 6";
    let finished = finish(&mut run("-n 2 --keep-going", script));
    assert_eq!((finished.code, finished.stdout), (Some(5), vec!["finished".to_owned()]));
    let failures = ["rankwise: rank 1 exited with code 5", "rankwise: rank 0 exited with code 6"];
    assert_eq!(finished.stderr, failures);
}

#[test]
fn signals_reach_every_rank() {
    let script = "for name in HUP INT QUIT USR1 USR2 ALRM; do trap \"echo $name\" $name; done
        trap 'kill $!; exit' TERM
        sleep 600 & echo ready
        while :; do wait; done";
    // A shell can't trap what it inherits as ignored, as it would from a test run under `&`.
    let mut launcher = command("env");
    launcher.args(["--default-signal", RANKWISE, "run", "-n", "2", "sh", "-c", script]);
    let job = Running::start(&mut launcher);
    job.lines(2);
    for name in ["HUP", "INT", "QUIT", "USR1", "USR2", "ALRM"] {
        job.signal(format!("SIG{name}").parse().unwrap());
        assert_eq!(job.lines(2), [name, name]);
    }
    job.signal(Signal::SIGTERM);
    assert!(job.finish().stdout.is_empty());
}

#[test]
fn ignored_signals_stay_ignored_and_hide_no_failure() {
    let mut launcher = command("env");
    launcher.args(["--ignore-signal=HUP,CHLD", RANKWISE, "run", "-n", "1", "sh", "-c"]);
    assert_eq!(finish(launcher.arg("kill -HUP $$; exit 4")).code, Some(4));
}

#[test]
fn a_closed_pipe_ends_the_ranks() {
    let (_, closed) = io::pipe().unwrap();
    let mut launcher = rankwise("run -n 2 yes");
    launcher.stdout(closed.try_clone().unwrap()).stderr(closed);
    assert_eq!(finish(&mut launcher).code, Some(128 + Signal::SIGPIPE as i32));
}

/// Starts two ranks, each with a child that has left the session and ignores SIGTERM. Gives the
/// supervisor, and then every other process.
fn job_with_strays(then: &str) -> (Running, Pid, Vec<Pid>) {
    let stray = r#"setsid sh -c "trap '' TERM; echo $PPID $$ \$\$; exec sleep 600" &"#;
    let job = Running::start(&mut run("-n 2", &format!("{stray} {then}")));
    let mut pids = job.pids(2);
    let supervisor = pids[0];
    pids.retain(|&pid| pid != supervisor);
    (job, supervisor, pids)
}

#[track_caller]
fn assert_gone(pids: &[Pid]) {
    assert_eq!(pids.iter().map(|&pid| state(pid)).collect::<Vec<_>>(), [None; 4]);
}

#[test]
fn nothing_outlives_a_job_that_succeeds() {
    let (job, _, pids) = job_with_strays("exit");
    job.finish().success();
    assert_gone(&pids);
}

#[test]
fn nothing_outlives_a_killed_launcher() {
    let (job, _, pids) = job_with_strays("wait");
    job.signal(Signal::SIGKILL);
    job.finish();
    assert_gone(&pids);
}

#[test]
fn nothing_outlives_a_killed_process_group() {
    let (job, supervisor, pids) = job_with_strays("wait");
    wait_until(|| getpgid(Some(supervisor)) == Ok(supervisor));
    killpg(job.pid(), Signal::SIGKILL).unwrap();
    job.finish();
    assert_gone(&pids);
}

#[test]
fn nothing_outlives_a_killed_supervisor() {
    let (job, supervisor, pids) = job_with_strays("wait");
    kill(supervisor, Signal::SIGKILL).unwrap();
    assert_eq!(job.finish().code, Some(128 + 9));
    assert_gone(&pids);
}

#[test]
fn children_that_the_launcher_inherits_are_spared() {
    let script = format!("sleep 600 >&- 2>&- & echo $!; exec '{RANKWISE}' run -n 1 true");
    let job = Running::start(command("sh").args(["-c", &script]));
    let bystander = job.pids(1)[0];
    job.finish().success();
    assert!(matches!(state(bystander), Some('R' | 'S' | 'D')));
    kill(bystander, Signal::SIGKILL).unwrap();
}

fn cpus_of(pid: Pid) -> Vec<usize> {
    let allowed = sched_getaffinity(pid).unwrap();
    (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu).unwrap()).collect()
}

fn cpus_of_ranks(ranks: usize, flags: &str) -> Vec<Vec<usize>> {
    let job = Running::start(&mut run(&format!("-n {ranks} {flags}"), "echo $$; exec sleep 600"));
    job.pids(ranks).into_iter().map(cpus_of).collect()
}

#[test]
fn ranks_are_bound_on_request_unless_they_outnumber_the_cores() {
    let all = cpus_of(Pid::this());
    let mut shares = cpus_of_ranks(all.len(), "--bind");
    shares.sort();
    assert_eq!(shares, all.chunks(1).collect::<Vec<_>>());
    assert_eq!(cpus_of_ranks(all.len() + 1, "--bind"), vec![all.clone(); all.len() + 1]);
    assert_eq!(cpus_of_ranks(2, ""), [all.clone(), all]);
}

#[test]
fn a_program_that_cannot_start_gets_one_message() {
    for (program, code, why) in [("no-such-program", 127, "No such file"), ("/", 126, "denied")] {
        let finished = finish(&mut rankwise(&format!("run -n 4 {program}")));
        assert_eq!(finished.code, Some(code));
        let [message] = &finished.stderr[..] else { panic!("{finished:#?}") };
        assert!(message.starts_with(&format!("rankwise: can't start {program}: ")), "{message}");
        assert!(message.contains(why), "{message}");
    }
}

#[test]
fn bad_arguments_start_nothing() {
    for (flags, culprit) in [
        ("", "required"),
        ("-n 0", "--ranks"),
        ("-n 99999999", "--ranks"),
        ("--hosts 2,zero", "\"zero\" is not a host"),
        ("-n 4 --hosts 2,3", "--hosts 2,3 holds 5 ranks"),
    ] {
        finish(&mut run(flags, "echo started")).assert_refused(culprit);
    }
}

#[test]
fn a_misspelt_setting_is_refused_and_an_unknown_one_is_warned_of() {
    let doctor = |variable| Running::start(rankwise("doctor").env(variable, "5"));
    let expected = "RANKWISE_TIMEOUT: it is not set, but RANKWISE_TIMOUT is";
    doctor("RANKWISE_TIMOUT").finish().assert_refused(expected);
    let warned = doctor("RANKWISE_PATIENCE");
    warned.await_complaint("RANKWISE_PATIENCE is no setting");
    assert_eq!(warned.finish().code, Some(0));
}
