//! Wraps the allocator's own calls.

/// Returns freed memory to the system. By itself, glibc returns only what lies at the end of its heap.
pub(crate) fn give_back() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes no pointer, locks each heap itself, and touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}
