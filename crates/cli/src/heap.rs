//! Tunes the C library's allocator.

/// Each module takes a few buffers of megabytes, and then frees them. By default glibc returns them
/// to the kernel at once, and a conversion spends a third of its time having fresh pages zeroed.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
pub fn keep_freed_memory() {
    for (setting, bytes) in [(libc::M_MMAP_THRESHOLD, 32 << 20), (libc::M_TRIM_THRESHOLD, 64 << 20)]
    {
        // SAFETY: it only sets a number, and no other thread has started.
        unsafe { libc::mallopt(setting, bytes) };
    }
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub fn keep_freed_memory() {}
