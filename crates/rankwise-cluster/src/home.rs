//! The secret of jobs that are given none: a file in the user's home, made on first use.

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rankwise_platform::{above_stdio, user_id};

use crate::error::{Error, Result};
use crate::secret::{HOME_FILE, Secret, nonce};

pub(crate) fn folder() -> Option<PathBuf> {
    std::env::home_dir().filter(|home| home.is_absolute())
}

/// Whether it has the file, or could get one.
pub(crate) fn can_serve(home: &Path) -> bool {
    home.join(HOME_FILE).exists() || above_stdio(|| tempfile::tempfile_in(home)).is_ok()
}

pub(crate) fn secret(home: Option<&Path>) -> Result<Secret> {
    let home = home.ok_or_else(|| Error::NoSecret("this user has no home".into()))?;
    let path = home.join(HOME_FILE);
    let problem = |cause| Error::NoSecret(format!("{} {cause}", path.display()));
    if !path.exists() {
        match create(home, &path) {
            // Another rank has been quicker, or NFS has sent our own request twice.
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {}
            outcome => outcome.map_err(|cause| problem(format!("can't be made: {cause}")))?,
        }
    }
    read(home, &path).map_err(problem)
}

/// The file appears whole or not at all, and never replaces another.
fn create(home: &Path, path: &Path) -> io::Result<()> {
    let mut draft = above_stdio(|| tempfile::Builder::new().prefix(HOME_FILE).tempfile_in(home))?;
    draft.write_all(format!("{}\n", hex::encode([nonce()?, nonce()?].concat())).as_bytes())?;
    // Over NFS, other hosts must not see the name before the bytes.
    draft.as_file().sync_all()?;
    draft.persist_noclobber(path).map(drop).map_err(|failure| failure.error)
}

fn read(home: &Path, path: &Path) -> std::result::Result<Secret, String> {
    let unreadable = |cause| format!("can't be read: {cause}");
    let file = fs::metadata(path).map_err(unreadable)?;
    if !file.is_file() {
        return Err("is no regular file".into());
    }
    if file.mode() & 0o077 != 0 {
        let mode = file.mode() & 0o777;
        return Err(format!(
            "has mode {mode:04o}, so others can use it: delete it, or `chmod 600` it"
        ));
    }
    if ![user_id(), fs::metadata(home).map_err(unreadable)?.uid()].contains(&file.uid()) {
        return Err(format!("belongs to another user, number {}", file.uid()));
    }
    let bytes = fs::read(path).map_err(unreadable)?;
    match bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii() {
        [] => Err("is empty: delete it, and a new one is made".into()),
        secret => Ok(Secret::new(secret)),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;
    use std::sync::Barrier;
    use std::thread;

    use super::*;

    fn with_file(text: &str, mode: u32) -> Result<Secret> {
        let home = tempfile::tempdir().unwrap();
        fs::write(home.path().join(HOME_FILE), text).unwrap();
        fs::set_permissions(home.path().join(HOME_FILE), fs::Permissions::from_mode(mode)).unwrap();
        secret(Some(home.path()))
    }

    #[test]
    fn ranks_that_start_at_once_get_one_secret_that_no_other_home_has() {
        let [home, other] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let start = Barrier::new(16);
        let rank = || {
            start.wait();
            secret(Some(home.path())).unwrap()
        };
        let secrets = thread::scope(|scope| {
            [(); 16].map(|()| scope.spawn(rank)).map(|it| it.join().unwrap())
        });
        assert!(secrets.iter().all(|it| *it == secrets[0]));
        assert_ne!(secret(Some(other.path())).unwrap(), secrets[0]);
        let files = fs::read_dir(&home).unwrap().map(|it| it.unwrap().metadata().unwrap());
        assert_eq!(Vec::from_iter(files.map(|it| it.mode() & 0o777)), [0o600]);
    }

    #[test]
    fn a_file_reads_the_same_from_any_editor() {
        for text in ["sesame", "sesame\n", "\u{feff}sesame\r\n\r\n"] {
            assert_eq!(with_file(text, 0o400).unwrap(), Secret::new("sesame"), "{text:?}");
        }
    }

    #[test]
    fn a_file_that_keeps_no_one_out_and_a_missing_home_are_named() {
        let failures = [
            (with_file("sesame", 0o644), "has mode 0644"),
            (with_file("sesame", 0o620), "has mode 0620"),
            (with_file(" \r\n", 0o600), "is empty"),
            (secret(Some(Path::new("/proc/nowhere"))), "can't be made"),
            (secret(None), "has no home"),
        ];
        for (outcome, cause) in failures {
            let failure = outcome.unwrap_err().to_string();
            assert!(failure.contains(cause) && failure.contains("RANKWISE_SECRET"), "{failure}");
        }
    }
}
