use std::sync::Arc;

use rankwise_gpu::{ExportedMemory, Memory};
use rankwise_transport::Lane;

use crate::stream::teardown;

/// The device memory that a rank shares with others on its host.
pub(crate) struct Neighbours {
    /// The ranks whose send slots this one reads in place.
    pub(crate) imported: Vec<(usize, Arc<Memory>)>,
    /// The ranks in other processes whose send slots this one has mapped.
    pub(crate) exporters: Vec<usize>,
    /// Those that have mapped this one's.
    pub(crate) importers: Vec<usize>,
    pub(crate) exported: ExportedMemory,
}

impl Neighbours {
    /// Closes the mappings, once the streams are done with them, and tells their owners.
    pub(super) fn unmap(&mut self, lane: Option<Lane>) {
        self.imported.clear();
        let all_unmapped =
            lane.is_some_and(|lane| teardown(lane, &self.exporters, &self.importers));
        if all_unmapped || self.importers.is_empty() {
            // SAFETY: each process that has mapped it has said that it no longer does.
            unsafe { self.exported.note_unmapped() };
        }
    }
}
