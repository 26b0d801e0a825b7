//! A message that a matched probe has set aside.

use parking_lot::Mutex;

use crate::abi::*;
use crate::comm::Comm;
use crate::handle::{Held, object};

pub(crate) struct Matched {
    pub(crate) message: Mutex<Option<rankwise::Matched<'static>>>,
    pub(crate) comm: Held<Comm>,
}

object!(Matched, "message", MESSAGE_NULL, ERR_ARG);
