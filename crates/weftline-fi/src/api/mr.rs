//! The calls on a memory region.

use std::sync::Arc;

use weftline::raw::{Bytes, Location, Registration};
use weftline::{Key, Rights};

use super::counter::Cntr;
use crate::abi::*;
use crate::boundary::*;
use crate::domain::Domain;
use crate::mr::Region;

struct Mr {
    domain: Arc<Domain>,
    key: u64,
    base: u64,
    /// Memory that only this process uses needs no registration.
    remote: bool,
}

impl Private for Mr {
    type Public = fid_mr;
    const CLASS: usize = FI_CLASS_MR;
    const OPS: &'static fi_ops = &fi_ops { bind, control, ..only_close(close) };
}

pub const OPS: &fi_ops_mr = &fi_ops_mr { size: size_of::<fi_ops_mr>(), reg, regv, regattr };

/// The descriptor of memory that a GPU's driver allocated. That of host memory is null.
const ON_GPU: *mut c_void = std::ptr::dangling_mut();

impl Mr {
    fn new(
        domain: &Arc<Domain>,
        (bytes, location): (Bytes, Location),
        access: u64,
        requested_key: u64,
    ) -> Result<Self> {
        // MPICH tries for the whole address space, where a wrong offset from a peer would crash us.
        require(bytes.len <= isize::MAX as usize && (bytes.len == 0 || !bytes.start.is_null()), FI_EINVAL)?;
        let key = match domain.mr_mode & FI_MR_PROV_KEY {
            0 => requested_key,
            _ => getrandom::u64().or(Err(Errno(FI_EIO)))?,
        };
        require(key != u64::MAX, FI_EKEYREJECTED)?;
        let rights = match (access & FI_REMOTE_READ != 0, access & FI_REMOTE_WRITE != 0) {
            (true, true) => Rights::ALL,
            (true, false) => Rights::READ,
            (false, true) => Rights::WRITE | Rights::ATOMIC,
            (false, false) => Rights::NONE,
        };
        let mut registration = Registration::new(rights);
        registration.location = location;
        registration.key = Some(Key::from_bits(key));
        registration.base = if domain.mr_mode & FI_MR_VIRT_ADDR != 0 { bytes.start as u64 } else { 0 };
        let remote = rights != Rights::NONE;
        if remote {
            domain.state.with(|state| state.open_region(key, Region { bytes, registration }))?;
        }
        Ok(Self { domain: domain.clone(), key, base: registration.base, remote })
    }
}

unsafe extern "C" fn reg(
    domain: *mut fid,
    start: *const c_void,
    len: usize,
    access: u64,
    offset: u64,
    requested_key: u64,
    flags: u64,
    opened: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    let only = iovec { iov_base: start.cast_mut(), iov_len: len };
    // SAFETY: the caller's contract is the same for both calls.
    unsafe { regv(domain, &only, 1, access, offset, requested_key, flags, opened, context) }
}

unsafe extern "C" fn regv(
    domain: *mut fid,
    mr_iov: *const iovec,
    iov_count: usize,
    access: u64,
    offset: u64,
    requested_key: u64,
    flags: u64,
    opened: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    let attributes = fi_mr_attr {
        mr_iov,
        iov_count,
        access,
        offset,
        requested_key,
        context,
        auth_key_size: 0,
        auth_key: std::ptr::null_mut(),
        iface: FI_HMEM_SYSTEM,
        device: 0,
    };
    // SAFETY: the caller's contract is the same for both calls.
    unsafe { regattr(domain, &attributes, flags, opened) }
}

