//! Accepts connections in the background, and passes on those that prove the secret.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rankwise_platform::{Bell, Interest, Sleeper, Socket};

use crate::{Secret, handshake, wire};

/// How long a caller may stay silent before it has proved the secret.
pub(crate) const HANDSHAKE_LIMIT: Duration = Duration::from_secs(60);

pub(crate) enum Listener {
    Local(UnixListener),
    Network(TcpListener),
}

impl Listener {
    pub(crate) fn local(listener: UnixListener) -> io::Result<Self> {
        listener.set_nonblocking(true).map(|()| Self::Local(listener))
    }

    pub(crate) fn network(listener: TcpListener) -> io::Result<Self> {
        listener.set_nonblocking(true).map(|()| Self::Network(listener))
    }

    pub(crate) fn network_address(&self) -> Option<SocketAddr> {
        if let Self::Network(listener) = self { listener.local_addr().ok() } else { None }
    }

    fn accept(&self) -> io::Result<Socket> {
        Ok(match self {
            Self::Local(listener) => Socket::Local(listener.accept()?.0),
            Self::Network(listener) => Socket::Network(listener.accept()?.0),
        })
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Local(listener) => listener.as_fd(),
            Self::Network(listener) => listener.as_fd(),
        }
    }
}

/// The thread that accepts. Dropping it closes the listeners.
pub(crate) struct Door {
    closing: Arc<Bell>,
    thread: Option<JoinHandle<()>>,
}

impl Door {
    /// Answers as `rank`. `admit` gets each proven caller's rank and socket, on a thread of that
    /// caller's own, so that a silent stranger delays no one.
    pub(crate) fn open(
        listeners: Vec<Listener>,
        rank: usize,
        secret: Secret,
        admit: impl Fn(usize, Socket) + Clone + Send + 'static,
    ) -> io::Result<Self> {
        let greet = move |mut socket: Socket| {
            let limited = wire::set_limit(&socket, HANDSHAKE_LIMIT);
            match limited.and_then(|()| handshake::answer(&mut socket, &secret, rank)) {
                Ok(caller) => admit(caller, socket),
                Err(cause) => tracing::warn!(?socket, %cause, "turned a caller away"),
            }
        };
        let closing = Arc::new(Bell::new()?);
        let bell = closing.clone();
        let thread = spawn(move || {
            while !Sleeper::is_ready(&*bell, Interest::Read) {
                if let Err(cause) = serve(&listeners, &bell, &greet) {
                    tracing::warn!(%cause, "could not accept a connection");
                    thread::sleep(Duration::from_millis(200));
                }
            }
        })?;
        Ok(Self { closing, thread: Some(thread) })
    }
}

/// Waits for callers, and starts a thread for each.
fn serve(
    listeners: &[Listener],
    closing: &Bell,
    greet: &(impl Fn(Socket) + Clone + Send + 'static),
) -> io::Result<()> {
    let mut sleeper = Sleeper::default();
    listeners.iter().for_each(|listener| _ = sleeper.watch(listener, Interest::Read));
    sleeper.watch(closing, Interest::Read).sleep(Duration::MAX)?;
    for listener in listeners {
        match listener.accept() {
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
            accepted => {
                let (socket, greet) = (accepted?, greet.clone());
                spawn(move || greet(socket))?;
            }
        }
    }
    Ok(())
}

/// Starts one of the control plane's threads.
pub(crate) fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    thread::Builder::new().name("rankwise-door".into()).stack_size(256 << 10).spawn(work)
}

impl Drop for Door {
    fn drop(&mut self) {
        self.closing.ring();
        self.thread.take().map(JoinHandle::join);
    }
}
