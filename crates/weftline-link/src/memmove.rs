//! Copying between two addresses, in the way that measures best for the length and the processor.

use std::mem::MaybeUninit;
use std::ptr;

/// Sixteen bytes in a register. An array of them would go by way of the stack.
#[cfg(target_arch = "x86_64")]
type Vector = std::arch::x86_64::__m128i;
#[cfg(not(target_arch = "x86_64"))]
type Vector = u128;

/// From about here, the C library copies with `rep movsb`.
pub(crate) const LEAST_LONG: usize = 2 << 10;
/// Longer copies are not steps of a pipeline, and the C library knows best.
#[cfg(target_arch = "x86_64")]
const MOST_STEP: usize = 64 << 10;

/// Up to this length, a copy is taken to be a whole frame.
pub(crate) const MOST_BACKWARDS: usize = 16 << 10;
/// Past this length, `rep movsb` is as good as any way to move a frame where it [overwrites blindly](overwrites_blindly).
pub(crate) const MOST_HELPED: usize = 8 << 10;

/// How far ahead a long copy asks for its bytes. The processor's own prefetching stops at every page's end.
pub(crate) const AHEAD_BYTES: usize = 2048;

/// `ptr::copy`, without the call for the sizes at which the call costs more than the copy.
#[inline(always)]
pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    /// Two runs of `N` moves, which may overlap, cover any length from one run to two.
    #[inline(always)]
    unsafe fn both_ends<T, const N: usize>(from: *const u8, to: *mut u8, len: usize) {
        let last = len - N * size_of::<T>();
        // SAFETY: the caller checked that `len` is at least one run, so all of them lie inside.
        unsafe {
            let read =
                |at: usize, index: usize| from.add(at).cast::<MaybeUninit<T>>().add(index).read_unaligned();
            let ends: [_; N] = std::array::from_fn(|index| (read(0, index), read(last, index)));
            for (index, (first, second)) in ends.into_iter().enumerate() {
                to.cast::<MaybeUninit<T>>().add(index).write_unaligned(first);
                to.add(last).cast::<MaybeUninit<T>>().add(index).write_unaligned(second);
            }
        }
    }
    // SAFETY: the caller vouches for `len` bytes at each address; each arm stays within them.
    unsafe {
        if len.wrapping_sub(8) <= 8 {
            both_ends::<u64, 1>(from, to, len)
        } else if len > 128 {
            if len < LEAST_LONG { ptr::copy(from, to, len) } else { copy_long(from, to, len) }
        } else if len < 8 {
            if len >= 4 {
                both_ends::<u32, 1>(from, to, len)
            } else if len >= 2 {
                both_ends::<u16, 1>(from, to, len)
            } else if len == 1 {
                both_ends::<u8, 1>(from, to, len)
            }
        } else if len <= 32 {
            both_ends::<Vector, 1>(from, to, len)
        } else if len <= 64 {
            both_ends::<Vector, 2>(from, to, len)
        } else {
            both_ends::<Vector, 4>(from, to, len)
        }
    }
}

#[inline(never)]
unsafe fn copy_long(from: *const u8, to: *mut u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    if from.addr().abs_diff(to.addr()) >= len {
        match *x86::WAY {
            x86::Way::Vectors if len <= MOST_STEP || x86::is_awkward(from, to) => {
                // SAFETY: the processor has AVX2, and the caller's two ranges are apart and long enough.
                return unsafe { x86::copy_vectors(from, to, len) };
            }
            // SAFETY: the processor has AVX-512, and the ranges are as above.
            x86::Way::Strings if len <= MOST_HELPED => return unsafe { x86::copy_wide(from, to, len) },
            // SAFETY: the caller's two ranges are apart.
            x86::Way::Strings if len <= MOST_STEP => return unsafe { x86::copy_string(from, to, len) },
            _ => {}
        }
    }
    // SAFETY: the caller vouches for `len` bytes at each address.
    unsafe { ptr::copy(from, to, len) }
}

