//! The engine's only way to users' memory: a [`Source`] to read, or a [`Target`] to write.

mod device;

use arrayvec::ArrayVec;
use weftline_link::{MAX_PARTS, Span, SpanMut};

pub(crate) use self::device::{Device, device_fault};

/// Lends `with` the first [`MAX_PARTS`] of `parts`. The list is long, so it must never be moved.
#[inline(always)]
pub(crate) fn with_parts<T, R>(parts: impl Iterator<Item = T>, with: impl FnOnce(&[T]) -> R) -> R {
    let mut list = ArrayVec::<T, MAX_PARTS>::new();
    parts.take(MAX_PARTS).for_each(|part| list.push(part));
    with(&list)
}

#[derive(Debug)]
struct Scattered {
    /// None is empty.
    parts: Vec<Span<'static>>,
    /// Where each part starts, and last the length.
    starts: Vec<usize>,
}

#[derive(Debug)]
enum Memory {
    Whole(Span<'static>),
    Scattered(Box<Scattered>),
    Owned(Vec<u8>),
    /// The host cannot touch it, so it has no spans.
    Device(Box<Device>),
}

impl Memory {
    fn scattered(parts: impl Iterator<Item = Span<'static>>) -> Self {
        let parts: Vec<_> = parts.filter(|part| !part.is_empty()).collect();
        if parts.len() <= 1 {
            return Self::Whole(parts.first().copied().unwrap_or(Span::EMPTY));
        }
        let ends = parts.iter().scan(0usize, |end, part| {
            *end = end.saturating_add(part.len());
            Some(*end)
        });
        Self::Scattered(Box::new(Scattered { starts: [0].into_iter().chain(ends).collect(), parts }))
    }

    #[inline(always)]
    fn whole(&self) -> Option<Span<'_>> {
        match self {
            Self::Whole(span) => Some(*span),
            // SAFETY: these are the vector's bytes, by a pointer that may also write to them.
            Self::Owned(bytes) => Some(unsafe { Span::from_raw(bytes.as_ptr(), bytes.len()) }),
            Self::Scattered(_) | Self::Device(_) => None,
        }
    }

    #[inline(always)]
    fn len(&self) -> usize {
        match self {
            Self::Whole(span) => span.len(),
            Self::Owned(bytes) => bytes.len(),
            Self::Scattered(scattered) => scattered.starts[scattered.parts.len()],
            Self::Device(device) => device.len(),
        }
    }

    /// `len` of its bytes from `offset`. They are its own, except that an owned vector's are copied.
    fn part(&self, offset: usize, len: usize) -> Self {
        match self {
            Self::Owned(bytes) => Self::Owned(bytes[offset..][..len].to_vec()),
            Self::Device(device) if len > 0 => Self::Device(Device::new(device.memory.part(offset, len))),
            // SAFETY: they are borrowed for as long as the whole is.
            _ => Self::scattered(
                self.range(offset, len).map(|it| unsafe { Span::from_raw(it.as_ptr(), it.len()) }),
            ),
        }
    }

    /// The parts that hold up to `len` bytes from `offset`.
    fn range(&self, offset: usize, mut len: usize) -> impl Iterator<Item = Span<'_>> {
        let (first, rest) = match self {
            Self::Scattered(scattered) => {
                let index = scattered.starts.partition_point(|&start| start <= offset) - 1;
                let mut rest = scattered.parts[index..].iter();
                (rest.next().map(|part| part.skip(offset - scattered.starts[index])), rest)
            }
            _ => (self.whole().map(|span| span.skip(offset)), [].iter()),
        };
        first.into_iter().chain(rest.copied()).map_while(move |part| {
            let part = part.take(len);
            len -= part.len();
            (!part.is_empty()).then_some(part)
        })
    }
}

/// Bytes to send.
#[derive(Debug)]
pub struct Source(Memory);

impl Source {
    pub(crate) const EMPTY: Self = Self(Memory::Whole(Span::EMPTY));

    /// The parts, end to end.
    pub fn gather(parts: impl Iterator<Item = Span<'static>>) -> Self {
        Self(Memory::scattered(parts))
    }

    /// The length in bytes.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether it is on a GPU.
    #[inline(always)]
    pub(crate) fn is_device(&self) -> bool {
        matches!(self.0, Memory::Device(_))
    }

    #[inline(always)]
    pub(crate) fn device(&mut self) -> Option<&mut Device> {
        if let Memory::Device(device) = &mut self.0 { Some(device) } else { None }
    }

    /// The bytes, if they are in one piece.
    #[inline(always)]
    pub fn whole(&self) -> Option<Span<'_>> {
        self.0.whole()
    }

    pub(crate) fn range(&self, offset: usize, len: usize) -> impl Iterator<Item = Span<'_>> {
        self.0.range(offset, len)
    }

    pub(crate) fn part(&self, offset: usize, len: usize) -> Self {
        Self(self.0.part(offset, len))
    }

    /// Every part, for a link to expose.
    pub(crate) fn with_all_parts<R>(&self, with: impl FnOnce(&[Span<'_>]) -> R) -> R {
        match &self.0 {
            Memory::Scattered(scattered) => with(&scattered.parts),
            other => with(other.whole().as_slice()),
        }
    }

    /// Up to `len` bytes from `offset` in one piece, gathered in `scratch` if they must be.
    pub(crate) fn piece<'a>(&'a self, offset: usize, len: usize, scratch: &'a mut Vec<u8>) -> Span<'a> {
        if let Some(whole) = self.whole() {
            return whole.skip(offset).take(len);
        }
        scratch.clear();
        self.range(offset, len).for_each(|part| part.append_to(scratch));
        scratch[..].into()
    }

    /// A copy, so that the caller may have the original back.
    pub(crate) fn to_owned(&self) -> Self {
        let mut bytes = Vec::with_capacity(self.len());
        self.range(0, self.len()).for_each(|part| part.append_to(&mut bytes));
        bytes.into()
    }
}

impl From<weftline_mem::device::Memory> for Source {
    fn from(memory: weftline_mem::device::Memory) -> Self {
        Self(Memory::Device(Device::new(memory)))
    }
}

impl From<Span<'static>> for Source {
    #[inline(always)]
    fn from(span: Span<'static>) -> Self {
        Self(Memory::Whole(span))
    }
}

