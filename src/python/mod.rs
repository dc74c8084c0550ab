//! The extension module, `boxps._core`. A binding converts, releases the GIL, calls the core and
//! maps its error; the Python package above it checks types and adds conveniences.

mod arrays;
mod borrowed;
mod callback;
mod config;
mod container;
mod cuda;
mod distributed;
mod dump;
mod error;
mod found;
mod gil;
mod hooks;
mod input;
mod metrics;
mod model;
mod pass;
mod request;
mod saving;
mod sketch;
mod table;

#[pyo3::pymodule(name = "_core")]
mod extension {
    use pyo3::prelude::*;

    #[pymodule_export]
    use super::{
        callback::stop_background_hooks,
        config::{check_config, check_optimizer, default_threads},
        container::{start_watching_memory, stop_watching_memory},
        cuda::{Driver, Gpu, probe_cuda, ptx_hash},
        distributed::Ranks,
        dump::Dump,
        found::{BagTable, Found},
        hooks::{call_hook, get_hook, register_hook, unregister_hook},
        input::cache::RecordCache,
        input::keys::{hash_texts, owners},
        input::reader::Reader,
        input::settings::{UsedSlot, used_slots},
        input::sources::{Input, file_digest, indices_in, measure_list, median_sizes, slots_in},
        metrics::{Metric, Sample},
        model::{DenseParameters, Model, ModelState, QueuedSteps, Scored},
        pass::batch::{Batch, Blame, Location, Sweep},
        pass::bfloat16::cpu_has_bfloat16,
        pass::dataset::{Bookmark, PyDataset, Reservoirs, TrailingGarbage},
        pass::on_gpu::{CapturedStep, GpuSteps},
        pass::survey::{KeySurvey, PySurvey},
        pass::wrapper::{BoxWrapper, PyOmpTeam},
        request::{RecentKeys, Request, RequestParser},
        saving::background::{CopiedSave, SparePieces, copy_save},
        saving::calls::{
            Imported, Written, WrittenBase, export_paddle, forget_checkpoints, import_columns,
            import_paddle, load, save, save_base, save_delta, set_lineage,
        },
        saving::history::{Eraser, Findings, compare, repeat_checkpoint},
        saving::serving::{ServingTable, widen_export},
        saving::storage::{Commit, Folder, VerifiedFile},
        saving::transfer::{count_unshown, transfer},
        sketch::{CurveSettings, PassWatch, list_lengths, sketch_pass},
        table::{SlotUsage, Snapshot, SnapshotColumn, Table},
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
        module.add("MAX_VALUES", crate::input::MAX_VALUES)?;
        module.add("IS_DEBUG_BUILD", cfg!(debug_assertions))
    }
}
