/// The user as whom this process makes and opens files.
pub fn user_id() -> u32 {
    nix::unistd::geteuid().as_raw()
}
