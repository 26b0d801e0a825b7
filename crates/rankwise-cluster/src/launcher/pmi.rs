//! MPICH's Hydra and its kin, and a client of the PMI-1 text protocol on the socket `PMI_FD`.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use rankwise_platform::{Socket, socket};

use super::{Joiner, Launcher, Variables, Way, local_address, slurm};
use crate::bootstrap::Bootstrap;
use crate::error::{Error, Result};
use crate::id::JobId;
use crate::wait_policy::{Backoff, WaitPolicy};
use crate::wire;

const KEY: &str = "rankwise-id";
const LONGEST_LINE: u64 = 4096;
/// The kind of error for a sound reply that says no.
const DECLINED: io::ErrorKind = io::ErrorKind::NotFound;

/// PMI serves a process once, so its later communicators meet where the first did.
static BOOTSTRAP: Mutex<Option<Result<Bootstrap>>> = Mutex::new(None);

pub(super) fn detect(variables: &Variables) -> Result<Option<Launcher>> {
    // Some of Slurm's plug-ins set the rank and offer no socket.
    if variables.text("PMI_FD").is_none() && slurm::is_in_step(variables) {
        return Ok(None);
    }
    let launcher = variables.launcher(["PMI_RANK", "PMI_SIZE"], |size| way(variables, size))?;
    Ok(launcher.or_else(|| variables.without_size("PMI_RANK", "PMI_SIZE is not")))
}

pub(super) fn way(variables: &Variables, size: usize) -> Result<Way> {
    let one_host = match variables.number::<usize>("MPI_LOCALNRANKS")? {
        Some(ranks_here) => ranks_here == size,
        None => variables.text("SLURM_STEP_NUM_NODES").is_some_and(|nodes| nodes == "1"),
    };
    Ok(match variables.number("PMI_FD")? {
        Some(descriptor) => Way::Pmi { descriptor, one_host, step: slurm::step_id(variables) },
        None => Way::Missing("PMI_FD is not set, so the ranks need RANKWISE_ROOT".into()),
    })
}

pub(super) fn bootstrap(
    descriptor: i32,
    one_host: bool,
    step: Option<&str>,
    joiner: &Joiner,
    policy: &WaitPolicy,
) -> Result<Bootstrap> {
    BOOTSTRAP
        .lock()
        .get_or_insert_with(|| agree(descriptor, one_host, step, joiner, policy))
        .clone()
}

fn agree(
    descriptor: i32,
    one_host: bool,
    step: Option<&str>,
    joiner: &Joiner,
    policy: &WaitPolicy,
) -> Result<Bootstrap> {
    policy.wait_for("the launcher's PMI server");
    let talking = || Error::system(format!("talk to the launcher on PMI_FD {descriptor}"));
    let mut client = Client(Socket::Local(socket::inherited(descriptor).map_err(talking())?));
    wire::set_limit(&client.0, joiner.timeout).map_err(talking())?;
    let (job, has_names) = client.begin().map_err(talking())?;
    let bootstrap = if one_host {
        Bootstrap::At(local_address(&format!("PMI {job}")))
    } else {
        let made = (joiner.rank == 0).then(|| JobId::listen(joiner.network, false)).transpose()?;
        let (id, listeners) = made.unzip();
        // Slurm's server has a name service too, though it speaks PMI 1.1.
        let shared = match has_names || step == Some(&job) {
            true => client.share_by_name(&job, id, joiner.size, policy),
            false => {
                policy.wait_for("all ranks to enter PMI's barrier, which doesn't tell who has");
                client.share_at_barrier(&job, id, policy)
            }
        };
        Bootstrap::Id {
            id: shared.map_err(Error::system("learn where rank 0 is through PMI"))?,
            listeners,
        }
    };
    // A launcher takes a process that ends without this for a crash.
    client.ask("cmd=finalize", "finalize_ack").map_err(talking())?;
    Ok(bootstrap)
}

struct Client(Socket);

/// A line's words of the form `name=value`.
struct Reply(HashMap<String, String>);

impl Reply {
    fn take(mut self, name: &str) -> io::Result<String> {
        self.0.remove(name).ok_or_else(|| wire::garbled(format!("its reply has no {name}")))
    }
}

impl Client {
    /// Gives the job's name, and whether the launcher has a name service, as Hydra's PMI 1.2 does.
    fn begin(&mut self) -> io::Result<(String, bool)> {
        let init = self.ask("cmd=init pmi_version=1 pmi_subversion=1", "response_to_init")?;
        let has_names =
            init.take("pmi_subversion").is_ok_and(|it| it.parse().is_ok_and(|it: u32| it >= 2));
        Ok((self.ask("cmd=get_my_kvsname", "my_kvsname")?.take("kvsname")?, has_names))
    }

