//! A caller's buffer, with its datatype, as the parts that the raw layer takes.
//!
//! A generic datatype is packed whole when it is sent, and unpacked whole once it has come. So its functions run only
//! within the caller's own calls.

use smallvec::{SmallVec, smallvec};
use weftline::raw::{Bytes, Location, Post, Raw};

use crate::abi::*;
use crate::context::location_of;
use crate::staging::Staging;
use crate::status::{Result, check, explain, invalid, unsupported};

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
        let Some(conversion) = self.start(true) else { return self.parts() };
        let packed =
            Parts::staged(conversion.len).and_then(|parts| conversion.pack(parts.list[0]).map(|()| parts));
        conversion.finish();
        packed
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
        let mut staging = Staging::new(len)?;
        Ok(Self {
            list: smallvec![Bytes::new(staging.0.as_mut_ptr(), len)],
            location: Location::Host,
            staging,
        })
    }

    pub fn len(&self) -> usize {
        self.list.iter().fold(0, |sum, part| sum.saturating_add(part.len))
    }

    /// Its bytes, if they are in one piece and known to be on the host.
    pub fn on_host(&self) -> Option<Bytes> {
        if let ([only], Location::Host) = (&self.list[..], self.location) { Some(*only) } else { None }
    }

    /// With a copy of `more` behind.
    pub fn followed_by(mut self, more: &[u8]) -> Self {
        if more.is_empty() {
            return self;
        } else if self.staging.0.capacity() == 0 {
            self.staging.0 = more.to_vec();
            self.list.push(Bytes::new(self.staging.0.as_ptr(), more.len()));
        } else {
            // SAFETY: only a packed source has staging already, and packing has filled it.
            unsafe { self.staging.0.set_len(self.list[0].len) };
            self.staging.0.extend_from_slice(more);
            self.list[0] = Bytes::new(self.staging.0.as_ptr(), self.staging.0.len());
        }
        if self.location == Location::Device {
            self.location = Location::Unknown;
        }
        self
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
        let Some(conversion) = self.conversion else { return Ok(()) };
        // SAFETY: the function is the caller's own, and the bytes are ours.
        let unpack =
            || unsafe { (conversion.ops.unpack)(conversion.state, 0, self.parts.list[0].start, len) };
        let status = if len > 0 { unpack() } else { UCS_OK };
        conversion.finish();
        check(status)
    }
}
