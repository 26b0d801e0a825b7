//! Which of a file's bytes a rank sees: those of a datatype, repeated from a displacement on.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::abi::*;
use crate::datatype::runs::Strip;
use crate::datatype::{Datatype, Recipe, Shape, Type};
use crate::error::{Error, Outcome};

pub(crate) struct View {
    pub(crate) displacement: usize,
    /// It keeps the element's type and the file's, in that order.
    pub(crate) types: Recipe,
    pub(crate) representation: Vec<u8>,
    /// The bytes of an element in the file.
    pub(crate) unit: usize,
    tile: Arc<Shape>,
    /// The runs of one tile, each strip with its position there.
    strips: Vec<(usize, Strip)>,
    does_tile_rise: bool,
}

const EXTERNAL: &[u8] = b"external32";

/// Names that the program has given to the native representation.
static REGISTERED: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());

fn find_representation(name: &[u8]) -> Option<Vec<u8>> {
    let own = [b"native", b"internal" as &[u8], EXTERNAL]
        .into_iter()
        .find(|it| it.eq_ignore_ascii_case(name));
    own.map(Vec::from).or_else(|| REGISTERED.lock().iter().find(|it| *it == name).cloned())
}

pub(crate) fn register_representation(name: Vec<u8>) -> Outcome {
    ensure!(
        (1..MAX_DATAREP_STRING).contains(&name.len()),
        ERR_ARG,
        "the name has {} bytes",
        name.len()
    );
    ensure!(
        find_representation(&name).is_none(),
        ERR_DUP_DATAREP,
        "`{}` is taken",
        name.escape_ascii()
    );
    REGISTERED.lock().push(name);
    Ok(())
}

/// It differs from the extent in memory only if the type has no gaps.
fn external_extent(shape: &Shape) -> Outcome<isize> {
    if shape.is_portably_dense() {
        return Ok(shape.external_size as isize);
    }
    let why = "in external32, only a contiguous type can hold `long`, `wchar_t` or a padded pair";
    ensure!(shape.keeps_its_layout(), ERR_UNSUPPORTED_DATAREP, "{why}");
    Ok(shape.extent)
}

impl View {
    pub(super) fn of_bytes() -> Self {
        let byte = Type::at(BYTE);
        Self::new(0, byte, byte, b"native").ok().expect("bytes make a view")
    }

    pub(crate) fn new(
        displacement: usize,
        element: Type,
        tile: Type,
        name: &[u8],
    ) -> Outcome<Self> {
        let refusal = || format!("`{}` is no representation", name.escape_ascii());
        let representation = find_representation(name)
            .ok_or_else(|| Error::new(ERR_UNSUPPORTED_DATAREP, refusal()))?;
        let types = Recipe::new(COMBINER_NAMED, [element, tile])?;
        let element = element.committed_for(1)?.shape.clone();
        let mut tile = tile.committed_for(1)?.shape.clone();
        let is_whole = element.size > 0 && tile.size.is_multiple_of(element.size);
        ensure!(is_whole, ERR_TYPE, "the file's type isn't made of the elements");
        ensure!(
            tile.true_lower >= 0 && tile.extent >= 0,
            ERR_TYPE,
            "the file's type runs backwards"
        );
        let is_external = representation == EXTERNAL;
        if is_external && external_extent(&tile)? != tile.extent {
            tile = Datatype::byte().shape.clone();
        }
        let mut strips = Vec::new();
        let mut position = 0;
        let mut add = |strip: Strip| {
            strips.push((position, strip));
            position += strip.bytes();
        };
        tile.each_batch(0, 1, &mut |batch| batch.each_strip(&mut add));
        let unit = if is_external { element.external_size } else { element.size };
        let are_apart = |strip: Strip| strip.count == 1 || strip.stride >= strip.len as isize;
        let does_tile_rise = strips.iter().all(|it| are_apart(it.1))
            && strips.is_sorted_by(|a, b| a.1.end() <= b.1.start);
        Ok(Self { displacement, types, representation, unit, tile, strips, does_tile_rise })
    }

    /// That of a datatype in the file.
    pub(crate) fn extent_of(&self, shape: &Shape) -> Outcome<isize> {
        if self.is_external() { external_extent(shape) } else { Ok(shape.extent) }
    }

    pub(crate) fn is_external(&self) -> bool {
        self.representation == EXTERNAL
    }

    /// The positions of `len` bytes from an element on, if their offsets are such as a file has.
    pub(crate) fn positions(&self, element: u64, len: usize) -> Outcome<Range<usize>> {
        ensure!(len == 0 || self.tile.size > 0, ERR_TYPE, "the view shows nothing");
        let checked = || {
            let start = usize::try_from(element).ok()?.checked_mul(self.unit)?;
            let end = start.checked_add(len)?;
            let (_, reach) = self.tile.reach((end / self.tile.size.max(1)).checked_add(1)?)?;
            reach.checked_add_unsigned(self.displacement).map(|_| start..end)
        };
        checked()
            .ok_or_else(|| Error::new(ERR_ARG, format!("element {element} lies beyond any file")))
    }

    pub(crate) fn offset_of(&self, position: usize) -> usize {
        let mut offset = self.displacement;
        if self.tile.size > 0 {
            self.each_strip(position..position + 1, |strip| offset = strip.start);
        }
        offset
    }