unsafe extern "C" fn regattr(
    domain: *mut fid,
    attributes: *const fi_mr_attr,
    flags: u64,
    opened: *mut *mut fid_mr,
) -> c_int {
    // SAFETY: the caller's contract. Only these fields are read, since an old program's struct ends early.
    let (mr_iov, iov_count, access, offset, requested_key, context) = unsafe {
        let fi_mr_attr { mr_iov, iov_count, access, offset, requested_key, context, .. } = *attributes;
        (mr_iov, iov_count, access, offset, requested_key, context)
    };
    status(|| {
        // SAFETY: the caller's contract.
        let (domain, parts, opened) =
            unsafe { (Arc::<Domain>::downcast(domain), slice(mr_iov, iov_count), &mut *opened) };
        let (Some(domain), [only], 0) = (domain, parts, offset) else { return Err(Errno(FI_EINVAL)) };
        let has_gpus = domain.mr_mode & FI_MR_HMEM != 0;
        let allowed = FI_RMA_EVENT | if has_gpus { FI_HMEM_DEVICE_ONLY | FI_HMEM_HOST_ALLOC } else { 0 };
        require(flags & !allowed == 0, FI_EBADFLAGS)?;
        // SAFETY: a program that knows `FI_HMEM` has the longer struct.
        let interface = if has_gpus { unsafe { (*attributes).iface } } else { FI_HMEM_SYSTEM };
        let (location, mem_desc) = match interface {
            FI_HMEM_SYSTEM => (Location::Host, std::ptr::null_mut()),
            // Pinned and managed memory go by these names too.
            FI_HMEM_CUDA | FI_HMEM_ROCR => (Location::Unknown, ON_GPU),
            _ => return Err(Errno(FI_ENOSYS)),
        };
        let bytes = Bytes::new(only.iov_base.cast(), only.iov_len);
        let region = Mr::new(domain, (bytes, location), access, requested_key)?;
        let public = fid_mr { fid: Mr::fid(context), mem_desc, key: region.key };
        *opened = region.publish(public);
        Ok(())
    })
}

unsafe extern "C" fn close(region: *mut fid) -> c_int {
    status(|| {
        // SAFETY: the caller's contract.
        let region = unsafe { Mr::free(region) };
        if region.remote {
            region.domain.state.with(|state| state.close_region(region.key));
        }
        Ok(())
    })
}

/// `fi_mr_bind`, of a counter for the changes that peers make.
unsafe extern "C" fn bind(region: *mut fid, other: *mut fid, flags: u64) -> c_int {
    status(|| {
        // SAFETY: the caller's contract.
        let (region, counter) = unsafe { (Mr::of(region), Cntr::downcast(other).ok_or(Errno(FI_EINVAL))?) };
        require(flags == FI_REMOTE_WRITE, FI_EBADFLAGS)?;
        require(Arc::ptr_eq(&region.domain, &counter.member.domain), FI_EDOMAIN)?;
        counter.member.with(|state, index| {
            require(region.remote && !state.bound.region_counters.contains_key(&region.key), FI_EINVAL)?;
            state.bound.region_counters.insert(region.key, index);
            state.bound.counters[index].regions += 1;
            Ok(())
        })
    })
}

/// `fi_mr_enable`, which has nothing to do, and `fi_mr_raw_attr`: a raw key is the key's bytes.
unsafe extern "C" fn control(region: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
    status(|| {
        if command == FI_ENABLE {
            return Ok(());
        }
        require(command == FI_GET_RAW_MR, FI_ENOSYS)?;
        // SAFETY: the caller's contract for this command.
        unsafe {
            let (region, answer) = (Mr::of(region), *argument.cast::<fi_mr_raw_attr>());
            answer.base_addr.write(region.base);
            copy_out(&region.key.to_le_bytes(), answer.raw_key.cast(), answer.key_size)
        }
    })
}

/// `fi_mr_map_raw` and `fi_mr_unmap_key`.
pub unsafe extern "C" fn map_raw_key(_domain: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
    status(|| match command {
        FI_MAP_RAW_MR => {
            // SAFETY: the caller's contract for this command.
            let (raw, key) = unsafe {
                let request = *argument.cast::<fi_mr_map_raw>();
                (slice(request.raw_key, request.key_size), &mut *request.key)
            };
            *key = u64::from_le_bytes(raw.try_into().map_err(|_| Errno(FI_EINVAL))?);
            Ok(())
        }
        FI_UNMAP_KEY => Ok(()),
        _ => Err(Errno(FI_ENOSYS)),
    })
}
