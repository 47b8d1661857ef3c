//! Sends, receives and peeks, tagged or not.

use weftline::raw::{Bytes, Post};
use weftline::{Fault, Filter, Header, Level};

use super::{Descriptors, Endpoint, Flags, bare_entry, check_parts, level, post};
use crate::abi::*;
use crate::bound::Bound;
use crate::boundary::*;
use crate::cq::{Entry, Failed, Origin};
use crate::failure::Failure;
use crate::info::{RX_DEFAULT_FLAGS, TX_DEFAULT_FLAGS};
use crate::port::{TAGGED_SPACE, UNTAGGED_SPACE};

/// A send or a receive.
#[derive(Clone, Copy)]
pub struct Message<'a> {
    pub parts: &'a [Bytes],
    pub descriptors: Descriptors,
    pub address: fi_addr_t,
    pub tag: Option<u64>,
    /// A send's immediate data, or the bits of its tag that a receive ignores.
    pub word: u64,
    pub context: *mut c_void,
    pub flags: Flags,
}

impl Message<'_> {
    #[inline(always)]
    pub(super) fn kind_and_space(&self) -> (u64, u8) {
        if self.tag.is_some() { (FI_TAGGED, TAGGED_SPACE) } else { (FI_MSG, UNTAGGED_SPACE) }
    }
}

impl Endpoint {
    /// # Safety
    /// The caller's contract for the message's descriptors.
    #[inline(always)]
    unsafe fn post_of(&self, message: &Message<'_>, kind: u64, flags: u64) -> Post {
        let mut post = post(kind, flags, message.context);
        // SAFETY: promised by the caller.
        post.location = unsafe { self.location(message.descriptors, message.parts.len()) };
        post
    }

    /// # Safety
    /// The caller's contract for the message's memory.
    #[inline(always)]
    pub unsafe fn send(&mut self, bound: &mut Bound, message: Message<'_>) -> Result<()> {
        let flags = self.own.tx.flags(message.flags, TX_DEFAULT_FLAGS | FI_REMOTE_CQ_DATA)?;
        check_parts(message.parts, flags)?;
        let (peer, (kind, space)) = (self.peer(bound, message.address)?, message.kind_and_space());
        if self.open_accesses > 0 && self.info.tx.msg_order & (FI_ORDER_SAR | FI_ORDER_SAW) != 0 {
            return Err(Errno(FI_EAGAIN));
        }
        // An MPI may next wait outside libfabric, where nothing would send our copy.
        if self.port.is_manual && flags & FI_INJECT != 0 && !self.port.inner.raw().connect(peer)? {
            self.port.inner.raw().progress();
            return Err(Errno(FI_EAGAIN));
        }
        let mut header =
            Header::tag(message.tag.unwrap_or(0)).space(space).level(level(flags).unwrap_or(Level::Buffered));
        if flags & FI_REMOTE_CQ_DATA != 0 {
            header = header.data(message.word);
        }
        // SAFETY: promised by the caller.
        let post = unsafe { self.post_of(&message, kind | FI_SEND, flags) };
        // SAFETY: promised by the caller.
        let posted = unsafe { self.port.inner.raw().send(peer, header, message.parts, post) }?;
        self.has_sent = true;
        self.settle(bound, post, posted)
    }

    /// Takes a buffer from the shared receive context for each message that waits.
    pub fn take_from_pool(&mut self, bound: &mut Bound) {
        let Some(pool) = self.own.pool else { return };
        let (filter, mut raw) = (Filter::ANY.space(UNTAGGED_SPACE), self.port.inner.raw());
        let receives = &mut bound.pools[pool].receives;
        while !receives.is_empty()
            && matches!(raw.probe(filter), Ok(Some(_)))
            && let Some(receive) = receives.pop_front()
        {
            let post = post(FI_MSG | FI_RECV, receive.flags | self.own.rx.forced, receive.context);
            // SAFETY: whoever posted it to the pool vouched for its memory.
            unsafe { raw.recv(filter, &receive.parts, post) }.expect("the probe found the filter valid");
        }
    }

    #[inline(always)]
    fn filter(&mut self, bound: &Bound, message: &Message<'_>) -> Result<Filter> {
        let filter =
            Filter::tag(message.tag.unwrap_or(0)).mask(!message.word).space(message.kind_and_space().1);
        if message.address != FI_ADDR_UNSPEC && self.info.caps & FI_DIRECTED_RECV != 0 {
            return Ok(filter.peer(self.peer(bound, message.address)?));
        }
        require(self.own.enabled, FI_EOPBADSTATE).map(|()| filter)
    }

