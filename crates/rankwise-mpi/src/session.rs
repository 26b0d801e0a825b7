//! Sessions. All of them stand on the process's one membership of its job.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::abi::*;
use crate::errhandler::Errhandler;
use crate::handle::object;
use crate::send_buffer::SendBuffer;

pub(crate) struct Session {
    pub(crate) errhandler: Mutex<Arc<Errhandler>>,
    pub(crate) buffer: SendBuffer,
}

object!(Session, "session", SESSION_NULL, ERR_SESSION);
