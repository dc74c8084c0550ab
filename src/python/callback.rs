//! Calls into Python from the core's own threads, even as the interpreter exits.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::input::slot_data::PySlotData;
use crate::error::{Error, Result};
use crate::indices::RecordIndices;
use crate::input::{Records, SlotData, Transform};

/// How long an exit waits for hooks that are running.
const GRACE: Duration = Duration::from_secs(2);

static IS_EXITING: AtomicBool = AtomicBool::new(false);
static RUNNING: AtomicUsize = AtomicUsize::new(0);

/// Lets no more hooks start in the background, and gives those that have started time to return.
#[pyfunction]
pub fn stop_background_hooks(py: Python<'_>) {
    IS_EXITING.store(true, Ordering::SeqCst);
    let start = Instant::now();
    py.detach(|| {
        while RUNNING.load(Ordering::SeqCst) > 0 && start.elapsed() < GRACE {
            thread::sleep(Duration::from_millis(1));
        }
    });
}

fn attached<R>(work: impl FnOnce(Python<'_>) -> PyResult<R>) -> Result<R> {
    RUNNING.fetch_add(1, Ordering::SeqCst);
    let is_allowed = !IS_EXITING.load(Ordering::SeqCst);
    let outcome = is_allowed.then(|| Python::try_attach(work)).flatten();
    RUNNING.fetch_sub(1, Ordering::SeqCst);
    let outcome = outcome.ok_or_else(|| Error::state("no hook can run: Python is exiting"))?;
    outcome.map_err(|error| Error::Hook(Box::new(error)))
}

/// Calls a function of the package from any thread, and converts its result with `take`.
pub fn call_back<T>(
    function: &Py<PyAny>,
    arguments: impl for<'py> FnOnce(Python<'py>) -> Result<Bound<'py, PyTuple>, PyErr>,
    take: impl FnOnce(Bound<'_, PyAny>) -> PyResult<T>,
) -> Result<T> {
    attached(|py| take(call(function.bind(py), &arguments(py)?)?))
}

/// `function` takes the number of records and each used slot's data, and returns the same.
pub fn transform(function: Py<PyAny>) -> Transform {
    Arc::new(move |records: &Records| -> Result<(usize, Vec<SlotData>)> {
        let all = RecordIndices::range(0..records.len());
        let slots = records.schema.used().map(|(_, place)| records.slot_data(place, all));
        let slots: Vec<_> = slots.collect();
        attached(|py| {
            let slots: Vec<_> = slots.into_iter().map(|data| PySlotData::new(py, data)).collect();
            let arguments = (records.len(), slots).into_pyobject(py)?;
            let (len, slots): (_, Vec<PySlotData<'_>>) =
                call(function.bind(py), &arguments)?.extract()?;
            Ok((len, slots.iter().map(PySlotData::copy).collect::<PyResult<_>>()?))
        })
    })
}

/// Before 3.14, CPython ends a thread that wants the GIL during the exit, by unwinding it. Rust's
/// frames would turn that into an abort, so this stops the thread here, as later versions do.
pub fn call<'py>(
    function: &Bound<'py, PyAny>,
    arguments: &Bound<'py, PyTuple>,
) -> PyResult<Bound<'py, PyAny>> {
    struct StopThread;

    impl Drop for StopThread {
        fn drop(&mut self) {
            loop {
                thread::park();
            }
        }
    }

    type Call = unsafe extern "C" fn(*mut PyObject, *mut PyObject) -> *mut PyObject;
    type Unwinding = unsafe extern "C-unwind" fn(*mut PyObject, *mut PyObject) -> *mut PyObject;
    // Hidden from the optimizer, which would take PyO3's word that the function never unwinds.
    let call_object = std::hint::black_box(pyo3::ffi::PyObject_CallObject as Call);
    let guard = StopThread;
    // SAFETY: the two conventions differ only in whether they allow unwinding. The thread is
    // attached, both objects are alive, and the result is a new reference or null with an error.
    unsafe {
        let call_object = std::mem::transmute::<Call, Unwinding>(call_object);
        let result = call_object(function.as_ptr(), arguments.as_ptr());
        std::mem::forget(guard);
        Bound::from_owned_ptr_or_err(function.py(), result)
    }
}