    /// # Safety
    /// The caller's contract for the message's memory.
    #[inline(always)]
    pub unsafe fn receive(&mut self, bound: &mut Bound, message: Message<'_>) -> Result<()> {
        let allowed = if message.tag.is_some() {
            FI_COMPLETION | FI_PEEK | FI_CLAIM | FI_DISCARD
        } else {
            RX_DEFAULT_FLAGS
        };
        // Some programs pass their sends' flags to their receives too.
        let flags =
            self.own.rx.flags(message.flags, allowed | FI_REMOTE_CQ_DATA | crate::info::LEVELS)? & allowed;
        check_parts(message.parts, 0)?;
        if flags & !FI_COMPLETION != 0 {
            // SAFETY: promised by the caller.
            return unsafe { self.receive_specially(bound, message, flags) };
        }
        let filter = self.filter(bound, &message)?;
        // SAFETY: promised by the caller.
        let post = unsafe { self.post_of(&message, message.kind_and_space().0 | FI_RECV, flags) };
        // SAFETY: promised by the caller.
        unsafe { self.port.inner.raw().recv(filter, message.parts, post) }?;
        Ok(())
    }

    /// # Safety
    /// The caller's contract for the message's memory.
    #[inline(never)]
    unsafe fn receive_specially(
        &mut self,
        bound: &mut Bound,
        message: Message<'_>,
        flags: u64,
    ) -> Result<()> {
        // SAFETY: promised by the caller.
        let post = unsafe { self.post_of(&message, message.kind_and_space().0 | FI_RECV, flags) };
        if flags & FI_PEEK != 0 {
            return self.peek(bound, &message, flags);
        } else if flags & FI_CLAIM != 0 {
            let claim = self.claims.remove(&(message.context as usize)).ok_or(Errno(FI_EINVAL))?;
            let parts = (flags & FI_DISCARD == 0).then_some(message.parts);
            // SAFETY: promised by the caller.
            unsafe { self.port.inner.raw().recv_claimed(claim, parts, post) }?;
        } else if let (&[buffer], true) = (message.parts, flags & FI_MULTI_RECV != 0) {
            let filter = self.filter(bound, &message)?;
            // SAFETY: promised by the caller.
            unsafe { self.port.inner.raw().recv_many(filter, buffer, self.min_multi_recv, post) }?;
        } else {
            return Err(Errno(FI_EINVAL));
        }
        Ok(())
    }

    /// A peek answers through the queue, whatever it finds.
    fn peek(&mut self, bound: &mut Bound, message: &Message<'_>, flags: u64) -> Result<()> {
        let (filter, queue) = (self.filter(bound, message)?, self.own.rx.queue.ok_or(Errno(FI_ENOCQ))?);
        let (context, mut raw) = (message.context as usize, self.port.inner.raw());
        require(flags & FI_CLAIM == 0 || !self.claims.contains_key(&context), FI_EINVAL)?;
        let found = match flags & (FI_CLAIM | FI_DISCARD) {
            0 => raw.probe(filter).map(|found| found.map(|envelope| (None, envelope))),
            _ => raw.claim(filter).map(|found| found.map(|(claim, envelope)| (Some(claim), envelope))),
        };
        let entry = bare_entry(FI_TAGGED | FI_RECV, context as u64);
        let (claim, envelope) = match found {
            Ok(Some(found)) => found,
            // Asking after a rank that has finished is no error in MPI.
            Ok(None) | Err(Fault::PeerFailed) => {
                let entry = Entry { tag: message.tag.unwrap_or(0), ..entry };
                let failure = Failure { errno: Errno(FI_ENOMSG), reason: String::new() };
                bound.queues[queue].push_failed(Failed { entry, lost: 0, failure }, Origin::Unknown);
                return Ok(());
            }
            Err(fault) => return Err(fault.into()),
        };
        match claim {
            Some(claim) if flags & FI_DISCARD != 0 => {
                // With no kind and no `FI_COMPLETION`, its end is neither counted nor reported.
                // SAFETY: a discard has no memory.
                unsafe { raw.recv_claimed(claim, None, post(0, 0, message.context)) }?;
            }
            Some(claim) => _ = self.claims.insert(context, claim),
            None => {}
        }
        let flags = entry.flags | envelope.data.map_or(0, |_| FI_REMOTE_CQ_DATA);
        let entry =
            Entry { flags, len: envelope.len, data: envelope.data.unwrap_or(0), tag: envelope.tag, ..entry };
        bound.queues[queue].push(entry, Origin::Peer(self.own.index, envelope.peer));
        Ok(())
    }
}
