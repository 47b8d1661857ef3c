//! Reads which mappings hold a range of this process's memory.

use std::ops::Range;

/// Memory that no other process can truncate, though it has an inode: shared anonymous memory, which is what a GPU's
/// driver pins for the host, and huge pages.
const NAMELESS_FILES: [&str; 2] = ["/dev/zero", "/anon_hugepage"];

/// The whole mappings that hold `range`, if all are writable and backed by no file that has a name.
/// Ordinary private memory qualifies only `with_private`.
///
/// Other memory can lose its pages without a word to this process, as when a file is truncated.
pub fn anonymous_mappings(maps: &str, range: &Range<usize>, with_private: bool) -> Option<Range<usize>> {
    let mut found: Option<Range<usize>> = None;
    for line in maps.lines() {
        let mut fields = line.split_ascii_whitespace();
        let (start, end) = fields.next()?.split_once('-')?;
        let (start, end) = (usize::from_str_radix(start, 16).ok()?, usize::from_str_radix(end, 16).ok()?);
        if end <= range.start {
            continue;
        }
        let (rights, inode) = (fields.next()?, fields.nth(2)?);
        let is_anonymous = match (fields.next(), fields.next()) {
            (Some(name), Some("(deleted)")) => NAMELESS_FILES.contains(&name),
            _ => with_private && rights.ends_with('p') && inode == "0",
        };
        let (first, reached) = found.map_or((start, range.start), |found| (found.start, found.end));
        if start > reached || !rights.starts_with("rw") || !is_anonymous {
            return None;
        }
        if end >= range.end {
            return Some(first..end);
        }
        found = Some(first..end);
    }
    None
}

/// Whether CUDA is loaded, or its runtime, which will load it.
pub fn has_cuda(maps: &str) -> bool {
    maps.contains("/libcuda")
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAPS: &str = "\
1000-3000 rw-p 00000000 fe:00 77   /usr/lib/libcudart.so.12
3000-5000 rw-p 00000000 00:00 0    [heap]
5000-6000 rw-p 00000000 00:00 0
7000-8000 rw-p 00000000 00:00 0
8000-9000 rw-s 00000000 00:01 5    /memfd:x (deleted)
9000-a000 r--p 00000000 00:00 0
a000-b000 rw-s 00000000 00:01 6    /dev/zero (deleted)
b000-c000 rw-p 00000000 00:0f 7    /anon_hugepage (deleted)
";

    #[test]
    fn only_gapless_anonymous_memory_qualifies() {
        let find = |range| anonymous_mappings(MAPS, &range, true);
        assert_eq!(find(0x4000..0x5000), Some(0x3000..0x5000));
        assert_eq!(find(0x4000..0x6000), Some(0x3000..0x6000));
        assert_eq!(find(0xa000..0xc000), Some(0xa000..0xc000));
        for refused in [0x2000..0x4000, 0x5000..0x8000, 0x6000..0x8000, 0x7000..0x9000, 0x9000..0xa000] {
            assert_eq!(find(refused.clone()), None, "{refused:x?}");
        }
    }

    #[test]
    fn pinned_memory_qualifies_where_private_memory_is_left_to_the_gpu() {
        assert!(has_cuda(MAPS) && !has_cuda(&MAPS[50..]));
        assert_eq!(anonymous_mappings(MAPS, &(0x4000..0x5000), false), None);
        assert_eq!(anonymous_mappings(MAPS, &(0xa000..0xb000), false), Some(0xa000..0xb000));
    }
}
