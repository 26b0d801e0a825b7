//! Gives the library the name by which programs ask the loader for it.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,librankwise.so.0");
}
