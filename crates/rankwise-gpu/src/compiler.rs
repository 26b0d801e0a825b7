//! Turns CUDA source into something that the driver loads.

mod cache;
mod nvrtc;
mod search;
#[cfg(test)]
mod tests;

use self::cache::Cache;
use self::nvrtc::{Nvrtc, Target};
use crate::Result;
use crate::device::isolated;

#[derive(Clone, Copy, Debug, Hash)]
pub(crate) struct File {
    pub(crate) name: &'static str,
    pub(crate) text: &'static str,
}

/// All the source of one compilation.
#[derive(Clone, Debug)]
pub(crate) struct Unit {
    pub(crate) main: File,
    pub(crate) headers: &'static [File],
    /// Options of the form `-DNAME=VALUE`.
    pub(crate) macros: Vec<String>,
}

const OPTIONS: &[&str] = &[
    "--std=c++17",
    "--device-as-default-execution-space",
    "--device-int128",
    // The CPU's kernels round each product.
    "--fmad=false",
    // They also keep subnormals, and round quotients correctly.
    "--ftz=false",
    "--prec-div=true",
];

/// Compiles for one architecture.
pub(crate) struct Compiler {
    nvrtc: Nvrtc,
    target: Target,
    cache: Option<Cache>,
}

impl Compiler {
    pub(crate) fn new(driver_major: i32, architecture: u32) -> Result<Self> {
        let (nvrtc, target) = isolated(|| search::find(driver_major, architecture))?;
        Ok(Self { nvrtc, target, cache: Cache::of_user() })
    }

    pub(crate) fn compile(&self, unit: &Unit) -> Result<Vec<u8>> {
        let target = self.target.option();
        let macros = unit.macros.iter().map(String::as_str);
        let options: Vec<_> = OPTIONS.iter().copied().chain([&*target]).chain(macros).collect();
        let compile = || isolated(|| self.nvrtc.compile(unit, &options, self.target));
        let Some(cache) = &self.cache else { return compile() };

        let version = format!("{:?}", self.nvrtc.version());
        let files = unit.headers.iter().chain([&unit.main]).flat_map(|it| [it.name, it.text]);
        cache.get_or_make(files.chain(options.iter().copied()).chain([&*version]), compile)
    }
}
