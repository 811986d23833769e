//! Left alone, glibc keeps the room of the largest buffers that it has seen, which here are snapshots.
#![allow(unsafe_code)]

pub fn return_large_buffers() {
    // SAFETY: it takes only numbers.
    #[cfg(target_env = "gnu")]
    unsafe {
        nix::libc::mallopt(nix::libc::M_MMAP_THRESHOLD, 256 << 10);
    }
}
