//! A running command whose every wait has a deadline.

use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

pub(crate) const RANKWISE: &str = env!("CARGO_BIN_EXE_rankwise");

/// Far longer than anything here should take, and far shorter than the scripts' `sleep 600`.
const DEADLINE: Duration = Duration::from_secs(60);

/// `program` with no input, and none of the settings that the tests' own environment may have.
pub(crate) fn command(program: &str) -> Command {
    let mut command = Command::new(program);
    for (name, _) in env::vars_os() {
        if name.to_string_lossy().starts_with("RANKWISE_") {
            command.env_remove(name);
        }
    }
    // A job on a network keeps its secret in the home, and the user's is not the tests' to change.
    let home = Path::new(env!("CARGO_TARGET_TMPDIR")).join("home");
    // Where the build is read-only, as in a virtual machine, ranks have no home.
    let _ = fs::create_dir_all(&home);
    command.env("HOME", home);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// `rankwise WORDS`, in a process group of its own.
pub(crate) fn rankwise(words: &str) -> Command {
    let mut command = command(RANKWISE);
    command.args(words.split_whitespace()).process_group(0);
    command
}

/// Runs the command to its end.
pub(crate) fn finish(command: &mut Command) -> Finished {
    Running::start(command).finish()
}

pub(crate) struct Running {
    pub(crate) child: Child,
    stdout: Receiver<String>,
    stderr: Receiver<String>,
}

#[derive(Debug)]
pub(crate) struct Finished {
    pub(crate) code: Option<i32>,
    pub(crate) stdout: Vec<String>,
    pub(crate) stderr: Vec<String>,
}

impl Running {
    pub(crate) fn start(command: &mut Command) -> Self {
        let mut child = command.spawn().unwrap();
        let (stdout, stderr) = (lines(child.stdout.take()), lines(child.stderr.take()));
        Self { child, stdout, stderr }
    }

    pub(crate) fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id().cast_signed())
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill(self.pid(), signal).unwrap();
    }

    /// The next `count` lines of output, sorted because ranks print in any order.
    pub(crate) fn lines(&self, count: usize) -> Vec<String> {
        sorted((0..count).map(|_| self.stdout.recv_timeout(DEADLINE).unwrap()).collect())
    }

    /// Reads stderr up to a line with these `words`.
    #[track_caller]
    pub(crate) fn await_complaint(&self, words: &str) {
        while !self.stderr.recv_timeout(DEADLINE).expect(words).contains(words) {}
    }

    /// The process IDs on the next `count` lines.
    pub(crate) fn pids(&self, count: usize) -> Vec<Pid> {
        let lines = self.lines(count).join(" ");
        lines.split(' ').map(|pid| Pid::from_raw(pid.parse().unwrap())).collect()
    }

    /// Waits for the command, and for every process that shares its output.
    pub(crate) fn finish(mut self) -> Finished {
        let (stdout, stderr) = (rest(&self.stdout), rest(&self.stderr));
        Finished { code: self.child.wait().unwrap().code(), stdout, stderr }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Finished {
    /// The output of a command that must have succeeded without a word on stderr.
    #[track_caller]
    pub(crate) fn success(self) -> Vec<String> {
        assert!(self.code == Some(0) && self.stderr.is_empty(), "{self:#?}");
        self.stdout
    }

    /// Checks that the command failed, printed nothing, and named `culprit` on one line of stderr.
    #[track_caller]
    pub(crate) fn assert_refused(&self, culprit: &str) {
        let complaints = ["rankwise:", "error:"];
        let said: Vec<_> = (self.stderr.iter())
            .filter(|line| complaints.iter().any(|start| line.starts_with(start)))
            .collect();
        assert!(matches!(self.code, Some(1 | 2)) && self.stdout.is_empty(), "{self:#?}");
        assert!(said.len() == 1 && said[0].contains(culprit), "no {culprit:?} in {self:#?}");
    }
}

/// The cells of the first line that starts with `first`. Two spaces or more set cells apart.
#[track_caller]
pub(crate) fn row<'a>(lines: &'a [String], first: &str) -> Vec<&'a str> {
    let cells = |line: &'a String| line.split("  ").map(str::trim).filter(|it| !it.is_empty());
    let line = lines.iter().find(|line| cells(line).next() == Some(first));
    cells(line.unwrap_or_else(|| panic!("no {first:?} in {lines:#?}"))).collect()
}

/// What each `tag` element of a well-formed SVG file says.
pub(crate) fn svg_texts(path: &Path, tag: &str) -> Vec<String> {
    let svg = fs::read_to_string(path).unwrap();
    let document = roxmltree::Document::parse(&svg).unwrap();
    let elements = document.descendants().filter(|node| node.has_tag_name(tag));
    elements.map(|node| node.text().unwrap().trim().to_owned()).collect()
}

pub(crate) fn sorted(mut lines: Vec<String>) -> Vec<String> {
    lines.sort();
    lines
}

/// The process's state as `ps` shows it, or `None` if it is gone.
pub(crate) fn state(pid: Pid) -> Option<char> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(") ")?.1.chars().next()
}

#[track_caller]
pub(crate) fn wait_until(condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < DEADLINE, "the condition never held");
        thread::sleep(Duration::from_millis(5));
    }
}

fn lines(pipe: Option<impl Read + Send + 'static>) -> Receiver<String> {
    let (sender, receiver) = mpsc::channel();
    if let Some(pipe) = pipe {
        let mut lines = BufReader::new(pipe).lines().map_while(io::Result::ok);
        thread::spawn(move || lines.try_for_each(|line| sender.send(line)));
    }
    receiver
}

fn rest(lines: &Receiver<String>) -> Vec<String> {
    let mut rest = Vec::new();
    loop {
        match lines.recv_timeout(DEADLINE) {
            Ok(line) => rest.push(line),
            Err(RecvTimeoutError::Disconnected) => return rest,
            Err(RecvTimeoutError::Timeout) => panic!("still running, after printing {rest:#?}"),
        }
    }
}
