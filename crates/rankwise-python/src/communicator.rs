//! A communicator whose calls take untyped memory.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;
use rankwise::{Communicator, Config, raw};

use crate::call::{Call, wire_type};
use crate::memory::{Bytes, Memory, Pair, Shared};
use crate::pending::{Buffers, Pending};
use crate::store::PythonStore;
use crate::{device, error, waiting};

#[pyclass(frozen, weakref, module = "rankwise._native")]
pub(crate) struct Core {
    /// Locked only with the GIL, and so never at a fork.
    comm: Mutex<Option<Arc<Communicator>>>,
    #[pyo3(get)]
    rank: usize,
    #[pyo3(get)]
    job_ranks: Vec<usize>,
}

impl Core {
    fn new(comm: Communicator) -> Self {
        Self {
            rank: comm.rank(),
            job_ranks: comm.job_ranks().to_vec(),
            comm: Mutex::new(Some(Arc::new(comm))),
        }
    }

    pub(crate) fn comm(&self) -> PyResult<Arc<Communicator>> {
        let comm = self.comm.lock().clone();
        comm.ok_or_else(|| error::exception("Error", "the communicator is closed", Vec::new()))
    }

    /// Has `begin` start something without the GIL.
    fn launch<T: Send>(
        &self,
        py: Python,
        begin: impl FnOnce(&Communicator) -> T + Send,
    ) -> PyResult<T> {
        waiting::refuse_reentry()?;
        let comm = self.comm()?;
        Ok(py.detach(move || begin(&comm)))
    }

    fn start_on(&self, py: Python, call: &Call, pair: Pair) -> PyResult<Pending> {
        // SAFETY: the pair has checked the buffers, and the result keeps them.
        unsafe {
            let request = match pair.gpu() {
                Some(gpu) => device::enqueue(py, self.comm()?, &call.0, || pair.spans(), gpu)?,
                None => self.launch(py, |comm| {
                    let (input, output) = pair.spans();
                    raw::start(comm, &call.0, input, output)
                })?,
            };
            Ok(Pending::new(request, Buffers::Kept(pair.into_bytes())))
        }
    }

    /// Closes it. The library's error is the inner one, and a signal handler's the outer.
    fn end(&self, py: Python) -> PyResult<rankwise::Result<()>> {
        waiting::refuse_reentry()?;
        let Ok(comm) = self.comm() else { return Ok(Ok(())) };
        let drained = waiting::drain(py, &comm);
        // From here on only this call has it, unless another thread is in one.
        self.comm.lock().take();
        let closed = waiting::block(py, comm, |comm| Ok(raw::close(comm)));
        drained.and(closed)
    }
}

#[pymethods]
impl Core {
    /// `place` is the rank, the size and a store. Without it, the environment says where the job is.
    #[new]
    #[pyo3(signature = (place=None, timeout=None))]
    fn join(
        py: Python,
        place: Option<(usize, usize, Py<PyAny>)>,
        timeout: Option<f64>,
    ) -> PyResult<Self> {
        let mut config = Config::from_env().map_err(error::convert)?;
        // It fails only if this has been done before.
        let _ = tracing_subscriber::fmt()
            .with_max_level(config.log)
            .with_writer(std::io::stderr)
            .try_init();
        config.timeout = timeout.map_or(Ok(config.timeout), duration)?;
        config.call_while_waiting(waiting::attend_to_signals);
        let joined = waiting::interruptible(py, None, move || match place {
            Some((rank, size, store)) => {
                config.rank = rank;
                config.size = size;
                Communicator::from_store(&config, PythonStore(store))
            }
            None => Communicator::new(&config),
        });
        Ok(Self::new(joined?))
    }

    fn run(&self, py: Python, call: &Call, input: Py<Memory>, output: Py<Memory>) -> PyResult<()> {
        let comm = self.comm()?;
        let pair = Pair::new(&comm, &call.0, input, output)?;
        // Waiting for its turn, a blocking call would see no signal.
        if pair.gpu().is_some() || !raw::is_idle(&comm) {
            let pending = self.start_on(py, call, pair)?;
            waiting::finish(py, &comm, pending.request())?;
            return pending.result(py).map(drop);
        }
        waiting::block(py, comm, |comm| {
            let (input, output) = pair.spans();
            // SAFETY: the pair has checked the buffers, and outlives the call.
            unsafe { raw::run(comm, &call.0, input, output) }
        })
    }

