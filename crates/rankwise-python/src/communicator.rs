//! A communicator whose calls take untyped memory.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;
use rankwise::{Communicator, Config, Operation};

use crate::call::Call;
use crate::memory::{Bytes, Memory, Shared};
use crate::pending::Pending;
use crate::store::PythonStore;
use crate::{error, waiting};

/// A call, its input unless it works in place, and its output.
type Job = (Py<Call>, Option<Py<Memory>>, Py<Memory>);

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
        let (rank, job_ranks) = (comm.rank(), comm.job_ranks().to_vec());
        Self {
            comm: Mutex::new(Some(Arc::new(comm))),
            rank,
            job_ranks,
            timeout: Mutex::new(timeout),
        }
    }

    pub(crate) fn comm(&self) -> PyResult<Arc<Communicator>> {
        let comm = self.comm.lock().clone();
        comm.ok_or_else(|| error::exception("Error", "the communicator is closed", Vec::new()))
    }

    fn launch<B: Send + 'static>(&self, py: Python, operation: Operation<B>) -> PyResult<Pending> {
        waiting::refuse_reentry()?;
        let comm = self.comm()?;
        Ok(py.detach(move || Pending::start(&comm, operation)))
    }

    /// For what may wait behind other threads, where no signal would be seen.
    fn aside<T: Send + 'static>(
        &self,
        py: Python,
        work: impl FnOnce(&Communicator) -> rankwise::Result<T> + Send + 'static,
    ) -> PyResult<T> {
        waiting::refuse_reentry()?;
        let comm = self.comm()?;
        let outcome = waiting::aside(py, move || work(&comm));
        outcome.inspect_err(|_| self.abort(waiting::INTERRUPTED))?.map_err(error::convert)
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
        config.trace.iter_mut().for_each(|path| path.as_mut_os_string().push(trace_suffix));
        config.call_while_waiting(waiting::attend_to_signals);
        let timeout = config.timeout.as_secs_f64();
        let joined = waiting::aside(py, move || match place {
            Some((rank, size, store)) => {
                (config.rank, config.size) = (rank, size);
                Communicator::from_store(&config, PythonStore(store))
            }
            None => Communicator::new(&config),
        });
        Ok(Self::new(joined?.map_err(error::convert)?, timeout))
    }

    fn run(
        &self,
        py: Python,
        call: &Call,
        input: Option<Py<Memory>>,
        output: Py<Memory>,
    ) -> PyResult<()> {
        let (comm, (input, mut output)) = (self.comm()?, Bytes::pair(input, output)?);
        if comm.is_idle() {
            return waiting::block(py, comm, |comm| {
                comm.run(&call.0, input.as_deref(), &mut output)
            });
        }
        // Waiting for its turn, a blocking call would see no signal.
        let pending = self.launch(py, Operation::collective(call.0.clone(), input, output))?;
        let outcome =
            pending.outcome(py, Duration::MAX).inspect_err(|_| self.abort(waiting::INTERRUPTED))?;
        outcome.expect("it has no limit").map(drop).map_err(error::convert)
    }

    /// Starts collectives as one group.
    fn start(&self, py: Python, jobs: Vec<Job>) -> PyResult<Pending> {
        let operation = |(call, input, output): Job| {
            Bytes::pair(input, output)
                .map(|it| Operation::collective(call.get().0.clone(), it.0, it.1))
        };
        self.launch(py, Operation::group(jobs.into_iter().map(operation).collect::<PyResult<_>>()?))
    }

    fn send(&self, py: Python, memory: Py<Memory>, to: usize, tag: u32) -> PyResult<Pending> {
        self.launch(py, Operation::send(Bytes::readable(memory), to, tag))
    }

    fn receive(
        &self,
        py: Python,
        memory: Py<Memory>,
        source: Option<usize>,
        tag: Option<u32>,
    ) -> PyResult<Pending> {
        self.launch(py, Operation::receive(Bytes::writable(memory)?, source, tag))
    }

    #[getter]
    fn timeout(&self) -> f64 {
        *self.timeout.lock()
    }

    /// Waits for the collectives that are under way.
    fn set_timeout(&self, py: Python, seconds: f64) -> PyResult<()> {
        let limit = duration(seconds)?;
        self.aside(py, move |comm| comm.set_timeout(limit)).map(|()| *self.timeout.lock() = seconds)
    }

    fn alloc(&self, bytes: usize) -> PyResult<Shared> {
        self.comm()?.alloc(bytes).map(Shared::new).map_err(error::convert)
    }

    fn split(&self, py: Python, colour: Option<usize>, key: i64) -> PyResult<Option<Self>> {
        Ok(self
            .aside(py, move |comm| comm.split(colour, key))?
            .map(|it| Self::new(it, self.timeout())))
    }

    fn subgroup(&self, py: Python, ranks: Vec<usize>) -> PyResult<Self> {
        Ok(Self::new(self.aside(py, move |comm| comm.subgroup(&ranks))?, self.timeout()))
    }

    fn shrink(&self, py: Python) -> PyResult<(Self, Vec<usize>, u64)> {
        let shrunk = self.aside(py, Communicator::shrink)?;
        Ok((Self::new(shrunk.communicator, self.timeout()), shrunk.lost, shrunk.completed))
    }

    fn abort(&self, reason: &str) {
        self.comm.lock().iter().for_each(|comm| comm.abort(reason));
    }

    /// Waits for what is under way. A call of another thread puts the end off until it returns.
    fn close(&self, py: Python) -> PyResult<()> {
        waiting::refuse_reentry()?;
        let comm = self.comm.lock().take();
        comm.map_or(Ok(()), |comm| waiting::aside(py, move || drop(comm)))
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
