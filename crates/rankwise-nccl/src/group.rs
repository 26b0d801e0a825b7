//! Groups. Between a thread's outermost `ncclGroupStart` and its `ncclGroupEnd`, calls are only noted.

use std::cell::RefCell;
use std::iter;
use std::sync::Arc;

use rankwise::Arguments;
use rankwise::platform::thread::{self, Stack};
use rankwise::raw::{Placement, Span, device};

use crate::abi::*;
use crate::comm::{Comm, on_streams};
use crate::device::SavedContext;
use crate::error::{Error, Result, required, without_panic};
use crate::export::export;

/// Work for a stream.
pub(crate) struct Call {
    pub(crate) comm: Arc<Comm>,
    pub(crate) operation: Operation,
    pub(crate) stream: cudaStream_t,
}

pub(crate) enum Operation {
    Collective(Arguments, Placement),
    Send(Span, usize),
    Receive(Span, usize),
}

/// Work for the host that waits for other ranks, which may be in the same group.
pub(crate) struct Task {
    /// Tasks with the same number run in order, and others side by side.
    pub(crate) queue: usize,
    /// Whether its caller goes on meanwhile.
    pub(crate) is_detached: bool,
    pub(crate) work: Work,
}

/// It is given an error instead if its group has been refused, so that it can tell who waits for it.
pub(crate) type Work = Box<dyn FnOnce(Result) -> Result + Send>;

#[derive(Default)]
struct Group {
    depth: usize,
    calls: Vec<Call>,
    tasks: Vec<Task>,
    /// The first of a call in it. Nothing is started then.
    refusal: Option<Error>,
}

thread_local! {
    static OPEN: RefCell<Group> = RefCell::default();
}

export!(
    fn ncclGroupStart() -> Result {
        start();
        Ok(())
    }

    fn ncclGroupEnd() -> Result {
        end()
    }

    fn ncclGroupSimulateEnd(simInfo: Option<&mut ncclSimInfo_t>) -> Result {
        let group = leave()?;
        let time = group.as_ref().map_or(0.0, |it| it.calls.iter().map(Call::microseconds).sum());
        if let Some(Group { tasks, refusal, .. }) = group {
            cancel(tasks, &Error::usage("its group was only simulated"));
            refusal.map_or(Ok(()), Err)?;
        }
        let info = required("simInfo", simInfo)?;
        if info.head.magic != SIMULATION_MAGIC {
            return Err(Error::argument("simInfo", "is not from NCCL_SIM_INFO_INITIALIZER"));
        }
        info.estimatedTime = time;
        Ok(())
    }
);

pub(crate) fn start() {
    OPEN.with_borrow_mut(|group| group.depth += 1);
}

pub(crate) fn end() -> Result {
    let Some(Group { calls, tasks, refusal, .. }) = leave()? else { return Ok(()) };
    if let Some(refusal) = refusal {
        cancel(tasks, &refusal);
        return Err(refusal);
    }
    match run(tasks) {
        Err(error) if error.code != ncclInProgress => Err(error),
        outcome => enqueue_together(&calls).and(outcome),
    }
}

pub(crate) fn is_open() -> bool {
    // Calls from a handler at the process's exit find it gone.
    OPEN.try_with(|group| group.borrow().depth > 0).unwrap_or(false)
}

/// Gives the group if this was the outermost.
fn leave() -> Result<Option<Group>> {
    OPEN.with_borrow_mut(|group| {
        let unmatched = || Error::usage("this thread has no group open");
        group.depth = group.depth.checked_sub(1).ok_or_else(unmatched)?;
        Ok((group.depth == 0).then(|| std::mem::take(group)))
    })
}

/// Enqueues a call, now or at the group's end.
pub(crate) fn submit_call(prepare: impl FnOnce() -> Result<Call>) -> Result {
    if is_open() { note(prepare(), |group| &mut group.calls) } else { prepare()?.enqueue() }
}

/// Runs a task, now or at the group's end.
pub(crate) fn submit_task(prepare: impl FnOnce() -> Result<Task>) -> Result {
    if is_open() { note(prepare(), |group| &mut group.tasks) } else { run(vec![prepare()?]) }
}

fn note<T>(item: Result<T>, list: fn(&mut Group) -> &mut Vec<T>) -> Result {
    OPEN.with_borrow_mut(|group| {
        let item = item.inspect_err(|error| _ = group.refusal.get_or_insert(error.clone()))?;
        list(group).push(item);
        Ok(())
    })
}

fn cancel(tasks: Vec<Task>, reason: &Error) {
    for task in tasks {
        _ = (task.work)(Err(reason.clone()));
    }
}

/// Each queue gets a thread, but for one that runs on this.
fn run(tasks: Vec<Task>) -> Result {
    let mut queues: Vec<Vec<Task>> = Vec::new();
    for task in tasks {
        match queues.iter_mut().find(|queue| queue[0].queue == task.queue) {
            Some(queue) => queue.push(task),
            None => queues.push(vec![task]),
        }
    }
    let own = queues.iter().position(|it| !it[0].is_detached).map(|at| queues.remove(at));
    let mut awaited = Vec::new();
    let mut in_background = Ok(());
    for queue in queues {
        let is_detached = queue[0].is_detached;
        let thread = thread::spawn("rankwise-nccl", Stack::Program, || run_in_order(queue))
            .map_err(|cause| {
                Error::new(ncclSystemError, format!("can't start a thread: {cause}"))
            })?;
        if is_detached {
            in_background = Err(Error::in_progress());
        } else {
            awaited.push(thread);
        }
    }
    let own = own.map_or(Ok(()), run_in_order);
    let others: Vec<_> =
        awaited.into_iter().map(|it| it.join().expect("it catches panics")).collect();
    others.into_iter().fold(own, Result::and).and(in_background)
}

