//! Orders work on a GPU, and moves data there and back through pinned memory.
//!
//! Each operation of a *lane* waits for the one before it, whichever streams the two are on. So they
//! can share scratch memory, and a pull sees every earlier upload and push. A wrapper has one lane for
//! its steps, and two for the background. Between lanes, the host waits.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ffi::{CString, c_void};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use bytemuck::Pod;
use cudarc::driver::result;
use cudarc::driver::sys::{CUevent, CUevent_wait_flags, CUfunction, CUmodule, CUstream};

use super::driver::{Capture, Context, During, Owned};
use super::params::{KernelParams, THREADS};
use crate::error::{Error, Result};
use crate::runtime::lock;

/// One is filled or read while others are on their way. An upload waits only for the one this many
/// before it, which a step's few small ones seldom reach.
const STAGING_BUFFERS: usize = 16;
const BACKGROUND_BUFFERS: usize = 4;
const STAGING_BYTES: usize = 1 << 20;

struct StagingBuffer {
    memory: Owned<*mut c_void>,
    /// Follows the latest copy that uses the memory.
    copied: Owned<CUevent>,
}

impl StagingBuffer {
    /// Its first `len` values, once the GPU has finished with them.
    fn values<T: Pod>(&mut self, len: usize) -> Result<&mut [T]> {
        wait_for(&self.copied)?;
        // SAFETY: once the event has passed, the GPU does not touch the memory, which is
        // page-aligned, was zeroed at the start, and is borrowed along with `self`.
        let bytes = unsafe {
            std::slice::from_raw_parts_mut(self.memory.handle.cast::<u8>(), STAGING_BYTES)
        };
        Ok(bytemuck::cast_slice_mut(&mut bytes[..len * size_of::<T>()]))
    }
}

