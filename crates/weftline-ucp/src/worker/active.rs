//! Active messages: sending them, running their handlers, and the data that a handler keeps.

use std::mem::MaybeUninit;

use hashbrown::HashMap;
use weftline::raw::{Bytes, ClaimId, Reach};
use weftline::{Filter, Header, Level, Peer};

use super::Worker;
use super::block::{Kept, Payload};
use super::endpoint::{AtClose, Endpoint, send};
use super::note::{BODY_SPACE, MAX_HEADER_BYTES, Note, Topic};
use super::request::{Ending, Kind};
use crate::abi::*;
use crate::datatype::{Buffer, Parts};
use crate::status::{Outcome, Result, complain, invalid};

/// Data that would not fit one frame with its header goes by rendezvous, which spares it a copy.
pub const EAGER_BYTES: usize = Reach::Frame as usize;

/// Up to this length, copying the data to its header costs less than sending the two as a list.
const MOST_JOINED: usize = 2 << 10;

#[derive(Clone, Copy)]
pub enum Callback {
    New(ActiveCallback),
    Old(OldActiveCallback),
}

#[derive(Clone, Copy)]
pub struct Handler {
    pub callback: Callback,
    pub arg: *mut c_void,
    /// It may keep the data of any message.
    pub keeps_data: bool,
}

/// What a descriptor stands for.
pub enum Data {
    Here(Kept),
    /// The box gives it an address.
    AtSender(Box<ClaimId>),
}

#[derive(Default)]
pub struct Actives {
    /// By id.
    pub handlers: Vec<Option<Handler>>,
    /// By the address that the caller has.
    lent: HashMap<usize, Data>,
    /// By number, our sends of data that a handler may refuse, with the status that it did so with.
    offers: HashMap<u32, Option<Status>>,
    /// The data that our handlers have refused, by sender and number.
    refused: HashMap<(Peer, u32), ClaimId>,
    last_number: u32,
}

impl Actives {
    #[inline(always)]
    fn handler(&self, id: u16) -> Option<Handler> {
        *self.handlers.get(usize::from(id))?
    }
}

impl Endpoint {
    #[inline(always)]
    pub fn send_active(
        &self,
        id: c_uint,
        header: &[u8],
        buffer: Buffer,
        param: Param<'_>,
    ) -> Result<Outcome> {
        let id = u16::try_from(id).map_err(|_| invalid("an active message's id is over 65535"))?;
        if header.len() > MAX_HEADER_BYTES {
            return Err(invalid(format_args!("an active message's header is over {MAX_HEADER_BYTES} bytes")));
        }
        let connection = param.has_flag(UCP_AM_SEND_FLAG_REPLY).then_some(self.connection);
        let note = Note { id, len: header.len(), ..Note::new(Topic::Active, connection) };
        let is_eager = |len: usize| {
            param.has_flag(UCP_AM_SEND_FLAG_EAGER)
                || (!param.has_flag(UCP_AM_SEND_FLAG_RNDV) && len.saturating_add(header.len()) <= EAGER_BYTES)
        };
        if let (Some(peer), Some(data)) =
            (self.open_peer(), buffer.on_host().filter(|data| is_eager(data.len)))
            && self.worker().send_joined(peer, note.header(), data, header)
        {
            return Ok(self.worker().done(param));
        }
        let parts = buffer.source()?;
        self.post_active(note, header, is_eager(parts.len()), parts, param)
    }

    #[inline(never)]
    fn post_active(
        &self,
        note: Note,
        header: &[u8],
        is_eager: bool,
        parts: Parts,
        param: Param<'_>,
    ) -> Result<Outcome> {
        if !is_eager {
            return self.announce(note, header, parts, param);
        }
        let parts = parts.followed_by(header)?;
        if param.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
            return Ok(self.call_at_once(parts.len(), send(note.header(), parts)));
        }
        Ok(self.call(param, AtClose::Copy, send(note.header(), parts)))
    }

    fn announce(&self, note: Note, header: &[u8], data: Parts, param: Param<'_>) -> Result<Outcome> {
        if param.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
            return Err(UCS_ERR_NO_RESOURCE);
        }
        let (worker, header) = (self.worker(), Parts::default().followed_by(header)?);
        let number = worker.actives.borrow().last_number.wrapping_add(1);
        let body = send(Header::tag(number.into()).space(BODY_SPACE).level(Level::Matched), data);
        let request = worker.request(Kind::Send, param);
        self.start(request, AtClose::Copy, body).inspect_err(|_| worker.drop_request(request, param))?;
        let mut actives = worker.actives.borrow_mut();
        actives.last_number = number;
        actives.offers.insert(number, None);
        drop(actives);
        request.add_epilogue(move |worker, ending| {
            ending.status =
                worker.actives.borrow_mut().offers.remove(&number).flatten().unwrap_or(ending.status);
        });
        // It can fail only with its peer, and then the data does too.
        let note = Note { topic: Topic::Announcement, number, ..note };
        let _ = self.start_own(AtClose::Copy, send(note.header(), header), |_, _| {});
        Ok(request.outcome())
    }
}