fn run_in_order(queue: Vec<Task>) -> Result {
    let mut outcome = Ok(());
    for task in queue {
        outcome = without_panic(|| (task.work)(outcome));
    }
    outcome
}

fn enqueue_together(calls: &[Call]) -> Result {
    if calls.is_empty() {
        return Ok(());
    }
    let _saved = SavedContext::new()?;
    let mut group = device::Group::default();
    let mut members: Vec<(&Arc<Comm>, _)> = Vec::new();
    for Call { comm, operation, stream } in calls {
        if !members.iter().any(|member| Arc::ptr_eq(member.0, comm)) {
            members.push((comm, comm.enter()?));
        }
        let (inner, gpu) = (comm.ready()?, &comm.gpu);
        match *operation {
            Operation::Collective(ref arguments, Placement { input, output, .. }) => {
                group.collective(inner, arguments.clone(), input, output, gpu, *stream);
            }
            Operation::Send(bytes, peer) => group.send(inner, bytes, peer, gpu, *stream),
            Operation::Receive(bytes, peer) => group.receive(inner, bytes, peer, gpu, *stream),
        }
    }
    on_streams(members.iter().map(|it| &**it.0), || {
        // SAFETY: the program vouches for the buffers and the streams.
        let requests = unsafe { group.enqueue() }?;
        members.iter().zip(requests).for_each(|(member, request)| member.0.note_enqueued(request));
        Ok(())
    })
}

impl Call {
    fn enqueue(self) -> Result {
        let Self { comm, operation: Operation::Collective(arguments, placement), stream } = &self
        else {
            return enqueue_together(&[self]);
        };
        let (entered, _saved) = (comm.enter()?, SavedContext::new()?);
        let &Placement { input, output, .. } = placement;
        on_streams(iter::once(&**comm), || {
            // SAFETY: the program vouches for the buffers and the stream.
            let request = unsafe {
                device::enqueue(entered.inner, arguments, input, output, &comm.gpu, *stream)
            }?;
            comm.note_enqueued(request);
            Ok(())
        })
    }

    /// An order of magnitude, by which a scheduler can tell small calls from large ones.
    fn microseconds(&self) -> f32 {
        let bytes = match self.operation {
            Operation::Collective(_, it) => it.output.len.max(it.input.map_or(0, |it| it.len)),
            Operation::Send(bytes, _) | Operation::Receive(bytes, _) => bytes.len,
        };
        let is_one_host = self.comm.ready().is_ok_and(|it| it.topology().hosts().len() == 1);
        let (latency, bytes_per_microsecond) = if is_one_host { (10.0, 1e5) } else { (100.0, 1e3) };
        latency + bytes as f32 / bytes_per_microsecond
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Sender, channel};
    use std::time::Duration;

    use super::*;

    const DEADLINE: Duration = Duration::from_secs(60);

    fn submit(queue: usize, work: impl FnOnce(Result) -> Result + Send + 'static) -> Result {
        submit_task(|| Ok(Task { queue, is_detached: false, work: Box::new(work) }))
    }

    /// A task that tells its number and whether it was to run.
    fn telling(listener: &Sender<(u8, bool)>, number: u8) -> impl FnOnce(Result) -> Result + use<> {
        let listener = listener.clone();
        move |go| {
            listener.send((number, go.is_ok())).unwrap();
            go
        }
    }

    #[test]
    fn nothing_runs_before_the_outermost_end_and_then_a_queue_keeps_its_order() {
        let (listener, heard) = channel();
        start();
        submit(0, telling(&listener, 1)).unwrap();
        start();
        submit(0, telling(&listener, 2)).unwrap();
        end().unwrap();
        assert_eq!(heard.try_iter().count(), 0);
        end().unwrap();
        assert_eq!(Vec::from_iter(heard.try_iter()), [(1, true), (2, true)]);
        assert_eq!(end().unwrap_err().code, ncclInvalidUsage);
    }

    #[test]
    fn tasks_that_wait_for_each_other_run_side_by_side() {
        let [(to_first, first), (to_second, second)] = [channel(), channel()];
        start();
        for (queue, peer, own) in [(0, to_second, first), (1, to_first, second)] {
            let meet = move |_| {
                peer.send(()).unwrap();
                own.recv_timeout(DEADLINE).map_err(Error::usage)
            };
            submit(queue, meet).unwrap();
        }
        end().unwrap();
    }

    #[test]
    fn a_refused_call_fails_its_group_and_no_later_one() {
        let (listener, heard) = channel();
        start();
        submit(0, telling(&listener, 1)).unwrap();
        assert!(submit_call(|| Err(Error::argument("root", "is wrong"))).is_err());
        assert_eq!(end().unwrap_err().text, "`root` is wrong");
        start();
        submit(0, telling(&listener, 2)).unwrap();
        end().unwrap();
        assert_eq!(Vec::from_iter(heard.try_iter()), [(1, false), (2, true)]);
    }

    #[test]
    fn a_detached_task_outlasts_its_call() {
        let ((release, released), (listener, heard)) = (channel(), channel());
        let work = Box::new(move |go| {
            released.recv_timeout(DEADLINE).map_err(Error::usage)?;
            telling(&listener, 1)(go)
        });
        let outcome = submit_task(|| Ok(Task { queue: 0, is_detached: true, work }));
        assert_eq!(outcome.unwrap_err().code, ncclInProgress);
        release.send(()).unwrap();
        assert_eq!(heard.recv_timeout(DEADLINE), Ok((1, true)));
    }
}
