//! The functions that NCCL calls. They check and convert arguments, and stop panics.
//!
//! The safety condition of each is NCCL's contract. `tables` adapts them to each version's arguments.

use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};

use weftline::raw::Bytes;

use crate::abi::{self, Handle, Logger, Opaque, Status};
use crate::device::Properties;
use crate::error::{Error, Result};
use crate::log;
use crate::net::{Buffer, Direction, Net};

/// NCCL is given a key plus this, so that no object is null or `OPTIONAL_RECV_COMPLETION`.
const KEY_OFFSET: usize = 16;
/// The longest receive of the LL protocol with NCCL's default buffers.
const LL_STEP_BYTES: usize = 64 << 10;

static NET: Mutex<Net> = Mutex::new(Net::new());

/// For the calls that NCCL cannot be asked to repeat. No holder waits for a peer.
fn lock() -> MutexGuard<'static, Net> {
    // After a panic, NCCL must still be able to take its buffers back.
    NET.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs a call that NCCL repeats until it has a result. There is none while another thread has the lock.
fn attempt<T>(call: impl FnOnce(&mut Net) -> Result<Option<T>>) -> Result<Option<T>> {
    match NET.try_lock() {
        Ok(mut net) => call(&mut net),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Poisoned(_)) => Err(Error::Panic),
    }
}

/// Runs a call, logs its failure, and keeps a panic out of NCCL.
fn guard(name: &str, call: impl FnOnce() -> Result<()>) -> Status {
    match catch_unwind(AssertUnwindSafe(call)).unwrap_or(Err(Error::Panic)) {
        Ok(()) => abi::SUCCESS,
        Err(error) => {
            log::warn(format_args!("{name}: {error}"));
            error.status()
        }
    }
}

fn opaque(key: Option<usize>) -> Opaque {
    key.map_or(ptr::null_mut(), |key| ptr::without_provenance_mut(key + KEY_OFFSET))
}

fn key(object: Opaque) -> usize {
    object.addr().wrapping_sub(KEY_OFFSET)
}

/// # Safety
/// `pointer` is null, or valid during `'a`.
unsafe fn argument<'a, T>(pointer: *mut T, name: &str) -> Result<&'a mut T> {
    // SAFETY: as the caller says.
    unsafe { pointer.as_mut() }.ok_or_else(|| Error::argument(format!("the pointer to the {name} is null")))
}

fn check_device(device: c_int) -> Result<()> {
    if device == 0 { Ok(()) } else { Err(Error::argument(format!("there is no device {device}, only 0"))) }
}

fn buffer<Len: TryInto<c_int>>(data: *mut u8, len: Len, mr: Opaque) -> Result<Buffer> {
    // `test` gives the length back as an `int`.
    let Some(len) = len.try_into().ok().and_then(|len| usize::try_from(len).ok()) else {
        return Err(Error::argument("the length is negative, or 2 GiB or more"));
    };
    if data.is_null() && len > 0 {
        return Err(Error::argument(format!("the buffer of {len} bytes is null")));
    }
    Ok(Buffer { bytes: Bytes { start: data, len }, mr: key(mr) })
}

pub unsafe extern "C" fn init(logger: Logger) -> Status {
    guard("init", || {
        // SAFETY: NCCL's contract.
        unsafe { log::install(logger) };
        let opened = lock().current_port();
        if let Err(error) = &opened {
            // NCCL hides its log by default, and may now go on with another network.
            weftline::LogLine::complain(format_args!("the NCCL plug-in cannot start: {error}"));
        }
        opened.map(drop)
    })
}

pub extern "C" fn finalize(_context: Opaque) -> Status {
    guard("finalize", || {
        lock().update_reports();
        Ok(())
    })
}

pub unsafe extern "C" fn devices(count: *mut c_int) -> Status {
    guard("devices", || {
        // SAFETY: NCCL's contract.
        *unsafe { argument(count, "count") }? = 1;
        Ok(())
    })
}

pub unsafe extern "C" fn get_properties<P: Properties>(device: c_int, properties: *mut P) -> Status {
    guard("getProperties", || {
        check_device(device)?;
        // SAFETY: NCCL's contract.
        *unsafe { argument(properties, "properties") }? = P::new(lock().speed_mbps()?);
        Ok(())
    })
}

pub unsafe extern "C" fn listen(device: c_int, handle: *mut Handle, listener: *mut Opaque) -> Status {
    guard("listen", || {
        check_device(device)?;
        // SAFETY: NCCL's contract.
        let (handle, listener) = unsafe { (argument(handle, "handle")?, argument(listener, "listener")?) };
        let (key, bytes) = lock().listen()?;
        (*listener, *handle) = (opaque(Some(key)), bytes);
        Ok(())
    })
}