impl Worker {
    /// Sends short data that has no header with no call, if it can.
    #[inline(always)]
    pub fn send_active_in_place(&self, peer: Peer, id: u16, data: Bytes) -> bool {
        let header = Note { id, ..Note::new(Topic::Active, None) }.header();
        // SAFETY: the caller vouches for the data.
        unsafe { self.raw().send_now(Reach::Line, (peer, header), data, None) }
    }

    /// Sends host memory with `more` behind it, if that can be done at once.
    #[inline(always)]
    fn send_joined(&self, peer: Peer, header: Header, data: Bytes, more: &[u8]) -> bool {
        let mut joined = [MaybeUninit::<u8>::uninit(); MOST_JOINED];
        let (start, len) = (joined.as_mut_ptr().cast::<u8>(), data.len.saturating_add(more.len()));
        // SAFETY: the caller vouches for the data, and both fit the room.
        unsafe {
            let bytes = if more.is_empty() {
                data
            } else if len <= MOST_JOINED {
                start.copy_from(data.start, data.len);
                start.add(data.len).copy_from(more.as_ptr(), more.len());
                Bytes::new(start, len)
            } else {
                return false;
            };
            self.raw().send_now(Reach::Line, (peer, header), bytes, None)
                || self.send_frame(peer, header, bytes)
        }
    }

    pub fn set_handler(&self, id: u16, handler: Option<Handler>) {
        let handlers = &mut self.actives.borrow_mut().handlers;
        handlers.resize(handlers.len().max(usize::from(id) + 1), None);
        handlers[usize::from(id)] = handler;
        self.expects_notes.set(true);
    }

    fn handler(&self, id: u16) -> Option<Handler> {
        let handler = self.actives.borrow().handler(id);
        if handler.is_none() {
            complain(UCS_OK, format_args!("dropped an active message, since no handler has its id, {id}"));
        }
        handler
    }

    #[inline(always)]
    fn run(
        &self,
        handler: Handler,
        (peer, note): (Peer, Note),
        header: &[u8],
        data: Bytes,
        attributes: u64,
    ) -> Status {
        let reply = note.connection.and_then(|connection| self.endpoint_for(peer, connection));
        let reply_ep = reply.as_ref().map_or(std::ptr::null(), |endpoint| endpoint.handle());
        let recv_attr = attributes | if reply.is_some() { UCP_AM_RECV_ATTR_FIELD_REPLY_EP } else { 0 };
        // SAFETY: the functions are the caller's own.
        unsafe {
            match handler.callback {
                Callback::New(run) => {
                    let param = ucp_am_recv_param_t { recv_attr, reply_ep };
                    run(handler.arg, header.as_ptr(), header.len(), data.start, data.len, &param)
                }
                Callback::Old(run) => run(
                    handler.arg,
                    data.start,
                    data.len,
                    reply_ep,
                    (attributes == UCP_AM_RECV_ATTR_FLAG_DATA).into(),
                ),
            }
        }
    }

    /// Whether it is for an end of a listener's connection that has been closed.
    fn is_unwanted(&self, peer: Peer, note: Note) -> bool {
        note.connection.is_some_and(|connection| self.endpoint_for(peer, connection).is_none())
    }

    /// Runs the handler of an active message, if that has one that keeps no data. Returns whether it did.
    #[inline(always)]
    pub(super) fn show_active(&self, peer: Peer, note: Note, bytes: &[u8]) -> bool {
        let handler = self.actives.borrow().handler(note.id).filter(|handler| !handler.keeps_data);
        let parts = bytes.len().checked_sub(note.len).map(|len| bytes.split_at(len));
        let (Topic::Active, Some(handler), Some((data, header))) = (note.topic, handler, parts) else {
            return false;
        };
        self.run(handler, (peer, note), header, Bytes::new(data.as_ptr(), data.len()), 0);
        true
    }