    /// The first of `positions` that lies at `offset` or beyond, or else their end. They rise.
    pub(super) fn position_at(&self, offset: usize, positions: Range<usize>) -> usize {
        let Range { mut start, mut end } = positions;
        while start < end {
            let middle = start.midpoint(end);
            if self.offset_of(middle) < offset { start = middle + 1 } else { end = middle }
        }
        start
    }

    /// The first element that begins at the file's `size` or beyond.
    pub(super) fn end(&self, size: usize) -> u64 {
        let tiles = size.saturating_sub(self.displacement) / (self.tile.extent as usize).max(1) + 1;
        self.position_at(size, 0..tiles * self.tile.size).div_ceil(self.unit) as u64
    }

    /// Whether later ones of `positions` lie further on. A view may show a byte twice.
    pub(super) fn rises(&self, positions: &Range<usize>) -> bool {
        let is_one_tile =
            || positions.start / self.tile.size == (positions.end - 1) / self.tile.size;
        positions.is_empty()
            || self.does_tile_rise && (self.tile.true_extent <= self.tile.extent || is_one_tile())
    }

    /// The mean length of its runs.
    pub(super) fn run_length(&self) -> usize {
        if self.tile.is_dense(2) { usize::MAX } else { self.tile.size / self.tile.runs.max(1) }
    }

    /// The runs of `positions`, by their offsets. Those that abut are one.
    pub(super) fn strips(&self, positions: Range<usize>) -> Vec<Strip> {
        let mut strips: Vec<Strip> = Vec::new();
        self.each_strip(positions, |strip| {
            let abuts = strip.count == 1 || strip.stride == strip.len as isize;
            let strip = if abuts { Strip::one(strip.start, strip.bytes()) } else { strip };
            match strips.last_mut() {
                Some(last) if last.count == 1 && abuts && last.end() == strip.start => {
                    last.len += strip.len
                }
                _ => strips.push(strip),
            }
        });
        strips
    }

    fn each_strip(&self, positions: Range<usize>, mut visit: impl FnMut(Strip)) {
        let Shape { size, extent, .. } = *self.tile;
        if positions.is_empty() {
            return;
        }
        if let [(_, only @ Strip { count: 1, .. })] = self.strips[..] {
            let start = self.displacement + only.start;
            return cut(
                Strip { start, count: usize::MAX, stride: extent, len: size },
                positions,
                &mut visit,
            );
        }
        for tile in positions.start / size..positions.end.div_ceil(size) {
            let origin = self.displacement + tile * extent as usize;
            let start = positions.start.saturating_sub(tile * size);
            let end = positions.end - tile * size;
            let first = self.strips.partition_point(|it| it.0 <= start) - 1;
            for &(before, strip) in self.strips[first..].iter().take_while(|it| it.0 < end) {
                let part = start.saturating_sub(before)..(end - before).min(strip.bytes());
                cut(Strip { start: origin + strip.start, ..strip }, part, &mut visit);
            }
        }
    }
}

/// Visits some of a strip's bytes: the end of a run, whole ones, and the start of one.
fn cut(strip: Strip, bytes: Range<usize>, visit: &mut impl FnMut(Strip)) {
    let Range { mut start, end } = bytes;
    while start < end {
        let within = start % strip.len;
        let run = strip.start.wrapping_add_signed((start / strip.len) as isize * strip.stride);
        let piece = match (end - start) / strip.len {
            count @ 1.. if within == 0 => Strip { start: run, count, ..strip },
            _ => Strip::one(run + within, (strip.len - within).min(end - start)),
        };
        start += piece.bytes();
        visit(piece);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::datatype::Piece;
    use crate::handle::Handle;

    /// Tiles of one run, of one strip, of a list, and of more strips than a list takes.
    fn tiles() -> Vec<Shape> {
        let byte = &Datatype::byte().shape;
        let vector = |offset, blocks| Piece { blocks, stride: 5, ..Piece::block(offset, 3, byte) };
        let pieces = [
            vec![Piece::block(2, 4, byte)],
            vec![vector(1, 40)],
            vec![Piece::block(0, 2, byte), Piece::block(2, 1, byte), vector(7, 2)],
            vec![vector(0, 30), Piece::block(150, 9, byte), vector(170, 6)],
        ];
        pieces.into_iter().map(|it| Shape::of(it).ok().unwrap().resized(0, 210)).collect()
    }

    #[test]
    fn each_range_of_positions_has_the_offsets_that_the_datatype_gives() {
        for tile in tiles() {
            let mut offsets = Vec::new();
            tile.each_value(11, 3, &mut |_, offset| offsets.push(offset));
            let tile = Handle::of(Datatype::new(tile, true));
            let view = View::new(11, Type::at(BYTE), tile, b"native").ok().unwrap();
            let all = 0..offsets.len();
            assert!(view.rises(&all));
            for start in all.clone() {
                assert_eq!(view.position_at(offsets[start], all.clone()), start);
                assert_eq!(view.end(offsets[start] + 1), start as u64 + 1);
                for end in (start..=all.end).step_by(7) {
                    let strips = view.strips(start..end).into_iter();
                    let bytes =
                        strips.flat_map(|it| it.starts().flat_map(move |run| run..run + it.len));
                    assert_eq!(Vec::from_iter(bytes), offsets[start..end]);
                }
            }
        }
    }
}
