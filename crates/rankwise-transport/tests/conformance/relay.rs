//! Someone between two ranks, who sees and changes their bytes.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use rankwise_transport::Socket;

use crate::cuts::reset;

/// What is done to rank 1's bytes at this place of a connection.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Harm {
    Flip(usize),
    /// So many of those before it come again.
    Repeat(usize, usize),
    /// So many are left out.
    Cut(usize, usize),
}

/// Gives a stream that leads to `far`. All that passes is added to `seen`.
pub(crate) fn relayed(far: TcpStream, harm: Option<Harm>, seen: Arc<Mutex<Vec<u8>>>) -> TcpStream {
    let [Socket::Network(near, _), Socket::Network(inner, _)] = Socket::loopback_pair().unwrap()
    else {
        unreachable!("it is on a network")
    };
    let ends = [inner, far].map(Arc::new);
    for (from, harm) in [(0, harm), (1, None)] {
        let (source, sink, seen) = (ends[from].clone(), ends[1 - from].clone(), seen.clone());
        sink.set_nodelay(true).unwrap();
        thread::spawn(move || match pass(&source, &sink, harm, &seen) {
            Ok(()) => _ = sink.shutdown(Shutdown::Write),
            Err(_) => [source, sink].iter().for_each(|end| reset(end)),
        });
    }
    near
}

fn pass(
    mut source: &TcpStream,
    mut sink: &TcpStream,
    harm: Option<Harm>,
    seen: &Mutex<Vec<u8>>,
) -> std::io::Result<()> {
    let mut stream = Vec::new();
    let mut room = vec![0; 1 << 16];
    loop {
        let len = source.read(&mut room)?;
        if len == 0 {
            // A reset that a write has met looks like an end to a read.
            return source.peer_addr().map(drop);
        }
        seen.lock().unwrap().extend(&room[..len]);
        let start = stream.len();
        stream.extend(&room[..len]);
        let mut output = Vec::with_capacity(len);
        for (place, &byte) in (start..).zip(&room[..len]) {
            match harm {
                Some(Harm::Flip(at)) if place == at => output.push(byte ^ 0x10),
                Some(Harm::Repeat(at, len)) if place == at => output.extend(&stream[at - len..=at]),
                Some(Harm::Cut(at, len)) if (at..at + len).contains(&place) => {}
                _ => output.push(byte),
            }
        }
        sink.write_all(&output)?;
    }
}
