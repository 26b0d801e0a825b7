//! torchrun, and a client of the store that its agent keeps at `MASTER_ADDR:MASTER_PORT`.

use std::io;
use std::path::Path;
use std::time::Duration;

use parking_lot::Mutex;
use rankwise_platform::Socket;

use super::{Launcher, Variables, Way};
use crate::address::Address;
use crate::error::Result;
use crate::handshake::HANDSHAKE_LIMIT;
use crate::store::Store;
use crate::wait_policy::{Backoff, WaitPolicy};
use crate::wire;

const VALIDATE: [u8; 5] = [0, 0xce, 0xf7, 0x85, 0x3c];
const SET: u8 = 1;
const GET: u8 = 3;
const CHECK: u8 = 5;
const LONGEST_VALUE: u64 = 4096;

pub(super) fn detect(variables: &Variables) -> Result<Option<Launcher>> {
    let Some(mut launcher) = detect_bare(variables)? else { return Ok(None) };
    let restarts = variables.number::<u32>("TORCHELASTIC_RESTART_COUNT")?.unwrap_or(0);
    launcher.attempt = variables.text("TORCHELASTIC_RUN_ID").unwrap_or_default();
    // Each agent counts restarts for itself, so the ranks of several can't compare theirs.
    if variables.number("LOCAL_WORLD_SIZE")? == Some(launcher.size) {
        launcher.attempt += &format!(" {restarts}");
    }
    // But an agent makes a folder for each attempt: `attempt_N/LOCAL_RANK/error.json`.
    launcher.next_attempt = variables.text("TORCHELASTIC_ERROR_FILE").and_then(|file| {
        let own = Path::new(&file).ancestors().nth(2)?;
        let next = own.with_file_name(format!("attempt_{}", restarts.checked_add(1)?));
        own.ends_with(format!("attempt_{restarts}")).then_some(next)
    });
    Ok(Some(launcher))
}

/// By the variables that scripts and containers set too.
pub(super) fn detect_bare(variables: &Variables) -> Result<Option<Launcher>> {
    variables.launcher(["RANK", "WORLD_SIZE"], |size| {
        let (Some(host), Some(port)) =
            (variables.text("MASTER_ADDR"), variables.number("MASTER_PORT")?)
        else {
            let problem = "RANK and WORLD_SIZE need MASTER_ADDR and MASTER_PORT, or RANKWISE_ROOT";
            return Ok(Way::Missing(problem.into()));
        };
        let address = Address::network(host.trim_matches(['[', ']']), port);
        let agent = variables.text("TORCHELASTIC_USE_AGENT_STORE");
        if !agent.is_some_and(|it| it.eq_ignore_ascii_case("true")) {
            // No agent holds the port, which is then meant for rank 0.
            return Ok(Way::At(address));
        }
        Ok(Way::TorchStore {
            address,
            one_host: variables.number("LOCAL_WORLD_SIZE")? == Some(size),
        })
    })
}

pub(super) struct AgentStore(Mutex<Socket>);

impl AgentStore {
    pub(super) fn connect(
        address: &Address,
        timeout: Duration,
        policy: &WaitPolicy,
    ) -> io::Result<Self> {
        let mut backoff = Backoff::default();
        let limit = timeout.clamp(Duration::from_secs(1), HANDSHAKE_LIMIT / 4);
        let connect = || {
            let mut failures = Vec::new();
            for target in address.targets()? {
                match target.connect(limit) {
                    Ok(socket) => return Ok(socket),
                    Err(cause) => failures.push(format!("{target}: {cause}")),
                }
            }
            Err(io::Error::other(format!("tried {}", failures.join("; "))))
        };
        let mut socket = loop {
            match connect() {
                Ok(socket) => break socket,
                Err(cause) if policy.is_exhausted() => {
                    let advice = "check MASTER_ADDR and MASTER_PORT";
                    let timed_out = policy.timed_out();
                    return Err(io::Error::other(format!("{cause}; {timed_out}; {advice}")));
                }
                Err(_) => backoff.sleep(),
            }
        };
        wire::set_limit(&socket, timeout)?;
        wire::stream(&mut socket).write_all(&VALIDATE)?;
        Ok(Self(Mutex::new(socket)))
    }
}

impl Store for AgentStore {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        let request = [vec![SET], wire::counted(key.as_bytes()), wire::counted(value)].concat();
        wire::stream(&mut self.0.lock()).write_all(&request).map_err(wire::plainly)
    }

    fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        let socket = &mut *self.0.lock();
        let key = wire::counted(key.as_bytes());
        let stream = wire::stream(socket);
        let mut missing = [0];
        stream.write_all(&[&[CHECK][..], &1u64.to_le_bytes(), &key].concat())?;
        stream.read_exact(&mut missing).map_err(wire::plainly)?;
        match missing {
            [0] => stream.write_all(&[&[GET][..], &key].concat())?,
            [1] => return Ok(None),
            _ => return Err(wire::garbled("it doesn't answer as PyTorch's store does")),
        }
        wire::read_counted(socket, LONGEST_VALUE).map(Some)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fuzzing::{damaged, hearing, seeded};

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_damaged_reply_gives_no_bytes_but_its_own(
            reply in damaged([vec![0], wire::counted(b"a value")].concat()),
        ) {
            let (socket, _agent) = hearing(&reply);
            if let Ok(Some(value)) = AgentStore(Mutex::new(socket)).get("key") {
                prop_assert!(reply.starts_with(&[vec![0], wire::counted(&value)].concat()));
            }
        }
    }
}