impl From<Vec<u8>> for Source {
    fn from(bytes: Vec<u8>) -> Self {
        Self(Memory::Owned(bytes))
    }
}

/// Room to receive into. Every span in it came from a [`SpanMut`], or is its own vector's.
#[derive(Debug)]
pub struct Target(Memory);

/// # Safety
/// `span` is part of a [`Target`] that is borrowed exclusively for `'a`.
#[inline(always)]
unsafe fn writable<'a>(span: Span<'a>) -> SpanMut<'a> {
    // SAFETY: a target's spans are writable, and no reference to its vector's bytes is out.
    unsafe { SpanMut::from_raw(span.as_ptr().cast_mut(), span.len()) }
}

impl Target {
    /// No room.
    pub const EMPTY: Self = Self(Memory::Whole(Span::EMPTY));

    /// The parts, end to end.
    pub fn scatter(parts: impl Iterator<Item = SpanMut<'static>>) -> Self {
        Self(Memory::scattered(parts.map(SpanMut::span)))
    }

    pub(crate) fn allocate(len: usize) -> Option<Self> {
        zerocopy::FromZeros::new_vec_zeroed(len).ok().map(Self::owning)
    }

    pub(crate) fn owning(bytes: Vec<u8>) -> Self {
        Self(Memory::Owned(bytes))
    }

    pub(crate) fn into_allocated(self) -> Option<Vec<u8>> {
        if let Memory::Owned(bytes) = self.0 { Some(bytes) } else { None }
    }

    /// The length in bytes.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there is no room.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether it is on a GPU.
    #[inline(always)]
    pub(crate) fn is_device(&self) -> bool {
        matches!(self.0, Memory::Device(_))
    }

    #[inline(always)]
    pub(crate) fn device(&mut self) -> Option<&mut Device> {
        if let Memory::Device(device) = &mut self.0 { Some(device) } else { None }
    }

    /// Where it starts, if it is in one piece.
    #[inline(always)]
    pub(crate) fn address(&self) -> usize {
        match &self.0 {
            Memory::Device(device) => device.address(),
            other => other.whole().map_or(0, |span| span.as_ptr().expose_provenance()),
        }
    }

    /// The room, if it is in one piece.
    #[inline(always)]
    pub(crate) fn whole(&mut self) -> Option<SpanMut<'_>> {
        // SAFETY: it is part of this target.
        self.0.whole().map(|span| unsafe { writable(span) })
    }

    /// The room, if it is in one piece of someone else's memory.
    #[inline(always)]
    pub(crate) fn into_borrowed(self) -> Result<SpanMut<'static>, Self> {
        // SAFETY: it is all of this target, which is given up for it.
        if let Memory::Whole(span) = self.0 { Ok(unsafe { writable(span) }) } else { Err(self) }
    }

    /// Some of the room of a target that is borrowed, and is not written itself.
    pub(crate) fn part(&self, offset: usize, len: usize) -> Self {
        Self(self.0.part(offset, len))
    }

    /// Takes up to `len` bytes off the front of a target that is borrowed and in one piece.
    pub(crate) fn split_off_front(&mut self, len: usize) -> Self {
        match &mut self.0 {
            Memory::Whole(span) => Self(Memory::Whole(std::mem::replace(span, span.skip(len)).take(len))),
            Memory::Device(device) => device.split_off_front(len).into(),
            _ => Self::EMPTY,
        }
    }

    pub(crate) fn range(&mut self, offset: usize, len: usize) -> impl Iterator<Item = SpanMut<'_>> {
        // SAFETY: they are parts of this target.
        self.0.range(offset, len).map(|span| unsafe { writable(span) })
    }

    /// Copies as much of `bytes` to `offset` as fits, and returns how much that was.
    #[inline(always)]
    pub(crate) fn write(&mut self, offset: usize, bytes: Span<'_>) -> usize {
        match self.whole() {
            Some(whole) => whole.skip(offset).copy_from(bytes),
            None => self.write_scattered(offset, bytes),
        }
    }

    #[inline(never)]
    fn write_scattered(&mut self, offset: usize, bytes: Span<'_>) -> usize {
        if let Some(device) = self.device() {
            return device.write(offset, bytes);
        }
        self.range(offset, bytes.len()).fold(0, |done, part| done + part.copy_from(bytes.skip(done)))
    }
}

impl From<weftline_mem::device::Memory> for Target {
    fn from(memory: weftline_mem::device::Memory) -> Self {
        Self(Memory::Device(Device::new(memory)))
    }
}

impl From<SpanMut<'static>> for Target {
    #[inline(always)]
    fn from(span: SpanMut<'static>) -> Self {
        Self(Memory::Whole(span.span()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_range_of_a_gathered_source_is_that_range_of_the_whole() {
        let whole = b"abcdefghij";
        let source =
            Source::gather([&whole[..3], b"", &whole[3..4], &whole[4..]].into_iter().map(Span::from));
        for (offset, len) in (0..12).flat_map(|offset| (0..12).map(move |len| (offset, len))) {
            let expected = Span::from(&whole[..]).skip(offset).take(len).to_vec();
            assert_eq!(source.piece(offset, len, &mut Vec::new()).to_vec(), expected);
        }
    }
}
