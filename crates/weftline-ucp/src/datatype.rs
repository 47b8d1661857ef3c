//! A caller's buffer, with its datatype, as the parts that the raw layer takes.
//!
//! A generic datatype is packed whole when it is sent, and unpacked whole once it has come. So its functions run only
//! within the caller's own calls, and no element is ever split. Shared memory has that done where the bytes travel.

use smallvec::{SmallVec, smallvec};
use weftline::raw::{Bytes, Location, Post, Raw};

use crate::abi::*;
use crate::context::location_of;
use crate::staging::Staging;
use crate::status::{Result, check, explain, invalid, unsupported};

/// A copy between buffers that both start on a cache line takes half as long.
const LINE_BYTES: usize = 64;

/// What a generic datatype's handle points to, but for its lowest bits.
pub struct Generic {
    pub ops: ucp_generic_dt_ops_t,
    pub context: *mut c_void,
}

pub const fn contiguous(unit: usize) -> u64 {
    (unit as u64) << UCP_DATATYPE_SHIFT | UCP_DATATYPE_CONTIG
}

pub fn generic_of(datatype: u64) -> Option<*mut Generic> {
    (datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_GENERIC)
        .then(|| std::ptr::with_exposed_provenance_mut((datatype & !UCP_DATATYPE_CLASS_MASK) as usize))
}

/// A buffer as a call from C names it. Only C can make one, and so vouches for it until its operation has ended.
#[derive(Clone, Copy)]
pub struct Buffer {
    start: *mut u8,
    count: usize,
    datatype: u64,
    /// As far as the caller has said.
    location: Location,
}

impl Buffer {
    /// # Safety
    /// These are a call's own, as UCX's manual demands them.
    #[inline(always)]
    pub unsafe fn new(start: *const u8, count: usize, param: Param<'_>) -> Self {
        let datatype = get!(param.datatype if UCP_OP_ATTR_FIELD_DATATYPE).unwrap_or(contiguous(1));
        let location =
            get!(param.memory_type if UCP_OP_ATTR_FIELD_MEMORY_TYPE).map_or(Location::Unknown, location_of);
        Self { start: start.cast_mut(), count, datatype, location }
    }

    /// # Safety
    /// They are what [`Buffer::plain`] gave, on a host that has no GPU.
    #[inline(always)]
    pub unsafe fn on_host_at(start: *const u8, len: usize) -> Self {
        Self { start: start.cast_mut(), count: len, datatype: contiguous(1), location: Location::Host }
    }

    /// Its bytes, if they are in one piece, the caller has not said where, and the mask has none of the bits `unless`.
    ///
    /// # Safety
    /// As for [`Buffer::new`].
    #[inline(always)]
    pub unsafe fn plain(start: *const u8, count: usize, param: Param<'_>, unless: u64) -> Option<Bytes> {
        if !param.has(unless | UCP_OP_ATTR_FIELD_MEMORY_TYPE | UCP_OP_ATTR_FIELD_DATATYPE) {
            return Some(Bytes::new(start, count));
        }
        (!param.has(unless | UCP_OP_ATTR_FIELD_MEMORY_TYPE))
            // SAFETY: as the caller says.
            .then(|| unsafe { Self::new(start, count, param) }.whole())?
    }

    /// Its bytes, if they are in one piece.
    #[inline(always)]
    pub fn whole(self) -> Option<Bytes> {
        let len = self.count.checked_mul((self.datatype >> UCP_DATATYPE_SHIFT) as usize)?;
        (self.datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_CONTIG).then(|| Bytes::new(self.start, len))
    }

    /// With what `locate` knows of where it starts, unless the caller has said.
    #[inline(always)]
    pub fn located(self, locate: impl FnOnce(Option<*const u8>) -> Location) -> Self {
        if self.location != Location::Unknown {
            return self;
        }
        Self { location: locate(self.whole().map(|bytes| bytes.start.cast_const())), ..self }
    }

