//! Message sizes, as people write them.

use std::fmt;
use std::str::FromStr;

/// The bytes of a message of f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Size(pub u64);

pub(super) const fn kib(count: u64) -> Size {
    Size(count << 10)
}

pub(super) const fn mib(count: u64) -> Size {
    Size(count << 20)
}

const UNITS: [(&str, u64); 4] = [("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10), ("B", 1)];

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let largest = UNITS.into_iter().find(|&(_, unit)| self.0.is_multiple_of(unit));
        let (name, unit) = largest.expect("1 divides everything");
        write!(f, "{} {name}", self.0 / unit)
    }
}

impl FromStr for Size {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let digits = text.trim_end_matches(char::is_alphabetic);
        let suffix = if digits == text { "B" } else { &text[digits.len()..] };
        let bytes = UNITS
            .into_iter()
            .find(|(name, _)| [name, &name[..1]].iter().any(|it| it.eq_ignore_ascii_case(suffix)))
            .and_then(|(_, unit)| unit.checked_mul(digits.parse().ok()?))
            .ok_or("expected a size such as 8, 64k or 16MiB")?;
        if bytes == 0 || !bytes.is_multiple_of(size_of::<f32>() as u64) {
            return Err("a size is one or more f32, so a multiple of 4 bytes");
        }
        Ok(Self(bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_shown_in_the_largest_exact_unit() {
        for (text, shown) in
            [("8", "8 B"), ("1028", "1028 B"), ("64k", "64 KiB"), ("2048KiB", "2 MiB")]
        {
            assert_eq!(text.parse::<Size>().unwrap().to_string(), shown);
        }
    }

    #[test]
    fn nonsense_is_refused() {
        for text in ["", "k", "0", "6", "-8", "8q", "1.5M", "99999999999999G"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }
}
