//! From a path to typed JSON, for both file formats.

use std::borrow::Cow;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::de::DeserializeOwned;

use crate::FileError;

/// Gives `parse` the bytes of a file of at most `limit` bytes, and names the file in any error.
pub(crate) fn read<T>(
    path: &Path,
    limit: u64,
    parse: impl FnOnce(&[u8]) -> Result<T, FileError>,
) -> Result<T, FileError> {
    read_bytes(path, limit).and_then(|bytes| parse(&bytes)).map_err(|error| error.in_file(path))
}

fn read_bytes(path: &Path, limit: u64) -> Result<Vec<u8>, FileError> {
    let unreadable = |error| FileError::io("read", error);
    let file = File::open(path).map_err(unreadable)?;
    let size = file.metadata().map_err(unreadable)?.len();
    check_size(size, limit)?;

    // A pipe or a device reports no size, and may never end.
    let mut bytes = Vec::with_capacity(size as usize);
    file.take(limit + 1).read_to_end(&mut bytes).map_err(unreadable)?;
    check_size(bytes.len() as u64, limit)?;
    Ok(bytes)
}

pub(crate) fn check_size(size: u64, limit: u64) -> Result<(), FileError> {
    if size > limit {
        return Err(FileError::new(format!("larger than the limit of {} MiB", limit >> 20)));
    }
    Ok(())
}

/// Decodes UTF-8, or what a byte-order mark announces.
pub(crate) fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, FileError> {
    match encoding_rs::UTF_8.decode(bytes) {
        (_, encoding, true) => {
            Err(FileError::new(format!("not valid {} text; save it as UTF-8", encoding.name())))
        }
        (text, ..) if text.trim_start().is_empty() => Err(FileError::new("the file is empty")),
        (text, ..) => Ok(text),
    }
}

/// Parses JSON, and names the field at which that fails.
pub(crate) fn from_json<T: DeserializeOwned>(text: &str) -> Result<T, FileError> {
    let mut json = serde_json::Deserializer::from_str(text);
    let value = serde_path_to_error::deserialize(&mut json).map_err(|error| {
        let problem = describe(error.inner());
        // The path is "." at the top, and ends in "?" where a key was to come.
        match error.path().to_string().trim_end_matches(['.', '?']) {
            "" => FileError::new(problem),
            field => FileError::at(field, problem),
        }
    })?;
    json.end().map_err(|error| FileError::new(describe(&error)))?;
    Ok(value)
}

fn describe(error: &serde_json::Error) -> String {
    if error.is_eof() {
        format!("the file is cut short at line {} column {}", error.line(), error.column())
    } else if error.is_syntax() {
        format!("not valid JSON: {error}")
    } else {
        error.to_string()
    }
}
