//! A table's plain values, which read the same with or without quotes.

use std::fmt;
use std::marker::PhantomData;
use std::net::IpAddr;
use std::num::NonZeroU16;

use serde::de::{Deserialize, Deserializer, Error, Unexpected, Visitor};
use unicode_normalization::UnicodeNormalization;

/// A `T` that is parsed from the text of a JSON string or number.
#[derive(Clone, Copy, Default)]
pub(super) struct Scalar<T>(pub T);

pub(super) trait FromText: Sized {
    const EXPECTED: &str;

    fn from_text(text: &str) -> Option<Self>;
}

/// Each rank gets a copy of its host's and its pod's name, so their length is bounded.
/// They are in normal form C, since macOS and some editors save an accent apart from its letter.
pub(super) struct Name(pub String);

impl FromText for Name {
    const EXPECTED: &str = "text of 1 to 255 bytes";

    fn from_text(text: &str) -> Option<Self> {
        // Composing leaves at least a third of the bytes.
        let name: String = (text.len() <= 3 * 255).then(|| text.nfc().collect())?;
        (1..=255).contains(&name.len()).then_some(Self(name))
    }
}

impl FromText for u32 {
    const EXPECTED: &str = "a whole number from 0 to 4294967295";

    fn from_text(text: &str) -> Option<Self> {
        text.parse().ok()
    }
}

impl FromText for NonZeroU16 {
    const EXPECTED: &str = "a port from 1 to 65535";

    fn from_text(text: &str) -> Option<Self> {
        text.parse().ok()
    }
}

impl FromText for IpAddr {
    const EXPECTED: &str = "an IPv4 or IPv6 address";

    fn from_text(text: &str) -> Option<Self> {
        text.parse().ok()
    }
}

/// Tools write `""` or `null` for what they don't know.
impl<T: FromText> FromText for Option<T> {
    const EXPECTED: &str = T::EXPECTED;

    fn from_text(text: &str) -> Option<Self> {
        if text.is_empty() { Some(None) } else { T::from_text(text).map(Some) }
    }
}

impl Scalar<Name> {
    pub(super) fn as_str(&self) -> &str {
        &self.0.0
    }
}

impl Scalar<Option<NonZeroU16>> {
    pub(super) fn port(self) -> Option<u16> {
        self.0.map(NonZeroU16::get)
    }
}

impl<'de, T: FromText> Deserialize<'de> for Scalar<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Text(PhantomData)).map(Self)
    }
}

struct Text<T>(PhantomData<T>);

impl<T: FromText> Text<T> {
    fn parse<E: Error>(self, text: &str, found: Unexpected<'_>) -> Result<T, E> {
        T::from_text(text).ok_or_else(|| E::invalid_value(found, &self))
    }
}

impl<T: FromText> Visitor<'_> for Text<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(T::EXPECTED)
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<T, E> {
        self.parse(text.trim(), Unexpected::Str(text))
    }

    fn visit_u64<E: Error>(self, number: u64) -> Result<T, E> {
        self.parse(&number.to_string(), Unexpected::Unsigned(number))
    }

    fn visit_i64<E: Error>(self, number: i64) -> Result<T, E> {
        self.parse(&number.to_string(), Unexpected::Signed(number))
    }

    fn visit_f64<E: Error>(self, number: f64) -> Result<T, E> {
        self.parse(&number.to_string(), Unexpected::Float(number))
    }

    fn visit_unit<E: Error>(self) -> Result<T, E> {
        self.parse("", Unexpected::Other("null"))
    }
}
