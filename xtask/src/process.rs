//! Runs programs that might hang.

use std::fs::{self, File};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use xshell::Cmd;

/// The exit code by which `timeout` says that time ran out.
const TIMED_OUT: i32 = 124;

/// Runs `command` and returns its standard output. If it fails, or is still running after `limit`,
/// the error shows the command and all that it printed.
pub(crate) fn read_within(limit: Duration, command: Cmd<'_>) -> Result<String> {
    let shown = command.to_string();
    let command = Command::from(command);
    // Files, because a stray rank could hold a pipe open for ever.
    let folder = tempfile::tempdir()?;
    let (stdout, stderr) = (folder.path().join("stdout"), folder.path().join("stderr"));

    // SIGTERM comes first, so that a launcher ends its ranks. In the foreground Ctrl-C reaches it.
    let status = Command::new("timeout")
        .args(["--foreground", "--kill-after=5", &limit.as_secs_f64().to_string()])
        .arg(command.get_program())
        .args(command.get_args())
        .envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))))
        .current_dir(command.get_current_dir().unwrap_or(".".as_ref()))
        .stdin(Stdio::null())
        .stdout(File::create(&stdout)?)
        .stderr(File::create(&stderr)?)
        .status()
        .context("cannot start `timeout`, which is part of coreutils")?;

    let read = |path| fs::read(path).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    let (stdout, stderr) = (read(stdout)?, read(stderr)?);
    match status.code() {
        Some(0) => Ok(stdout),
        Some(TIMED_OUT) => bail!("`{shown}` was still running after {limit:?}\n{stdout}{stderr}"),
        _ => bail!("`{shown}` failed ({status})\n{stdout}{stderr}"),
    }
}

#[cfg(test)]
mod tests {
    use xshell::Shell;

    use super::*;

    fn script(limit: Duration, text: &str) -> Result<String> {
        read_within(limit, Shell::new()?.cmd("sh").args(["-c", text]).env("WORD", "rank"))
    }

    #[test]
    fn success_gives_standard_output_alone() {
        let output = script(Duration::from_secs(60), "echo $WORD; echo noise >&2");
        assert_eq!(output.unwrap(), "rank\n");
    }

    #[test]
    fn failure_shows_both_streams() {
        let error = script(Duration::from_secs(60), "echo out; echo err >&2; exit 3").unwrap_err();
        assert!(error.to_string().ends_with("failed (exit status: 3)\nout\nerr\n"), "{error}");
    }

    #[test]
    fn a_hang_is_ended() {
        let error = script(Duration::from_millis(100), "exec sleep 60").unwrap_err();
        assert!(error.to_string().contains("still running after 100ms"), "{error}");
    }
}
