use std::sync::{Arc, OnceLock};

use rankwise_platform::Bell;

use crate::{Error, Result};

/// Ends the waits of every lane that holds a clone of it, now and from then on.
#[derive(Clone, Debug)]
pub struct Abort(Arc<Cell>);

#[derive(Debug)]
struct Cell {
    reason: OnceLock<Arc<str>>,
    /// Never silenced, so that it wakes any number of sleepers.
    bell: Bell,
}

impl Abort {
    /// A cell that has not been raised.
    pub fn new() -> Result<Self> {
        let bell = Bell::new().map_err(Error::system("make an event descriptor"))?;
        Ok(Self(Arc::new(Cell { reason: OnceLock::new(), bell })))
    }

    /// Raises the cell, from any thread. The first reason stays.
    pub fn raise(&self, reason: &str) {
        self.0.reason.get_or_init(|| reason.into());
        self.0.bell.ring();
    }

    /// Gives [`Error::Aborted`] once the cell has been raised.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.0.reason.get().map_or(Ok(()), |reason| Err(Error::Aborted(reason.clone())))
    }

    pub(crate) fn bell(&self) -> &Bell {
        &self.0.bell
    }
}
