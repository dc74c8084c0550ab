//! The extension module, `boxps._core`. A binding converts, releases the GIL, calls the core and
//! maps its error; the Python package above it checks types and adds conveniences.

mod arrays;
mod batch;
mod config;
mod dataset;
mod error;
mod gil;
mod keys;
mod metrics;
mod model;
mod table;
mod wrapper;

#[pyo3::pymodule(name = "_core")]
mod extension {
    use pyo3::prelude::*;

    #[pymodule_export]
    use super::{
        batch::{Batch, Batches},
        config::{check_config, check_optimizer},
        dataset::{BoxPs, Reader},
        keys::hash_texts,
        metrics::Metrics,
        model::Model,
        table::Table,
        wrapper::BoxWrapper,
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
        module.add("IS_DEBUG_BUILD", cfg!(debug_assertions))
    }
}
