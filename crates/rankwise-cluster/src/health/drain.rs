//! Has the ranks of this host drain an interface, by a call at their status sockets.
//!
//! The request is the name of the caller's own socket, so a monitor needn't wait for it.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::time::Duration;

use rankwise_platform::Socket;
use socket2::{Domain, SockAddr, Type};

use crate::{Error, secret, wire};

/// A nonce, `0` or `1`, and the interface follow, with spaces between them.
const PREFIX: &str = "rankwise-drain ";
const ANSWERING: Duration = Duration::from_secs(5);
/// Linux's `IFNAMSIZ`, less its closing zero.
const LONGEST_NAME: usize = 15;

/// An interface, and whether it is to be drained.
pub(super) fn request_of(caller: &Socket) -> Option<(String, bool)> {
    let Socket::Local(caller) = caller else { return None };
    let address = caller.peer_addr().ok()?;
    let name = str::from_utf8(address.as_abstract_name()?).ok()?;
    let (state, interface) = name.strip_prefix(PREFIX)?.split_once(' ')?.1.split_once(' ')?;
    Some((interface.into(), state == "1"))
}

pub(super) fn failure(interface: &str, is_drained: bool) -> impl FnOnce(io::Error) -> Error {
    let verb = if is_drained { "drain" } else { "restore" };
    Error::system(format!("{verb} the interface {interface:?}"))
}

/// Asks the rank at the abstract socket `server`.
pub(super) fn ask(server: &str, interface: &str, is_drained: bool) -> io::Result<()> {
    if interface.len() > LONGEST_NAME {
        return Err(io::Error::other(format!("no interface's name is over {LONGEST_NAME} bytes")));
    }
    let nonce = hex::encode(secret::nonce()?);
    let socket =
        rankwise_platform::above_stdio(|| socket2::Socket::new(Domain::UNIX, Type::STREAM, None))?;
    socket.bind(&SockAddr::unix(format!(
        "\0{PREFIX}{nonce} {} {interface}",
        u8::from(is_drained)
    ))?)?;
    let mut socket = Socket::Local(socket.into());
    wire::set_limit(&socket, ANSWERING)?;
    wire::options(&socket)
        .connect(&SockAddr::unix(format!("\0{server}"))?)
        .map_err(wire::plainly)?;
    wire::receive::<Result<(), String>>(&mut socket)?.map_err(io::Error::other)
}
