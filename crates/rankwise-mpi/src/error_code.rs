//! Error codes, their classes and their strings.
//!
//! A code of ours has its class in the low seven bits, and above them the place of its text in a ring.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use crate::abi::*;
use crate::error::{Error, Outcome};
use crate::pointer::Out;

const CLASS_BITS: u32 = 7;
/// The places lie above the codes of the tools interface, and below `MPI_ERR_LASTCODE`.
const FIRST_PLACE: c_int = 8;
const PLACES: usize = 120;

/// The number of codes made so far, and the latest with their texts.
static RING: Mutex<(usize, [(c_int, String); PLACES])> =
    Mutex::new((0, [const { (0, String::new()) }; PLACES]));

/// The program's own classes and codes. A class is its own class.
static ADDED: Mutex<BTreeMap<c_int, Added>> = Mutex::new(BTreeMap::new());
pub(crate) static LAST_USED_CLASS: AtomicI32 = AtomicI32::new(ERR_LASTCODE);

struct Added {
    class: c_int,
    text: Option<Vec<u8>>,
}

/// Gives an error of the function `name` a code whose string is its text.
pub(crate) fn register(name: &str, error: &Error) -> c_int {
    // Programs compare a code with this class directly.
    let (Some(text), false) = (&error.0.text, error.0.code == ERR_IN_STATUS) else {
        return error.0.code;
    };
    let (count, texts) = &mut *RING.lock();
    let place = *count % PLACES;
    let code = (place as c_int + FIRST_PLACE) << CLASS_BITS | error.0.code;
    *count += 1;
    texts[place] = (code, format!("{name}: {text}"));
    code
}

fn name_of(class: c_int) -> Option<&'static str> {
    let is_class = |name: &str| name.starts_with("ERR_") || name.starts_with("T_ERR_");
    ALL.iter().find(|it| it.1 == i64::from(class) && is_class(it.0)).map(|it| it.0)
}

pub(crate) fn class_of(code: c_int) -> Outcome<c_int> {
    let low = code & ((1 << CLASS_BITS) - 1);
    let place = (code >> CLASS_BITS).wrapping_sub(FIRST_PLACE) as usize;
    let class = match code {
        _ if (SUCCESS..=ERR_ABI).contains(&code) || name_of(code).is_some() => Some(code),
        ..ERR_LASTCODE => Some(low).filter(|_| place < PLACES && low <= ERR_ABI),
        _ => ADDED.lock().get(&code).map(|added| added.class),
    };
    class.ok_or_else(|| Error::new(ERR_ARG, format!("{code} is no error code")))
}

pub(crate) fn text_of(code: c_int) -> Outcome<Vec<u8>> {
    let class = class_of(code)?;
    if let Some(added) = ADDED.lock().get(&code) {
        return Ok(added.text.clone().unwrap_or_default());
    }
    let text = match RING.lock().1.iter().find(|it| it.0 == code) {
        _ if class == SUCCESS => "MPI_SUCCESS".into(),
        Some((_, text)) => text[..text.floor_char_boundary(MAX_ERROR_STRING - 1)].into(),
        None => {
            name_of(class).map_or(format!("MPI's error class {class}"), |it| format!("MPI_{it}"))
        }
    };
    Ok(text.into_bytes())
}

pub(crate) fn add(class: Option<c_int>, out: Out<c_int>) -> Outcome {
    let mut added = ADDED.lock();
    let code = added.last_key_value().map_or(ERR_LASTCODE, |it| *it.0) + 1;
    out.set(code)?;
    added.insert(code, Added { class: class.unwrap_or(code), text: None });
    note_last_class(&added);
    Ok(())
}

pub(crate) fn remove(code: c_int, is_class: bool) -> Outcome {
    let mut added = ADDED.lock();
    let it =
        added.get(&code).filter(|it| (it.class == code) == is_class).ok_or_else(|| alien(code))?;
    let has_codes = added.iter().any(|(&other, it)| other != code && it.class == code);
    ensure!(it.text.is_none() && !has_codes, ERR_ARG, "{code} still has a string or codes");
    added.remove(&code);
    note_last_class(&added);
    Ok(())
}

fn note_last_class(added: &BTreeMap<c_int, Added>) {
    let classes = added.values().map(|it| it.class);
    LAST_USED_CLASS.store(classes.fold(ERR_LASTCODE, c_int::max), Relaxed);
}

pub(crate) fn set_text(code: c_int, text: Option<Vec<u8>>) -> Outcome {
    ADDED.lock().get_mut(&code).map(|added| added.text = text).ok_or_else(|| alien(code))
}

fn alien(code: c_int) -> Error {
    Error::new(ERR_ARG, format!("the program hasn't added {code} as such"))
}
