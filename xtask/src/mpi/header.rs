//! Our `mpi.h`, from the library's own table of constants and a table of functions.

use anyhow::Result;

use super::PACKAGE;
use crate::workspace::Workspace;

/// The column of MPICH's interface.
const MPICH: usize = 1;

macro_rules! constants {
    ($($c_type:literal as $type:ty { $($name:ident $values:tt,)* })*) => {
        /// Each with its type in C, unless that is `int`.
        pub(super) const CONSTANTS: &[(&str, &str, i64)] =
            &[$($((concat!("MPI_", stringify!($name)), $c_type, $values[MPICH]),)*)*];
    };
}

macro_rules! datatypes {
    ($($name:literal $values:tt,)*) => {
        const DATATYPES: &[(&str, &str, i64)] = &[$(($name, "MPI_Datatype", $values[MPICH]),)*];
    };
}

include!("../../../crates/rankwise-mpi/src/abi/constants.rs");

pub(super) fn make(workspace: &Workspace) -> Result<String> {
    let read = |name| workspace.shell.read_file(format!("{PACKAGE}/toolchain/{name}"));
    let types = DATATYPES.iter().filter(|it| !CONSTANTS.contains(it));
    let constants = String::from_iter(CONSTANTS.iter().chain(types).map(define));
    let functions = declarations(&read("functions.txt")?);
    Ok(read("mpi.h.in")?.replace("@CONSTANTS@", &constants).replace("@FUNCTIONS@", &functions))
}

fn define(&(name, c_type, value): &(&str, &str, i64)) -> String {
    match (c_type, value) {
        ("", ..0) => format!("#define {name} ({value})\n"),
        ("", _) => format!("#define {name} {value}\n"),
        (_, ..0) => format!("#define {name} (({c_type}){value})\n"),
        _ => format!("#define {name} (({c_type}){value:#x})\n"),
    }
}

/// Those of each function in `table`, whose own first lines give its format.
pub(super) fn declarations(table: &str) -> String {
    let mut text = String::new();
    for line in table.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        let (call, result) = line.split_once(" -> ").unwrap_or((line, "int"));
        let (name, parameters) = call.split_once(' ').unwrap_or((call, "void"));
        let forms = if parameters.contains('|') { &["", "_c"][..] } else { &[""] };
        for (form, suffix) in forms.iter().enumerate() {
            let choose = |it: &str| c_type(it.split('|').nth(form).unwrap_or(it));
            let parameters = Vec::from_iter(parameters.split(' ').map(choose)).join(", ");
            for prefix in ["MPI", "PMPI"] {
                text += &format!("{} {prefix}_{name}{suffix}({parameters});\n", c_type(result));
            }
        }
    }
    text
}

fn c_type(word: &str) -> String {
    let name = word.trim_start_matches(['&', '*']);
    let constness = if word.starts_with('&') { "const " } else { "" };
    let prefix = if name.starts_with(char::is_uppercase) { "MPI_" } else { "" };
    format!("{constness}{prefix}{name} {}", "*".repeat(word.len() - name.len())).trim_end().into()
}
