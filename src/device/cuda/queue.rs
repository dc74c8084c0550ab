//! Orders a wrapper's work on its GPU, and moves data there and back through pinned memory.
//!
//! Each operation waits for the one before it, whichever streams the two are on. So they can share
//! scratch memory, and a pull sees every earlier upload and push.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ffi::{CString, c_void};
use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::result;
use cudarc::driver::sys::{CUevent, CUevent_wait_flags, CUfunction, CUmodule, CUstream};

use super::driver::{Context, During, Owned};
use super::params::{KernelParams, THREADS};
use crate::error::Result;

/// One is filled or read while others are on their way. An upload waits only for the one this many
/// before it, which a step's few small ones seldom reach.
const STAGING_BUFFERS: usize = 16;
const STAGING_BYTES: usize = 1 << 20;

struct StagingBuffer {
    memory: Owned<*mut c_void>,
    /// Follows the latest copy that uses the memory.
    copied: Owned<CUevent>,
}

impl StagingBuffer {
    /// Its first `len` values, once the GPU has finished with them.
    fn values<T: Pod>(&mut self, len: usize) -> Result<&mut [T]> {
        // SAFETY: the event is alive. Once it has passed, the GPU does not touch the memory, which
        // is page-aligned, was zeroed at the start, and is borrowed along with `self`.
        let bytes = unsafe {
            result::event::synchronize(self.copied.handle).during("finish its work")?;
            std::slice::from_raw_parts_mut(self.memory.handle.cast::<u8>(), STAGING_BYTES)
        };
        Ok(bytemuck::cast_slice_mut(&mut bytes[..len * size_of::<T>()]))
    }
}

#[derive(Clone, Copy)]
pub enum Stream {
    /// For a pass's rows.
    Transfer,
    /// For callers whose arrays are on the host.
    Work,
    /// A caller's own.
    Foreign(usize),
}

struct Function(CUfunction);

// SAFETY: the handle is not tied to a thread.
unsafe impl Send for Function {}

pub struct Gpu {
    pub context: Arc<Context>,
    module: Owned<CUmodule>,
    functions: HashMap<&'static str, Function>,
    transfer: Owned<CUstream>,
    work: Owned<CUstream>,
    /// Follows the latest operation.
    latest: Owned<CUevent>,
    stages: Vec<StagingBuffer>,
    next_stage: usize,
}

impl Gpu {
    pub fn open(ordinal: u32) -> Result<Self> {
        let context = Context::open(ordinal)?;
        let _current = context.enter()?;
        let stage = |_| {
            let memory = context.pinned(STAGING_BYTES)?;
            // SAFETY: the memory has just been allocated, with this size.
            unsafe { memory.handle.cast::<u8>().write_bytes(0, STAGING_BYTES) };
            Ok(StagingBuffer { memory, copied: context.event()? })
        };
        Ok(Self {
            module: context.module()?,
            functions: HashMap::new(),
            transfer: context.stream()?,
            work: context.stream()?,
            latest: context.event()?,
            stages: (0..STAGING_BUFFERS).map(stage).collect::<Result<_>>()?,
            next_stage: 0,
            context: Arc::clone(&context),
        })
    }

    /// Queues one operation. It need not have run by the time this returns.
    pub fn on<R>(
        &mut self,
        stream: Stream,
        work: impl FnOnce(&mut Queue<'_>) -> Result<R>,
    ) -> Result<R> {
        let _current = self.context.enter()?;
        let stream = match stream {
            Stream::Transfer => self.transfer.handle,
            Stream::Work => self.work.handle,
            Stream::Foreign(handle) => std::ptr::with_exposed_provenance_mut(handle),
        };
        let latest = self.latest.handle;
        let flags = CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
        // SAFETY: the event is alive, and so is the stream: ours, or by its caller's promise.
        unsafe { result::stream::wait_event(stream, latest, flags) }.during("order its work")?;
        let outcome = work(&mut Queue { gpu: self, stream });
        // SAFETY: as above. It is recorded after an error too, since some work may be queued.
        let recorded = unsafe { result::event::record(latest, stream) }.during("order its work");
        outcome.and_then(|value| recorded.map(|()| value))
    }
}

/// Its addresses are a GPU's. A wrong one ends in a driver error, and cannot harm the host.
pub struct Queue<'a> {
    gpu: &'a mut Gpu,
    stream: CUstream,
}

impl Queue<'_> {
    pub fn context(&self) -> &Arc<Context> {
        &self.gpu.context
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
        if !self.gpu.functions.contains_key(K::NAME) {
            let name = CString::new(K::NAME).unwrap_or_default();
            // SAFETY: the module stays loaded for as long as its functions are kept.
            let function = unsafe { result::module::get_function(self.gpu.module.handle, name) };
            self.gpu.functions.insert(K::NAME, Function(function.during("find a kernel")?));
        }
        // The driver refuses a grid of 2^31 blocks or more.
        let blocks = u32::try_from(items.div_ceil(per_block)).unwrap_or(u32::MAX);
        let function = self.gpu.functions[K::NAME].0;
        let arguments = &mut [(&raw mut job).cast()];
        // SAFETY: the kernel's one parameter is a `K`, which the driver copies before it returns.
        unsafe {
            result::launch_kernel(
                function,
                (blocks, 1, 1),
                (THREADS as u32, 1, 1),
                0,
                self.stream_for_work(),
                arguments,
            )
        }
        .during("launch a kernel")
    }

    pub fn zero(&mut self, address: u64, bytes: usize) -> Result<()> {
        let stream = self.stream_for_work();
        // SAFETY: only the GPU's memory is written.
        unsafe { result::memset_d8_async(address, 0, bytes, stream) }.during("clear memory")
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
            let stream = self.stream_for_work();
            let stage = self.take_stage();
            let stage = &mut self.gpu.stages[stage];
            let copied = stage.copied.handle;
            let values = stage.values::<T>(span.len() * width)?;
            let target = address + (span.start * width * size_of::<T>()) as u64;
            fill(span, values)?;
            // SAFETY: the buffer is not written again before its event has passed.
            unsafe {
                result::memcpy_htod_async(target, values, stream)
                    .and_then(|()| result::event::record(copied, stream))
            }
            .during("copy to the GPU")?;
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
                let stream = self.stream_for_work();
                let number = self.take_stage();
                let stage = &mut self.gpu.stages[number];
                let copied = stage.copied.handle;
                let values = stage.values::<T>(span.len() * width)?;
                let source = address + (span.start * width * size_of::<T>()) as u64;
                // SAFETY: the buffer is not read before its event has passed.
                unsafe {
                    result::memcpy_dtoh_async(values, source, stream)
                        .and_then(|()| result::event::record(copied, stream))
                }
                .during("copy from the GPU")?;
                Ok((number, span))
            };
            let next = span.map(request).transpose()?;
            if let Some((number, span)) = std::mem::replace(&mut arriving, next) {
                let values = self.gpu.stages[number].values(span.len() * width)?;
                take(span, values)?;
            }
        }
        Ok(())
    }

    fn stream_for_work(&self) -> CUstream {
        self.gpu.context.note_work();
        self.stream
    }

    fn take_stage(&mut self) -> usize {
        self.gpu.next_stage = (self.gpu.next_stage + 1) % STAGING_BUFFERS;
        self.gpu.next_stage
    }
}

/// As many items at a time as fit a staging buffer.
fn spans<T>(items: usize, width: usize) -> impl Iterator<Item = Range<usize>> {
    let size = STAGING_BYTES / (width * size_of::<T>());
    (0..items).step_by(size).map(move |first| first..items.min(first + size))
}
