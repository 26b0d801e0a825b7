//! Compiled kernels on disk. Whatever is wrong with the cache only costs a compilation.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::{env, fs};

use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;

use crate::Result;

const FOLDER_VARIABLE: &str = "RANKWISE_KERNEL_CACHE";

/// A folder of entries. Each is named by the hash of its inputs, and holds a checksum and an image.
pub(super) struct Cache {
    folder: PathBuf,
}

impl Cache {
    pub(super) fn of_user() -> Option<Self> {
        let path = |name| env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from);
        let caches = || path("XDG_CACHE_HOME").or_else(|| Some(path("HOME")?.join(".cache")));
        let folder = path(FOLDER_VARIABLE).or_else(|| Some(caches()?.join("rankwise/kernels")))?;
        Some(Self { folder })
    }

    pub(super) fn get_or_make<'a>(
        &self,
        inputs: impl IntoIterator<Item = &'a str>,
        make: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<Vec<u8>> {
        let mut key = Sha256::new();
        for input in inputs {
            key.update(input.len().to_le_bytes());
            key.update(input);
        }
        let path = self.folder.join(format!("{:x}", key.clone().finalize()));
        // It covers the key too, so an entry under another's name is refused.
        let checksum = |image: &[u8]| key.clone().chain_update(image).finalize();

        let entry = fs::read(&path).unwrap_or_default();
        if let Some((stored, image)) = entry.split_at_checked(Sha256::output_size())
            && *stored == *checksum(image)
        {
            return Ok(image.to_vec());
        }
        let image = make()?;
        // A cache that cannot be written is no reason to fail the call.
        let _ = self.store(&path, &[&checksum(&image), &image[..]].concat());
        Ok(image)
    }

    /// Renames the entry into place, so that other processes see all of it or nothing.
    fn store(&self, path: &Path, entry: &[u8]) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        let mut file = NamedTempFile::new_in(&self.folder)?;
        file.write_all(entry)?;
        file.persist(path)?;
        Ok(())
    }
}
