//! Makes sure with real packets that the ranks' ports reach one another, or finds some that do.
//!
//! A sample of the chosen ports is tried first. Only if that fails are all ports surveyed. The ranks
//! then choose anew within the best fabric, and those ports must pass a sample too.

use rankwise_transport::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::fabric::{self, CandidatePort, End, Pair};
use super::star::Star;
use super::{Attempt, Obstacle, decide, report};
use crate::{Nic, TransportError};

/// How many of the pairs that failed are named.
const MOST_NAMED: usize = 3;

pub(super) struct Prober {
    pub(super) star: Star,
    /// Sets of ranks that need no RDMA among themselves. There are at least two.
    pub(super) hosts: Vec<Vec<usize>>,
}

/// What a job has come to.
pub(super) enum Outcome {
    Kept,
    /// With what was wrong with the first choice.
    Moved(Nic, String),
    Unfit(String),
}

/// What rank 0 knows after a probe.
#[derive(Default)]
struct Findings {
    /// By rank.
    ports: Vec<Vec<CandidatePort>>,
    pairs: Vec<Pair>,
    /// For each pair, why it doesn't work.
    misses: Vec<Option<String>>,
}

impl Prober {
    /// All ranks call this, and get the same kind of outcome. `reopen` chooses among some of the
    /// alternatives to `nic`.
    pub(super) fn run(
        &mut self,
        nic: &Nic,
        reopen: impl FnOnce(&[usize]) -> Attempt,
    ) -> Result<Outcome> {
        let miss = match self.check(nic)? {
            Ok(None) => return Ok(Outcome::Kept),
            Ok(Some(miss)) => miss,
            Err(shortage) => return Ok(Outcome::Unfit(shortage)),
        };
        let usable = match self.search(nic)? {
            Ok(Some(usable)) => usable,
            Ok(None) => {
                return Ok(Outcome::Unfit(format!(
                    "{miss}; no other ports join all ranks either, so check the fabric, or choose \
                     with RANKWISE_RDMA_DEVICE and RANKWISE_RDMA_GID_INDEX"
                )));
            }
            Err(shortage) => return Ok(Outcome::Unfit(shortage)),
        };
        let moved = reopen(&usable);
        let obstacle = self.star.agree(report(&moved), decide)?;
        let moved = match (obstacle, moved) {
            (Some(why), _) | (None, Err(why)) => return Ok(Outcome::Unfit(why)),
            (None, Ok(moved)) => moved,
        };
        Ok(match self.check(&moved)? {
            Ok(None) => Outcome::Moved(moved, miss),
            Ok(Some(miss)) => Outcome::Unfit(format!(
                "{miss}; choose ports that all reach one another with RANKWISE_RDMA_DEVICE"
            )),
            Err(shortage) => Outcome::Unfit(shortage),
        })
    }

    /// What is wrong with the chosen ports. A pair gets a second try, since among thousands one may
    /// miss by chance.
    fn check(&mut self, nic: &Nic) -> Result<Judged<Obstacle>> {
        let mut missed = Vec::new();
        match self.try_pairs(nic, fabric::sample, &mut missed)? {
            Ok(Some(_)) => self.try_pairs(nic, |_| missed, &mut Vec::new()),
            settled => Ok(settled),
        }
    }

    /// Rank 0 has `plan` give pairs of chosen ports, and learns which of them are `missed`.
    fn try_pairs(
        &mut self,
        nic: &Nic,
        plan: impl FnOnce(&[Vec<usize>]) -> Vec<Pair>,
        missed: &mut Vec<Pair>,
    ) -> Result<Judged<Obstacle>> {
        let judge = |_: &[Vec<usize>], findings: &Findings| {
            let tried = findings.pairs.iter().zip(&findings.misses);
            missed.extend(tried.filter(|it| it.1.is_some()).map(|it| *it.0));
            let miss = fabric::lack_of_a_network(&findings.ports).or_else(|| findings.describe());
            vec![miss; findings.ports.len()]
        };
        self.probe(nic, 1, |hosts, _| plan(hosts), judge)
    }

    /// This rank's alternatives on the best fabric that joins all ranks, if one does.
    fn search(&mut self, nic: &Nic) -> Result<Judged<Option<Vec<usize>>>> {
        self.probe(nic, usize::MAX, fabric::survey, |hosts, findings| {
            let tried = findings.pairs.iter().zip(&findings.misses);
            let work: Vec<_> = tried.filter(|it| it.1.is_none()).map(|it| *it.0).collect();
            match fabric::best(hosts, &findings.ports, &work) {
                Some(by_rank) => by_rank.into_iter().map(Some).collect(),
                None => vec![None; findings.ports.len()],
            }
        })
    }

