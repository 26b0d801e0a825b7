//! Several calls at once. Neighbours that are small and alike travel as one.

use rankwise_schedule::Collective::{AllReduce, Broadcast};

use crate::call::{Checked, Lengths};
use crate::{Call, Executor, Result};

/// Beyond this, two more copies of a call cost more than its latency.
const SMALL: usize = 32 << 10;
const MOST_PACKED: usize = 256 << 10;

impl Executor {
    /// Runs `calls` in order. All are checked before any is run.
    ///
    /// Each run of small all-reduces with one type and operator, or of small broadcasts from one
    /// root, becomes a single call. So all ranks must group the same calls.
    pub fn run_group(&mut self, calls: &mut [Call]) -> Result<()> {
        self.check_health()?;
        let checked = calls.iter().map(|call| self.check(call)).collect::<Result<Vec<_>>>()?;
        let mut rest = &checked[..];
        while let [first, others @ ..] = rest {
            let mut total = bytes(first);
            let joins = |next: &&Checked| {
                total += bytes(next);
                can_share(first, next) && total <= MOST_PACKED
            };
            let (run, later) = rest.split_at(1 + others.iter().take_while(joins).count());
            if let [alone] = run {
                self.run_checked(*alone, None)?
            } else {
                self.run_packed(run)?
            }
            rest = later;
        }
        Ok(())
    }

    fn run_packed(&mut self, calls: &[Checked]) -> Result<()> {
        let mut packed = std::mem::take(&mut self.packed);
        packed.resize(calls.iter().map(bytes).sum(), 0);
        let first = calls[0];
        let places = |base: *mut u8| {
            calls.iter().scan(base, |next, call| {
                Some((call, std::mem::replace(next, next.wrapping_add(bytes(call)))))
            })
        };
        let ptr = packed.as_mut_ptr();
        if first.collective == AllReduce || first.root == self.rank {
            // SAFETY: this rank has each call's input, and the packing has room.
            places(ptr).for_each(|(call, to)| unsafe { to.copy_from(call.input, bytes(call)) });
        }
        let len = calls.iter().filter_map(Checked::even_len).sum();
        let whole = Checked {
            signature: first.signature.with_count(len as u64),
            lengths: Lengths::Even(len),
            scale: 1,
            input: ptr,
            output: ptr,
            in_place: true,
            ..first
        };
        self.run_checked(whole, None)?;
        // SAFETY: each call's check saw that its output has this length.
        places(ptr).for_each(|(call, from)| unsafe { call.output.copy_from(from, bytes(call)) });
        self.packed = packed;
        Ok(())
    }
}

fn bytes(call: &Checked) -> usize {
    call.even_len().unwrap_or(0) * call.kernel.size(rankwise_reduce::Form::Input)
}

/// It goes only by what all ranks pass alike. A scaled sum's factor is a rank's own, and no
/// signature tells two users' operators apart.
fn can_share(a: &Checked, b: &Checked) -> bool {
    matches!(a.collective, AllReduce | Broadcast)
        && a.signature.with_count(0) == b.signature.with_count(0)
        && !a.kernel.scales_inputs()
        && !a.kernel.is_user_op()
        && bytes(a).max(bytes(b)) <= SMALL
}
