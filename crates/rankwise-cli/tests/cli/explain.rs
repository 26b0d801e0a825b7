//! `rankwise explain`.

use tempfile::tempdir;

use crate::support::{finish, rankwise, row, sorted, svg_texts};

fn explain(words: &str) -> Vec<String> {
    finish(&mut rankwise(&format!("explain {words}"))).success()
}

fn choice(lines: &[String]) -> &str {
    lines.iter().find_map(|line| line.strip_prefix("choice: ")).unwrap()
}

#[test]
fn the_choice_is_that_of_a_real_job() {
    for (call, bytes) in [("all_reduce", "12"), ("all_reduce -d bf16", "3M"), ("gather -r 1", "9k")]
    {
        let lines = explain(&format!("{call} --hosts 2,2 --one-machine --bytes {bytes}"));
        let mut bench = rankwise(&format!("bench {call} --hosts 2,2 -b {bytes} -e {bytes} -n 1"));
        let log = finish(bench.env("RANKWISE_LOG", "debug")).stderr;
        let collective = if call.starts_with("gather") { ": Gather" } else { ": AllReduce" };
        let selected = log.iter().find(|line| line.contains(collective)).unwrap();
        assert!(selected.contains(&format!("{:?}", choice(&lines))), "{selected} {lines:#?}");
    }
}

#[test]
fn a_ranks_steps_are_listed() {
    let lines = explain("reduce_scatter --hosts 3 --bytes 100 --template ring --rank 1");
    assert_eq!(lines[0], "reduce_scatter of f32, 3 ranks on 1 host, 96B");
    assert_eq!(row(&lines, "* ring").len(), 3);
    assert_eq!(row(&lines, "0")[1], "chunk 0: local -> rank 2");
    assert_eq!(row(&lines, "3")[1], "chunk 1: rank 0 + local -> local");
}

#[test]
fn stages_are_named_and_long_ones_abridged() {
    let lines = explain("all_reduce --hosts 20x2 -b 1M --template pipeline:host=mesh:pod=ring");
    assert!(choice(&lines).starts_with("pipeline:host=mesh:pod=ring"));
    assert_eq!(row(&lines, "* pipeline:host=mesh:pod=ring").len(), 3);
    assert!(lines.iter().any(|line| line.ends_with(", 2 tiles behind")), "{lines:#?}");
    assert_eq!(row(&lines, "…")[1], "52 more steps");
}

#[test]
fn settings_change_the_candidates() {
    let mut command = rankwise("explain all_reduce --hosts 4 -b 1M");
    let has_ring = |lines: Vec<String>| lines.iter().any(|line| line.contains(" ring "));
    assert!(has_ring(finish(&mut command).success()));
    assert!(!has_ring(finish(command.env("RANKWISE_REPRODUCIBLE", "on")).success()));
}

#[test]
fn the_drawing_has_each_message_round_and_host() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("rounds.svg");
    let mut command = rankwise("explain broadcast --hosts 2,1 -b 8 -r 1 --template ring --svg");
    finish(command.arg(&path)).success();
    let messages = sorted(svg_texts(&path, "title"));
    assert_eq!(messages, ["rank 0 -> rank 2: 0", "rank 1 -> rank 0: 0"]);
    let mut names = svg_texts(&path, "text");
    names.retain(|text| text.starts_with("round ") || text.starts_with("host "));
    assert_eq!(names, ["host 0", "host 1", "round 1", "round 2"]);
}

#[test]
fn bad_arguments_are_refused() {
    for (words, culprit) in [
        ("all_reduce --hosts 2", "all_reduce needs --bytes"),
        ("barrier --hosts 2 --rank 2", "--rank 2 is not a rank"),
        ("reduce --hosts 2 -b 8 -r 2", "--root 2 is not a rank"),
        ("reduce --hosts 2 -b 8 -d f33", "f33"),
        ("scan --hosts 2 -b 8 --template star", "scan can't be done by star"),
        ("barrier --hosts 65537", "the limit is 65536"),
        ("barrier --hosts 65 --svg /dev/null", "up to 64 ranks"),
        ("barrier --hosts 2 --svg /dev/null/x", "can't write /dev/null/x"),
    ] {
        finish(&mut rankwise(&format!("explain {words}"))).assert_refused(culprit);
    }
}
