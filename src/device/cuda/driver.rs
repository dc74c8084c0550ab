//! Finds the driver and its GPUs, and owns what is made on one.
//!
//! This uses cudarc's thin layer, since its safe one cannot launch on a stream of torch's.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use cudarc::driver::result::{self, DriverError};
use cudarc::driver::sys::{self, CUdevice_attribute, CUresult};

use crate::error::{Error, Result};
use crate::runtime::{Process, lock};

pub const PTX: &str = include_str!("kernels/kernels.ptx");

/// What the PTX needs, as the driver counts versions and GPUs their compute capability.
const MIN_DRIVER: i32 = 12_000;
const MIN_CAPABILITY: (i32, i32) = (7, 0);

pub trait During<T> {
    /// Says what was being done when the driver failed.
    fn during(self, work: &str) -> Result<T>;
}

impl<T> During<T> for Result<T, DriverError> {
    fn during(self, work: &str) -> Result<T> {
        self.map_err(|error| {
            if error.0 == CUresult::CUDA_ERROR_STUB_LIBRARY {
                return stub_error();
            }
            let text = error.error_string().map(|text| text.to_string_lossy()).unwrap_or_default();
            let name = error.error_name().map(|name| name.to_string_lossy()).unwrap_or_default();
            Error::Device(format!("CUDA failed to {work}: {text} ({name})"))
        })
    }
}

/// cudarc opens `libcuda.so` before `libcuda.so.1`, so a toolkit's stub wins over the driver.
fn stub_error() -> Error {
    let file = library_file().unwrap_or_else(|| "the libcuda.so that was loaded".into());
    Error::Device(format!(
        "{file} is a CUDA toolkit's stub, which is only for linking, and not the NVIDIA driver; \
         take its folder out of LD_LIBRARY_PATH and /etc/ld.so.conf.d, and start again"
    ))
}

/// The file that cudarc has loaded. Torch may have loaded another of the same name.
fn library_file() -> Option<String> {
    // SAFETY: the library has been loaded already, and the address is only compared.
    let address = unsafe { *sys::culib().get::<*const u8>(b"cuInit").ok()? }.addr();
    std::fs::read_to_string("/proc/self/maps").ok()?.lines().find_map(|mapping| {
        let mut bounds = mapping.split(['-', ' ']).map(|hex| usize::from_str_radix(hex, 16).ok());
        let range = bounds.next()??..bounds.next()??;
        range.contains(&address).then_some(mapping[mapping.find('/')?..].to_owned())
    })
}

pub struct GpuInfo {
    pub name: String,
    pub capability: (i32, i32),
    pub bytes: usize,
}

pub struct DriverInfo {
    /// The newest CUDA that it supports, such as `12.4`.
    pub version: String,
    pub gpus: Vec<GpuInfo>,
}

/// Starts the driver. After this, a forked child cannot use CUDA.
pub fn probe() -> Result<DriverInfo> {
    // SAFETY: this loads the driver's library, whose initializers have no conditions.
    if !unsafe { sys::is_culib_present() } {
        return Err(Error::Device(
            "there is no NVIDIA driver: libcuda.so was not found; install one, or use the \
             device 'cpu'"
                .into(),
        ));
    }
    let mut number = 0;
    // SAFETY: it only writes the number. Every driver has this function, and it needs no cuInit.
    unsafe { sys::cuDriverGetVersion(&raw mut number) }.result().during("give its version")?;
    let version = format!("{}.{}", number / 1000, number % 1000 / 10);
    if number < MIN_DRIVER {
        return Err(Error::Device(format!(
            "the NVIDIA driver is too old: it has CUDA {version}, but boxps needs 12.0, which \
             comes with driver 525"
        )));
    }
    let count = match result::init() {
        Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => 0,
        Err(error @ DriverError(CUresult::CUDA_ERROR_NOT_INITIALIZED)) => {
            return Err(error).during("start, as it does in a child forked after CUDA was used");
        }
        started => started.and_then(|()| result::device::get_count()).during("start")?,
    };
    let gpus = (0..count).map(describe).collect::<Result<_, _>>().during("list the GPUs")?;
    Ok(DriverInfo { version, gpus })
}

