//! Chooses the binary interface, and gives the library the name by which programs ask for it.

fn main() {
    println!("cargo::rustc-check-cfg=cfg(mpich)");
    let is_mpich = env!("CARGO_PKG_NAME") == "rankwise-mpich";
    if is_mpich {
        println!("cargo::rustc-cfg=mpich");
    }
    let soname = if is_mpich { "libmpi.so.12" } else { "libmpi_abi.so.1" };
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,{soname}");
}
