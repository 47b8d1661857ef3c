//! Passive endpoints, which turn requests to connect into events.
//!
//! A connection is a channel between two Weftline endpoints of its own. The passive endpoint only
//! tells the client which endpoint the server has made for it.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use weftline::{Address, Peer};
use weftline_sys::descriptor::{AsFd, OwnedFd};

use super::connection_data::{connection_data, connection_option};
use super::eq::Eq;
use crate::abi::*;
use crate::boundary::*;
use crate::eq::{Event, Events, Source, Subject};
use crate::fabric::Fabric;
use crate::info::{Info, any_address};
use crate::lock::lock;
use crate::name::{Name, is_socket_format};
use crate::port::{Port, Topic};

struct Passive {
    port: Port,
    info: Info,
    subject: Subject,
    /// With the descriptor that it watches.
    events: Option<(Arc<Events>, OwnedFd)>,
    listening: bool,
    /// The handles of the requests that have had no answer.
    requests: HashSet<usize>,
}

#[derive(Clone)]
pub struct Pep {
    state: Arc<Mutex<Passive>>,
    _fabric: Arc<Fabric>,
}

/// The `handle` in the `fi_info` of an `FI_CONNREQ`.
pub struct Request {
    pep: Pep,
    client: Peer,
    name: Name,
}

impl Private for Pep {
    type Public = fid_pep;
    const CLASS: usize = FI_CLASS_PEP;
    const OPS: &'static fi_ops = &fi_ops { bind, control, ..only_close(close) };
}

impl Private for Request {
    type Public = fid;
    const CLASS: usize = FI_CLASS_CONNREQ;
    const OPS: &'static fi_ops = &only_close(close_request);
}

const OPS: &fi_ops_ep = &fi_ops_ep {
    size: size_of::<fi_ops_ep>(),
    cancel: absent2,
    getopt: connection_option,
    setopt,
    tx_ctx: absent5,
    rx_ctx: absent5,
    rx_size_left: absent1,
    tx_size_left: absent1,
};

const CM: &fi_ops_cm = &fi_ops_cm {
    size: size_of::<fi_ops_cm>(),
    setname,
    getname,
    getpeer: absent3,
    connect: absent4,
    listen,
    accept: absent3,
    reject,
    shutdown: absent2,
    join: absent5,
};

impl Source for Pep {
    fn progress(&self) {
        let passive = &mut *lock(&self.state);
        while let Some(completion) = passive.port.inner.raw().poll() {
            let note = passive.port.take_note(&completion).filter(|(_, note)| note.topic == Topic::Request);
            let (Some((client, note)), Some((events, _))) = (note, &passive.events) else { continue };
            let handle = Request { pep: self.clone(), client, name: note.name }
                .publish(Request::fid(std::ptr::null_mut()));
            passive.requests.insert(handle as usize);
            let info = Info {
                handle,
                source: Some(passive.port.name),
                destination: Some(note.name),
                ..passive.info
            };
            events.push(
                passive.subject,
                Event::Connection { kind: FI_CONNREQ, info: Some(info.into()), data: note.data },
            );
        }
        // A client that has left shows when its request is answered.
        while passive.port.inner.next_event().is_some() {}
    }

    fn arm(&self) -> bool {
        lock(&self.state).port.inner.arm()
    }
}

impl Pep {
    pub fn name(&self) -> Name {
        lock(&self.state).port.name
    }

    /// Takes a request that has had no answer. Any other handle is left untouched, and refused.
    fn take(&self, handle: *mut fid) -> Result<Request> {
        require(lock(&self.state).requests.remove(&(handle as usize)), FI_EINVAL)?;
        // SAFETY: it was among the requests, so `progress` published it and no one has freed it.
        Ok(unsafe { Request::free(handle) })
    }

    fn reject(&self, handle: *mut fid, data: &[u8]) -> Result<()> {
        let (request, passive) = (self.take(handle)?, &mut *lock(&self.state));
        // A client that has gone needs no answer.
        let _ = passive.port.send_note(request.client, Topic::Reject, passive.port.name, data);
        Ok(())
    }
}

impl Request {
    /// Hands the request with this handle over to the endpoint at `successor`, and frees it. Returns the
    /// client's address and name, and the name that it called. `None` if the handle is no request.
    ///
    /// # Safety
    /// `handle` is null or an open object.
    pub unsafe fn hand_over(handle: *mut fid, successor: Address) -> Result<Option<(Address, Name, Name)>> {
        // SAFETY: promised by the caller.
        let Some(pep) = (unsafe { Self::downcast(handle) }).map(|request| request.pep.clone()) else {
            return Ok(None);
        };
        let (request, port) = (pep.take(handle)?, &mut lock(&pep.state).port);
        // If the client has gone, the successor finds that out for itself.
        let _ = port.send_note(request.client, Topic::Moved, Name::Native(successor), &[]);
        Ok(port.inner.address_of(request.client).map(|client| (client, request.name, port.name)))
    }
}