fn describe(ordinal: i32) -> Result<GpuInfo, DriverError> {
    use CUdevice_attribute::{
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR as MAJOR,
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR as MINOR,
    };
    use result::device::{get, get_attribute, get_name, total_mem};
    let device = get(ordinal)?;
    // SAFETY: the driver has just given this handle.
    let (major, minor, bytes) = unsafe {
        (get_attribute(device, MAJOR)?, get_attribute(device, MINOR)?, total_mem(device)?)
    };
    Ok(GpuInfo { name: get_name(device)?, capability: (major, minor), bytes })
}

/// A GPU's primary context, which torch uses too, so an address is good in both.
pub struct Context {
    pub ordinal: u32,
    device: sys::CUdevice,
    handle: sys::CUcontext,
    process: Process,
    /// Counts the operations that have been queued, and those of them that are known to have ended.
    queued: AtomicU64,
    ended: AtomicU64,
}

// SAFETY: a context may be current on any number of threads.
unsafe impl Send for Context {}
// SAFETY: as for `Send`.
unsafe impl Sync for Context {}

/// While this lives, the context is the thread's. Then the one before it is again.
pub struct Current(());

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: this undoes the push that made it. A null pointer discards the handle.
        unsafe { sys::cuCtxPopCurrent_v2(std::ptr::null_mut()) };
    }
}

/// While this lives, no capture forbids this thread to allocate or to wait for its own streams.
pub struct BesideCaptures {
    mode_before: sys::CUstreamCaptureMode,
    _current: Current,
}

impl Drop for BesideCaptures {
    fn drop(&mut self) {
        // SAFETY: it only swaps the value with the thread's.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&raw mut self.mode_before) };
    }
}

impl Context {
    pub fn open(ordinal: u32) -> Result<Arc<Self>> {
        let gpus = probe()?.gpus;
        let Some(GpuInfo { name, capability, .. }) = gpus.get(ordinal as usize) else {
            return Err(Error::Device(format!(
                "there is no device cuda:{ordinal}: the driver sees {} GPU(s), numbered from 0 \
                 after CUDA_VISIBLE_DEVICES has been applied",
                gpus.len()
            )));
        };
        if *capability < MIN_CAPABILITY {
            return Err(Error::Device(format!(
                "cuda:{ordinal}, {name}, has compute capability {}.{}, but boxps needs 7.0",
                capability.0, capability.1
            )));
        }
        let device = result::device::get(ordinal as i32).during("find the GPU")?;
        // SAFETY: the driver has just given this handle.
        let handle = unsafe { result::primary_ctx::retain(device) }.during("open the GPU")?;
        let process = Process::current();
        Ok(Arc::new(Self { ordinal, device, handle, process, queued: 0.into(), ended: 0.into() }))
    }

    /// Must follow each launch or copy, before anything that it uses is dropped.
    pub fn note_work(&self) {
        self.queued.fetch_add(1, Ordering::AcqRel);
    }

    /// This waits for torch's streams too, so what is released together shares one wait.
    fn finish_work(&self) {
        let queued = self.queued.load(Ordering::Acquire);
        if self.ended.load(Ordering::Acquire) < queued {
            let _ = result::ctx::synchronize();
            self.ended.fetch_max(queued, Ordering::AcqRel);
        }
    }

    /// Fails in a forked child, which must not call the driver at all.
    pub fn enter(&self) -> Result<Current> {
        self.process.check()?;
        // SAFETY: the context is retained for as long as `self` lives.
        unsafe { sys::cuCtxPushCurrent_v2(self.handle) }.result().during("use the GPU")?;
        Ok(Current(()))
    }

    /// By default a user's capture, on any thread, would make a write-back fail and lose its rows.
    pub fn beside_captures(&self) -> Result<BesideCaptures> {
        let _current = self.enter()?;
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: it only swaps the value with the thread's.
        let swapped = unsafe { sys::cuThreadExchangeStreamCaptureMode(&raw mut mode) };
        swapped.result().during("use the GPU")?;
        Ok(BesideCaptures { mode_before: mode, _current })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.process.is_current() {
            // SAFETY: everything that was made in the context has kept it alive, and is gone.
            let _ = unsafe { result::primary_ctx::release(self.device) };
        }
    }
}

/// A handle of the driver's, which is released once the work that may use it has finished.
pub struct Owned<H: Copy + 'static> {
    pub handle: H,
    release: unsafe fn(H) -> Result<(), DriverError>,
    context: Arc<Context>,
}

