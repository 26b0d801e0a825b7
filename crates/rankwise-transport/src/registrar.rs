//! What the registry of memory needs of a NIC.

use rankwise_platform::Span;

use crate::error::Result;
use crate::rights::Rights;

/// Hardware with which memory is registered.
pub(crate) trait Registrar: Send + Sync {
    /// # Safety
    /// `span` isn't empty, and stays mapped and writable until the pin is dropped. Meanwhile no
    /// reference covers bytes that `rights` let peers change.
    unsafe fn pin(&self, span: Span, rights: Rights) -> Result<Box<dyn Pin>>;
}

/// A hardware registration, which ends when this is dropped.
pub(crate) trait Pin: Send + Sync {
    fn keys(&self) -> Keys;
}

/// How requests name a registration. Both are zero where there is no hardware.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Keys {
    pub(crate) local: u32,
    pub(crate) remote: u32,
}
