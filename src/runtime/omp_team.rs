//! Borrows the OpenMP threads of a dense model, in place of the pool's workers.
//!
//! After each of torch's operations, those threads spin on their cores for milliseconds. A worker
//! would have to share a core with one, and a pull or a push would take twice as long.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{c_uint, c_void};

type Member = extern "C" fn(*mut c_void);
type Parallel = unsafe extern "C" fn(Member, *mut c_void, c_uint, c_uint);

thread_local! {
    static CURRENT: Cell<Option<OmpTeam>> = const { Cell::new(None) };
}

/// The threads that an OpenMP runtime keeps for the calling one.
#[derive(Clone, Copy)]
pub struct OmpTeam(Parallel);

impl OmpTeam {
    /// # Safety
    ///
    /// The address must be that of `GOMP_parallel`, in a library that stays loaded.
    pub unsafe fn at(address: usize) -> Self {
        let function = std::ptr::with_exposed_provenance::<c_void>(address);
        // SAFETY: that function has this signature, as part of libgomp's stable interface.
        Self(unsafe { std::mem::transmute::<*const c_void, Parallel>(function) })
    }

    /// While `work` runs, jobs that this thread gives any pool go to the team.
    pub fn scoped<R>(team: Option<Self>, work: impl FnOnce() -> R) -> R {
        struct Restore(Option<OmpTeam>);

        impl Drop for Restore {
            fn drop(&mut self) {
                CURRENT.set(self.0);
            }
        }

        let _restore = Restore(CURRENT.replace(team));
        work()
    }

    pub(super) fn current() -> Option<Self> {
        CURRENT.get()
    }

    /// Calls `member` on each thread, this one included, and waits for them. It must not unwind.
    pub(super) fn run<F: Fn() + Sync>(self, member: &F) {
        extern "C" fn call<F: Fn() + Sync>(member: *mut c_void) {
            // SAFETY: this is the pointer given below, whose closure outlives the call there.
            unsafe { (*member.cast::<F>())() };
        }
        // The default size, which is torch's: any other would make the runtime replace its threads.
        let threads = 0;
        let flags = 0;
        // SAFETY: the function returns once every member has, and they only share the closure.
        unsafe { self.0(call::<F>, std::ptr::from_ref(member).cast_mut().cast(), threads, flags) };
    }
}