pub unsafe extern "C" fn connect(
    device: c_int,
    handle: *mut Handle,
    comm: *mut Opaque,
    _offload: *mut Opaque,
) -> Status {
    guard("connect", || {
        // SAFETY: NCCL's contract.
        let (handle, comm) = unsafe { (argument(handle, "handle")?, argument(comm, "connection")?) };
        // NCCL closes whatever it finds here after a failure.
        *comm = ptr::null_mut();
        check_device(device)?;
        *comm = opaque(attempt(|net| net.connect(handle))?);
        Ok(())
    })
}

pub unsafe extern "C" fn accept(listener: Opaque, comm: *mut Opaque, _offload: *mut Opaque) -> Status {
    guard("accept", || {
        // SAFETY: NCCL's contract.
        let comm = unsafe { argument(comm, "connection") }?;
        *comm = opaque(attempt(|net| net.accept(key(listener)))?);
        Ok(())
    })
}

pub unsafe extern "C" fn reg_mr(comm: Opaque, _: *mut u8, _: usize, kind: c_int, mr: *mut Opaque) -> Status {
    guard("regMr", || {
        if kind != abi::PTR_HOST {
            return Err(Error::argument(format!("memory of type {kind} is not host memory")));
        }
        // SAFETY: NCCL's contract.
        let mr = unsafe { argument(mr, "registration") }?;
        *mr = opaque(Some(lock().register(key(comm))?));
        Ok(())
    })
}

pub extern "C" fn dereg_mr(comm: Opaque, mr: Opaque) -> Status {
    guard("deregMr", || lock().deregister(key(comm), key(mr)))
}

/// NCCL's tag only chooses among grouped receives, which the device does not offer.
pub unsafe extern "C" fn isend<Len: TryInto<c_int>>(
    comm: Opaque,
    data: *mut u8,
    len: Len,
    _tag: c_int,
    mr: Opaque,
    request: *mut Opaque,
) -> Status {
    guard("isend", || {
        // SAFETY: NCCL's contract.
        let request = unsafe { argument(request, "request") }?;
        let buffer = buffer(data, len, mr)?;
        // SAFETY: NCCL's contract.
        *request = opaque(attempt(|net| unsafe { net.send(key(comm), buffer) })?);
        Ok(())
    })
}

/// `NAMES_LL` is whether this version of NCCL says which receives the GPU watches.
pub unsafe extern "C" fn irecv<Len: TryInto<c_int> + Copy, const NAMES_LL: bool>(
    comm: Opaque,
    count: c_int,
    data: *mut *mut u8,
    lens: *mut Len,
    _tags: *mut c_int,
    mrs: *mut Opaque,
    request: *mut Opaque,
) -> Status {
    guard("irecv", || {
        if count != 1 {
            return Err(Error::argument(format!("a receive has one buffer, not {count}")));
        }
        // SAFETY: NCCL's contract. Each array has `count` elements.
        let (data, len, mr) = unsafe {
            (*argument(data, "buffers")?, *argument(lens, "lengths")?, *argument(mrs, "registrations")?)
        };
        // SAFETY: NCCL's contract.
        let request = unsafe { argument(request, "request") }?;
        let buffer = buffer(data, len, mr)?;
        let is_watched = if NAMES_LL {
            request.addr() == abi::OPTIONAL_RECV_COMPLETION
        } else {
            buffer.bytes.len <= LL_STEP_BYTES
        };
        // SAFETY: NCCL's contract.
        *request = opaque(attempt(|net| unsafe { net.recv(key(comm), buffer, is_watched) })?);
        Ok(())
    })
}

/// Host memory needs no flush, which a null request says.
pub unsafe extern "C" fn iflush(
    _comm: Opaque,
    _count: c_int,
    _data: *mut *mut u8,
    _lens: *mut c_int,
    _mrs: *mut Opaque,
    request: *mut Opaque,
) -> Status {
    guard("iflush", || {
        // SAFETY: NCCL's contract.
        *unsafe { argument(request, "request") }? = ptr::null_mut();
        Ok(())
    })
}

pub unsafe extern "C" fn test(request: Opaque, done: *mut c_int, len: *mut c_int) -> Status {
    guard("test", || {
        // SAFETY: NCCL's contract. The length is optional.
        let (done, len) = unsafe { (argument(done, "result")?, len.as_mut()) };
        *done = 0;
        if let Some(moved) = attempt(|net| net.test(key(request)))? {
            *done = 1;
            if let Some(len) = len {
                *len = moved as c_int;
            }
        }
        Ok(())
    })
}

pub extern "C" fn close_send(comm: Opaque) -> Status {
    guard("closeSend", || lock().close_comm(key(comm), Direction::Send))
}

pub extern "C" fn close_recv(comm: Opaque) -> Status {
    guard("closeRecv", || lock().close_comm(key(comm), Direction::Recv))
}

pub extern "C" fn close_listen(listener: Opaque) -> Status {
    guard("closeListen", || lock().close_listener(key(listener)))
}

#[test]
fn a_panic_becomes_an_internal_error() {
    assert_eq!(guard("test", || panic!("a planted bug")), abi::INTERNAL_ERROR);
}
