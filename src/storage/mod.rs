//! Files: atomic commits of checksummed files under numbered manifests, and the SSD tier's scratch
//! space. It knows nothing of tables. `docs/reference/stored-format.md` has the format.

#[cfg(target_endian = "big")]
compile_error!("stored records are little-endian, and are read and written as they lie in memory");

mod amend;
mod commit;
mod draft;
mod feature;
mod folder;
mod listing;
mod lock;
mod manifest;
mod publish;
mod retire;
mod scratch;
mod series;
mod writer_state;

use std::hash::{BuildHasher, RandomState};

pub use amend::Inventory;
pub use commit::Commit;
pub use draft::Draft;
pub use feature::Feature;
pub use folder::{DISK_BLOCK, Folder, LocalFolder, NewFile};
pub(crate) use folder::{create_folder, sync_file, sync_folder};
pub use manifest::{
    Clock, ExportDtype, Exports, FileEntry, Forgotten, Kind, Layer, Manifest, Notes, StoredColumn,
    TableEntry,
};
pub use scratch::{ScratchFile, ScratchFolder};
pub use series::Series;
pub use writer_state::WriterState;

/// Differs on every call, in every process.
pub fn random_token() -> u64 {
    RandomState::new().hash_one((std::process::id(), std::time::SystemTime::now()))
}
