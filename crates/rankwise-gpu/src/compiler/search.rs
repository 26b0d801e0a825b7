//! Where NVRTC may be.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use glob::Pattern;

use super::nvrtc::Nvrtc;
use crate::{Error, Result};

const OVERRIDE_VARIABLE: &str = "RANKWISE_NVRTC";
const OLDEST_MAJOR: i32 = 12;

/// Loads the first NVRTC whose code a driver for CUDA `driver_major` can run.
pub(super) fn find(driver_major: i32) -> Result<Nvrtc> {
    let open = |path: &Path| {
        let nvrtc = Nvrtc::open(path)?;
        match nvrtc.version() {
            (major, _) if (OLDEST_MAJOR..=driver_major).contains(&major) => Ok(nvrtc),
            (major, _) => Err(format!("it is of CUDA {major}, and the driver of {driver_major}")),
        }
    };
    let variable = |name: &str| env::var_os(name).filter(|it| !it.is_empty());
    if let Some(path) = variable(OVERRIDE_VARIABLE) {
        return open(path.as_ref()).map_err(|why| Error::NoNvrtc {
            reason: format!("{OVERRIDE_VARIABLE} is {}: {why}", path.display()),
        });
    }
    let names: Vec<_> =
        (OLDEST_MAJOR..=driver_major).rev().map(|major| format!("libnvrtc.so.{major}")).collect();
    let folders = folders(variable);
    let installed = folders.iter().flat_map(|folder| names.iter().map(|name| folder.join(name)));
    let mut candidates = names.iter().map(PathBuf::from).chain(installed);
    candidates.find_map(|path| open(&path).ok()).ok_or_else(|| Error::NoNvrtc {
        reason: format!(
            "no {} loads from the library path, a CUDA toolkit or a Python environment",
            names.join(" or ")
        ),
    })
}

/// The library folders of the toolkits and pip packages that the environment leads to.
fn folders(variable: impl Fn(&str) -> Option<OsString>) -> Vec<PathBuf> {
    let named = ["CUDA_HOME", "CUDA_PATH", "VIRTUAL_ENV", "CONDA_PREFIX"].map(&variable);
    let mut prefixes: Vec<_> = named.into_iter().flatten().map(PathBuf::from).collect();
    // The prefix of each `bin` on the path finds the `nvcc` and the `python` in use.
    let programs = variable("PATH").unwrap_or_default();
    let programs = env::split_paths(&programs).filter(|it| it.is_absolute());
    prefixes.extend(programs.filter_map(|bin| Some(bin.parent()?.to_owned())));
    prefixes.extend(variable("HOME").map(|home| Path::new(&home).join(".local")));
    prefixes.extend(["/usr/local/cuda", "/opt/cuda"].map(PathBuf::from));

    let places = ["lib64", "lib", "lib/python3*/*-packages/nvidia/cu*/lib"];
    let patterns = prefixes.iter().filter_map(|it| it.to_str()).flat_map(|prefix| {
        places.map(|place| format!("{}/{place}", Pattern::escape(prefix.trim_end_matches('/'))))
    });
    patterns.filter_map(|pattern| glob::glob(&pattern).ok()).flatten().flatten().collect()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn toolkits_and_both_layouts_of_the_pip_package_are_found() {
        let root = tempfile::tempdir().unwrap();
        let root = root.path().join("odd [name]");
        let expected = [
            "toolkit/lib64",
            "venv/lib/python3.12/site-packages/nvidia/cu13/lib",
            "usr/lib/python3.9/dist-packages/nvidia/cuda_nvrtc/lib",
            "home/.local/lib/python3.13/site-packages/nvidia/cu13/lib",
        ];
        expected.iter().for_each(|folder| fs::create_dir_all(root.join(folder)).unwrap());
        let found = folders(|name| match name {
            "CUDA_HOME" => Some(root.join("toolkit").into()),
            "VIRTUAL_ENV" => Some(root.join("venv").into()),
            "PATH" => Some(root.join("usr/bin").into()),
            "HOME" => Some(root.join("home").into()),
            _ => None,
        });
        for folder in expected {
            assert!(found.contains(&root.join(folder)), "{folder} is not among {found:?}");
        }
    }
}
