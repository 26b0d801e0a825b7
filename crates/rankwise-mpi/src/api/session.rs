//! The calls on sessions.

use std::ffi::c_int;
use std::sync::Arc;

use super::errhandler::{recipient, with_given};
use crate::abi::*;
use crate::comm::Comm;
use crate::count::Count;
use crate::errhandler::Errhandler;
use crate::error::{Error, Outcome};
use crate::group::Group;
use crate::handle::Handle;
use crate::info::Info;
use crate::job;
use crate::pointer::{Out, Text};
use crate::session::Session;

/// The process sets, each with the communicator of its ranks.
const SETS: [(&str, usize); 2] = [("mpi://WORLD", COMM_WORLD), ("mpi://SELF", COMM_SELF)];

fn group_of(session: Handle<Session>, name: Text) -> Outcome<Arc<Group>> {
    session.get()?;
    let name = name.bytes()?;
    let set = SETS.iter().find(|it| it.0.as_bytes().eq_ignore_ascii_case(&name));
    let refusal = || Error::new(ERR_ARG, format!("`{}` is no process set", name.escape_ascii()));
    Ok(Handle::<Comm>::at(set.ok_or_else(refusal)?.1).get()?.group.clone())
}

export!(
    fn MPI_Session_init(
        info: Handle<Info>,
        errhandler: Handle<Errhandler>,
        out: Out<Handle<Session>>,
    ) -> Outcome {
        with_given::<Session>(errhandler, |errhandler| {
            info.optional()?;
            out.checked()?;
            job::enter()?;
            out.create(Session { errhandler: errhandler.into(), buffer: Default::default() })
        })
    }

    fn MPI_Session_finalize(out: Out<Handle<Session>>) -> Outcome {
        let recipient = recipient(out.get()?)?;
        out.freeable()?.buffer.flush().map_err(|error| error.to(recipient))?;
        out.free()?;
        job::end_use();
        Ok(())
    }

    fn MPI_Session_get_info(session: Handle<Session>, out: Out<Handle<Info>>) -> Outcome {
        session.get()?;
        let hints =
            [("thread_level", "MPI_THREAD_MULTIPLE"), ("mpi_memory_alloc_kinds", "mpi,system")];
        out.create(Info::of(hints))
    }

    fn MPI_Session_get_num_psets(
        session: Handle<Session>,
        info: Handle<Info>,
        count: Out<c_int>,
    ) -> Outcome {
        session.get().and(info.optional()).and_then(|_| count.set(SETS.len() as c_int))
    }

    fn MPI_Session_get_nth_pset(
        session: Handle<Session>,
        info: Handle<Info>,
        index: c_int,
        room: Out<c_int>,
        out: Out<u8>,
    ) -> Outcome {
        session.get().and(info.optional())?;
        let refusal = || Error::new(ERR_ARG, format!("there is no process set {index}"));
        let (name, _) = SETS.get(index as usize).ok_or_else(refusal)?;
        out.set_text(name.as_bytes(), room.get()?.count()?)?;
        room.set(name.len() as c_int + 1)
    }

    fn MPI_Session_get_pset_info(
        session: Handle<Session>,
        name: Text,
        out: Out<Handle<Info>>,
    ) -> Outcome {
        out.create(Info::of([("mpi_size", &*group_of(session, name)?.size().to_string())]))
    }

    fn MPI_Group_from_session_pset(
        session: Handle<Session>,
        name: Text,
        out: Out<Handle<Group>>,
    ) -> Outcome {
        out.create(group_of(session, name)?)
    }
);
