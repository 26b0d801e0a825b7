//! The calls on files, but for those that move data.

mod access;

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::errhandler::recipient;
use crate::abi::*;
use crate::comm::Comm;
use crate::datatype::Type;
use crate::error::{Error, Outcome};
use crate::file::{self, File, Pointer, View};
use crate::group::Group;
use crate::handle::Handle;
use crate::info::Info;
use crate::pointer::{Out, Text};

/// Runs a call whose errors go to the handler of `file`, or of `MPI_FILE_NULL`.
fn on_behalf_of(file: Handle<File>, call: impl FnOnce() -> Outcome) -> Outcome {
    let recipient = recipient(file).or_else(|_| recipient(Handle::<File>::null()))?;
    call().map_err(|error| error.to(recipient))
}

fn byte_offset(file: &File, element: u64) -> Outcome<usize> {
    let view = file.view();
    Ok(view.offset_of(view.positions(element, 0)?.start))
}

export!(
    fn MPI_File_open(
        comm: Handle<Comm>,
        name: Text,
        mode: c_int,
        info: Handle<Info>,
        out: Out<Handle<File>>,
    ) -> Outcome {
        on_behalf_of(Handle::null(), || {
            let path =
                out.cleared().and(info.optional()).and_then(|_| file::path_of(&name.bytes()?));
            out.create(File::open(&*comm.get()?, path, mode)?)
        })
    }

    fn MPI_File_close(out: Out<Handle<File>>) -> Outcome {
        on_behalf_of(out.get().unwrap_or_else(|_| Handle::null()), || {
            let file = out.freeable()?.into_owned();
            out.free()?;
            Arc::into_inner(file)
                .ok_or_else(|| Error::new(ERR_FILE, "another thread is using the file"))?
                .close()
        })
    }

    fn MPI_File_delete(name: Text, info: Handle<Info>) -> Outcome {
        on_behalf_of(Handle::null(), || {
            info.optional()?;
            file::delete(&file::path_of(&name.bytes()?)?)
        })
    }

    fn MPI_File_set_size(file: Handle<File>, size: i64) -> Outcome {
        file.get()?.resize(size, false)
    }

    fn MPI_File_preallocate(file: Handle<File>, size: i64) -> Outcome {
        file.get()?.resize(size, true)
    }

    fn MPI_File_get_size(file: Handle<File>, size: Out<usize>) -> Outcome {
        size.set(file.get()?.size()?)
    }

    fn MPI_File_sync(file: Handle<File>) -> Outcome {
        file.get()?.sync()
    }

    fn MPI_File_get_group(file: Handle<File>, out: Out<Handle<Group>>) -> Outcome {
        out.create(file.get()?.comm.group.clone())
    }

    fn MPI_File_get_amode(file: Handle<File>, mode: Out<c_int>) -> Outcome {
        mode.set(file.get()?.mode)
    }

    /// No hint is used.
    fn MPI_File_set_info(file: Handle<File>, info: Handle<Info>) -> Outcome {
        file.get().and(info.optional().map(drop))
    }

    fn MPI_File_get_info(file: Handle<File>, out: Out<Handle<Info>>) -> Outcome {
        file.get().and_then(|_| out.create(Info::default()))
    }

    fn MPI_File_set_atomicity(file: Handle<File>, flag: c_int) -> Outcome {
        let file = file.get()?;
        file.is_atomic.store(flag != 0, Relaxed);
        Ok(file.comm.link()?.barrier()?)
    }

    fn MPI_File_get_atomicity(file: Handle<File>, flag: Out<c_int>) -> Outcome {
        flag.set(file.get()?.is_atomic.load(Relaxed).into())
    }

    fn MPI_File_set_view(
        file: Handle<File>,
        displacement: i64,
        element: Type,
        tile: Type,
        representation: Text,
        info: Handle<Info>,
    ) -> Outcome {
        let file = file.get()?;
        let displacement = match displacement {
            DISPLACEMENT_CURRENT if file.mode & MODE_SEQUENTIAL != 0 => {
                byte_offset(&file, file.advance(Pointer::Ordered, 0)?)
            }
            ..0 => Err(Error::new(ERR_ARG, format!("the displacement is {displacement}"))),
            _ => Ok(displacement as usize),
        };
        let view = |_| View::new(displacement?, element, tile, &representation.bytes()?);
        file.set_view(info.optional().and_then(view))
    }

    fn MPI_File_get_view(
        file: Handle<File>,
        displacement: Out<usize>,
        element: Out<Type>,
        tile: Out<Type>,
        representation: Out<u8>,
    ) -> Outcome {
        let view = file.get()?.view();
        displacement.set(view.displacement)?;
        representation.set_text(&view.representation, MAX_DATAREP_STRING)?;
        [element, tile].into_iter().zip(view.types.handles()).try_for_each(|(out, it)| out.set(it))
    }

    /// Without conversions, it is another name for the native one.
    fn MPI_Register_datarep<C>(name: Text, read: usize, write: usize) -> Outcome {
        on_behalf_of(Handle::null(), || {
            let converts = read != 0 || write != 0;
            ensure!(!converts, ERR_UNSUPPORTED_OPERATION, "rankwise doesn't offer conversions");
            file::register_representation(name.bytes()?)
        })
    }

    fn MPI_File_get_type_extent<C>(file: Handle<File>, datatype: Type, out: Out<isize>) -> Outcome {
        out.set(file.get()?.view().extent_of(&*datatype.shape()?)?)
    }

    fn MPI_File_seek(file: Handle<File>, offset: i64, whence: c_int) -> Outcome {
        file.get()?.seek(offset, whence)
    }

    fn MPI_File_seek_shared(file: Handle<File>, offset: i64, whence: c_int) -> Outcome {
        file.get()?.seek_shared(offset, whence)
    }

    fn MPI_File_get_position(file: Handle<File>, out: Out<u64>) -> Outcome {
        out.set(file.get()?.advance(Pointer::Individual, 0)?)
    }

    fn MPI_File_get_position_shared(file: Handle<File>, out: Out<u64>) -> Outcome {
        out.set(file.get()?.advance(Pointer::Shared, 0)?)
    }

    fn MPI_File_get_byte_offset(file: Handle<File>, element: i64, out: Out<usize>) -> Outcome {
        let element = file::check_element(element)?;
        out.set(byte_offset(&*file.get()?, element)?)
    }
);
