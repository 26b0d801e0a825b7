//! Chooses a template for a call. It does no I/O, and all ranks choose alike.

use std::sync::Arc;

use rankwise_schedule::{Collective, Flaw, Model, Plan, Steps, Task, Template, Volume};

use crate::{Error, Result};

/// What a choice depends on: only things that all ranks pass alike.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    collective: Collective,
    root: usize,
    volume: Volume,
    /// Only the two ends of a block know its length.
    private_counts: bool,
}

impl Request {
    /// A call with rank 0 as its root.
    pub fn new(collective: Collective, volume: Volume) -> Self {
        let volume = if collective == Collective::Barrier { Volume::new(0, 1) } else { volume };
        Self { collective, root: 0, volume, private_counts: false }
    }

    /// A gather, scatter or all-to-all with a count for each rank. It is priced at a middling size.
    pub fn with_private_counts(collective: Collective) -> Self {
        Self { private_counts: true, ..Self::new(collective, Volume::new(16 << 10, 1)) }
    }

    /// The same with another root.
    pub fn with_root(self, root: usize) -> Self {
        Self { root, ..self }
    }
}

/// A template that could do a call, and its price.
#[derive(Clone)]
#[non_exhaustive]
pub struct Candidate {
    /// The template.
    pub template: Arc<dyn Template>,
    /// The estimated time in nanoseconds.
    pub time_ns: f64,
}

/// Prices templates on a model of the cluster, and picks the cheapest.
#[derive(Clone)]
pub struct Selector {
    model: Model,
    templates: Vec<Arc<dyn Template>>,
    forced: Option<Arc<dyn Template>>,
}

impl Selector {
    /// Chooses among `templates`. Of two that are priced alike it takes the earlier.
    pub fn new(model: Model, templates: Vec<Arc<dyn Template>>) -> Self {
        Self { model, templates, forced: None }
    }

    /// Takes the template called `name` for every call that it suits.
    pub fn force(&mut self, name: &str) -> Result<()> {
        let Some(named) = self.templates.iter().find(|template| template.name() == name) else {
            let known: Vec<_> = self.templates.iter().map(|template| template.name()).collect();
            let known = known.join(", ");
            return Err(Error::NoTemplate(format!("{name:?} is not a template; they are {known}")));
        };
        self.forced = Some(named.clone());
        Ok(())
    }

    /// The cluster that it prices for.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// The task that a template gets for `request`.
    pub fn task(&self, request: &Request) -> Task<'_> {
        Task::new(request.collective, &self.model.topology).with_root(request.root)
    }

    /// The template for `request`.
    pub fn select(&self, request: &Request) -> Result<Candidate> {
        let forced = self.cheapest(self.forced.as_slice(), request)?;
        let chosen =
            if forced.is_some() { forced } else { self.cheapest(&self.templates, request)? };
        chosen.ok_or_else(|| Error::NoTemplate(format!("no template suits {}", request.collective)))
    }

    /// Selects a template, and lowers its steps for `rank`.
    pub fn plan(&self, request: &Request, rank: usize, in_place: bool) -> Result<Plan> {
        let Candidate { template, time_ns } = self.select(request)?;
        tracing::debug!(?request, template = template.name(), time_ns, "selected");
        let steps = Steps::of(&*template, self.task(request), rank);
        steps.and_then(|steps| Plan::lower(&steps, in_place)).map_err(flawed(&*template))
    }

    fn cheapest(
        &self,
        among: &[Arc<dyn Template>],
        request: &Request,
    ) -> Result<Option<Candidate>> {
        let task = self.task(request);
        let mut best: Option<Candidate> = None;
        for template in among {
            let outline = template.outline(&task);
            if !outline.is_some_and(|outline| outline.is_direct() || !request.private_counts) {
                continue;
            }
            // A hair's breadth is rounding, and doesn't unseat the earlier.
            let bound = best.as_ref().map_or(f64::INFINITY, |best| best.time_ns * 0.999);
            let estimate = self.model.estimate(&**template, task, request.volume, bound);
            if let Some(time_ns) = estimate.map_err(flawed(&**template))? {
                best = Some(Candidate { template: template.clone(), time_ns });
            }
        }
        Ok(best)
    }
}

fn flawed(template: &dyn Template) -> impl FnOnce(Flaw) -> Error {
    move |flaw| Error::Flawed { template: template.name().to_owned(), flaw }
}
