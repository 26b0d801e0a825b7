//! Sizes in bytes as people write them: `8`, `64k`, `1.5G`.

use anyhow::{Result, ensure};
use rankwise::Collective;

/// Where a range of sizes starts, unless it is told.
const SMALLEST: usize = 8;

/// Reads a size. K, M, G and T are powers of 1024 in either case, and `B` or `iB` may follow.
/// A fraction of a byte is dropped.
pub(crate) fn parse(text: &str) -> Result<usize, &'static str> {
    const MALFORMED: &str = "write a size such as 8, 64k or 1.5G";
    const TOO_LARGE: &str = "that is more than a process can address";

    let number = text.trim_end_matches(char::is_alphabetic);
    let unit: u64 = match text[number.len()..].to_ascii_lowercase().as_str() {
        "" | "b" => 1,
        "k" | "kb" | "kib" => 1 << 10,
        "m" | "mb" | "mib" => 1 << 20,
        "g" | "gb" | "gib" => 1 << 30,
        "t" | "tb" | "tib" => 1 << 40,
        _ => return Err(MALFORMED),
    };
    // Floats have spellings that sizes lack: signs, exponents and infinities.
    if !number.chars().all(|c| c.is_ascii_digit() || c == '.') {
        return Err(MALFORMED);
    }
    let bytes = number.parse::<f64>().map_err(|_| MALFORMED)? * unit as f64;
    if bytes < isize::MAX as f64 { Ok(bytes as usize) } else { Err(TOO_LARGE) }
}

/// Writes a size in the largest unit that divides it, so that [`parse`] reads it back.
pub(crate) fn show(bytes: usize) -> String {
    let power = if bytes == 0 { 0 } else { (bytes.trailing_zeros() as usize / 10).min(4) };
    format!("{}{}", bytes >> (10 * power), ["B", "KiB", "MiB", "GiB", "TiB"][power])
}

/// The ends of the range that `--minbytes` and `--maxbytes` ask for. A default gives way to the
/// other end.
pub(crate) fn range(
    min: Option<usize>,
    max: Option<usize>,
    default_max: usize,
) -> Result<[usize; 2]> {
    let min = min.unwrap_or(SMALLEST.min(max.unwrap_or(usize::MAX)));
    let max = max.unwrap_or(default_max.max(min));
    ensure!(min <= max, "--minbytes {min} is above --maxbytes {max}");
    Ok([min, max])
}

/// The size of a call is that of the largest buffer on any rank, which has this many blocks.
pub(crate) fn blocks(collective: Collective, ranks: usize) -> usize {
    collective.blocks(ranks).min(ranks)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_are_powers_of_1024() {
        let texts = ["0", "8", "8B", "64k", "64KiB", "3MB", "1.5G", ".5t", "0.3k"];
        let bytes = [0, 8, 8, 64 << 10, 64 << 10, 3 << 20, 3 << 29, 1 << 39, 307];
        assert_eq!(texts.map(parse), bytes.map(Ok));
    }

    #[test]
    fn sizes_are_shown_exactly() {
        let shown = [0, 1000, 1024, 1536 << 10, 1 << 50].map(show);
        assert_eq!(shown, ["0B", "1000B", "1KiB", "1536KiB", "1024TiB"]);
    }

    #[test]
    fn anything_else_is_refused() {
        for text in ["", "k", ".", "-1", "1e3", "inf", "1.2.3", "8x", "8é", "8 k", "9999999999T"] {
            assert!(parse(text).is_err(), "{text:?}");
        }
    }
}