    fn start(
        &self,
        py: Python,
        call: &Call,
        input: Py<Memory>,
        output: Py<Memory>,
    ) -> PyResult<Pending> {
        self.start_on(py, call, Pair::new(&*self.comm()?, &call.0, input, output)?)
    }

    fn send(&self, py: Python, memory: Py<Memory>, to: usize, tag: u32) -> PyResult<Pending> {
        let bytes = Bytes::readable(memory).on_host()?;
        // SAFETY: the result keeps the buffer.
        unsafe {
            let send = |comm: &_| raw::start_message(comm, raw::send(bytes.span(), to, tag));
            Ok(Pending::new(self.launch(py, send)?, Buffers::Kept(vec![bytes])))
        }
    }

    fn receive(
        &self,
        py: Python,
        memory: Py<Memory>,
        source: Option<usize>,
        tag: Option<u32>,
    ) -> PyResult<Pending> {
        let bytes = Bytes::writable(memory)?.on_host()?;
        // SAFETY: the buffer is writable, and the result keeps it.
        let request = self.launch(py, |comm| unsafe {
            raw::start_message(comm, raw::receive(bytes.span(), source, tag))
        })?;
        // SAFETY: it is this receive's.
        Ok(unsafe { Pending::new(request, Buffers::Withdrawn(bytes)) })
    }

    /// Waits for the collectives that are under way.
    fn set_wire_type(&self, py: Python, name: &str) -> PyResult<()> {
        let wire_type = wire_type(name)?;
        let comm = self.comm()?;
        waiting::drain(py, &comm)?;
        waiting::block(py, comm, |comm| comm.set_wire_type(wire_type))
    }

    fn drain_interface(&self, name: &str) -> PyResult<()> {
        self.comm()?.drain_interface(name).map_err(error::convert)
    }

    fn restore_interface(&self, name: &str) -> PyResult<()> {
        self.comm()?.restore_interface(name).map_err(error::convert)
    }

    fn alloc(&self, bytes: usize) -> PyResult<Shared> {
        self.comm()?.alloc(bytes).map(Shared::new).map_err(error::convert)
    }

    fn split(&self, py: Python, colour: Option<usize>, key: i64) -> PyResult<Option<Self>> {
        let comm = self.comm()?;
        let split = self.launch(py, |comm| raw::start_split(comm, colour, key))?;
        let split = split.map_err(error::convert)?;
        waiting::finish(py, &comm, split.request())?;
        let part = waiting::block(py, comm, |comm| split.finish(comm))?;
        Ok(part.map(Self::new))
    }

    fn subgroup(&self, py: Python, ranks: Vec<usize>) -> PyResult<Self> {
        let subgroup = waiting::block(py, self.comm()?, |comm| comm.subgroup(&ranks))?;
        Ok(Self::new(subgroup))
    }

    fn shrink(&self, py: Python) -> PyResult<(Self, Vec<usize>, u64)> {
        let shrunk = waiting::block(py, self.comm()?, Communicator::shrink)?;
        Ok((Self::new(shrunk.communicator), shrunk.lost, shrunk.completed))
    }

    fn abort(&self, reason: &str) {
        if let Some(comm) = &*self.comm.lock() {
            comm.abort(reason);
        }
    }

    /// An abort that the program has not asked for.
    fn interrupt(&self, reason: &str) {
        if let Some(comm) = &*self.comm.lock() {
            raw::interrupt(comm, reason);
        }
    }

    /// Waits for what is under way, and raises any fault that the program has yet to hear of.
    fn close(&self, py: Python) -> PyResult<()> {
        self.end(py)?.map_err(error::convert)
    }

    /// Closes it without a word. A call of another thread puts that off until it returns.
    fn release(&self, py: Python) -> PyResult<()> {
        waiting::refuse_reentry()?;
        let in_use = self.comm.lock().take_if(|comm| Arc::strong_count(comm) > 1);
        // That call may return just now, and leave the drop to this one.
        py.detach(|| drop(in_use));
        self.end(py).map(drop)
    }
}

/// The drop may wait for peers, and they for other threads of this process.
impl Drop for Core {
    fn drop(&mut self) {
        let comm = self.comm.get_mut().take();
        Python::try_attach(|py| py.detach(|| drop(comm)));
    }
}

fn duration(seconds: f64) -> PyResult<Duration> {
    let limit = Duration::try_from_secs_f64(seconds).ok().filter(|it| !it.is_zero());
    limit.ok_or_else(|| error::argument(format!("`timeout` is {seconds}, and must be above zero")))
}
