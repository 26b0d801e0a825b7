//! Info objects: lists of keys and values.

use std::ffi::c_int;
use std::os::unix::ffi::OsStringExt;
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;

use crate::abi::*;
use crate::error::{Error, Outcome};
use crate::export::Count;
use crate::handle::{Handle, object};
use crate::pointer::{Out, Text};

#[derive(Default)]
pub(crate) struct Info(Mutex<Vec<(Vec<u8>, Vec<u8>)>>);

object!(Info, "info object", INFO_NULL, ERR_INFO, "MPI_Info", predefined);

fn predefined(handle: usize) -> Option<&'static Arc<Info>> {
    static ENVIRONMENT: LazyLock<Arc<Info>> = LazyLock::new(|| Info::environment().into());
    (handle == INFO_ENV).then(|| &*ENVIRONMENT)
}

impl Info {
    pub(crate) fn of<T: Into<Vec<u8>>>(entries: impl IntoIterator<Item = (T, T)>) -> Self {
        Self(Mutex::new(entries.into_iter().map(|(key, it)| (key.into(), it.into())).collect()))
    }

    fn environment() -> Self {
        let mut words = std::env::args_os().map(OsStringExt::into_vec);
        let (command, arguments) = (words.next(), words.collect::<Vec<_>>().join(&b' '));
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

fn checked(key: &Text) -> Outcome<&[u8]> {
    let key = key.bytes()?;
    ensure!((1..MAX_INFO_KEY).contains(&key.len()), ERR_INFO_KEY, "a key has {} bytes", key.len());
    Ok(key)
}

/// Sets the flag, and hands on the value if there is one.
fn find(
    info: Handle<Info>,
    key: Text,
    flag: Out<c_int>,
    found: impl FnOnce(&[u8]) -> Outcome,
) -> Outcome {
    let value = info.get()?.get(checked(&key)?);
    flag.set(value.is_some().into())?;
    value.map_or(Ok(()), |value| found(&value))
}

export!(
    fn MPI_Info_create(out: Out<Handle<Info>>) -> Outcome {
        out.create(Info::default())
    }

    fn MPI_Info_create_env(_argc: c_int, _argv: usize, out: Out<Handle<Info>>) -> Outcome {
        out.create(Info::environment())
    }

    fn MPI_Info_dup(info: Handle<Info>, out: Out<Handle<Info>>) -> Outcome {
        out.create(Info::of(info.get()?.0.lock().clone()))
    }

    fn MPI_Info_free(info: Out<Handle<Info>>) -> Outcome {
        info.free()
    }

    fn MPI_Info_set(info: Handle<Info>, key: Text, value: Text) -> Outcome {
        let (info, key, value) = (info.get()?, checked(&key)?, value.bytes()?);
        ensure!(value.len() <= MAX_INFO_VAL, ERR_INFO_VALUE, "a value has {} bytes", value.len());
        info.set(key, value);
        Ok(())
    }

    fn MPI_Info_delete(info: Handle<Info>, key: Text) -> Outcome {
        let (info, key) = (info.get()?, checked(&key)?);
        let removed = info.0.lock().extract_if(.., |it| it.0 == key).count();
        ensure!(removed > 0, ERR_INFO_NOKEY, "it has no key `{}`", key.escape_ascii());
        Ok(())
    }

    fn MPI_Info_get_string(
        info: Handle<Info>,
        key: Text,
        room: Out<c_int>,
        out: Out<u8>,
        flag: Out<c_int>,
    ) -> Outcome {
        find(info, key, flag, |value| {
            out.set_text(value, room.get()?.count()?)?;
            room.set(value.len() as c_int + 1)
        })
    }

    fn MPI_Info_get(
        info: Handle<Info>,
        key: Text,
        len: c_int,
        out: Out<u8>,
        flag: Out<c_int>,
    ) -> Outcome {
        find(info, key, flag, |value| out.set_text(value, len.count()? + 1).map(drop))
    }

    fn MPI_Info_get_valuelen(
        info: Handle<Info>,
        key: Text,
        len: Out<c_int>,
        flag: Out<c_int>,
    ) -> Outcome {
        find(info, key, flag, |value| len.set(value.len() as c_int))
    }

    fn MPI_Info_get_nkeys(info: Handle<Info>, count: Out<c_int>) -> Outcome {
        count.set(info.get()?.0.lock().len() as c_int)
    }

    fn MPI_Info_get_nthkey(info: Handle<Info>, index: c_int, out: Out<u8>) -> Outcome {
        let key = info.get()?.0.lock().get(index as usize).map(|it| it.0.clone());
        let key = key.ok_or_else(|| Error::new(ERR_ARG, format!("it has no key {index}")))?;
        out.set_text(&key, MAX_INFO_KEY).map(drop)
    }
);
