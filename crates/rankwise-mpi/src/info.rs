//! Info objects: lists of keys and values.

use std::os::unix::ffi::OsStringExt;
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;

use crate::abi::*;
use crate::handle::object;

#[derive(Default)]
pub(crate) struct Info(pub(crate) Mutex<Vec<(Vec<u8>, Vec<u8>)>>);

object!(Info, "info object", INFO_NULL, ERR_INFO, predefined);

fn predefined(handle: usize) -> Option<&'static Arc<Info>> {
    static ENVIRONMENT: LazyLock<Arc<Info>> = LazyLock::new(|| Info::environment().into());
    if handle == INFO_ENV { Some(&ENVIRONMENT) } else { None }
}

impl Info {
    pub(crate) fn of<T: Into<Vec<u8>>>(entries: impl IntoIterator<Item = (T, T)>) -> Self {
        Self(Mutex::new(entries.into_iter().map(|(key, it)| (key.into(), it.into())).collect()))
    }

    pub(crate) fn environment() -> Self {
        let mut words = std::env::args_os().map(OsStringExt::into_vec);
        let command = words.next();
        let arguments = words.collect::<Vec<_>>().join(&b' ');
        let entries = [("command", command.unwrap_or_default()), ("argv", arguments)];
        let fitting = entries.into_iter().filter(|it| (1..MAX_INFO_VAL).contains(&it.1.len()));
        Self::of(fitting.map(|(key, value)| (key.into(), value)))
    }

    pub(crate) fn get(&self, key: &[u8]) -> Option<Vec<u8>> {
        self.0.lock().iter().find(|it| it.0 == key).map(|it| it.1.clone())
    }

    pub(crate) fn set(&self, key: &[u8], value: &[u8]) {
        let mut entries = self.0.lock();
        match entries.iter_mut().find(|it| it.0 == key) {
            Some(entry) => entry.1 = value.into(),
            None => entries.push((key.into(), value.into())),
        }
    }
}
