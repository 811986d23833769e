//! Makes glibc return large buffers to the system. By default it would keep as much memory as the largest snapshot.
#![allow(unsafe_code)]

pub fn return_large_buffers() {
    // SAFETY: `mallopt` takes only integers.
    #[cfg(target_env = "gnu")]
    unsafe {
        nix::libc::mallopt(nix::libc::M_MMAP_THRESHOLD, 256 << 10);
    }
}
