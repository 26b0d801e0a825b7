//! Starts a round's ranks, does the harm, and records what follows.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};
use std::{env, fmt, thread};

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

use crate::event::{Event, now};
use crate::hosts::{self, Hosts};
use crate::plan::{Harm, Plan};
use crate::rank;

/// Set in a process that is to show where the ranks of a hung round are.
pub(crate) const STATUS_VARIABLE: &str = "CHAOS_STATUS";
/// The heartbeat limit, before the leeway.
pub(crate) const SILENCE: Duration = Duration::from_secs(1);
const RESETTING: Duration = Duration::from_millis(50);
/// A round that takes longer than this, times the leeway, hangs.
const PATIENCE: Duration = Duration::from_secs(20);

pub(crate) struct Record {
    /// When the supervisor's harm was in place.
    pub(crate) harmed: Duration,
    /// By rank, and in order.
    pub(crate) events: Vec<Vec<(Duration, Event)>>,
    pub(crate) statuses: Vec<ExitStatus>,
    pub(crate) hung: bool,
    pub(crate) leftovers: Vec<String>,
}

struct Round {
    ranks: Vec<Child>,
    /// `None` is the end of a rank's output.
    lines: Receiver<(usize, Option<(Duration, Event)>)>,
    events: Vec<Vec<(Duration, Event)>>,
    has_ended: Vec<bool>,
    deadline: Instant,
}

pub(crate) fn play(plan: &Plan, hosts: &Hosts, leeway: u32) -> Result<Record> {
    let mut round = Round::start(plan, hosts, leeway)?;
    round.wait_until(|round, rank| !round.events[rank].is_empty());
    thread::sleep(plan.delay);
    let harmed = round.harm(plan.harm, hosts)?;
    for rank in &mut round.ranks {
        rank.stdin = None;
    }
    if let Harm::Freeze(victim) = plan.harm {
        // It wakes once the others have settled who goes on, and maybe while they still run.
        let is_settled = |it: &(_, Event)| matches!(it.1, Event::Shrunk(..) | Event::Excluded(_));
        round.wait_until(|round, rank| rank == victim || round.events[rank].iter().any(is_settled));
        kill(round.pid(victim), Signal::SIGCONT)?;
    }
    let hung = !round.wait_until(|_, _| false);
    for host in (0..hosts::COUNT).filter(|_| hung) {
        hosts.command(host, env::current_exe()?).env(STATUS_VARIABLE, "1").status()?;
        hosts.command(host, "ss").arg("-tanpo").stdout(io::stderr()).status()?;
    }
    if let Harm::Cut(host) | Harm::CutRail { host, .. } | Harm::Loss(host) = plan.harm {
        hosts.heal(host)?;
    }
    let mut statuses = Vec::new();
    let mut leftovers = Vec::new();
    for rank in 0..plan.size() {
        if !round.has_ended[rank] {
            round.ranks[rank].kill()?;
        }
        statuses.push(round.ranks[rank].wait()?);
        if killpg(round.pid(rank), None).is_ok() {
            leftovers.push(format!("a process of rank {rank}"));
        }
    }
    leftovers.extend(hosts.leftovers()?);
    Ok(Record { harmed, events: std::mem::take(&mut round.events), statuses, hung, leftovers })
}

