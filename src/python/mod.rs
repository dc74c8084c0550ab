//! The extension module, `boxps._core`. A binding converts, releases the GIL, calls the core and
//! maps its error; the Python package above it checks types and adds conveniences.

mod arrays;
mod arrow;
mod batch;
mod borrowed;
mod callback;
mod config;
mod cuda;
mod dataset;
mod distributed;
mod dump;
mod error;
mod gil;
mod hooks;
mod keys;
mod metrics;
mod model;
mod reader;
mod remote;
mod saving;
mod settings;
mod slot_data;
mod sources;
mod storage;
mod stream;
mod table;
mod wrapper;

#[pyo3::pymodule(name = "_core")]
mod extension {
    use pyo3::prelude::*;

    #[pymodule_export]
    use super::{
        batch::{Batch, Blame, Location, Sweep},
        callback::stop_background_hooks,
        config::{check_config, check_optimizer, default_threads},
        cuda::{Driver, Gpu, probe_cuda, ptx_hash},
        dataset::{Bookmark, BoxPs, Reservoirs, TrailingGarbage},
        distributed::Ranks,
        dump::Dump,
        hooks::{call_hook, get_hook, register_hook, unregister_hook},
        keys::{hash_texts, owners},
        metrics::{Metric, Sample},
        model::{DenseParameters, Model, ModelState, Scored},
        reader::Reader,
        saving::{
            ServingTable, export_paddle, import_columns, import_paddle, load, save, save_base,
            save_delta,
        },
        settings::used_slots,
        sources::{Input, file_digest, slots_in},
        storage::{Commit, Folder},
        table::Table,
        wrapper::{BoxWrapper, PyOmpTeam},
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
        module.add("MAX_VALUES", crate::input::MAX_VALUES)?;
        module.add("IS_DEBUG_BUILD", cfg!(debug_assertions))
    }
}