    /// Tries the pairs that rank 0 `plan`s among each rank's first `count` alternatives. Rank 0 then
    /// has `judge` give each rank its answer.
    fn probe<A: Serialize + DeserializeOwned>(
        &mut self,
        nic: &Nic,
        count: usize,
        plan: impl FnOnce(&[Vec<usize>], &[Vec<CandidatePort>]) -> Vec<Pair>,
        judge: impl FnOnce(&[Vec<usize>], &Findings) -> Vec<A>,
    ) -> Result<Judged<A>> {
        let Self { star, hosts } = self;
        let ports = nic.alternatives().into_iter().take(count).map(|it| CandidatePort {
            label: it.label,
            speed: it.speed,
            networks: it.networks.into_iter().map(String::from).collect(),
        });
        let mut findings = Findings::default();
        let ends = star.round(ports.collect(), |ports: Vec<Vec<CandidatePort>>| {
            findings.pairs = plan(hosts, &ports);
            findings.ports = ports;
            let ends = |&[a, b]: &Pair| [(b.rank, a.port), (a.rank, b.port)];
            findings.by_rank(findings.pairs.iter().map(ends))
        })?;

        let mut swap = |notes| {
            star.round(notes, |notes| {
                findings.by_rank(findings.by_pair(notes).map(|[a, b]| [b, a]))
            })
        };
        let outcomes = nic.probe(&ends, &mut swap)?;
        // A port that can't even be opened must not spoil the search among the others.
        let miss = |it| miss(it).or_else(|own| if count > 1 { Ok(Some(own)) } else { Err(own) });
        let misses: Judged<Vec<_>> = outcomes.into_iter().map(miss).collect();

        star.round(misses, |misses| {
            if let Some(shortage) = decide(misses.iter().map(report).collect()) {
                return misses.iter().map(|_| Err(shortage.clone())).collect();
            }
            let by_pair = findings.by_pair(misses.into_iter().flatten().collect());
            findings.misses = by_pair.map(|[a, b]| a.or(b)).collect();
            judge(hosts, &findings).into_iter().map(Ok).collect()
        })
    }
}

/// What a probe shows, or what a rank lacked in order to take part.
type Judged<T> = std::result::Result<T, String>;

/// Why a pair doesn't work, as one end sees it.
fn miss(outcome: Result<()>) -> Judged<Option<String>> {
    match outcome {
        Ok(()) => Ok(None),
        Err(TransportError::Rdma { cause, .. } | TransportError::NoRdma(cause)) => {
            Ok(Some(cause.to_string()))
        }
        Err(own) => Err(own.to_string()),
    }
}

impl Findings {
    /// Deals something for each end of each pair out to the ranks. Each gets them in the pairs' order.
    fn by_rank<T>(&self, by_pair: impl Iterator<Item = [T; 2]>) -> Vec<Vec<T>> {
        let mut by_rank = Vec::from_iter(self.ports.iter().map(|_| Vec::new()));
        for (end, item) in self.pairs.iter().flatten().zip(by_pair.flatten()) {
            by_rank[end.rank].push(item);
        }
        by_rank
    }

    /// The reverse. It ends early if a rank gave too few.
    fn by_pair<T>(&self, by_rank: Vec<Vec<T>>) -> impl Iterator<Item = [T; 2]> {
        let mut items: Vec<_> = by_rank.into_iter().map(Vec::into_iter).collect();
        self.pairs
            .iter()
            .map_while(move |[a, b]| Some([items[a.rank].next()?, items[b.rank].next()?]))
    }

    /// Names the pairs that don't work, if there are any.
    fn describe(&self) -> Obstacle {
        let name =
            |end: End| format!("{} of rank {}", self.ports[end.rank][end.port].label, end.rank);
        let mut failed = self.pairs.iter().zip(&self.misses).filter_map(|(&[a, b], why)| {
            Some(format!("{} can't reach {}: {}", name(a), name(b), why.as_ref()?))
        });
        let mut named: Vec<_> = failed.by_ref().take(MOST_NAMED).collect();
        let more = failed.count();
        if more > 0 {
            named.push(format!("{more} more pairs fail"));
        }
        (!named.is_empty()).then(|| named.join("; "))
    }
}
