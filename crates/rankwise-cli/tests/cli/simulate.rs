//! `rankwise simulate`.

use rankwise::topology::Costs;
use tempfile::tempdir;

use crate::support::{finish, rankwise, row, svg_texts};

#[test]
fn times_follow_the_tuning_file() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("tuning.json");
    let mut costs = Costs::default();
    costs.pod.latency_ns = 1e9;
    costs.write(&path).unwrap();

    // Nothing counts beside such a latency, so a time is a number of rounds.
    let mut command = rankwise("simulate all_reduce --hosts 8x1 -b 1k -e 4k -f 4");
    let lines = finish(command.env("RANKWISE_TUNING", &path)).success();
    assert_eq!(row(&lines, "template"), ["template", "1KiB", "4KiB"]);
    assert_eq!(row(&lines, "ring")[1..], ["14.0 s"; 2]);
    assert_eq!(row(&lines, "recursive-doubling")[1..], ["3.00 s"; 2]);
    assert_eq!(row(&lines, "mesh-one-shot")[1..], ["*1.00 s"; 2]);
}

#[test]
fn a_forced_template_is_the_choice_but_not_the_fastest() {
    let mut command = rankwise("simulate all_reduce --hosts 4x2 -e 8");
    let lines = finish(command.env("RANKWISE_TEMPLATE", "pipeline:host=bruck:pod=ring")).success();
    let winners = row(&lines, "8B");
    assert_eq!(winners[3], "pipeline:host=bruck:pod=ring");
    assert_ne!(winners[1], winners[3]);
}

#[test]
fn what_is_too_large_to_simulate_is_marked_in_the_table_and_the_plot() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("times.svg");
    let mut command = rankwise("simulate scan --hosts 100x8 -b 1k -e 1k --svg");
    let lines = finish(command.arg(&path)).success();
    assert!(!row(&lines, "ring")[1].contains('~'));
    assert!(row(&lines, "mesh-one-shot")[1].contains('~'), "{lines:#?}");
    let texts = svg_texts(&path, "text");
    for text in ["ring", "mesh-one-shot (estimated)", "1KiB", &lines[0]] {
        assert!(texts.iter().any(|it| it == text), "no {text:?} in {texts:#?}");
    }
}

#[test]
fn a_barrier_has_one_size() {
    let lines = finish(&mut rankwise("simulate barrier --hosts 2,3")).success();
    assert_eq!(row(&lines, "template"), ["template", "0B"]);
}

#[test]
fn bad_arguments_are_refused() {
    for (words, culprit) in [("-b 2k -e 1k", "is above --maxbytes"), ("-f 1", "--stepfactor")] {
        finish(&mut rankwise(&format!("simulate scan --hosts 2 {words}"))).assert_refused(culprit);
    }
}
