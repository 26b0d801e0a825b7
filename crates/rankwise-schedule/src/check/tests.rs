//! Each kind of fault is planted, and must be found where it is.

use super::*;
use crate::Collective::{AllGather, AllReduce, AllToAll, Gather};
use crate::Place::{Local, Peer, Spare};
use crate::{Operand, Order, Outline};

/// A template for one collective.
struct Planted(Collective, Outline, fn(&mut Steps));

impl Template for Planted {
    fn name(&self) -> &str {
        "planted"
    }

    fn outline(&self, task: &Task) -> Option<Outline> {
        (task.collective() == self.0).then(|| self.1.clone())
    }

    fn steps(&self, s: &mut Steps) {
        self.2(s);
    }
}

fn found(template: Planted, size: usize) -> String {
    verify(&template, size..=size).unwrap_err().flaw.to_string()
}

fn all_reduce(steps: fn(&mut Steps)) -> Planted {
    Planted(AllReduce, Outline::whole(), steps)
}

/// Sends to all, and reduces the shares in this order.
fn exchange(s: &mut Steps, order: &[usize]) {
    s.copy([0], Local, s.others().map(Peer));
    let shares: Vec<_> = order.iter().map(|&rank| s.share_of(rank)).collect();
    s.reduce([0], shares, [Local]);
}

#[test]
fn a_right_template_passes() {
    let serial = Outline::whole().in_order(Order::Serial);
    assert_eq!(verify(&Planted(AllReduce, serial, |s| exchange(s, &[0, 1, 2])), 3..=3), Ok(3));
}

#[test]
fn a_template_that_suits_nothing_is_not_proved() {
    struct Idle;
    impl Template for Idle {
        fn name(&self) -> &str {
            "idle"
        }
        fn outline(&self, _: &Task) -> Option<Outline> {
            None
        }
        fn steps(&self, _: &mut Steps) {}
    }
    assert_eq!(verify(&Idle, 1..=4).unwrap_err().flaw.kind, FlawKind::SuitsNothing);
}

#[test]
fn a_missing_share() {
    let neighbours_only = all_reduce(|s| {
        s.send([0], s.after(1));
        s.reduce([0], [Peer(s.before(1)), Local], [Local]);
    });
    assert_eq!(
        found(neighbours_only, 3),
        "rank 0, step 1, chunk 0: the output lacks the share of rank 1"
    );
}

#[test]
fn a_share_counted_twice() {
    let expected = "rank 0, step 1, chunk 0: the output has the share of rank 0 once too often";
    assert_eq!(found(all_reduce(|s| exchange(s, &[0, 1, s.rank()])), 2), expected);
}

#[test]
fn ranks_that_reduce_in_different_orders() {
    let own_first = all_reduce(|s| exchange(s, &[s.rank(), s.after(1)]));
    let expected =
        "rank 1, step 1, chunk 0: the shares are reduced in another order than on rank 0";
    assert_eq!(found(own_first, 2), expected);
}

#[test]
fn a_false_claim_of_order() {
    let backwards =
        Planted(AllReduce, Outline::whole().in_order(Order::Ranked), |s| exchange(s, &[1, 0]));
    assert!(
        found(backwards, 2).starts_with("rank 0, step 1, chunk 0: the outline promises rank order")
    );

    let pairs: fn(&mut Steps) = |s| {
        for partner in [s.rank() ^ 1, s.rank() ^ 2] {
            s.send([0], partner);
            s.reduce(
                [0],
                [s.rank().min(partner), s.rank().max(partner)].map(|it| s.share_of(it)),
                [Local],
            );
        }
    };
    let claiming = |order| Planted(AllReduce, Outline::whole().in_order(order), pairs);
    assert!(verify(&claiming(Order::Ranked), 4..=4).is_ok());
    assert!(found(claiming(Order::Serial), 4).contains("promises the order of a serial loop"));
}

#[test]
fn a_false_claim_of_directness() {
    let chain = Planted(Gather, Outline::whole().gathering(3).direct(), |s| {
        let (rank, beyond) = (s.rank(), s.size() - 1 - s.before(s.root()));
        let onward = |first: usize| (first..=beyond).map(move |distance| (rank + distance) % 3);
        s.receive(onward(1), s.after(1));
        s.copy(onward(0), Local, (rank != s.root()).then_some(Peer(s.before(1))));
    });
    assert!(
        found(chain, 3)
            .starts_with("rank 1, step 0, chunk 2: the outline promises that no rank relays")
    );
}

#[test]
fn a_read_before_the_write() {
    let empty_spare = all_reduce(|s| s.reduce([0], [Local, Spare(0)], [Local]));
    assert_eq!(
        found(empty_spare, 1),
        "rank 0, step 0, chunk 0: Spare(0) is read before it is written"
    );
    let foreign_block = Planted(AllGather, Outline::whole(), |s| s.send([s.after(1)], s.after(1)));
    assert_eq!(
        found(foreign_block, 2),
        "rank 0, step 0, chunk 1: Local is read before it is written"
    );
}

#[test]
fn a_read_that_races_with_a_stage_of_equal_lag() {
    let racing = all_reduce(|s| {
        s.send([0], s.after(1));
        s.copy([0], Peer(s.after(1)), [Spare(0)]);
        s.stage(0);
        s.reduce([0], if s.rank() == 0 { [Local, Spare(0)] } else { [Spare(0), Local] }, [Local]);
    });
    assert_eq!(
        found(racing, 2),
        "rank 0, step 2, chunk 0: the chunk may be read before it is written"
    );
}

