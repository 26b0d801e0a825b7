use std::fmt;

/// What peers may do to registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rights {
    /// Nothing. The NIC may still read and write it on this rank's behalf.
    Local,
    /// Get from it.
    Read,
    /// Put into it.
    Write,
    /// Both.
    ReadWrite,
}

impl Rights {
    pub(crate) const ALL: [Self; 4] = [Self::Local, Self::Read, Self::Write, Self::ReadWrite];

    /// Whether these include all of `wanted`.
    #[inline]
    pub(crate) fn allow(self, wanted: Self) -> bool {
        self == wanted || self == Self::ReadWrite || wanted == Self::Local
    }
}

impl fmt::Display for Rights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Local => "nothing",
            Self::Read => "gets",
            Self::Write => "puts",
            Self::ReadWrite => "gets and puts",
        })
    }
}
