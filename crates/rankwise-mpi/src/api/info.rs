//! The calls on info objects.

use std::ffi::c_int;

use crate::abi::*;
use crate::count::Count;
use crate::error::{Error, Outcome};
use crate::handle::Handle;
use crate::info::Info;
use crate::pointer::{Out, Text};

fn checked(key: Text) -> Outcome<Vec<u8>> {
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
    let value = info.get()?.get(&checked(key)?);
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
        let info = info.get()?;
        let key = checked(key)?;
        let value = value.bytes()?;
        ensure!(value.len() <= MAX_INFO_VAL, ERR_INFO_VALUE, "a value has {} bytes", value.len());
        info.set(&key, &value);
        Ok(())
    }

    fn MPI_Info_delete(info: Handle<Info>, key: Text) -> Outcome {
        let info = info.get()?;
        let key = checked(key)?;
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
