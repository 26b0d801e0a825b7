//! The kernel and the emulator, unpacked from Debian's packages under `target/rxe`.
//!
//! Neither is installed. The one would change how the host boots, and the other can clash with a
//! newer `qemu-utils`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::setup;
use crate::workspace::Workspace;

const MODULES: &[&str] = &[
    "virtio_pci",
    "virtio_console",
    "9pnet_virtio",
    "9p",
    "veth",
    // Soft-RoCE asks for it by name at run time, so no dependency brings it in.
    "crc32_generic",
    "rdma_rxe",
    // For a wire that drops some packets.
    "sch_ingress",
    "cls_u32",
    "act_gact",
    // For one that is slow.
    "sch_tbf",
];

pub(super) struct Parts {
    pub kernel: PathBuf,
    /// In the order of loading.
    pub modules: Vec<PathBuf>,
    /// The root of the emulator's files.
    pub qemu: PathBuf,
}

impl Parts {
    pub(super) fn fetch(workspace: &Workspace) -> Result<Self> {
        let (shell, cache) = (&workspace.shell, workspace.target.join("rxe"));
        let (linux, qemu) = (cache.join("linux"), cache.join("qemu"));
        if !linux.exists() || !qemu.exists() {
            setup::update_lists(shell)
                .context("the virtual machine is made of Debian's packages")?;
            let needs = cmd!(shell, "apt-cache depends linux-image-amd64").read()?;
            let image = needs.split_whitespace().filter(|it| it.starts_with("linux-image-")).nth(1);
            unpack(shell, &linux, &[image.context("apt knows no Debian kernel")?])?;

            let plan =
                cmd!(shell, "apt-get --simulate --no-install-recommends --reinstall install")
                    .args(["qemu-system-x86", "qemu-system-common", "qemu-system-data", "seabios"])
                    .read()?;
            let lacking = plan.lines().filter_map(|it| it.strip_prefix("Inst ")?.split(' ').next());
            unpack(shell, &qemu, &lacking.collect::<Vec<_>>())?;
        }

        let mut files = shell.read_dir(linux.join("boot"))?.into_iter();
        let (kernel, version) = files
            .find_map(|file| {
                let version = file.file_name()?.to_str()?.strip_prefix("vmlinuz-")?.to_owned();
                Some((file, version))
            })
            .context("the kernel's package has no kernel")?;
        let base = if linux.join("lib").exists() { linux } else { linux.join("usr") };
        cmd!(shell, "/sbin/depmod --basedir {base} {version}").quiet().run()?;
        let steps = cmd!(shell, "/sbin/modprobe --dirname {base} --set-version {version}")
            .args(["--config", "/dev/null", "--show-depends", "--all"])
            .args(MODULES)
            .read()?;
        let mut modules = Vec::new();
        for module in steps.lines().filter_map(|step| step.strip_prefix("insmod ")) {
            let module = PathBuf::from(module.trim_end());
            if !modules.contains(&module) {
                modules.push(module);
            }
        }
        Ok(Self { kernel, modules, qemu })
    }
}

/// `folder` appears whole or not at all.
fn unpack(shell: &Shell, folder: &Path, packages: &[&str]) -> Result<()> {
    let cache = shell.create_dir(folder.parent().expect("it is in the cache"))?;
    let scratch = tempfile::tempdir_in(cache)?;
    let (_inside, files) = (shell.push_dir(scratch.path()), scratch.path().join("files"));
    cmd!(shell, "apt-get -qq -o APT::Sandbox::User=root download {packages...}").run()?;
    for package in shell.read_dir(".")? {
        cmd!(shell, "dpkg-deb --extract {package} {files}").quiet().run()?;
    }
    shell.remove_path(folder)?;
    Ok(std::fs::rename(files, folder)?)
}