// SAFETY: the driver's handles are not tied to a thread, and its calls are thread-safe.
unsafe impl<H: Copy + 'static> Send for Owned<H> {}
// SAFETY: as for `Send`.
unsafe impl<H: Copy + 'static> Sync for Owned<H> {}

/// A wait for the whole GPU, on any thread, would spoil a capture. So releases are put off until the
/// process's last capture has ended.
struct Captures {
    running: usize,
    put_off: Vec<Box<dyn Send>>,
}

static CAPTURES: Mutex<Captures> = Mutex::new(Captures { running: 0, put_off: Vec::new() });

/// Lives for as long as a graph is being captured.
pub struct Capture(());

impl Capture {
    /// Waits for the releases that are under way.
    pub fn begin() -> Self {
        lock(&CAPTURES).running += 1;
        Self(())
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        let mut captures = lock(&CAPTURES);
        captures.running -= 1;
        let put_off = std::mem::take(&mut captures.put_off);
        drop(captures);
        drop(put_off);
    }
}

impl<H: Copy + 'static> Drop for Owned<H> {
    fn drop(&mut self) {
        let Ok(_current) = self.context.enter() else { return };
        let mut captures = lock(&CAPTURES);
        if captures.running > 0 {
            return captures.put_off.push(Box::new(self.context.own(self.handle, self.release)));
        }
        self.context.finish_work();
        // SAFETY: each constructor pairs its handle with the function that releases it, and no
        // work that uses it is left.
        let _ = unsafe { (self.release)(self.handle) };
    }
}

/// These need the context to be current.
impl Context {
    fn own<H: Copy + 'static>(
        self: &Arc<Self>,
        handle: H,
        release: unsafe fn(H) -> Result<(), DriverError>,
    ) -> Owned<H> {
        Owned { handle, release, context: Arc::clone(self) }
    }

    /// It does not wait for the default stream, which is usually torch's.
    pub fn stream(self: &Arc<Self>) -> Result<Owned<sys::CUstream>> {
        let stream = result::stream::create(result::stream::StreamKind::NonBlocking);
        Ok(self.own(stream.during("make a stream")?, result::stream::destroy))
    }

    pub fn event(self: &Arc<Self>) -> Result<Owned<sys::CUevent>> {
        let event = result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING);
        Ok(self.own(event.during("make an event")?, result::event::destroy))
    }

    /// The driver compiles the PTX for this GPU, and caches the result on disk.
    pub fn module(self: &Arc<Self>) -> Result<Owned<sys::CUmodule>> {
        let text = CString::new(PTX).unwrap_or_default();
        // SAFETY: the text ends with a zero, and outlives the call.
        let module = unsafe { result::module::load_data(text.as_ptr().cast()) };
        Ok(self.own(module.during("load the kernels")?, result::module::unload))
    }

    pub fn pinned(self: &Arc<Self>, bytes: usize) -> Result<Owned<*mut std::ffi::c_void>> {
        // SAFETY: the memory is only allocated here. With no flags it is fast for the CPU to read.
        let start = unsafe { result::malloc_host(bytes, 0) }.during("pin host memory")?;
        Ok(self.own(start, result::free_host))
    }

    /// `None` if the GPU has no room. The address is aligned for any type.
    pub fn allocate(self: &Arc<Self>, bytes: usize) -> Result<Option<Owned<sys::CUdeviceptr>>> {
        // SAFETY: the memory is only allocated here.
        match unsafe { result::malloc_sync(bytes.max(1)) } {
            Err(DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => Ok(None),
            outcome => Ok(Some(self.own(outcome.during("allocate memory")?, result::free_sync))),
        }
    }

    /// The bytes that are free, and all.
    pub fn memory(&self) -> Result<(usize, usize)> {
        result::mem_get_info().during("measure its memory")
    }

    pub fn out_of_memory(&self, subject: &str, needed: usize, advice: &str) -> Error {
        let free = result::mem_get_info().map_or(0, |(free, _)| free);
        Error::Device(format!(
            "cuda:{} is out of memory: {subject} needs {needed} bytes, and {free} are free; \
             {advice}, or free what torch has cached with torch.cuda.empty_cache()",
            self.ordinal
        ))
    }
}
