//! The processes above this one, which show in what order launchers have set their variables.

use std::collections::HashMap;
use std::os::unix::process::parent_id;
use std::path::{Path, PathBuf};
use std::{fs, iter};

#[derive(Default)]
pub(super) struct Ancestor {
    pub(super) pid: u32,
    /// As they were when it started.
    pub(super) variables: HashMap<String, String>,
    pub(super) command: Vec<String>,
}

/// From the parent upwards, as far as they may be read.
pub(super) fn ancestors() -> Vec<Ancestor> {
    iter::successors(Some(parent_id()), |&pid| parent_of(pid)).map_while(Ancestor::read).collect()
}

fn parent_of(pid: u32) -> Option<u32> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
}

impl Ancestor {
    fn read(pid: u32) -> Option<Self> {
        let words = |file: &str| {
            let bytes = fs::read(format!("/proc/{pid}/{file}")).ok()?;
            let text = String::from_utf8_lossy(&bytes);
            Some(Vec::from_iter(text.split_terminator('\0').map(String::from)))
        };
        let environment = words("environ")?;
        let pairs = environment.iter().filter_map(|word| word.split_once('='));
        let variables = pairs.map(|(name, value)| (name.into(), value.into())).collect();
        Some(Self { pid, variables, command: words("cmdline")? })
    }

    /// Where it has loaded a library from, whose file's name starts with `name`.
    pub(super) fn library(&self, name: &str) -> Option<PathBuf> {
        let maps = fs::read_to_string(format!("/proc/{}/maps", self.pid)).ok()?;
        let mut paths = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
        let is_it = |path: &&str| path.rsplit('/').next().is_some_and(|it| it.starts_with(name));
        paths.find(is_it).map(PathBuf::from)
    }

    /// Whether it is a shell or an interpreter that takes its commands from its input.
    pub(super) fn is_prompt(&self) -> bool {
        const PROMPTS: &[&str] =
            &["sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish", "nu", "python", "ipython"];
        let Some((program, arguments)) = self.command.split_first() else { return false };
        let name = Path::new(program).file_name().unwrap_or_default().to_string_lossy();
        // A login shell's name starts with a dash, and an interpreter's ends with its version.
        let name = name.trim_matches(|it: char| !it.is_ascii_alphabetic());
        let mut before = iter::once(program).chain(arguments);
        let is_option = |word: &String| {
            let is_file = before.next().is_some_and(|it| it == "--rcfile" || it == "--init-file");
            is_file || word.starts_with('-')
        };
        PROMPTS.contains(&name) && arguments.iter().all(is_option)
    }
}
