//! The header is kept true to the source. `UPDATE_EXPECT=1` rewrites it.

use std::path::Path;

use cbindgen::{Builder, Config};
use expect_test::expect_file;

#[test]
fn the_header_is_that_of_the_source() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = Config::from_file(folder.join("cbindgen.toml")).unwrap();
    let builder = Builder::new().with_config(config).with_src(folder.join("src/lib.rs"));
    let mut header = Vec::new();
    builder.generate().unwrap().write(&mut header);
    expect_file!["../include/rankwise.h"].assert_eq(&String::from_utf8(header).unwrap());
}

#[test]
fn the_manual_shows_the_example_that_runs() {
    let (before, rest) = include_str!("../../../docs/c.md").split_once("```c\n").unwrap();
    let (_, after) = rest.split_once("```\n").unwrap();
    let page = format!("{before}```c\n{}```\n{after}", include_str!("../examples/average.c"));
    expect_file!["../../../docs/c.md"].assert_eq(&page);
}