    /// Its bytes, if they are in one piece and known to be on the host.
    #[inline(always)]
    pub fn on_host(self) -> Option<Bytes> {
        self.whole().filter(|_| self.location == Location::Host)
    }

    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.count == 0
    }

    /// A stream delivers a multiple of this many bytes.
    pub fn unit(self) -> usize {
        self.whole().map_or(1, |_| ((self.datatype >> UCP_DATATYPE_SHIFT) as usize).max(1))
    }

    fn parts(self) -> Result<Parts> {
        let list = match (self.whole(), self.datatype & UCP_DATATYPE_CLASS_MASK) {
            (Some(bytes), _) => smallvec![bytes],
            (None, UCP_DATATYPE_CONTIG) => return Err(invalid("a buffer is longer than memory")),
            (None, UCP_DATATYPE_IOV) if self.count == 0 => SmallVec::new(),
            (None, UCP_DATATYPE_IOV) => {
                // SAFETY: `ucp_dt_iov_t` is laid out as `Bytes` is, and there are `count` of them.
                unsafe { std::slice::from_raw_parts(self.start.cast(), self.count) }.into()
            }
            _ => return Err(unsupported("strided datatypes, or scatter-gather lists of keys")),
        };
        Ok(Parts { list, location: self.location, staging: Staging::default() })
    }

    /// Starts packing or unpacking, if it is generic.
    fn start(self, packs: bool) -> Option<Conversion> {
        // SAFETY: the handle is one that `ucp_dt_create_generic` gave, and the functions are the caller's own.
        unsafe {
            let Generic { ops, context } = *generic_of(self.datatype)?;
            let state = if packs {
                (ops.start_pack)(context, self.start, self.count)
            } else {
                (ops.start_unpack)(context, self.start, self.count)
            };
            Some(Conversion { ops, state, len: (ops.packed_size)(state) })
        }
    }

    pub fn packed_len(self) -> Result<usize> {
        let Some(conversion) = self.start(true) else { return Ok(self.parts()?.len()) };
        Ok(conversion.finish())
    }

    pub fn source(self) -> Result<Parts> {
        Ok(self.source_unless(|_, _| false)?.unwrap_or_default())
    }

    /// The same, unless it is generic and `take` takes it. That is given the packed length, and a way to pack.
    #[inline(always)]
    pub fn source_unless(
        self,
        take: impl FnOnce(usize, &mut dyn FnMut(Bytes) -> bool) -> bool,
    ) -> Result<Option<Parts>> {
        let Some(conversion) = self.start(true) else { return self.parts().map(Some) };
        let mut packed = Ok(());
        let is_taken = take(conversion.len, &mut |room| {
            packed = conversion.pack(room);
            packed.is_ok()
        });
        let stage =
            || Parts::staged(conversion.len).and_then(|parts| conversion.pack(parts.list[0]).map(|()| parts));
        let source = packed.and_then(|()| (!is_taken).then(stage).transpose());
        conversion.finish();
        source
    }

    pub fn sink(self) -> Result<Sink> {
        let Some(conversion) = self.start(false) else {
            return Ok(Sink { parts: self.parts()?, conversion: None });
        };
        match Parts::staged(conversion.len) {
            Ok(parts) => Ok(Sink { parts, conversion: Some(conversion) }),
            Err(status) => {
                conversion.finish();
                Err(status)
            }
        }
    }
}

/// Memory that is valid for as long as this is kept, and the caller's operation has not ended.
#[derive(Default)]
pub struct Parts {
    pub list: SmallVec<[Bytes; 2]>,
    pub location: Location,
    /// Our own bytes among them.
    staging: Staging,
}

impl Parts {
    fn staged(len: usize) -> Result<Self> {
        let mut staging = Staging::new(len, LINE_BYTES)?;
        Ok(Self { list: smallvec![staging.bytes()], location: Location::Host, staging })
    }

    pub fn len(&self) -> usize {
        self.list.iter().fold(0, |sum, part| sum.saturating_add(part.len))
    }

    /// Its bytes, if they are in one piece and known to be on the host.
    pub fn on_host(&self) -> Option<Bytes> {
        if let ([only], Location::Host) = (&self.list[..], self.location) { Some(*only) } else { None }
    }

    /// With a copy of `more` behind.
    pub fn followed_by(mut self, more: &[u8]) -> Result<Self> {
        if more.is_empty() {
            return Ok(self);
        }
        // SAFETY: only a packed source has staging already, and packing has filled it.
        let packed = unsafe { self.staging.filled(usize::MAX) };
        let mut joined = Staging::copy_of(&[packed, more], 1)?;
        if !packed.is_empty() {
            self.list.clear();
        }
        self.list.push(joined.bytes());
        let location = if self.location == Location::Device { Location::Unknown } else { self.location };
        Ok(Self { list: self.list, location, staging: joined })
    }

    pub fn post(&self, mut post: Post) -> Post {
        post.location = self.location;
        post
    }
}

/// A generic datatype's state. Dropping it calls nothing, since a program that destroys a worker with operations
/// pending has often freed what `finish` would touch.
struct Conversion {
    ops: ucp_generic_dt_ops_t,
    state: *mut c_void,
    len: usize,
}

impl Conversion {
    fn pack(&self, room: Bytes) -> Result {
        let mut done = 0;
        while done < room.len {
            // SAFETY: the function is the caller's own, and the rest of the room is ours.
            match unsafe { (self.ops.pack)(self.state, done, room.start.add(done), room.len - done) } {
                0 => return Err(invalid("a generic datatype packed fewer bytes than its packed size")),
                packed => done += packed,
            }
        }
        Ok(())
    }

    /// Returns its length.
    fn finish(self) -> usize {
        // SAFETY: the state is used no more.
        unsafe { (self.ops.finish)(self.state) };
        self.len
    }
}

/// Where received bytes go. Follow it with [`Sink::finish`].
pub struct Sink {
    pub parts: Parts,
    conversion: Option<Conversion>,
}

impl Sink {
    /// Whether there is nothing to keep, and nothing to finish.
    pub fn is_plain(&self) -> bool {
        self.conversion.is_none()
    }

    /// Copies bytes that fit.
    pub fn write(&self, raw: &mut Raw<'_>, offset: usize, bytes: &[u8]) -> Result {
        // SAFETY: see `Parts`.
        unsafe { raw.fill(&self.parts.list, offset, bytes, self.parts.post(Post::new(0))) }.map_err(explain)
    }

    /// The first `len` bytes of the parts have been filled.
    pub fn finish(self, len: usize) -> Result {
        let start = self.parts.list.first().map_or(std::ptr::null_mut(), |part| part.start);
        self.finish_from(Bytes::new(start, len))
    }

    /// The same for a generic datatype whose bytes are elsewhere. They fit.
    pub fn finish_from(self, Bytes { start, len }: Bytes) -> Result {
        let Some(conversion) = self.conversion else { return Ok(()) };
        // SAFETY: the function is the caller's own, and the bytes can be read.
        let unpack = || unsafe { (conversion.ops.unpack)(conversion.state, 0, start, len) };
        let status = if len > 0 { unpack() } else { UCS_OK };
        conversion.finish();
        check(status)
    }
}
