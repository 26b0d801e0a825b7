//! `rankwise templates` and `rankwise verify`.

use rankwise::Config;

use crate::support::{finish, rankwise, row};

#[test]
fn each_template_is_listed_with_what_it_suits() {
    let lines = finish(&mut rankwise("templates")).success();
    for template in Config::default().templates() {
        assert_eq!(row(&lines, template.name()).len(), 3, "{template:?} suits no sample");
    }
    assert_eq!(row(&lines, "pairwise")[1..], ["no", "all_to_all"]);
    assert_eq!(row(&lines, "mesh-2d")[1..], ["yes", "all_reduce all_gather reduce_scatter"]);
}

#[test]
fn each_template_is_proved() {
    let lines = finish(&mut rankwise("verify --max-ranks 5")).success();
    for template in Config::default().templates() {
        assert!(row(&lines, template.name())[1].starts_with("proved: "), "{lines:#?}");
    }
}

#[test]
fn to_suit_no_small_call_is_no_failure() {
    let lines = finish(&mut rankwise("verify --max-ranks 1 Double_Ring ahc")).success();
    assert_eq!(lines.len(), 3);
    assert!(row(&lines, "double-ring")[1].starts_with("proved: "));
    assert_eq!(row(&lines, "ahc")[1], "suits no call of up to 1 rank");
}

#[test]
fn bad_arguments_are_refused() {
    for (words, culprit) in [
        ("ring spiral", "write one of mesh-one-shot"),
        ("--max-ranks 0", "1..=128"),
        ("--max-ranks 129", "1..=128"),
    ] {
        finish(&mut rankwise(&format!("verify {words}"))).assert_refused(culprit);
    }
}
