//! Asks `rankwise run` which ranks have exited, so that start-up doesn't wait for them.
//!
//! Its supervisor listens at the root's name and `-supervisor`. It answers each caller with the
//! job's size and the ranks that have exited, as numbers with spaces between them.

use std::io::Read;
use std::time::Duration;

use crate::address::Address;
use crate::{handshake, wire};

const LIMIT: Duration = Duration::from_secs(1);

/// The ranks that are known to have exited, if the job of `size` at this `root` has a supervisor.
pub(crate) fn exited_ranks(root: &Address, size: usize) -> Option<Vec<usize>> {
    let address: Address = root.is_local().then(|| format!("{root}-supervisor"))?.parse().ok()?;
    let mut socket = address.targets().ok()?.first()?.connect(LIMIT).ok()?;
    handshake::check_user(&socket).and_then(|()| wire::set_limit(&socket, LIMIT)).ok()?;
    let mut answer = String::new();
    wire::stream(&mut socket).take(8 * (size as u64 + 1)).read_to_string(&mut answer).ok()?;
    let mut numbers = answer.split_terminator(' ').map(|word| word.parse().ok());
    // A program may use the root for a group of some of its ranks, numbered anew.
    numbers.next()?.filter(|&its_size| its_size == size)?;
    numbers.collect()
}
