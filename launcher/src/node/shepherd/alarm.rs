//! Ends a shepherd that is stuck past its lease, as in a write to a dead file server.
//!
//! Its ranks then get their parent-death signal, and the nursery removes the rest.
#![allow(unsafe_code)]

use std::{mem::MaybeUninit, ptr, time::Duration};

/// Time for a shepherd that is not stuck to act by itself. The head waits a second at least.
const MARGIN: Duration = Duration::from_millis(500);

/// Has the kernel end this process soon after `lease_left`, or with `None`, not at all.
pub(super) fn set(lease_left: Option<Duration>) {
    let timeval = |span: Duration| libc::timeval {
        tv_sec: span.as_secs() as _,
        tv_usec: span.subsec_micros() as _,
    };
    let it_value = timeval(lease_left.map_or(Duration::ZERO, |left| left + MARGIN));
    let timer = libc::itimerval { it_value, it_interval: timeval(Duration::ZERO) };
    let mut alarm = MaybeUninit::uninit();
    // SAFETY: the set is filled before it is read, and SIGALRM has no handler in a shepherd.
    unsafe {
        libc::sigemptyset(alarm.as_mut_ptr());
        libc::sigaddset(alarm.as_mut_ptr(), libc::SIGALRM);
        libc::sigprocmask(libc::SIG_UNBLOCK, alarm.as_ptr(), ptr::null_mut());
        libc::setitimer(libc::ITIMER_REAL, &timer, ptr::null_mut());
    }
}