impl Round {
    fn start(plan: &Plan, hosts: &Hosts, leeway: u32) -> Result<Self> {
        let (send, lines) = mpsc::channel();
        let size = plan.size();
        let events = vec![Vec::new(); size];
        let has_ended = vec![false; size];
        let deadline = Instant::now() + PATIENCE * leeway;
        // Heartbeats that must change rails, or be sent again, take longer.
        let is_lossy = matches!(plan.harm, Harm::CutRail { .. } | Harm::Loss(_));
        let silence = SILENCE * if is_lossy { 10 } else { leeway };
        let mut round = Self { ranks: Vec::new(), lines, events, has_ended, deadline };
        for (rank, &host) in plan.hosts.iter().enumerate() {
            let own = [
                ("RANK", rank.to_string()),
                ("SIZE", size.to_string()),
                ("ROOT", format!("{}:29500", hosts::address(plan.hosts[0]))),
                ("ADDRESS", if plan.is_striped { String::new() } else { hosts::address(host) }),
                ("SECRET", format!("round {}", plan.seed)),
                ("HEARTBEAT_TIMEOUT", silence.as_secs().to_string()),
            ];
            let drawn = plan.settings.iter().map(|&(name, value)| (name, value.to_owned()));
            let mut command = hosts.command(host, env::current_exe()?);
            command.envs(drawn.chain(own).map(|(name, value)| (format!("RANKWISE_{name}"), value)));
            command.env(rank::SEED_VARIABLE, plan.seed.to_string()).process_group(0);
            let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
            let output = child.stdout.take().context("it is piped")?;
            let send = send.clone();
            thread::spawn(move || {
                let lines = BufReader::new(output).lines().map_while(Result::ok);
                let events = lines.map_while(|line| serde_json::from_str(&line).ok());
                events.map(Some).chain([None]).try_for_each(|event| send.send((rank, event)))
            });
            round.ranks.push(child);
        }
        Ok(round)
    }

    /// Returns the time from which it is in place.
    fn harm(&mut self, harm: Harm, hosts: &Hosts) -> Result<Duration> {
        match harm {
            Harm::Kill(victim) | Harm::KillTwo([victim, _], _) => self.ranks[victim].kill()?,
            Harm::Freeze(victim) => kill(self.pid(victim), Signal::SIGSTOP)?,
            Harm::Cut(host) => hosts.filter(host, "drop")?,
            Harm::Reset { host, .. } => hosts.filter(host, "reject with tcp reset")?,
            Harm::CutRail { host, rail } => hosts.filter_on(host, hosts::RAILS[rail], "drop")?,
            Harm::Loss(host) => hosts.filter(host, "numgen random mod 100 == 0 drop")?,
            // On veth no checksum is tested.
            Harm::Alter { host, .. } => hosts
                .filter(host, "meta length > 2000 numgen random mod 8 == 0 @th,8000,8 set 0x55")?,
            Harm::Abort(rank) => {
                self.ranks[rank].stdin.as_ref().context("it is piped")?.write_all(b"\n")?
            }
            Harm::Mismatch { .. } => {}
        }
        let harmed = now();
        match harm {
            Harm::KillTwo([_, second], later) => {
                thread::sleep(later);
                self.ranks[second].kill()?;
            }
            Harm::CutRail { .. } | Harm::Loss(_) => thread::sleep(4 * RESETTING),
            Harm::Reset { host, .. } | Harm::Alter { host, .. } => {
                thread::sleep(RESETTING);
                hosts.heal(host)?;
            }
            _ => {}
        }
        Ok(harmed)
    }

    /// Returns whether each rank had ended or `is_ready` before the deadline.
    fn wait_until(&mut self, is_ready: impl Fn(&Self, usize) -> bool) -> bool {
        while !(0..self.ranks.len()).all(|rank| self.has_ended[rank] || is_ready(self, rank)) {
            match self.lines.recv_timeout(self.deadline.saturating_duration_since(Instant::now())) {
                Ok((rank, Some(event))) => self.events[rank].push(event),
                Ok((rank, None)) => self.has_ended[rank] = true,
                Err(_) => return false,
            }
        }
        true
    }

    fn pid(&self, rank: usize) -> Pid {
        Pid::from_raw(self.ranks[rank].id().cast_signed())
    }
}

impl Drop for Round {
    fn drop(&mut self) {
        for rank in &mut self.ranks {
            let _ = rank.kill().and_then(|()| rank.wait());
        }
    }
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (rank, (events, status)) in self.events.iter().zip(&self.statuses).enumerate() {
            writeln!(f, "rank {rank}, {status}")?;
            for (time, event) in events {
                writeln!(
                    f,
                    "  {:+8.3} s  {event:?}",
                    time.as_secs_f64() - self.harmed.as_secs_f64()
                )?;
            }
        }
        Ok(())
    }
}
