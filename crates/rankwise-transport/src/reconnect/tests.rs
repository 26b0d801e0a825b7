use super::*;

/// A machine on a virtual clock, with waits of two seconds.
struct Bench {
    machine: Reconnector,
    start: Instant,
}

impl Bench {
    /// Its first attempt has started.
    fn new(tries: u32) -> Self {
        let start = Instant::now();
        let machine = Reconnector::new(Policy::new(tries, Duration::from_secs(2)), start);
        let mut bench = Self { machine, start };
        assert_eq!(bench.poll(0), Action::Start);
        bench
    }

    /// Its connection has broken at 10 s, and the first try has started.
    fn broken(tries: u32) -> Self {
        let mut bench = Self::new(tries);
        assert_eq!(bench.after(Event::Established, 1), Action::Wait(None));
        assert_eq!(bench.after(failed("reset"), 10), Action::Start);
        bench
    }

    fn at(&self, second: u64) -> Instant {
        self.start + Duration::from_secs(second)
    }

    fn poll(&mut self, second: u64) -> Action {
        self.machine.poll(self.at(second))
    }

    fn after(&mut self, event: Event, second: u64) -> Action {
        self.machine.handle(event, self.at(second));
        self.poll(second)
    }
}

fn failed(cause: &str) -> Event {
    Event::Failed(cause.into())
}

#[test]
fn the_first_attempt_has_no_deadline_and_is_no_reconnection() {
    let mut bench = Bench::new(3);
    assert_eq!(bench.poll(9999), Action::Wait(None));
    assert_eq!(bench.after(Event::Established, 9999), Action::Wait(None));
    assert_eq!(bench.machine.reconnections(), 0);
}

#[test]
fn a_first_attempt_that_fails_gets_all_the_tries() {
    let mut bench = Bench::new(1);
    assert_eq!(bench.after(failed("no route"), 5), Action::Start);
    let text = "no route, and 1 try in 1.0s did not reconnect it; the last: still none";
    assert_eq!(bench.after(failed("still none"), 6), Action::GiveUp(text.into()));
}

#[test]
fn tries_start_a_wait_apart_until_they_are_used_up() {
    let mut bench = Bench::broken(3);
    assert_eq!(bench.after(failed("first"), 11), Action::Wait(Some(bench.at(12))));
    assert_eq!(bench.poll(12), Action::Start);
    assert_eq!(bench.after(failed("second, and slow"), 15), Action::Start);
    let text = "reset, and 3 tries in 6.0s did not reconnect it; the last: third";
    assert_eq!(bench.after(failed("third"), 16), Action::GiveUp(text.into()));
}

#[test]
fn a_try_that_gets_no_answer_ends_two_waits_after_the_last() {
    let mut bench = Bench::broken(3);
    assert_eq!(bench.poll(19), Action::Wait(Some(bench.at(20))));
    let text = "reset, and 3 tries in 10.0s did not reconnect it";
    assert_eq!(bench.poll(20), Action::GiveUp(text.into()));
}

#[test]
fn a_peer_whose_host_answers_may_take_its_time() {
    let mut bench = Bench::broken(1);
    assert_eq!(bench.after(Event::Reached, 10), Action::Wait(None));
    assert_eq!(bench.poll(9999), Action::Wait(None));
    bench.machine.handle(Event::Interrupted("reset again".into()), bench.at(9999));
    assert_eq!(bench.poll(10_000), Action::Start);
    assert_eq!(bench.poll(10_000), Action::Wait(Some(bench.at(10_005))));
}

#[test]
fn each_outage_is_reported_once_and_has_tries_of_its_own() {
    let mut bench = Bench::broken(2);
    assert_eq!(bench.after(failed("first"), 12), Action::Start);
    let recovered = Action::Recovered { after: Duration::from_secs(3), cause: "reset".into() };
    assert_eq!(bench.after(Event::Established, 13), recovered);
    assert_eq!(bench.poll(13), Action::Wait(None));
    assert_eq!(bench.machine.reconnections(), 1);
    assert_eq!(bench.after(failed("reset"), 100), Action::Start);
    assert_eq!(bench.after(failed("first"), 102), Action::Start);
}

#[test]
fn interruptions_use_no_try_and_do_not_move_the_deadline() {
    let mut bench = Bench::broken(1);
    for second in 10..15 {
        let pause = Action::Wait(Some(bench.at(second) + PAUSE));
        assert_eq!(bench.after(Event::Interrupted("stale".into()), second), pause);
        assert_eq!(bench.poll(second + 1), Action::Start);
    }
    assert!(matches!(bench.poll(16), Action::GiveUp(_)));
}

#[test]
fn a_peers_attempt_ends_a_rest() {
    let mut bench = Bench::broken(3);
    assert_eq!(bench.after(failed("first"), 10), Action::Wait(Some(bench.at(12))));
    assert_eq!(bench.after(Event::PeerStarted, 11), Action::Start);
    assert_eq!(bench.after(Event::PeerStarted, 11), Action::Wait(Some(bench.at(20))));
}

#[test]
fn with_retry_off_only_a_replacement_is_followed_by_an_attempt() {
    let mut bench = Bench::new(0);
    bench.after(Event::Established, 1);
    assert_eq!(bench.after(Event::Replaced, 2), Action::Start);
    assert_eq!(bench.after(Event::Established, 3), Action::Wait(None));
    assert_eq!(bench.machine.reconnections(), 0);
    assert_eq!(bench.after(failed("reset"), 4), Action::GiveUp("reset".into()));
}
