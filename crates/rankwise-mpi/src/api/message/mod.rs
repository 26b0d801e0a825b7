//! Point-to-point calls.

mod buffered;
mod exchange;
mod probe;
mod receive;
mod send;

use std::ffi::c_int;

pub(crate) use self::exchange::Exchange;
pub(crate) use self::receive::Incoming;
pub(crate) use self::send::{Mode, Outgoing};
use crate::abi::ERR_TAG;
use crate::error::Outcome;

#[inline]
pub(crate) fn tag(tag: c_int) -> Outcome<u32> {
    ensure!(tag >= 0, ERR_TAG, "the tag is {tag}");
    Ok(tag as u32)
}
