//! A communicator whose calls take untyped memory.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;
use rankwise::{Communicator, Config, Error, raw};

use crate::call::{Call, wire_type};
use crate::memory::{Bytes, Memory, Shared};
use crate::pending::{Buffers, Pending};
use crate::store::PythonStore;
use crate::{error, waiting};

/// A call, its input unless it works in place, and its output.
type CallWithBuffers = (Py<Call>, Option<Py<Memory>>, Py<Memory>);

#[pyclass(frozen, weakref, module = "rankwise._native")]
pub(crate) struct Core {
    /// Locked only with the GIL, and so never at a fork.
    comm: Mutex<Option<Arc<Communicator>>>,
    #[pyo3(get)]
    rank: usize,
    #[pyo3(get)]
    job_ranks: Vec<usize>,
    /// In seconds.
    timeout: Mutex<f64>,
}

impl Core {
    fn new(comm: Communicator, timeout: f64) -> Self {
        Self {
            rank: comm.rank(),
            job_ranks: comm.job_ranks().to_vec(),
            comm: Mutex::new(Some(Arc::new(comm))),
            timeout: Mutex::new(timeout),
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

    /// Closes it. The library's error is the inner one, and a signal handler's the outer.
    fn end(&self, py: Python) -> PyResult<rankwise::Result<()>> {
        waiting::refuse_reentry()?;
        let Ok(comm) = self.comm() else { return Ok(Ok(())) };
        let drained = waiting::drain(py, &comm);
        // From here on only this call has it, unless another thread is in one.
        self.comm.lock().take();
        let closed = waiting::block(py, comm, |comm| Ok(comm.close()));
        drained.and(closed)
    }
}

#[pymethods]
impl Core {
    /// `place` is the rank, the size and a store. Without it, the environment says where the job is.
    #[new]
    #[pyo3(signature = (place=None, timeout=None, trace_suffix=""))]
    fn join(
        py: Python,
        place: Option<(usize, usize, Py<PyAny>)>,
        timeout: Option<f64>,
        trace_suffix: &str,
    ) -> PyResult<Self> {
        let mut config = Config::from_env().map_err(error::convert)?;
        // It fails only if this has been done before.
        let _ = tracing_subscriber::fmt()
            .with_max_level(config.log)
            .with_writer(std::io::stderr)
            .try_init();
        config.timeout = timeout.map_or(Ok(config.timeout), duration)?;
        if let Some(path) = &mut config.trace {
            path.as_mut_os_string().push(trace_suffix);
        }
        // Only the PyTorch backend makes calls on a GPU.
        config.gpu_watchdog.get_or_insert(true);
        config.call_while_waiting(waiting::attend_to_signals);
        let timeout = config.timeout.as_secs_f64();
        let joined = waiting::interruptible(py, None, move || match place {
            Some((rank, size, store)) => {
                config.rank = rank;
                config.size = size;
                Communicator::from_store(&config, PythonStore(store))
            }
            None => Communicator::new(&config),
        });
        Ok(Self::new(joined?, timeout))
    }

    fn run(
        &self,
        py: Python,
        call: Py<Call>,
        input: Option<Py<Memory>>,
        output: Py<Memory>,
    ) -> PyResult<()> {
        let comm = self.comm()?;
        if !raw::is_idle(&comm) {
            // Waiting for its turn, a blocking call would see no signal.
            let pending = self.start(py, vec![(call, input, output)])?;
            waiting::finish(py, &comm, pending.request())?;
            return pending.result(py).map(drop);
        }
        let (input, output) = Bytes::pair(input, output)?;
        // SAFETY: the buffers outlive the call, and `pair` has checked them.
        waiting::block(py, comm, |comm| unsafe {
            raw::run(comm, &call.get().0, input.as_ref().map(Bytes::span), output.span())
        })
    }

    /// Starts collectives as one group.
    fn start(&self, py: Python, group: Vec<CallWithBuffers>) -> PyResult<Pending> {
        let mut calls = Vec::with_capacity(group.len());
        for (call, input, output) in group {
            calls.push((call, Bytes::pair(input, output)?));
        }
        let request = self.launch(py, |comm| {
            let mut spans = calls.iter().map(|(call, (input, output))| {
                (&call.get().0, input.as_ref().map(Bytes::span), output.span())
            });
            // SAFETY: `pair` has checked the buffers, and the result keeps them.
            unsafe {
                if spans.len() == 1
                    && let Some((arguments, input, output)) = spans.next()
                {
                    return raw::start(comm, arguments, input, output);
                }
                raw::start_group(comm, spans.map(|it| (it.0.clone(), it.1, it.2)).collect())
            }
        })?;
        let buffers = calls.into_iter().flat_map(|(_, pair)| pair.0.into_iter().chain([pair.1]));
        // SAFETY: they are the request's.
        Ok(unsafe { Pending::new(request, Buffers::Kept(buffers.collect())) })
    }

    fn send(&self, py: Python, memory: Py<Memory>, to: usize, tag: u32) -> PyResult<Pending> {
        let bytes = Bytes::readable(memory);
        // SAFETY: the result keeps the buffer.
        unsafe {
            let send = |comm: &_| raw::start_message(comm, raw::send(bytes.span(), to, tag));
            Ok(Pending::new(self.launch(py, send)?, Buffers::Kept(vec![bytes])))
        }
    }

    /// One that `is_detached` takes its message even if the result is dropped.
    fn receive(
        &self,
        py: Python,
        memory: Py<Memory>,
        source: Option<usize>,
        tag: Option<u32>,
        is_detached: bool,
    ) -> PyResult<Pending> {
        let bytes = Bytes::writable(memory)?;
        // SAFETY: the buffer is writable, and the result keeps it.
        let request = self.launch(py, |comm| unsafe {
            raw::start_message(comm, raw::receive(bytes.span(), source, tag))
        })?;
        let buffers =
            if is_detached { Buffers::Kept(vec![bytes]) } else { Buffers::Withdrawn(bytes) };
        // SAFETY: it is this receive's.
        Ok(unsafe { Pending::new(request, buffers) })
    }

    #[getter]
    fn timeout(&self) -> f64 {
        *self.timeout.lock()
    }

    /// Waits for the collectives that are under way.
    fn set_timeout(&self, py: Python, seconds: f64) -> PyResult<()> {
        let limit = duration(seconds)?;
        let comm = self.comm()?;
        waiting::drain(py, &comm)?;
        waiting::block(py, comm, |comm| comm.set_timeout(limit))?;
        *self.timeout.lock() = seconds;
        Ok(())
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
        Ok(part.map(|it| Self::new(it, self.timeout())))
    }

    fn subgroup(&self, py: Python, ranks: Vec<usize>) -> PyResult<Self> {
        let subgroup = waiting::block(py, self.comm()?, |comm| comm.subgroup(&ranks))?;
        Ok(Self::new(subgroup, self.timeout()))
    }

    fn shrink(&self, py: Python) -> PyResult<(Self, Vec<usize>, u64)> {
        let shrunk = waiting::block(py, self.comm()?, Communicator::shrink)?;
        Ok((Self::new(shrunk.communicator, self.timeout()), shrunk.lost, shrunk.completed))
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
        let is_known = self.comm().is_ok_and(|comm| raw::has_known_fault(&comm));
        match self.end(py)? {
            // The parent answers for it.
            Err(Error::Forked { .. }) => Ok(()),
            Err(Error::Broken { .. }) if is_known => Ok(()),
            closed => closed.map_err(error::convert),
        }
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