fn wait_for(event: &Owned<CUevent>) -> Result<()> {
    // SAFETY: the event is alive.
    unsafe {
        result::event::query(event.handle).or_else(|_| result::event::synchronize(event.handle))
    }
    .during("finish its work")
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stream {
    /// The lane's.
    Own,
    /// A caller's.
    Foreign(usize),
}

struct Function(CUfunction);

// SAFETY: the handle is not tied to a thread.
unsafe impl Send for Function {}

pub struct Kernels {
    pub context: Arc<Context>,
    module: Owned<CUmodule>,
    functions: Mutex<HashMap<&'static str, Function>>,
}

impl Kernels {
    pub fn load(ordinal: u32) -> Result<Arc<Self>> {
        let context = Context::open(ordinal)?;
        let _current = context.enter()?;
        let module = context.module()?;
        Ok(Arc::new(Self { context: Arc::clone(&context), module, functions: Mutex::default() }))
    }

    fn find(&self, name: &'static str) -> Result<CUfunction> {
        let mut functions = lock(&self.functions);
        if !functions.contains_key(name) {
            let text = CString::new(name).unwrap_or_default();
            // SAFETY: the module stays loaded for as long as its functions are kept.
            let function = unsafe { result::module::get_function(self.module.handle, text) };
            functions.insert(name, Function(function.during("find a kernel")?));
        }
        Ok(functions[name].0)
    }
}

pub struct Lane {
    kernels: Arc<Kernels>,
    stream: Owned<CUstream>,
    /// Follows the latest operation, which was on that stream.
    latest: Owned<CUevent>,
    latest_stream: usize,
    stages: Vec<StagingBuffer>,
    next_stage: usize,
    /// While this is present, operations are only recorded. A graph has one stream, and whoever
    /// replays it orders it among the others.
    pub capture: Option<Capture>,
}

impl Lane {
    pub fn for_steps(kernels: &Arc<Kernels>) -> Result<Self> {
        Self::new(kernels, STAGING_BUFFERS)
    }

    pub fn for_background(kernels: &Arc<Kernels>) -> Result<Self> {
        Self::new(kernels, BACKGROUND_BUFFERS)
    }

    fn new(kernels: &Arc<Kernels>, buffers: usize) -> Result<Self> {
        let context = &kernels.context;
        let _current = context.enter()?;
        let stage = |_| {
            let memory = context.pinned(STAGING_BYTES)?;
            // SAFETY: the memory has just been allocated, with this size.
            unsafe { memory.handle.cast::<u8>().write_bytes(0, STAGING_BYTES) };
            Ok(StagingBuffer { memory, copied: context.event()? })
        };
        let stream = context.stream()?;
        Ok(Self {
            kernels: Arc::clone(kernels),
            latest: context.event()?,
            latest_stream: stream.handle.expose_provenance(),
            stream,
            stages: (0..buffers).map(stage).collect::<Result<_>>()?,
            next_stage: 0,
            capture: None,
        })
    }

    /// [`Stream::Own`], as an array on the GPU names it.
    pub fn own_stream(&self) -> usize {
        self.stream.handle.expose_provenance()
    }

    /// Queues one operation. It need not have run by the time this returns.
    pub fn on<R>(
        &mut self,
        stream: Stream,
        work: impl FnOnce(&mut Queue<'_>) -> Result<R>,
    ) -> Result<R> {
        let _current = self.kernels.context.enter()?;
        let number = if let Stream::Foreign(handle) = stream { handle } else { self.own_stream() };
        let stream = std::ptr::with_exposed_provenance_mut(number);
        if self.capture.is_some() {
            return match number == self.own_stream() {
                true => Err(not_in_a_graph("moves rows or gradients through the host")),
                false => work(&mut Queue { lane: self, stream }),
            };
        }
        let latest = self.latest.handle;
        if number != self.latest_stream {
            let flags = CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
            // SAFETY: the event is alive, and so is the stream: ours, or by its caller's promise.
            unsafe { result::stream::wait_event(stream, latest, flags) }
                .during("order its work")?;
        }
        let outcome = work(&mut Queue { lane: self, stream });
        self.latest_stream = number;
        // SAFETY: as above. It is recorded after an error too, since some work may be queued.
        let recorded = unsafe { result::event::record(latest, stream) }.during("order its work");
        outcome.and_then(|value| recorded.map(|()| value))
    }

    /// Until all its operations have run.
    pub fn wait(&self) -> Result<()> {
        let _current = self.kernels.context.enter()?;
        wait_for(&self.latest)
    }
}

pub fn not_in_a_graph(what: &str) -> Error {
    Error::State(format!("it {what}"))
}

/// Its addresses are a GPU's. A wrong one ends in a driver error, and cannot harm the host.
pub struct Queue<'a> {
    lane: &'a mut Lane,
    stream: CUstream,
}

impl Queue<'_> {
    pub fn context(&self) -> &Arc<Context> {
        &self.lane.kernels.context
    }

    /// Launches enough blocks for `items`, at `per_block` each.
    pub fn launch<K: KernelParams>(
        &mut self,
        mut job: K,
        items: usize,
        per_block: usize,
    ) -> Result<()> {
        if items == 0 {
            return Ok(());
        }
        // The driver refuses a grid of 2^31 blocks or more.
        let blocks = u32::try_from(items.div_ceil(per_block)).unwrap_or(u32::MAX);
        let function = self.lane.kernels.find(K::NAME)?;
        let arguments = &mut [(&raw mut job).cast()];
        // SAFETY: the kernel's one parameter is a `K`, which the driver copies before it returns.
        let launched = unsafe {
            result::launch_kernel(
                function,
                (blocks, 1, 1),
                (THREADS as u32, 1, 1),
                0,
                self.stream,
                arguments,
            )
        };
        self.context().note_work();
        launched.during("launch a kernel")
    }

    pub fn fill(&mut self, address: u64, byte: u8, bytes: usize) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: only the GPU's memory is written.
        let filled = unsafe { result::memset_d8_async(address, byte, bytes, self.stream) };
        self.context().note_work();
        filled.during("clear memory")
    }

    /// Fails in a capture, where nothing can be allocated, and nothing copied to or from the host.
    pub fn check_not_captured(&self, what: &str) -> Result<()> {
        self.lane.capture.as_ref().map_or(Ok(()), |_| Err(not_in_a_graph(what)))
    }

    pub fn upload<T: Pod>(&mut self, address: u64, values: &[T]) -> Result<()> {
        self.upload_with(address, values.len(), 1, |span, stage| {
            stage.copy_from_slice(&values[span]);
            Ok(())
        })
    }

    /// Uploads `items` of `width` values each. `fill` writes some of them at a time.
    pub fn upload_with<T: Pod>(
        &mut self,
        address: u64,
        items: usize,
        width: usize,
        mut fill: impl FnMut(Range<usize>, &mut [T]) -> Result<()>,
    ) -> Result<()> {
        for span in spans::<T>(items, width) {
            let stream = self.stream;
            let stage = self.take_stage()?;
            let stage = &mut self.lane.stages[stage];
            let copied = stage.copied.handle;
            let values = stage.values::<T>(span.len() * width)?;
            let target = address + (span.start * width * size_of::<T>()) as u64;
            fill(span, values)?;
            // SAFETY: the buffer is not written again before its event has passed.
            let outcome = unsafe {
                result::memcpy_htod_async(target, values, stream)
                    .and_then(|()| result::event::record(copied, stream))
            };
            self.context().note_work();
            outcome.during("copy to the GPU")?;
        }
        Ok(())
    }

    /// Waits for all work so far.
    pub fn download<T: Pod>(&mut self, address: u64, values: &mut [T]) -> Result<()> {
        self.download_with(address, values.len(), 1, |span, stage| {
            values[span].copy_from_slice(stage);
            Ok(())
        })
    }

    /// The reverse of [`Self::upload_with`]. While `take` reads some items, the next are copied.
    pub fn download_with<T: Pod>(
        &mut self,
        address: u64,
        items: usize,
        width: usize,
        mut take: impl FnMut(Range<usize>, &[T]) -> Result<()>,
    ) -> Result<()> {
        let mut arriving = None;
        for span in spans::<T>(items, width).map(Some).chain([None]) {
            let request = |span: Range<usize>| -> Result<_> {
                let stream = self.stream;
                let number = self.take_stage()?;
                let stage = &mut self.lane.stages[number];
                let copied = stage.copied.handle;
                let values = stage.values::<T>(span.len() * width)?;
                let source = address + (span.start * width * size_of::<T>()) as u64;
                // SAFETY: the buffer is not read before its event has passed.
                let outcome = unsafe {
                    result::memcpy_dtoh_async(values, source, stream)
                        .and_then(|()| result::event::record(copied, stream))
                };
                self.context().note_work();
                outcome.during("copy from the GPU")?;
                Ok((number, span))
            };
            let next = span.map(request).transpose()?;
            if let Some((number, span)) = std::mem::replace(&mut arriving, next) {
                let values = self.lane.stages[number].values(span.len() * width)?;
                take(span, values)?;
            }
        }
        Ok(())
    }

    fn take_stage(&mut self) -> Result<usize> {
        self.check_not_captured("copies between the host and the GPU")?;
        self.lane.next_stage = (self.lane.next_stage + 1) % self.lane.stages.len();
        Ok(self.lane.next_stage)
    }
}

/// As many items at a time as fit a staging buffer.
fn spans<T>(items: usize, width: usize) -> impl Iterator<Item = Range<usize>> {
    let size = STAGING_BYTES / (width * size_of::<T>());
    (0..items).step_by(size).map(move |first| first..items.min(first + size))
}
