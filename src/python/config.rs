//! Reads `boxps.Config` and the classes of `boxps.optim`.

use std::path::PathBuf;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;

use crate::optimizer::{Moments, Optimizer, Rule};
use crate::table::{Ageing, Config, Dtype, Tier};

pub fn optimizer(settings: &Bound<'_, PyAny>) -> PyResult<Optimizer> {
    let number = |name: &str| settings.getattr(name)?.extract::<f32>();
    let show_scale = || settings.getattr("show_scale")?.extract::<bool>();
    let moments = || -> PyResult<_> {
        Ok(Moments {
            beta1: number("beta1")?,
            beta2: number("beta2")?,
            epsilon: number("epsilon")?,
        })
    };
    let rule = match &*settings.getattr("_rule")?.extract::<String>()? {
        "adagrad" => {
            Rule::AdaGrad { initial_g2sum: number("initial_g2sum")?, show_scale: show_scale()? }
        }
        "std_adagrad" => {
            Rule::StdAdaGrad { initial_g2sum: number("initial_g2sum")?, show_scale: show_scale()? }
        }
        "row_wise_adagrad" => Rule::RowWiseAdaGrad { epsilon: number("epsilon")? },
        "adam" => Rule::Adam(moments()?),
        "shared_adam" => Rule::SharedAdam(moments()?),
        "sgd" => Rule::Sgd,
        "ftrl" => Rule::Ftrl { beta: number("beta")?, l1: number("l1")?, l2: number("l2")? },
        other => return Err(PyTypeError::new_err(format!("unknown optimizer '{other}'"))),
    };
    let weight_bounds = settings.getattr("weight_bounds")?.extract()?;
    Ok(Optimizer { rule, learning_rate: number("learning_rate")?, weight_bounds })
}

/// The fields of a `boxps.TableSpec` that has a config.
#[derive(FromPyObject)]
pub struct TableSpec<'py> {
    embedx_dim: usize,
    expand_embed_dim: usize,
    pub config: Bound<'py, PyAny>,
}

impl TableSpec<'_> {
    pub fn core(&self) -> PyResult<Config> {
        table_config(self.embedx_dim, self.expand_embed_dim, &self.config)
    }
}

fn table_config(
    embedx_dim: usize,
    expand_dim: usize,
    settings: &Bound<'_, PyAny>,
) -> PyResult<Config> {
    let embed = settings.getattr("optimizer")?;
    let embedx = settings.getattr("embedx_optimizer")?;
    let days = |name| -> PyResult<f32> {
        Ok(settings.getattr(name)?.extract::<Option<f32>>()?.unwrap_or(f32::INFINITY))
    };
    let ageing = Ageing {
        base_threshold: settings.getattr("base_threshold")?.extract()?,
        delta_threshold: settings.getattr("delta_threshold")?.extract()?,
        delta_keep_days: days("delta_keep_days")?,
        show_click_decay_rate: settings.getattr("show_click_decay_rate")?.extract()?,
        delete_threshold: settings.getattr("delete_threshold")?.extract()?,
        delete_after_unseen_days: days("delete_after_unseen_days")?,
    };
    let dtype = match &*settings.getattr("dtype")?.extract::<String>()? {
        "float32" => Dtype::Float32,
        "float16" => Dtype::Float16,
        other => {
            let message = format!("dtype must be 'float32' or 'float16', not '{other}'");
            return Err(PyValueError::new_err(message));
        }
    };
    Ok(Config {
        ageing,
        embedx_dim,
        expand_dim,
        optimizer: optimizer(&embed)?,
        embedx_optimizer: optimizer(if embedx.is_none() { &embed } else { &embedx })?,
        embedx_threshold: settings.getattr("embedx_threshold")?.extract()?,
        initial_range: settings.getattr("initial_range")?.extract()?,
        eager_vectors: settings.getattr("eager_vectors")?.extract()?,
        admit_probability: settings.getattr("admit_probability")?.extract()?,
        dtype,
        seed: settings.getattr("seed")?.extract()?,
        nonclk_coeff: settings.getattr("nonclk_coeff")?.extract()?,
        clk_coeff: settings.getattr("clk_coeff")?.extract()?,
        skip_bad_gradients: settings.getattr("skip_bad_gradients")?.extract()?,
    })
}

pub fn tier(settings: &Bound<'_, PyAny>) -> PyResult<Option<Tier>> {
    let limit: Option<u64> = settings.getattr("memory_limit")?.extract()?;
    let folder: Option<PathBuf> = settings.getattr("ssd_path")?.extract()?;
    let open = || limit.zip(folder).map(|(limit, folder)| Tier::new(limit, &folder)).transpose();
    Ok(settings.py().detach(open)?)
}

/// The default follows the process's CPU affinity and its container's quota.
#[pyfunction]
pub fn default_threads(threads: Option<usize>) -> usize {
    threads.unwrap_or(std::thread::available_parallelism().map_or(1, usize::from))
}

/// Lets a `Config` fail where it is written, and not where it is first used.
#[pyfunction]
pub fn check_config(config: &Bound<'_, PyAny>) -> PyResult<()> {
    table_config(0, 0, config)?.layout()?;
    Ok(())
}

#[pyfunction]
pub fn check_optimizer(settings: &Bound<'_, PyAny>) -> PyResult<()> {
    Ok(optimizer(settings)?.validate()?)
}
