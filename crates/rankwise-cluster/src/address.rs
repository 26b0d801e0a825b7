use std::net::{TcpListener, TcpStream, ToSocketAddrs};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixListener, UnixStream};
use std::str::FromStr;
use std::time::Duration;
use std::{fmt, io};

use rankwise_platform::Socket;
use serde::{Deserialize, Serialize};

use crate::door::Listener;

/// The longest name of an abstract socket.
const LONGEST_NAME: usize = 107;

/// Where a rank listens: `host:port`, or `@name` for a socket that only this host can reach.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Address(Kind);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Kind {
    /// An abstract name, which leaves no file behind.
    Local(String),
    Network(String, u16),
}

/// Text that is no [`Address`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("write host:port, as in node1:29500 or [::1]:29500, or @name for a job on one host")]
#[non_exhaustive]
pub struct AddressError;

impl FromStr for Address {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        if let Some(name) = text.strip_prefix('@') {
            let fits = (1..=LONGEST_NAME).contains(&name.len());
            return fits.then(|| Self::local(name.to_owned())).ok_or(AddressError);
        }
        let text = text.strip_prefix("tcp://").unwrap_or(text);
        let (host, port) = text.rsplit_once(':').ok_or(AddressError)?;
        let bracketed = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
        match (bracketed.unwrap_or(host), port.parse()) {
            ("", _) | (_, Ok(0) | Err(_)) => Err(AddressError),
            _ if bracketed.is_none() && host.contains(':') => Err(AddressError),
            (host, Ok(port)) => Ok(Self::network(host, port)),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Kind::Local(name) => write!(f, "@{name}"),
            Kind::Network(host, port) if host.contains(':') => write!(f, "[{host}]:{port}"),
            Kind::Network(host, port) => write!(f, "{host}:{port}"),
        }
    }
}

impl Address {
    pub(crate) fn local(name: String) -> Self {
        Self(Kind::Local(name))
    }

    pub(crate) fn network(host: impl ToString, port: u16) -> Self {
        Self(Kind::Network(host.to_string(), port))
    }

    pub(crate) fn is_local(&self) -> bool {
        matches!(self.0, Kind::Local(_))
    }

    pub(crate) fn listen(&self) -> io::Result<Listener> {
        match &self.0 {
            Kind::Local(name) => {
                let name = net::SocketAddr::from_abstract_name(name)?;
                Listener::local(UnixListener::bind_addr(&name)?)
            }
            Kind::Network(host, port) => Listener::network(TcpListener::bind((&**host, *port))?),
        }
    }

    pub(crate) fn connect(&self, limit: Duration) -> io::Result<Socket> {
        match &self.0 {
            Kind::Local(name) => {
                let name = net::SocketAddr::from_abstract_name(name)?;
                UnixStream::connect_addr(&name).map(Socket::Local)
            }
            Kind::Network(host, port) => {
                let mut outcome = Err(io::ErrorKind::AddrNotAvailable.into());
                for address in (&**host, *port).to_socket_addrs()? {
                    outcome = outcome.or_else(|_| TcpStream::connect_timeout(&address, limit));
                }
                let stream = outcome?;
                // Dialling a closed port of this host often enough ends in a call from that very
                // port, which TCP answers itself. It would keep the port from its rightful owner.
                if stream.local_addr()? == stream.peer_addr()? {
                    return Err(io::ErrorKind::ConnectionRefused.into());
                }
                stream.set_nodelay(true)?;
                Ok(Socket::Network(stream))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_read_back_as_they_were_written() {
        for text in ["node1:29500", "[::1]:80", "127.0.0.1:1", "@job"] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), text);
        }
        assert_eq!("tcp://node1:5".parse(), Ok(Address::network("node1", 5)));
    }

    #[test]
    fn half_an_address_is_refused() {
        for text in ["node1", ":80", "node1:", "node1:0", "node1:70000", "::1", "@", ""] {
            assert_eq!(text.parse::<Address>(), Err(AddressError), "{text}");
        }
    }
}
