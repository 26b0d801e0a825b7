//! The functions that are out of scope. They exist so that programs load.

use std::ffi::c_int;

use super::errhandler::recipient;
use crate::abi::ERR_UNSUPPORTED_OPERATION;
use crate::comm::Comm;
use crate::error::Error;
use crate::handle::Handle;
use crate::raise::raise;

/// A number after a name is the place of its communicator among the arguments, from 0. Each takes
/// one word, and six are in registers whether or not the caller has passed them.
macro_rules! unsupported {
    ($prefix:literal $($topic:literal: $($name:ident $(($place:tt))?)*;)*) => {
        $($(unsupported!(@ $prefix $topic $name $($place)?);)*)*
    };
    (@ $prefix:literal $topic:literal $name:ident 6) => {
        unsupported!(@ $prefix $topic $name [a b c d e f g] 6);
    };
    (@ $prefix:literal $topic:literal $name:ident $place:literal) => {
        unsupported!(@ $prefix $topic $name [a b c d e f] $place);
    };
    (@ $prefix:literal $topic:literal $name:ident $([$($word:ident)*] $place:literal)?) => {
        symbols!(concat!($prefix, stringify!($name)), ($($($word: Handle<Comm>),*)?) -> c_int {
            let comm: Option<Handle<Comm>> = None $(.or(Some([$($word),*][$place])))?;
            let recipient = comm.and_then(|it| recipient(it).ok());
            raise(concat!($prefix, stringify!($name)), refusal($topic), recipient)
        });
    };
}

#[cold]
fn refusal(topic: &str) -> Error {
    Error::new(ERR_UNSUPPORTED_OPERATION, format!("rankwise doesn't offer {topic}"))
}

unsupported! {
    "MPI_"
    "spawning and connecting":
        Close_port Comm_accept(3) Comm_connect(3) Comm_join Comm_spawn(5) Comm_spawn_multiple(6)
        Lookup_name Open_port Publish_name Unpublish_name;
    "partitioned calls":
        Parrived Pready Pready_list Pready_range Precv_init(6) Psend_init(6);
}

#[cfg(mpich)]
unsupported! {
    "MPIX_"
    "MPICH's streams":
        Allreduce_enqueue(5) Allreduce_enqueue_c(5) Comm_get_stream(0) Info_set_hex Irecv_enqueue(5)
        Irecv_enqueue_c(5) Isend_enqueue(5) Isend_enqueue_c(5) Recv_enqueue(5) Recv_enqueue_c(5)
        Send_enqueue(5) Send_enqueue_c(5) Stream_comm_create(0) Stream_comm_create_multiplex(0)
        Stream_create Stream_free Stream_irecv(5) Stream_irecv_c(5) Stream_isend(5) Stream_isend_c(5)
        Stream_recv(5) Stream_recv_c(5) Stream_send(5) Stream_send_c(5) Wait_enqueue Waitall_enqueue;
    "MPICH's communicators of threads":
        Threadcomm_finish(0) Threadcomm_free Threadcomm_init(0) Threadcomm_start(0);
    "MPICH's recovery from faults":
        Comm_agree(0) Comm_failure_ack(0) Comm_failure_get_acked(0) Comm_get_failed(0) Comm_revoke(0)
        Comm_shrink(0);
    "MPICH's polled requests":
        Async_get_state Async_spawn Async_start Grequest_class_allocate Grequest_class_create
        Grequest_start;
    "MPICH's lists of a datatype's runs": Type_iov Type_iov_len;
}
