use std::fmt::{self, Display, Write};
use std::io;
use std::path::{Path, PathBuf};

/// Why a rank table or a tuning file could not be read or written.
///
/// The text has the form `PATH: FIELD: problem`, on one line.
#[derive(Debug)]
pub struct FileError {
    path: Option<PathBuf>,
    field: Option<String>,
    problem: String,
    io_kind: Option<io::ErrorKind>,
}

impl FileError {
    /// The field at fault, such as `server_list[1].device[0].rank_id`, unless it is the whole file.
    pub fn field(&self) -> Option<&str> {
        self.field.as_deref()
    }

    /// What the operating system refused, if it did. This tells an absent file from a bad one.
    pub fn io_kind(&self) -> Option<io::ErrorKind> {
        self.io_kind
    }

    pub(crate) fn new(problem: impl Display) -> Self {
        Self { path: None, field: None, problem: problem.to_string(), io_kind: None }
    }

    pub(crate) fn at(field: impl Display, problem: impl Display) -> Self {
        Self { field: Some(field.to_string()), ..Self::new(problem) }
    }

    pub(crate) fn io(verb: &str, error: io::Error) -> Self {
        Self { io_kind: Some(error.kind()), ..Self::new(format!("cannot {verb} it: {error}")) }
    }

    pub(crate) fn in_file(self, path: &Path) -> Self {
        Self { path: Some(path.to_owned()), ..self }
    }
}

impl Display for FileError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(path) = &self.path {
            write!(f, "{}: ", Printable(&path.to_string_lossy()))?;
        }
        if let Some(field) = &self.field {
            write!(f, "{}: ", Printable(&abridge(field)))?;
        }
        Printable(&abridge(&self.problem)).fmt(f)
    }
}

impl std::error::Error for FileError {}

/// A message may quote a value of any length. Its two ends say what is wrong, and where.
fn abridge(text: &str) -> String {
    const END: usize = 400;
    if text.len() <= 2 * END {
        return text.to_owned();
    }
    let head = text.floor_char_boundary(END);
    let tail = text.ceil_char_boundary(text.len() - END);
    format!("{}…{}", &text[..head], &text[tail..])
}

/// Text from a file, escaped so that it cannot drive a terminal or forge a line.
pub(crate) struct Printable<'a>(pub &'a str);

impl Display for Printable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| match c {
            '"' | '\'' | '\\' => f.write_char(c),
            _ => c.escape_debug().fmt(f),
        })
    }
}
