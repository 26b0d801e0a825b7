//! Ranks that make up a job, and ranks that don't.

use std::thread;
use std::time::Duration;

use crate::job::{Joining, address, at_each_root, fail_all, join_all, local_root, start, tickets};

/// Rank 0 gave up for `reason`, and told the others.
#[track_caller]
fn assert_all_told(failures: &[String], reason: &str) {
    assert!(failures[0].starts_with(reason), "{failures:#?}");
    let relayed = format!("rank 0 reports: {}", failures[0]);
    assert!(failures[1..].iter().all(|failure| *failure == relayed), "{failures:#?}");
}

#[test]
fn ranks_may_start_in_any_order() {
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        for tickets in at_each_root::<3>() {
            let started = order.map(|rank| {
                thread::sleep(Duration::from_millis(10));
                start(tickets[rank].clone())
            });
            for member in started.map(Joining::member) {
                assert_eq!(member.layout().topology.hosts(), [vec![0, 1, 2]]);
            }
        }
    }
}

#[test]
fn all_ranks_learn_the_same_hosts_and_pods() {
    for mut tickets in at_each_root::<64>() {
        for ticket in &mut tickets {
            ticket.host = format!("node{}", ticket.rank % 4);
            ticket.pod = format!("rack{}", ticket.rank % 2);
        }
        let members = join_all(tickets);
        let layout = members[0].layout();
        assert!((0..64).all(|rank| layout.topology.host_of(rank) == rank % 4));
        assert_eq!(layout.topology.pods(), [vec![0, 2], vec![1, 3]]);
        assert!(layout.one_machine);
        assert!(members.iter().all(|member| member.layout() == layout));
    }
}

#[test]
fn a_root_is_free_for_the_next_job_once_its_ranks_have_met() {
    for tickets in at_each_root::<2>() {
        let _first = join_all(tickets.clone());
        join_all(tickets);
    }
}

#[test]
fn the_ranks_that_never_came_are_listed() {
    let [mut root, _, present, _] = tickets(local_root());
    root.limits.timeout = Duration::from_secs(3);
    assert_all_told(&fail_all([root, present]), "timed out: ranks [1, 3] did not arrive within 3s");
}

#[test]
fn a_root_that_never_came_is_named() {
    for [_, mut client] in at_each_root() {
        client.limits.timeout = Duration::from_millis(100);
        let expected = format!("could not reach rank 0 at {}: ", address(&client));
        let failure = start(client).failure();
        assert!(failure.starts_with(&expected) && failure.contains("timed out"), "{failure}");
        assert_eq!(failure.contains("RANKWISE_ROOT"), !expected.contains('@'), "{failure}");
    }
}

#[test]
fn two_processes_with_one_rank_are_both_told() {
    for [root, twin, _] in at_each_root() {
        let failures = fail_all([root, twin.clone(), twin]);
        assert_all_told(&failures, "two processes say that they are rank 1");
    }
}

#[test]
fn a_twin_that_comes_after_the_job_has_met_is_told_what_may_have_happened() {
    for [root, mut twin] in at_each_root() {
        let _job = join_all([root, twin.clone()]);
        twin.limits.timeout = Duration::from_millis(100);
        let failure = start(twin).failure();
        assert!(failure.ends_with("or has met another process as rank 1"), "{failure}");
    }
}

#[test]
fn two_processes_with_rank_0_are_both_told() {
    for [root, _] in at_each_root() {
        let failures = fail_all([root.clone(), root]);
        assert_eq!(failures, ["two processes say that they are rank 0"; 2]);
    }
}

#[test]
fn a_range_with_too_few_ports_is_named_on_all_ranks() {
    let mut tickets = tickets::<2>(local_root());
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    for ticket in &mut tickets {
        ticket.network_only = true;
    }
    tickets[0].network.ports = Some(port..=port);
    let reason = format!("could not listen on 127.0.0.1 at a port in {port}-{port}: all are taken");
    assert_all_told(&fail_all(tickets), &reason);
}

#[test]
fn sizes_that_differ_are_both_given() {
    for [root, mut client] in at_each_root() {
        client.rank = 4;
        client.size = 5;
        assert_all_told(&fail_all([root, client]), "rank 0 has size 2 but rank 4 has size 5");
    }
}

#[test]
fn a_term_that_differs_is_named_on_all_ranks() {
    for mut tickets in at_each_root::<3>() {
        for (ticket, template) in tickets.iter_mut().zip(["ring", "ring", "mesh"]) {
            ticket.terms.insert("TEMPLATE".into(), template.into());
        }
        let reason = r#"rank 0 has TEMPLATE = "ring" but rank 2 has "mesh""#;
        assert_all_told(&fail_all(tickets), reason);
    }
}

#[test]
fn a_rank_beyond_the_size_is_refused_at_once() {
    let [_, mut client] = tickets(local_root());
    client.rank = 2;
    assert_eq!(start(client).failure(), "there can be no rank 2 of 2");
}

#[test]
fn an_unknown_interface_is_named_beside_the_known_ones() {
    let mut tickets = tickets::<3>(local_root());
    for ticket in &mut tickets {
        ticket.network_only = true;
    }
    tickets[1].network.interface = Some("nonesuch0".into());
    let [root, culprit, bystander] = fail_all(tickets);
    assert!(culprit.starts_with(r#"could not use the interface "nonesuch0""#), "{culprit}");
    assert!(culprit.contains("lo (127.0.0.1)"), "{culprit}");
    assert_all_told(&[root, bystander], &format!("rank 1 gave up: {culprit}"));
}