    /// Gives all ranks the `id` that rank 0 has. Rank 0 waits for no one here, so it can go on to
    /// tell who is missing.
    fn share_by_name(
        &mut self,
        job: &str,
        id: Option<JobId>,
        size: usize,
        policy: &WaitPolicy,
    ) -> io::Result<JobId> {
        let service = format!("service={KEY}-{job}");
        if let Some(id) = id {
            let publish = format!("cmd=publish_name {service} port={}", id.to_text());
            return self.ask(&publish, "publish_result").map(|_| id);
        }
        policy.wait_for("rank 0, which has not arrived");
        let mut backoff = Backoff::default();
        // One process answers all ranks, so together they ask about once a millisecond at most.
        let pause = Duration::from_millis(size as u64);
        loop {
            match self.ask(&format!("cmd=lookup_name {service}"), "lookup_result") {
                Err(cause) if cause.kind() == DECLINED => backoff.sleep(),
                reply => return reply?.take("port")?.parse().map_err(io::Error::other),
            }
            if policy.is_exhausted() {
                return Err(io::Error::other(format!("{}: it did not arrive", policy.timed_out())));
            }
            thread::sleep(pause.min(Duration::from_secs(5)));
        }
    }

    /// The same without names. A value then crosses hosts only once all ranks have come.
    fn share_at_barrier(
        &mut self,
        job: &str,
        id: Option<JobId>,
        policy: &WaitPolicy,
    ) -> io::Result<JobId> {
        if let Some(id) = &id {
            let put = format!("cmd=put kvsname={job} key={KEY} value={}", id.to_text());
            self.ask(&put, "put_result")?;
        }
        self.send("cmd=barrier_in")?;
        let answered = policy.await_input(&self.0, Duration::ZERO);
        answered.and_then(|()| self.reply("barrier_out")).map_err(|cause| match cause.kind() {
            io::ErrorKind::TimedOut => {
                io::Error::other("timed out: some ranks did not arrive, and PMI doesn't tell which")
            }
            _ => cause,
        })?;
        let reply = self.ask(&format!("cmd=get kvsname={job} key={KEY}"), "get_result")?;
        reply.take("value")?.parse().map_err(io::Error::other)
    }

    /// Errors quote neither request nor reply, which may hold the secret.
    fn ask(&mut self, request: &str, expected: &str) -> io::Result<Reply> {
        self.send(request)?;
        self.reply(expected)
    }

    fn send(&mut self, request: &str) -> io::Result<()> {
        wire::stream(&mut self.0)
            .write_all(format!("{request}\n").as_bytes())
            .map_err(wire::plainly)
    }

    fn reply(&mut self, expected: &str) -> io::Result<Reply> {
        let stream = wire::stream(&mut self.0);
        let mut line = String::new();
        // Nothing follows a reply until the next request, so reading ahead loses nothing.
        BufReader::new(stream.take(LONGEST_LINE)).read_line(&mut line).map_err(wire::plainly)?;
        if line.is_empty() {
            return Err(wire::closed());
        }
        let words = line.split_whitespace().filter_map(|word| word.split_once('='));
        let reply: HashMap<_, _> = words.map(|(name, value)| (name.into(), value.into())).collect();
        let has = |name: &str| reply.get(name).map(String::as_str);
        if !line.ends_with('\n') || has("cmd") != Some(expected) {
            Err(wire::garbled(format!("its reply is no {expected}")))
        } else if has("rc").is_some_and(|code| code != "0") || has("info") == Some("fail") {
            Err(io::Error::new(DECLINED, format!("its {expected} reports a failure")))
        } else {
            Ok(Reply(reply))
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::net::UnixStream;

    use proptest::prelude::*;

    use super::*;
    use crate::fuzzing::{damaged, hearing, seeded};

    fn value_in(reply: &[u8]) -> io::Result<String> {
        let (socket, _launcher) = hearing(reply);
        Client(socket).ask("cmd=get", "get_result")?.take("value")
    }

    #[test]
    fn only_a_whole_reply_of_success_gives_a_value() {
        assert_eq!(value_in(b"cmd=get_result rc=0 msg=success value=hush\n").unwrap(), "hush");
        let endless = format!("cmd=get_result value=hush{}\n", "h".repeat(5000));
        let others = ["cmd=get_result rc=-1 value=hush\n", "cmd=other value=hush\n", ""];
        let more = ["cmd=get_result info=fail value=hush\n", "cmd=get_result value=hush", &endless];
        for reply in others.into_iter().chain(more) {
            assert!(!value_in(reply.as_bytes()).unwrap_err().to_string().contains("hush"));
        }
    }

    #[test]
    fn without_names_the_id_is_fetched_after_the_barrier() {
        let (id, _) = JobId::listen(&Default::default(), true).unwrap();
        let (ours, theirs) = UnixStream::pair().unwrap();
        let value = format!("cmd=get_result rc=0 value={}", id.to_text());
        let launcher = thread::spawn(move || {
            let mut requests = BufReader::new(&theirs).lines();
            ["cmd=barrier_out", &value].map(|reply| {
                let request = requests.next().unwrap().unwrap();
                writeln!(&theirs, "{reply}").map(|()| request).unwrap()
            })
        });
        let policy = WaitPolicy::new(Default::default());
        assert_eq!(Client(Socket::Local(ours)).share_at_barrier("job", None, &policy).unwrap(), id);
        let requests = launcher.join().unwrap();
        assert_eq!(requests, ["cmd=barrier_in", "cmd=get kvsname=job key=rankwise-id"]);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_damaged_reply_gives_no_text_but_its_own(
            reply in damaged(b"cmd=get_result rc=0 value=abc\n".to_vec()),
        ) {
            if let Ok(value) = value_in(&reply) {
                let reply = String::from_utf8_lossy(&reply);
                let word = format!("value={value}");
                prop_assert!(reply.contains("cmd=get_result") && reply.contains(&word));
            }
        }
    }
}