    pub(super) fn on_active(&self, peer: Peer, note: Note, payload: Payload<'_>) -> Option<()> {
        let len = payload.bytes().len().checked_sub(note.len).filter(|_| !self.is_unwanted(peer, note))?;
        if self.show_active(peer, note, payload.bytes()) {
            return Some(());
        }
        let handler = self.handler(note.id)?;
        let header = payload.bytes()[len..].to_vec();
        let mut kept = payload.keep(self.alignment).ok()?;
        kept.range.end = len;
        let data = Bytes::new(self.lend(Data::Here(kept)), len);
        if self.run(handler, (peer, note), &header, data, UCP_AM_RECV_ATTR_FLAG_DATA) != UCS_INPROGRESS {
            self.take_back(data.start);
        }
        Some(())
    }

    pub(super) fn on_announcement(&self, peer: Peer, note: Note, header: &[u8]) -> Option<()> {
        // Its sender may have withdrawn it.
        let body = Filter::tag(note.number.into()).peer(peer).space(BODY_SPACE);
        let (claim, envelope) = self.raw().claim(body).ok()??;
        let data = Bytes::new(self.lend(Data::AtSender(claim.into())), envelope.len);
        let status = match (!self.is_unwanted(peer, note)).then(|| self.handler(note.id)).flatten() {
            Some(handler @ Handler { callback: Callback::New(_), .. }) => {
                self.run(handler, (peer, note), header, data, UCP_AM_RECV_ATTR_FLAG_RNDV)
            }
            Some(_) => {
                invalid("a handler from ucp_worker_set_am_handler cannot take a message by rendezvous")
            }
            None => UCS_ERR_INVALID_PARAM,
        };
        // The handler may have received it, and a later descriptor may have the same address.
        let is_ours = |data: &Data| matches!(data, Data::AtSender(lent) if **lent == claim);
        if status == UCS_INPROGRESS
            || !self.actives.borrow().lent.get(&data.start.addr()).is_some_and(is_ours)
        {
            return Some(());
        } else if status == UCS_OK {
            self.release_data(data.start);
            return Some(());
        }
        // The data is dropped only once its sender has heard why, and has said so with a refusal of its own.
        self.take_back(data.start);
        self.actives.borrow_mut().refused.insert((peer, note.number), claim);
        self.send_note(
            peer,
            Note { id: status as u16, number: note.number, ..Note::new(Topic::Refusal, None) },
            &[],
        );
        Some(())
    }

    pub(super) fn on_refusal(&self, peer: Peer, note: Note) {
        if note.id == 0 {
            let claim = self.actives.borrow_mut().refused.remove(&(peer, note.number));
            return claim.into_iter().for_each(|claim| self.discard(claim));
        }
        if let Some(refusal) = self.actives.borrow_mut().offers.get_mut(&note.number) {
            *refusal = Some((note.id as Status).clamp(UCS_ERR_LAST + 1, -1));
        }
        self.send_note(peer, Note { id: 0, ..note }, &[]);
    }

    /// Drops the data that a peer which has gone was refused.
    pub(super) fn drop_refused(&self, peer: Peer) {
        let claims = Vec::from_iter(self.actives.borrow_mut().refused.extract_if(|key, _| key.0 == peer));
        claims.into_iter().for_each(|(_, claim)| self.discard(claim));
    }

    /// Returns the descriptor.
    pub fn lend(&self, data: Data) -> *mut u8 {
        let descriptor = match &data {
            Data::Here(kept) => kept.bytes().as_ptr(),
            Data::AtSender(claim) => std::ptr::from_ref(&**claim).cast(),
        };
        self.actives.borrow_mut().lent.insert(descriptor.addr(), data);
        descriptor.cast_mut()
    }

    fn take_back(&self, descriptor: *mut u8) -> Option<Data> {
        self.actives.borrow_mut().lent.remove(&descriptor.addr())
    }

    pub fn release_data(&self, descriptor: *mut u8) {
        if let Some(Data::AtSender(claim)) = self.take_back(descriptor) {
            self.discard(*claim);
        }
    }

    pub fn receive_data(&self, descriptor: *mut u8, buffer: Buffer, param: Param<'_>) -> Result<Outcome> {
        let kept = match self.take_back(descriptor) {
            Some(Data::Here(kept)) => kept,
            Some(Data::AtSender(claim)) => return self.receive_claimed(Kind::Length, *claim, buffer, param),
            None => {
                return Err(invalid(
                    "ucp_am_recv_data_nbx was given data that its handler was not told it may keep",
                ));
            }
        };
        let (sink, bytes) = (buffer.sink()?, kept.bytes());
        let written = if bytes.len() > sink.parts.len() {
            Err(UCS_ERR_MESSAGE_TRUNCATED)
        } else {
            sink.write(&mut self.raw(), 0, bytes).map(|()| bytes.len())
        };
        sink.finish(written.unwrap_or(0)).and(written)?;
        Ok(self.finish_now(self.request(Kind::Length, param), param, Ending::received(0, bytes.len())))
    }
}
