//! Mapped memory, and the keys by which peers reach it.

use std::cell::OnceCell;
use std::time::Duration;

use weftline::raw::{Bytes, Mapped};
use weftline::{Key, Peer, Rights};

use super::{File, Out};
use crate::abi::*;
use crate::context::{Context, Memory};
use crate::status::{Result, call, guard, invalid, unsupported};
use crate::worker::{Endpoint, Place, Worker};

/// Its owner's progress thread answers within milliseconds. With manual progress it may never.
const MAPPING_PATIENCE: Duration = Duration::from_secs(5);
/// The last word of a packed key. One whose memory local peers can map has the lowest bit set too.
const MARK: u64 = u64::from_le_bytes(*b"\0wl-key1");

/// The key, the address, the length and the mark, each in little-endian order.
pub type PackedKey = [[u8; 8]; 4];

/// `ucp_rkey_h`.
pub struct RemoteKey {
    key: Key,
    address: u64,
    len: u64,
    /// Whose it is, if it may be mapped.
    owner: Option<(*const Worker, Peer)>,
    mapped: OnceCell<Option<Mapped>>,
}

impl RemoteKey {
    #[inline(always)]
    pub fn at(&self, address: u64) -> Place {
        Place { key: self.key, address }
    }
}

fn rights_of(protection: u64) -> Rights {
    match (protection & UCP_MEM_MAP_PROT_REMOTE_READ != 0, protection & UCP_MEM_MAP_PROT_REMOTE_WRITE != 0) {
        (true, true) => Rights::ALL,
        (true, false) => Rights::READ,
        (false, true) => Rights::WRITE,
        (false, false) => Rights::NONE,
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_mem_map(
    context: &Context,
    params: Masked<'_, ucp_mem_map_params_t>,
    handle: Out<'_, *const Memory>,
) -> Status {
    call(|| {
        if params.has(UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER) {
            return Err(unsupported("exported memory handles"));
        }
        let len = get!(params.length if UCP_MEM_MAP_PARAM_FIELD_LENGTH)
            .ok_or_else(|| invalid("ucp_mem_map needs a length"))?;
        let address = get!(params.address if UCP_MEM_MAP_PARAM_FIELD_ADDRESS).unwrap_or_default();
        let flags = get!(params.flags if UCP_MEM_MAP_PARAM_FIELD_FLAGS).map_or(0, u64::from);
        let rights = get!(params.prot if UCP_MEM_MAP_PARAM_FIELD_PROT)
            .map_or(Rights::ALL, |prot| rights_of(prot.into()));
        let stated = get!(params.memory_type if UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE)
            .filter(|&it| it <= UCS_MEMORY_TYPE_ROCM_MANAGED);
        let (allocates, is_fixed) = (flags & UCP_MEM_MAP_ALLOCATE != 0, flags & UCP_MEM_MAP_FIXED != 0);
        if len > 0 && (address.is_null() && (is_fixed || !allocates) || is_fixed && !allocates) {
            return Err(invalid(
                "ucp_mem_map needs an address or UCP_MEM_MAP_ALLOCATE, and for UCP_MEM_MAP_FIXED both",
            ));
        } else if allocates && stated.is_some_and(|stated| stated != UCS_MEMORY_TYPE_HOST) {
            return Err(unsupported("allocating GPU memory"));
        }
        // SAFETY: the caller vouches for its memory, and gives up what is at a fixed address.
        let memory = unsafe {
            match (len, allocates) {
                (0, _) => Memory::given(Bytes::new(std::ptr::null(), 0), UCS_MEMORY_TYPE_HOST, rights),
                (_, true) => Memory::allocate(len, is_fixed.then_some(address), rights),
                (_, false) => Memory::given(
                    Bytes::new(address, len),
                    stated.map_or_else(|| context.memory_type_at(address), Ok)?,
                    rights,
                ),
            }
        };
        handle.write(context.map(memory?)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_mem_unmap(context: &Context, memory: *const Memory) -> Status {
    call(|| {
        // SAFETY: it is a handle. It comes as no reference, since this call frees it.
        context.unmap(unsafe { (*memory).key });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_mem_query(memory: &Memory, attr: Masked<'_, ucp_mem_attr_t>) -> Status {
    set!(attr.address = std::ptr::with_exposed_provenance_mut(memory.address), if UCP_MEM_ATTR_FIELD_ADDRESS);
    set!(attr.length = memory.len, if UCP_MEM_ATTR_FIELD_LENGTH);
    set!(attr.mem_type = memory.memory_type, if UCP_MEM_ATTR_FIELD_MEM_TYPE);
    UCS_OK
}

/// Advice may be ignored.
#[unsafe(no_mangle)]
extern "C" fn ucp_mem_advise(_context: &Context, _memory: &Memory, _params: *const c_void) -> Status {
    UCS_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_mem_print_info(_size: *const c_char, _context: &Context, file: File) {
    guard((), || file.print("Weftline allocates shared segments, which peers on this host map."));
}

pub fn pack(memory: &Memory, packed: Out<'_, Box<PackedKey>>, len: Out<'_, usize>) -> Status {
    let words = [
        memory.key.to_bits(),
        memory.address as u64,
        memory.len as u64,
        MARK | u64::from(memory.is_shared()),
    ];
    packed.write(Box::new(words.map(u64::to_le_bytes)));
    len.write(size_of::<PackedKey>());
    UCS_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_memh_pack(
    memory: &Memory,
    params: Masked<'_, ucp_memh_pack_params_t>,
    packed: Out<'_, Box<PackedKey>>,
    len: Out<'_, usize>,
) -> Status {
    if get!(params.flags if UCP_MEMH_PACK_PARAM_FIELD_FLAGS)
        .is_some_and(|flags| flags & UCP_MEMH_PACK_FLAG_EXPORT != 0)
    {
        return unsupported("exported memory handles");
    }
    pack(memory, packed, len)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_memh_buffer_release(_packed: Option<Box<PackedKey>>, _params: *const c_void) {}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_rkey_unpack(
    endpoint: &Endpoint,
    packed: &PackedKey,
    key: Out<'_, Box<RemoteKey>>,
) -> Status {
    call(|| {
        let [bits, address, len, mark] = packed.map(u64::from_le_bytes);
        if mark & !1 != MARK {
            return Err(invalid("a packed key is not Weftline's, or has been damaged"));
        }
        let (worker, _entered) = (endpoint.worker(), endpoint.worker().enter());
        let is_mappable = |&peer: &Peer| mark & 1 != 0 || peer == worker.own_peer;
        let owner = endpoint.open_peer().filter(is_mappable).map(|peer| (std::ptr::from_ref(worker), peer));
        if mark & 1 != 0 && len > 0 {
            endpoint.ask_for_mapping(Place { key: Key::from_bits(bits), address });
        }
        key.write(Box::new(RemoteKey {
            key: Key::from_bits(bits),
            address,
            len,
            owner,
            mapped: OnceCell::new(),
        }));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_destroy(_key: Option<Box<RemoteKey>>) {}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_compare(
    _worker: &Worker,
    left: &RemoteKey,
    right: &RemoteKey,
    _params: *const c_void,
    order: Out<'_, c_int>,
) -> Status {
    order.write(left.key.to_bits().cmp(&right.key.to_bits()) as c_int);
    UCS_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_ptr(key: &RemoteKey, address: u64, pointer: Out<'_, *mut u8>) -> Status {
    call(|| start_of(key, address).map(|start| _ = pointer.write(start)))
}

fn start_of(key: &RemoteKey, address: u64) -> Result<*mut u8> {
    let (worker, peer) = key.owner.ok_or(UCS_ERR_UNREACHABLE)?;
    let offset =
        address.checked_sub(key.address).filter(|&offset| offset < key.len).ok_or(UCS_ERR_INVALID_ADDR)?;
    // SAFETY: a key is destroyed before its endpoint is.
    let worker = unsafe { &*worker };
    if peer == worker.own_peer {
        return Ok(std::ptr::with_exposed_provenance_mut(address as usize));
    }
    let _entered = worker.enter();
    let map = || worker.raw().map(weftline::Remote::new(peer, key.key).at(key.address), MAPPING_PATIENCE);
    let bytes = key.mapped.get_or_init(map).as_ref().ok_or(UCS_ERR_UNREACHABLE)?.bytes;
    (offset < bytes.len as u64).then(|| bytes.start.wrapping_add(offset as usize)).ok_or(UCS_ERR_INVALID_ADDR)
}
