//! Where NVRTC may be.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use glob::Pattern;

use super::nvrtc::{Nvrtc, Target};
use crate::{Error, Result};

const OVERRIDE_VARIABLE: &str = "RANKWISE_NVRTC";
const OLDEST_MAJOR: i32 = 12;

/// Loads the first NVRTC that suits both a driver for CUDA `driver_major` and the GPU.
pub(super) fn find(driver_major: i32, architecture: u32) -> Result<(Nvrtc, Target)> {
    let suit = |nvrtc: &Nvrtc| {
        target_for(nvrtc.version().0, nvrtc.architectures(), driver_major, architecture)
    };
    let variable = |name: &str| env::var_os(name).filter(|it| !it.is_empty());
    if let Some(path) = variable(OVERRIDE_VARIABLE) {
        let found = Nvrtc::open(path.as_ref()).and_then(|it| suit(&it).map(|target| (it, target)));
        return found.map_err(|why| Error::NoNvrtc {
            reason: format!("{OVERRIDE_VARIABLE} is {}: {why}", path.display()),
        });
    }
    let names: Vec<_> =
        (OLDEST_MAJOR..=driver_major).rev().map(|major| format!("libnvrtc.so.{major}")).collect();
    let folders = folders(variable);
    let installed = folders.iter().flat_map(|folder| names.iter().map(|name| folder.join(name)));
    let candidates = names.iter().map(PathBuf::from).chain(installed);
    let loaded = candidates.filter_map(|path| Nvrtc::open(&path).ok());
    first_suitable(loaded, suit).map_err(|objection| Error::NoNvrtc {
        reason: objection.unwrap_or_else(|| {
            format!(
                "no {} loads from the library path, a CUDA toolkit or a Python environment",
                names.join(" or ")
            )
        }),
    })
}

/// Or else what is wrong with the first candidate, if there is one.
fn first_suitable<T>(
    candidates: impl Iterator<Item = T>,
    suit: impl Fn(&T) -> Result<Target, String>,
) -> Result<(T, Target), Option<String>> {
    let mut objection = None;
    for candidate in candidates {
        match suit(&candidate) {
            Ok(target) => return Ok((candidate, target)),
            Err(why) => objection = objection.or(Some(why)),
        }
    }
    Err(objection)
}

/// What NVRTC `major`, which has the `known` architectures, is to build, or why it won't do.
fn target_for(
    major: i32,
    known: impl Iterator<Item = u32>,
    driver_major: i32,
    architecture: u32,
) -> Result<Target, String> {
    if !(OLDEST_MAJOR..=driver_major).contains(&major) {
        return Err(format!("it is of CUDA {major}, and the driver of {driver_major}"));
    }
    Target::choose(known, architecture).ok_or_else(|| {
        format!("NVRTC {major} cannot build the kernels for a GPU as old as sm_{architecture}")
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
    fn an_nvrtc_that_lacks_the_gpu_gives_way_to_a_later_one() {
        type Installed = (i32, &'static [u32]);
        const NEW: Installed = (13, &[75, 90, 120]);
        const OLD: Installed = (12, &[60, 70, 75, 90]);
        let find = |installed: &[Installed], driver_major, architecture| {
            let suit = |it: &&Installed| {
                target_for(it.0, it.1.iter().copied(), driver_major, architecture)
            };
            first_suitable(installed.iter(), suit).map(|(nvrtc, target)| (nvrtc.0, target))
        };
        assert_eq!(find(&[NEW, OLD], 13, 70), Ok((12, Target::Cubin(70))));
        assert_eq!(find(&[NEW, OLD], 13, 90), Ok((13, Target::Cubin(90))));
        assert_eq!(find(&[NEW, OLD], 12, 120), Ok((12, Target::Ptx(90))));
        let objection = find(&[NEW], 13, 70).unwrap_err().unwrap();
        assert_eq!(objection, "NVRTC 13 cannot build the kernels for a GPU as old as sm_70");
        assert_eq!(find(&[], 13, 70), Err(None));
    }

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
        for folder in &expected {
            fs::create_dir_all(root.join(folder)).unwrap();
        }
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
