//! Atomic words that stay mapped for the rest of the process's life.

use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;
use std::sync::atomic::AtomicU64;

use super::Mapping;

/// Maps `count` zeros.
pub fn leak_words(count: usize) -> io::Result<&'static [AtomicU64]> {
    Mapping::zeros(bytes_of(count)?).map(leak)
}

/// Maps `count` words of `file` from `offset`, which is a multiple of the page size. The file grows to
/// hold them, and must not be cut short afterwards.
pub fn leak_file_words(file: &File, offset: u64, count: usize) -> io::Result<&'static [AtomicU64]> {
    Mapping::of_file(file, offset, bytes_of(count)?).map(leak)
}

fn bytes_of(count: usize) -> io::Result<usize> {
    count.checked_mul(size_of::<AtomicU64>()).ok_or(io::ErrorKind::OutOfMemory.into())
}

fn leak(mapping: Mapping) -> &'static [AtomicU64] {
    let mapping = ManuallyDrop::new(mapping);
    let count = mapping.len() / size_of::<AtomicU64>();
    // SAFETY: the mapping is aligned, this long, never unmapped, and reached only as atomics.
    unsafe { std::slice::from_raw_parts(mapping.start().cast().as_ptr(), count) }
}
