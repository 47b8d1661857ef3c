//! `FI_EP_DGRAM`: each message is one UDP datagram with nothing added, as with libfabric's `udp` provider.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::SocketAddr;

use weftline::report::Report;
use weftline::{DatagramSocket, Fault};
use weftline_sys::descriptor::{AsFd, OwnedFd};
use weftline_sys::poll::PollSet;

use super::bare_entry;
use super::bindings::Bindings;
use super::messages::Message;
use crate::abi::*;
use crate::bound::Bound;
use crate::boundary::*;
use crate::cq::{Entry, Failed, Origin, Reader};
use crate::failure::{Failure, complain};
use crate::info::{DATAGRAM_TX_FLAGS, IOV_LIMIT, Info, any_address};
use crate::name::Name;
use crate::pool::{Receive, Receives};
use crate::port::{explain, reachable_ip};

pub struct Datagrams {
    pub own: Bindings,
    pub name: Name,
    socket: DatagramSocket,
    /// Watches the socket, unless `muted`.
    poller: PollSet,
    /// Datagrams wait in the kernel until a receive is posted, and must wake no one meanwhile.
    muted: bool,
    receives: Receives,
    sent: weftline::Traffic,
    report: Option<Report>,
}

impl Drop for Datagrams {
    fn drop(&mut self) {
        if let Some(report) = &self.report {
            report.update(&[("datagram", self.sent)], true);
        }
    }
}

fn errno_of(error: &io::Error) -> Errno {
    Errno(weftline_sys::c_library::errno_of(error).unwrap_or(FI_EINVAL))
}

/// Returns the socket, and the name under which peers reach it.
fn bind(mut at: SocketAddr) -> Result<(DatagramSocket, Name)> {
    let mut named = at;
    if at.ip().is_unspecified() {
        named.set_ip(reachable_ip(&weftline::Endpoint::open().map_err(explain)?, at));
    }
    let bound = DatagramSocket::bind(at).and_then(|socket| {
        at = socket.local_addr()?;
        Ok(socket)
    });
    let socket =
        bound.map_err(|error| complain(errno_of(&error).0, format_args!("cannot bind {at}: {error}")))?;
    named.set_port(at.port());
    Ok((socket, Name::Socket(named)))
}

impl Datagrams {
    pub fn new(info: &Info) -> Result<Self> {
        let own = Bindings::new(info)?;
        require(
            own.tx.defaults & !DATAGRAM_TX_FLAGS == 0 && own.rx.defaults & !FI_COMPLETION == 0,
            FI_EBADFLAGS,
        )?;
        let any = SocketAddr::new(any_address(info.format), 0);
        let (socket, name) = bind(info.source.and_then(Name::socket).unwrap_or(any))?;
        let poller = PollSet::new()?;
        Ok(Self {
            own,
            name,
            socket,
            poller,
            muted: true,
            receives: Receives::default(),
            sent: Default::default(),
            report: Report::start("libfabric"),
        })
    }

    pub fn set_name(&mut self, at: SocketAddr) -> Result<()> {
        if self.name != Name::Socket(at) {
            (self.socket, self.name) = bind(at)?;
        }
        Ok(())
    }

    pub fn descriptor(&self) -> Result<OwnedFd> {
        Ok(self.poller.as_fd().try_clone_to_owned()?)
    }

    /// # Safety
    /// The caller's contract for the message's memory.
    pub unsafe fn send(&mut self, bound: &mut Bound, message: Message<'_>) -> Result<()> {
        let flags = self.own.tx.flags(message.flags, DATAGRAM_TX_FLAGS)?;
        let table = self.own.table.filter(|_| self.own.enabled).ok_or(Errno(FI_EOPBADSTATE))?;
        let to = bound.tables[table].name(message.address)?.socket().ok_or(Errno(FI_EINVAL))?;
        require(message.parts.len() <= IOV_LIMIT, FI_EINVAL)?;
        let len = super::total_len(message.parts);
        require(len <= DatagramSocket::MAX_BYTES, FI_EMSGSIZE)?;
        let mut parts = [IoSlice::new(&[]); IOV_LIMIT];
        for (to, part) in parts.iter_mut().zip(message.parts) {
            // SAFETY: promised by the caller.
            *to = IoSlice::new(unsafe { slice(part.start, part.len) });
        }
        self.socket.send_vectored_to(&parts[..message.parts.len()], to)?;
        self.sent.messages_sent += 1;
        self.sent.bytes_sent += len as u64;
        self.own.count(bound, FI_SEND, true);
        if let Some(queue) = self.own.tx.queue.filter(|_| flags & FI_COMPLETION != 0) {
            bound.queues[queue].push(bare_entry(FI_MSG | FI_SEND, message.context as u64), Origin::Unknown);
        }
        Ok(())
    }

