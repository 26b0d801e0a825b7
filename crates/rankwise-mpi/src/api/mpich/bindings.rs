//! What MPICH's own `libmpifort.so.12` and `libmpicxx.so.12` need of the library beneath them.

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, AtomicUsize};

use crate::abi::*;
use crate::api::attribute::{self, Attributed};
use crate::api::errhandler::{self, HandlerOut};
use crate::attribute::{CopyProxy, DeleteProxy, Form, Proxies};
use crate::comm::Comm;
use crate::datatype::{Datatype, Type};
use crate::error::{Error, Outcome};
use crate::file::File;
use crate::handle::Handle;
use crate::op::Op;
use crate::pointer::Out;
use crate::request::RequestHandle;
use crate::session::Session;
use crate::status::Status;
use crate::window::Win;
use crate::work::Work;

/// gfortran's logicals.
#[unsafe(export_name = "MPIR_fortran_true")]
static TRUE: AtomicI32 = AtomicI32::new(1);
#[unsafe(export_name = "MPIR_fortran_false")]
static FALSE: AtomicI32 = AtomicI32::new(0);

/// The bindings store the addresses of their own objects here.
#[unsafe(no_mangle)]
static MPI_F_STATUS_IGNORE: AtomicUsize = AtomicUsize::new(0);
#[unsafe(no_mangle)]
static MPI_F_STATUSES_IGNORE: AtomicUsize = AtomicUsize::new(0);

/// Only their addresses count.
#[unsafe(no_mangle)]
static MPIR_F08_MPI_STATUS_IGNORE_OBJ: Status = Status::EMPTY;
#[unsafe(no_mangle)]
static MPIR_F08_MPI_STATUSES_IGNORE_OBJ: Status = Status::EMPTY;
#[unsafe(no_mangle)]
static MPI_F08_STATUS_IGNORE: &Status = &MPIR_F08_MPI_STATUS_IGNORE_OBJ;
#[unsafe(no_mangle)]
static MPI_F08_STATUSES_IGNORE: &Status = &MPIR_F08_MPI_STATUSES_IGNORE_OBJ;

/// What a binding passes to its callback, and the function that frees that.
struct State {
    address: usize,
    free: Option<Destructor>,
}

type Destructor = unsafe extern "C" fn(usize);
type Combine = unsafe extern "C" fn(*const u8, *mut u8, i64, Type, usize);

impl State {
    /// A closure that calls this holds all of the state, and not just the field.
    fn address(&self) -> usize {
        self.address
    }
}

impl Drop for State {
    fn drop(&mut self) {
        // SAFETY: the binding has given it for this.
        self.free.inspect(|free| unsafe { free(self.address) });
    }
}

#[unsafe(no_mangle)]
extern "C" fn MPII_Keyval_set_proxy(key: c_int, copy: CopyProxy, delete: DeleteProxy) {
    let kinds = [Comm::keys(), Datatype::keys(), Win::keys()];
    if let Some(key) = kinds.iter().find_map(|keys| keys.find(key).ok()) {
        _ = key.proxies.set(Proxies { copy, delete });
    }
}

#[unsafe(no_mangle)]
extern "C" fn MPII_Grequest_set_lang_f77(request: RequestHandle) {
    let Ok(Some(slot)) = request.optional() else { return };
    if let Some(Work::General(general)) = &mut slot.value.write().work {
        general.is_fortran = true;
    }
}

macro_rules! attributes {
    ($($type:ident $set:ident $get:ident;)*) => {$(export!(
        fn $set(owner: Handle<$type>, key: c_int, value: usize, form: Form) -> Outcome {
            attribute::set(owner, key, value, form)
        }

        fn $get(
            owner: Handle<$type>, key: c_int, out: Out<usize>, flag: Out<c_int>, form: Form,
        ) -> Outcome {
            attribute::get(owner, key, out, flag, form)
        }
    );)*};
}

attributes! {
    Comm MPII_Comm_set_attr MPII_Comm_get_attr;
    Datatype MPII_Type_set_attr MPII_Type_get_attr;
    Win MPII_Win_set_attr MPII_Win_get_attr;
}

macro_rules! errhandlers {
    ($($type:ident $name:ident;)*) => {export!($(
        fn $name(
            function: Option<unsafe extern "C" fn(Handle<$type>, c_int, usize)>,
            free: Option<Destructor>, address: usize, out: HandlerOut,
        ) -> Outcome {
            let state = State { address, free };
            let handler = function.map(|function| move |owner, code| {
                // SAFETY: the binding has given it as an error handler.
                unsafe { function(owner, code, state.address()) };
                code
            });
            errhandler::create(handler, out)
        }
    )*);};
}

errhandlers! {
    Comm MPIX_Comm_create_errhandler_x;
    File MPIX_File_create_errhandler_x;
    Session MPIX_Session_create_errhandler_x;
    Win MPIX_Win_create_errhandler_x;
}

/// A status has one layout in C and in both Fortrans.
macro_rules! status_copies {
    ($($name:ident)*) => {export!($(
        fn $name(from: Out<Status>, to: Out<Status>) -> Outcome {
            to.set(from.get()?)
        }
    )*);};
}

status_copies! {
    MPI_Status_c2f MPI_Status_f2c MPI_Status_c2f08 MPI_Status_f082c MPI_Status_f2f08 MPI_Status_f082f
}

export!(
    fn MPIX_Op_create_x(
        function: Option<Combine>,
        free: Option<Destructor>,
        commutes: c_int,
        address: usize,
        out: Out<Handle<Op>>,
    ) -> Outcome {
        let function = function.ok_or_else(|| Error::new(ERR_ARG, "the function is null"))?;
        let state = State { address, free };
        let apply = move |left: usize, right: usize, count: usize, datatype| {
            let left = ptr::with_exposed_provenance(left);
            let right = ptr::with_exposed_provenance_mut(right);
            // SAFETY: the binding has given it for this, and both have so many of the datatype.
            unsafe { function(left, right, count as i64, datatype, state.address()) }
        };
        out.create(Op { commutes: commutes != 0, apply: Some(Arc::new(apply)) })
    }
);
