//! Inside a crate, the top-level modules don't import each other in circles.
//!
//! It reads the paths that start with `crate::`, outside comments and unit tests.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use ignore::Walk;

/// For each module, the names that it takes from the crate's root.
type Imports = BTreeMap<String, BTreeSet<String>>;

struct Crate {
    name: String,
    /// The code of `lib.rs` or `main.rs`.
    root: String,
    imports: Imports,
}

#[test]
fn no_chain_of_imports_leads_back_to_its_module() {
    let mut faults = Vec::new();
    for Crate { name, root, imports } in crates() {
        let circular = in_circles(&root, &imports);
        if !circular.is_empty() {
            faults.push(format!("in {name}, these import in circles: {}", circular.join(", ")));
        }
    }
    assert!(faults.is_empty(), "\n{}", faults.join("\n"));
}

#[test]
fn a_long_circle_is_found_through_groups_and_re_exports() {
    let sources = [
        ("a", "use crate::{d::{self, e}, b::B};"),
        ("b", "fn f() -> crate::C {}"),
        ("c", "use crate::a;"),
        ("d", "/// See [`crate::a`].\n#[cfg(test)]\nmod tests {\n    use crate::a;\n}"),
        ("e", "use crate::a;"),
    ];
    let imports = sources.map(|(module, text)| (module.to_owned(), imported(&code_of(text))));
    assert_eq!(in_circles("pub use c::{C, D};", &imports.into()), ["a", "b", "c"]);
}

fn crates() -> Vec<Crate> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../crates");
    let crates: Vec<_> = folder.read_dir().unwrap().map(|it| read(&it.unwrap().path())).collect();
    assert!(crates.iter().any(|it| it.imports.len() > 1), "the walk missed the modules");
    crates
}

fn read(folder: &Path) -> Crate {
    let sources = folder.join("src");
    let mut root = String::new();
    let mut imports = Imports::new();
    for entry in Walk::new(&sources) {
        let path = entry.unwrap().into_path();
        let parts = path.strip_prefix(&sources).unwrap().with_extension("");
        if path.extension() != Some("rs".as_ref()) || parts.iter().any(|part| part == "tests") {
            continue;
        }
        let code = code_of(&fs::read_to_string(&path).unwrap());
        match parts.iter().next().unwrap().to_str().unwrap() {
            "lib" | "main" => root += &code,
            module => imports.entry(module.into()).or_default().extend(imported(&code)),
        }
    }
    Crate { name: folder.file_name().unwrap().to_str().unwrap().into(), root, imports }
}

/// Without comments, and up to the unit tests.
fn code_of(text: &str) -> String {
    let lines = text.lines().take_while(|&line| line != "mod tests {");
    lines.map(|line| line.split("//").next().unwrap_or(line)).collect::<Vec<_>>().join("\n")
}

fn words(code: &str) -> impl Iterator<Item = &str> {
    code.split(|it: char| !it.is_alphanumeric() && it != '_').filter(|word| !word.is_empty())
}

/// The name after each `crate::`, or the first of each path in the braces there.
fn imported(code: &str) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for path in code.split("crate::").skip(1) {
        names.extend(words(path).next().map(String::from));
        let mut depth = 0;
        for (at, character) in path.char_indices() {
            match character {
                '{' => depth += 1,
                '}' => depth -= 1,
                ',' if depth == 1 && !path[at + 1..].trim_start().starts_with('}') => {
                    names.extend(words(&path[at..]).next().map(String::from));
                }
                _ => {}
            }
            if depth <= 0 {
                break;
            }
        }
    }
    names
}

/// The modules that import themselves by way of others.
fn in_circles<'a>(root: &'a str, imports: &'a Imports) -> Vec<&'a str> {
    let mut homes: BTreeMap<_, _> = imports.keys().map(|it| (it.as_str(), it.as_str())).collect();
    for statement in root.split(';') {
        let path = words(statement).skip_while(|&word| word != "use");
        let mut path = path.filter(|word| !["use", "crate", "self"].contains(word));
        if let Some(module) = path.next().filter(|&it| imports.contains_key(it)) {
            for name in path {
                homes.entry(name).or_insert(module);
            }
        }
    }
    let leads_back = |start: &&'a str| {
        let mut reached = BTreeSet::new();
        let mut open = vec![*start];
        while let Some(module) = open.pop() {
            let used = imports[module].iter().filter_map(|name| homes.get(name.as_str()).copied());
            open.extend(used.filter(|&it| it != module && reached.insert(it)));
        }
        reached.contains(start)
    };
    imports.keys().map(String::as_str).filter(leads_back).collect()
}