/// As [`copy`], into lines that another core may hold.
#[inline(always)]
pub(crate) unsafe fn overwrite(from: *const u8, to: *mut u8, len: usize) {
    #[inline(never)]
    unsafe fn overwrite_long(from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: the caller vouches for `len` bytes at each address, and they are seen to be apart.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            if len <= MOST_STEP && overwrites_blindly() && from.addr().abs_diff(to.addr()) >= len {
                return x86::copy_string(from, to, len);
            }
            copy_long(from, to, len)
        }
    }
    // SAFETY: the caller vouches for `len` bytes at each address.
    unsafe { if len < LEAST_LONG { copy(from, to, len) } else { overwrite_long(from, to, len) } }
}

/// Takes lines from the cores that hold them, by [blindly](overwrites_blindly) filling them with zeros.
///
/// # Safety
/// They can be written.
pub(crate) unsafe fn claim(lines: *mut u8, len: usize) {
    // SAFETY: as the caller says, and the direction flag is clear in all Rust code.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!(
            "rep stosb",
            inout("rdi") lines => _, inout("rcx") len => _, in("al") 0u8,
            options(nostack, preserves_flags),
        );
        #[cfg(not(target_arch = "x86_64"))]
        lines.write_bytes(0, len);
    }
}

/// Whether a long `overwrite` fills lines that another core has read without first taking them back.
#[inline]
pub fn overwrites_blindly() -> bool {
    #[cfg(target_arch = "x86_64")]
    return *x86::WAY == x86::Way::Strings;
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Copies one of many pieces that follow each other on both sides, and asks for the lines of the next meanwhile.
/// Copies of a datagram's length do not set the processor's own prefetching going.
///
/// # Safety
/// Both ranges hold `len` bytes, and they are apart.
pub(crate) unsafe fn copy_piece(from: *const u8, to: *mut u8, len: usize) {
    let whole = len / 64 * 64;
    // SAFETY: every copy stays within the `len` bytes that the caller vouches for.
    unsafe {
        for at in (0..whole).step_by(64) {
            prefetch(from.wrapping_add(at + AHEAD_BYTES));
            prefetch(to.wrapping_add(at + AHEAD_BYTES));
            copy(from.add(at), to.add(at), 64);
        }
        copy(from.add(whole), to.add(whole), len - whole);
    }
}

/// Asks for the cache line at any address.
#[inline(always)]
#[allow(clippy::not_unsafe_ptr_arg_deref, reason = "it reads nothing")]
pub fn prefetch(_line: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_line.cast())
    };
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::{__cpuid, __m512i};
    use std::mem::MaybeUninit;
    use std::sync::LazyLock;

    /// How the steps of a pipeline are best copied (`weftline bench latency bandwidth --size 64k`).
    #[derive(Clone, Copy, PartialEq, Eq)]
    pub enum Way {
        Library,
        /// On AMD's processors up to Zen 4, `rep movsb` reads another core's cache a quarter slower than a loop does.
        Vectors,
        /// From Zen 5 on it fills lines that the reader holds two or three times as fast as a loop does. Newer C
        /// libraries avoid it on all of AMD's processors.
        Strings,
    }

    const ZEN_5_FAMILY: u32 = 0x1a;

    pub static WAY: LazyLock<Way> = LazyLock::new(|| {
        let (is_amd, signature) = (__cpuid(0).ebx.to_le_bytes() == *b"Auth", __cpuid(1).eax);
        match (signature >> 8 & 0xf) + (signature >> 20 & 0xff) {
            ZEN_5_FAMILY.. if is_amd && is_x86_feature_detected!("avx512f") => Way::Strings,
            _ if is_amd && is_x86_feature_detected!("avx2") => Way::Vectors,
            _ => Way::Library,
        }
    });

    /// # Safety
    /// Both ranges hold `len` bytes, and they are apart.
    pub unsafe fn copy_string(from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: it touches only those bytes, and the direction flag is clear in all Rust code.
        unsafe {
            std::arch::asm!(
                "rep movsb",
                inout("rsi") from => _, inout("rdi") to => _, inout("rcx") len => _,
                options(nostack, preserves_flags),
            );
        }
    }

    /// Up to Zen 4, `rep movsb` takes twenty times as long for bytes that land just a little further into their page.
    pub fn is_awkward(from: *const u8, to: *const u8) -> bool {
        (1..32).contains(&(to.addr().wrapping_sub(from.addr()) % 4096))
    }

    /// Its moves are as wide as its caller's features allow.
    #[inline(always)]
    unsafe fn copy_line(from: *const u8, to: *mut u8, at: usize) {
        type Line = MaybeUninit<__m512i>;
        // SAFETY: the caller vouches for a line at each address.
        unsafe {
            to.add(at).cast::<Line>().write_unaligned(from.add(at).cast::<Line>().read_unaligned());
            // Or the compiler turns a loop of these back into a call of `memcpy`.
            std::arch::asm!("", options(nostack, preserves_flags));
        }
    }

    /// Forwards, the processor's prefetching would take the lines of the next frame from their writer, which adds a
    /// third to a round trip (`weftline bench latency --size 4k`).
    #[inline(always)]
    unsafe fn copy_backwards(from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: every line starts at or before `len - 64`, and the caller vouches for `len` bytes.
        unsafe {
            copy_line(from, to, len - 64);
            let mut at = len - (to.addr() + len) % 64;
            while at > 64 {
                at -= 64;
                copy_line(from, to, at);
            }
            copy_line(from, to, 0);
        }
    }

    /// # Safety
    /// The processor has AVX-512. Both ranges hold `len` bytes, which is at least 64, and they are apart.
    #[target_feature(enable = "avx512f")]
    pub unsafe fn copy_wide(from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: as the caller says.
        unsafe { copy_backwards(from, to, len) }
    }

    /// # Safety
    /// The same, with AVX2.
    #[target_feature(enable = "avx2")]
    pub unsafe fn copy_vectors(from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: as in `copy_backwards`.
        unsafe {
            if len <= super::MOST_BACKWARDS {
                return copy_backwards(from, to, len);
            }
            copy_line(from, to, 0);
            let mut at = 64 - to.addr() % 64;
            while at + 64 < len {
                super::prefetch(from.wrapping_add(at + super::AHEAD_BYTES));
                copy_line(from, to, at);
                at += 64;
            }
            copy_line(from, to, len - 64);
        }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::SpanMut;

    pub(crate) fn pattern(len: usize) -> Vec<u8> {
        (0..len).map(|index| (index % 251 + 1) as u8).collect()
    }

    pub(crate) fn assert_holds_only(out: &[u8], start: usize, bytes: &[u8]) {
        assert_eq!(&out[start..][..bytes.len()], bytes);
        assert!(out[..start].iter().chain(&out[start + bytes.len()..]).all(|&byte| byte == 0));
    }

    /// Every way that this processor can run, whichever it prefers.
    fn ways() -> Vec<unsafe fn(*const u8, *mut u8, usize)> {
        let mut ways: Vec<unsafe fn(_, _, _)> = vec![copy, overwrite];
        #[cfg(all(target_arch = "x86_64", not(miri)))]
        {
            ways.push(x86::copy_string);
            ways.extend(is_x86_feature_detected!("avx2").then_some(x86::copy_vectors as unsafe fn(_, _, _)));
            ways.extend(is_x86_feature_detected!("avx512f").then_some(x86::copy_wide as unsafe fn(_, _, _)));
        }
        ways
    }

    #[test]
    fn long_copies_are_exact_at_any_alignment() {
        let source = pattern(MOST_BACKWARDS + 130);
        let lens = [LEAST_LONG, MOST_HELPED, MOST_BACKWARDS];
        for len in lens.into_iter().flat_map(|len| [len - 1, len, len + 1, len + 63, len + 64, len + 129]) {
            for (start, way) in
                (0..70).step_by(3).flat_map(|start| ways().into_iter().map(move |way| (start, way)))
            {
                let (bytes, mut out) = (&source[1..][..len], vec![0; len + 140]);
                // SAFETY: both hold that much, and the processor has what the way needs.
                unsafe { way(bytes.as_ptr(), out[start..].as_mut_ptr(), len) };
                assert_holds_only(&out, start, bytes);
            }
        }
    }

    #[test]
    fn long_copies_may_overlap() {
        let mut bytes = pattern(2 * LEAST_LONG);
        let whole = SpanMut::from(&mut bytes[..]);
        whole.skip(100).copy_from(whole.span());
        whole.skip(200).overwrite(whole.span().skip(100));
        assert_eq!(bytes[200..], pattern(2 * LEAST_LONG - 200));
    }
}
