use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use rankwise_transport::Lane;

use crate::backend::Host;
use crate::cache::{Cache, Key};
use crate::engine::Engine;
use crate::{Board, Call, Error, Result, Selector};

/// Runs one rank's collective calls, in order, over one lane.
pub struct Executor {
    rank: usize,
    lane: Lane,
    selector: Selector,
    cache: Cache,
    engine: Engine<Host>,
    calls: u64,
    board: Arc<Board>,
    failure: Option<Error>,
}

impl Executor {
    /// All ranks must have the same `selector`, with the slot size of their endpoints in its model.
    pub fn new(rank: usize, lane: Lane, selector: Selector) -> Result<Self> {
        let (size, modelled) = (selector.model().topology.size(), selector.model().slot_size);
        let actual = lane.endpoint().options().slot_size;
        if rank >= size {
            return Err(Error::argument("rank", format!("is {rank}, but there are {size} ranks")));
        } else if modelled != actual {
            let problem =
                format!("assumes slots of {modelled} bytes, but the lane's hold {actual}");
            return Err(Error::argument("selector", problem));
        }
        let engine = Engine::new(Host::default(), rank, size);
        let (cache, board) = Default::default();
        Ok(Self { rank, lane, selector, cache, engine, calls: 0, board, failure: None })
    }

    /// Where the calls are posted as they start.
    pub fn board(&self) -> &Arc<Board> {
        &self.board
    }

    /// Checks a call, runs it, and waits until this rank's part is done.
    ///
    /// Whatever it returns, nothing touches the buffers afterwards. After an error the output's
    /// contents are unspecified.
    pub fn run(&mut self, call: &mut Call) -> Result<()> {
        let Self { rank, lane, selector, engine, .. } = self;
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        let mut call = call.check(*rank, selector.model().topology.size())?;
        call.signature.number = self.calls + 1;
        let key = Key::of(&call);
        let plan = || selector.plan(&key.request(), *rank, key.in_place);
        let prepared = self.cache.get_or_make(key, call.signature.number, plan)?;
        self.calls += 1;
        self.board.post(call.signature);

        let job = engine.start(&call, prepared, lane);
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            lane.abort().check()?;
            // SAFETY: `call` borrows the buffers, and each way out but success cancels below.
            lane.drive(|lane| unsafe { engine.advance(&job, prepared, lane) })
        }));
        match outcome {
            Ok(Ok(())) => Ok(()),
            Ok(Err(error)) => Err(self.fail(error)),
            Err(panic) => {
                self.fail(rankwise_transport::Error::Aborted("a call panicked".into()).into());
                resume_unwind(panic)
            }
        }
    }

    #[cold]
    fn fail(&mut self, error: Error) -> Error {
        self.engine.cancel(&mut self.lane);
        self.failure.insert(error).clone()
    }
}
