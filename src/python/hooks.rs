//! The registry of users' functions, which all threads share.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Mutex;

use pyo3::exceptions::{PyKeyError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};

use crate::runtime::lock;

#[derive(FromPyObject, PartialEq, Eq, PartialOrd, Ord)]
pub enum HookId {
    Number(u64),
    Name(String),
}

impl fmt::Display for HookId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => write!(out, "{number}"),
            Self::Name(name) => write!(out, "'{name}'"),
        }
    }
}

/// No Python code runs while this is locked, not even a destructor, so a hook may use it freely.
static REGISTRY: Mutex<BTreeMap<HookId, Py<PyAny>>> = Mutex::new(BTreeMap::new());

fn unknown(id: &HookId) -> PyErr {
    PyKeyError::new_err(format!(
        "no hook has the id {id}; a function gets one from boxps.hooks.register({id}, fn), in \
         each process that uses it"
    ))
}

/// Returns the function that had the id before.
#[pyfunction]
pub fn register_hook(id: HookId, function: Py<PyAny>) -> Option<Py<PyAny>> {
    lock(&REGISTRY).insert(id, function)
}

#[pyfunction]
pub fn unregister_hook(id: HookId) -> PyResult<Py<PyAny>> {
    lock(&REGISTRY).remove(&id).ok_or_else(|| unknown(&id))
}

#[pyfunction]
pub fn get_hook(py: Python<'_>, id: HookId) -> PyResult<Py<PyAny>> {
    find(py, &id)
}

fn find(py: Python<'_>, id: &HookId) -> PyResult<Py<PyAny>> {
    lock(&REGISTRY).get(id).map(|function| function.clone_ref(py)).ok_or_else(|| unknown(id))
}

#[pyfunction]
pub fn call_hook<'py>(
    id: HookId,
    arguments: &Bound<'py, PyTuple>,
    outputs: usize,
) -> PyResult<Bound<'py, PyTuple>> {
    let py = arguments.py();
    let result = super::callback::call(find(py, &id)?.bind(py), arguments)?;
    let returned = if let Ok(tuple) = result.cast::<PyTuple>() {
        tuple.clone()
    } else if let Ok(list) = result.cast::<PyList>() {
        list.to_tuple()
    } else if result.is_none() && outputs == 0 {
        PyTuple::empty(py)
    } else {
        PyTuple::new(py, [result])?
    };
    if returned.len() != outputs {
        return Err(PyValueError::new_err(format!(
            "hook {id} returned {} output(s), but {outputs} were expected",
            returned.len()
        )));
    }
    Ok(returned)
}