    /// # Safety
    /// The caller's contract for the message's memory.
    pub unsafe fn receive(&mut self, _: &mut Bound, message: Message<'_>) -> Result<()> {
        let flags = self.own.rx.flags(message.flags, FI_COMPLETION)?;
        require(self.own.enabled, FI_EOPBADSTATE)?;
        require(message.parts.len() <= IOV_LIMIT, FI_EINVAL)?;
        if self.muted && self.own.descriptor.is_some() {
            self.poller.add(&self.socket, 0)?;
            self.muted = false;
        }
        self.receives.push(Receive { parts: message.parts.to_vec(), context: message.context, flags });
        Ok(())
    }

    #[inline(never)]
    pub fn progress(&mut self, bound: &mut Bound, reader: &mut Reader) {
        while let Some(receive) = self.receives.front() {
            let mut parts: [_; IOV_LIMIT] = std::array::from_fn(|_| IoSliceMut::new(&mut []));
            for (to, part) in parts.iter_mut().zip(&receive.parts).filter(|(_, part)| part.len > 0) {
                // SAFETY: whoever posted the receive vouched for its memory.
                *to = IoSliceMut::new(unsafe { std::slice::from_raw_parts_mut(part.start, part.len) });
            }
            let Some(arrival) =
                self.socket.try_receive_vectored(&mut parts[..receive.parts.len()]).transpose()
            else {
                return;
            };
            let (reported, mut entry) =
                (receive.flags & FI_COMPLETION != 0, bare_entry(FI_MSG | FI_RECV, receive.context as u64));
            self.receives.pop_front();
            let arrival = match arrival {
                Ok(arrival) => arrival,
                Err(error) => {
                    let failure = Failure::new(errno_of(&error).0, error);
                    return self.fail(bound, reader, Failed { entry, lost: 0, failure }, Origin::Unknown);
                }
            };
            entry.len = arrival.len;
            if arrival.full_len > arrival.len {
                let (lost, failure) =
                    (arrival.full_len - arrival.len, Failure::new(FI_ETRUNC, Fault::Truncated));
                self.fail(bound, reader, Failed { entry, lost, failure }, self.origin(bound, arrival.from));
            } else {
                self.succeed(bound, reader, reported.then_some(entry), arrival.from);
            }
        }
    }

    fn origin(&self, bound: &Bound, from: SocketAddr) -> Origin {
        let known =
            self.own.table.and_then(|table| bound.tables[table].addresses_of(&Name::Socket(from)).first());
        known.map_or(Origin::Unknown, |&address| Origin::Address(address))
    }

    fn succeed(&self, bound: &mut Bound, reader: &mut Reader, entry: Option<Entry>, from: SocketAddr) {
        self.own.count(bound, FI_RECV, true);
        match self.own.rx.queue.zip(entry) {
            Some((queue, entry)) if reader.has_room_for(queue) => reader.write(entry),
            Some((queue, entry)) => {
                let origin = self.origin(bound, from);
                bound.queues[queue].push(entry, origin);
            }
            None => {}
        }
    }

    fn fail(&self, bound: &mut Bound, reader: &mut Reader, failed: Failed, origin: Origin) {
        self.own.count(bound, FI_RECV, false);
        if let Some(queue) = self.own.rx.queue {
            reader.pass(queue);
            bound.queues[queue].push_failed(failed, origin);
        }
    }

    /// Prepares to sleep.
    pub fn arm(&mut self, bound: &mut Bound) {
        self.progress(bound, &mut Reader::NONE.clone());
        if self.receives.is_empty() && !self.muted {
            self.muted = self.poller.remove(&self.socket).is_ok();
        }
        self.poller.refresh();
    }

    pub fn cancel(&mut self, bound: &mut Bound, context: *mut c_void) {
        if let Some(number) = self.receives.find(context) {
            self.receives.remove(number);
            let failure = Failure::new(FI_ECANCELED, Fault::Cancelled);
            let failed = Failed { entry: bare_entry(FI_MSG | FI_RECV, context as u64), lost: 0, failure };
            self.fail(bound, &mut Reader::NONE.clone(), failed, Origin::Unknown);
        }
    }
}
