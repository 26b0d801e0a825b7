//! New communicators from old ones.

use std::ffi::c_int;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

use rankwise::{Communicator, raw};
use rustc_hash::FxBuildHasher;

use super::{Comm, Topology};
use crate::error::Outcome;
use crate::group::Group;
use crate::handle::Handle;
use crate::info::Info;
use crate::work::Work;

impl Comm {
    /// Each part keeps its side of an intercommunicator, and one that lacks a side is none.
    pub(crate) fn split(&self, colour: Option<usize>, key: c_int) -> Outcome<Option<Self>> {
        let is_second_side = self.is_inter() && self.first_peer == 0;
        let link =
            self.link()?.split(colour, (i64::from(is_second_side) << 32) + i64::from(key))?;
        Ok(link.and_then(|it| {
            if self.is_inter() { Self::between(it, &self.group) } else { Some(Self::over(it)) }
        }))
    }

    /// The link of some of its link's ranks, which alone call it. `tag` tells calls apart.
    pub(crate) fn link_among(&self, ranks: &[usize], tag: impl Hash) -> Outcome<Communicator> {
        Ok(self.link()?.tagged_subgroup(ranks, FxBuildHasher.hash_one(tag))?)
    }

    /// A duplicate that still lacks its links.
    pub(crate) fn twin(&self, info: Handle<Info>) -> Outcome<Self> {
        info.optional()?;
        let twin = Self {
            peers: self.peers.clone(),
            first_peer: self.first_peer,
            topology: self.topology.as_ref().map(|it| Topology::new(it.layout.clone(), self)),
            ..Self::new(self.group.clone(), self.rank)
        };
        self.attributes.copy_to(self.handle.number(), &twin.attributes)?;
        Ok(twin)
    }

    /// Gives `twin` a duplicate of its link.
    pub(crate) fn connect(&self, twin: &Self) -> Outcome {
        twin.link.set(self.link()?.duplicate()?);
        Ok(())
    }

    /// The same without blocking.
    pub(crate) fn start_connecting(parent: Arc<Self>, twin: Arc<Self>) -> Outcome<Work> {
        let split = raw::start_split(parent.link()?, Some(0), 0)?;
        let adopt = move |split: raw::Split| {
            twin.link.set(split.finish(parent.link()?)?.expect("it has a colour"));
            Ok(())
        };
        Ok(Work::Split(Box::new((split, Box::new(adopt)))))
    }

    pub(crate) fn of_group(&self, group: &Group, tag: impl Hash) -> Outcome<Option<Self>> {
        let ranks = self.intra()?.group.ranks_of(group)?;
        group.own_rank().map(|_| self.link_among(&ranks, tag).map(Self::over)).transpose()
    }
}