pub unsafe extern "C" fn open(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    opened: *mut *mut fid_pep,
    context: *mut c_void,
) -> c_int {
    status(|| {
        // SAFETY: the caller's contract.
        let (fabric, info, opened) = unsafe { (Arc::<Fabric>::of(fabric), Info::read(info)?, &mut *opened) };
        require(info.endpoint.r#type == FI_EP_MSG, FI_EINVAL)?;
        let mut port = Port::open()?;
        if is_socket_format(info.format) {
            let any = SocketAddr::new(any_address(info.format), 0);
            port.listen(info.source.and_then(Name::socket).unwrap_or(any))?;
        }
        let passive = Passive {
            port,
            info,
            subject: Subject::default(),
            events: None,
            listening: false,
            requests: HashSet::new(),
        };
        let pep = Pep { state: Arc::new(Mutex::new(passive)), _fabric: fabric.clone() };
        *opened = pep.clone().publish(fid_pep { fid: Pep::fid(context), ops: OPS, cm: CM });
        lock(&pep.state).subject = Subject { handle: *opened as usize, context: context as usize };
        Ok(())
    })
}

unsafe extern "C" fn close(handle: *mut fid) -> c_int {
    status(|| {
        // SAFETY: the caller's contract.
        let pep = unsafe { Pep::free(handle) };
        let (subject, events) = {
            let mut passive = lock(&pep.state);
            (passive.subject, passive.events.take())
        };
        if let Some((events, descriptor)) = events {
            events.detach(subject);
            events.forget(subject);
            events.waiter.iter().for_each(|waiter| waiter.unwatch(descriptor.as_fd()));
        }
        let unanswered = lock(&pep.state).requests.clone();
        unanswered.into_iter().try_for_each(|request| pep.reject(request as *mut fid, &[]))
    })
}

unsafe extern "C" fn close_request(handle: *mut fid) -> c_int {
    // SAFETY: the caller's contract.
    status(|| unsafe { Request::of(handle) }.pep.clone().reject(handle, &[]))
}

unsafe extern "C" fn bind(handle: *mut fid, eq: *mut fid, _flags: u64) -> c_int {
    // SAFETY: the caller's contract.
    let (pep, eq) = unsafe { (Pep::of(handle), Eq::downcast(eq)) };
    status(|| {
        let (events, mut passive) = (&eq.ok_or(Errno(FI_EINVAL))?.events, lock(&pep.state));
        require(passive.events.is_none(), FI_EINVAL)?;
        let (subject, descriptor) = (passive.subject, passive.port.descriptor()?);
        events.waiter.iter().try_for_each(|waiter| waiter.watch(descriptor.as_fd()))?;
        passive.events = Some((events.clone(), descriptor));
        drop(passive);
        events.attach(subject, Box::new(pep.clone()));
        Ok(())
    })
}

/// Requests wait in memory, so any backlog is met.
extern "C" fn control(_pep: *mut fid, command: c_int, _argument: *mut c_void) -> c_int {
    if command == FI_BACKLOG { 0 } else { -FI_ENOSYS }
}

extern "C" fn setopt(
    _pep: *mut fid,
    _level: c_int,
    _option: c_int,
    _value: *const c_void,
    _len: usize,
) -> c_int {
    -FI_ENOPROTOOPT
}

unsafe extern "C" fn setname(pep: *mut fid, name: *mut c_void, len: usize) -> c_int {
    // SAFETY: the caller's contract.
    let (pep, name) = unsafe { (Pep::of(pep), slice(name.cast(), len)) };
    status(|| {
        let mut passive = lock(&pep.state);
        require(!passive.listening, FI_EOPBADSTATE)?;
        require(is_socket_format(passive.info.format), FI_EINVAL)?;
        passive.port.listen(Name::parse(name)?.socket().ok_or(Errno(FI_EINVAL))?)
    })
}

unsafe extern "C" fn getname(pep: *mut fid, buffer: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: the caller's contract.
    status(|| unsafe { copy_out(&Pep::of(pep).name().to_bytes(), buffer, len) })
}

unsafe extern "C" fn listen(pep: *mut fid_pep) -> c_int {
    status(|| {
        // SAFETY: the caller's contract.
        let mut passive = lock(unsafe { &Pep::of(pep).state });
        require(passive.events.is_some(), FI_ENOEQ)?;
        require(!std::mem::replace(&mut passive.listening, true), FI_EOPBADSTATE)?;
        passive.port.expect_note()
    })
}

unsafe extern "C" fn reject(pep: *mut fid_pep, request: *mut fid, data: *const c_void, len: usize) -> c_int {
    // SAFETY: the caller's contract.
    status(|| unsafe { Pep::of(pep).reject(request, connection_data(data, len)?) })
}