#[test]
fn stages_that_get_through_only_side_by_side() {
    let crossed = Planted(AllGather, Outline::whole(), |s| {
        s.receive([s.after(1)], s.after(1));
        s.stage(0);
        s.send([s.rank()], s.after(1));
    });
    let counterexample = verify(&crossed, 2..=2).unwrap_err();
    assert!(counterexample.call.ends_with("one stage after another"), "{counterexample}");
}

#[test]
fn an_output_that_never_comes() {
    assert_eq!(
        found(Planted(AllGather, Outline::whole(), |_| {}), 2),
        "rank 0, chunk 1: the output never gets the chunk"
    );
}

#[test]
fn a_result_that_is_reduced_again() {
    let echo = all_reduce(|s| {
        if s.rank() == 0 {
            s.reduce([0], [Local, Peer(1)], [Local, Peer(1)]);
        } else {
            s.send([0], 0);
            s.reduce([0], [Peer(0), Local], [Local]);
        }
    });
    assert_eq!(
        found(echo, 2),
        "rank 1, step 1, chunk 0: a finished result is reduced or finished again"
    );
}

#[test]
fn all_ranks_receive_first() {
    let polite = all_reduce(|s| {
        s.copy([0], Peer(s.after(1)), [Spare(0)]);
        s.send([0], s.after(1));
    });
    assert_eq!(
        found(polite, 2),
        "rank 0, step 0, chunk 0: deadlock: the step waits for a message from rank 1"
    );
}

#[test]
fn more_sends_than_slots() {
    let eager = Planted(AllGather, Outline::cut_into(3), |s| {
        (0..3).for_each(|piece| s.send([3 * s.rank() + piece], s.after(1)));
        (0..3).for_each(|piece| s.receive([3 * s.after(1) + piece], s.after(1)));
    });
    assert_eq!(
        found(eager, 2),
        "rank 0, step 2, chunk 2: deadlock: the step waits for room to send to rank 1"
    );
}

#[test]
fn messages_in_another_order_than_expected() {
    let crossed = Planted(AllGather, Outline::cut_into(2), |s| {
        [0, 1].into_iter().for_each(|piece| s.send([2 * s.rank() + piece], s.after(1)));
        [1, 0].into_iter().for_each(|piece| s.receive([2 * s.after(1) + piece], s.after(1)));
    });
    let expected =
        "rank 1, step 2, chunk 1: the step expects chunks [1] from rank 0, which sends [0]";
    assert_eq!(found(crossed, 2), expected);
}

#[test]
fn a_message_that_no_one_receives() {
    let stray = all_reduce(|s| s.copy([0], Local, (s.rank() == 1).then_some(Peer(0))));
    assert_eq!(found(stray, 2), "rank 1, step 0, chunk 0: rank 0 never receives the message");
}

#[test]
fn steps_that_break_the_language() {
    assert!(found(all_reduce(|s| s.send([0], s.rank())), 2).ends_with("not another rank"));
    assert!(
        found(all_reduce(|s| s.send([1], s.after(1))), 2).ends_with("the outline doesn't have")
    );
    let wide = Planted(AllReduce, Outline::cut_into(2), |s| s.send(0..2, s.after(1)));
    assert!(found(wide, 2).ends_with("more chunks than the outline says"));
    assert!(found(all_reduce(|s| s.stage(s.rank())), 2).ends_with("differ from those of rank 0"));
}

/// Lowering doesn't make these faults, so they are planted in its plans, which then run in place.
fn found_in_place(
    template: Planted,
    size: usize,
    lowered_in_place: bool,
    spoil: fn(&mut Plan),
) -> String {
    let task = Task::flat(template.0, size);
    let lower = |rank| Plan::lower(&Steps::of(&template, task, rank).unwrap(), lowered_in_place);
    let mut plans: Vec<_> = (0..size).map(|rank| lower(rank).unwrap()).collect();
    plans.iter_mut().for_each(spoil);
    let ranks: Vec<_> = plans.iter().map(|plan| (plan, true)).collect();
    machine::run(&task, &ranks, 1).unwrap_err().to_string()
}

#[test]
fn an_output_that_overwrites_input_still_to_be_sent() {
    let pairwise = Planted(AllToAll, Outline::whole(), |s| {
        for distance in 1..s.size() {
            s.send([s.pair(s.rank(), s.after(distance))], s.after(distance));
            s.receive([s.pair(s.before(distance), s.rank())], s.before(distance));
        }
    });
    let never_lend = |plan: &mut Plan| plan.actions.iter_mut().for_each(|it| it.lendable = None);
    let expected = "rank 1, step 2, chunk 3: the chunk is overwritten while it is needed";
    assert_eq!(found_in_place(pairwise, 3, false, never_lend), expected);
}

#[test]
fn a_loan_that_is_overwritten_before_the_peer_has_read_it() {
    let lend = |plan: &mut Plan| plan.actions[0].lendable = Some(Operand::Input);
    let expected = "rank 1, step 0, chunk 0: the chunk is overwritten while it is needed";
    assert_eq!(found_in_place(all_reduce(|s| exchange(s, &[0, 1])), 2, true, lend), expected);
}
