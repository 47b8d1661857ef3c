//! The transfers that an MPI makes by the million: one piece of host memory, on an endpoint with one queue and
//! no counter, with no flag that asks for more.
//!
//! Each function tries its work with no call, and has changed nothing if it declines.

use weftline::raw::{Ahead, Bytes, Reach};
use weftline::{Filter, Header};

use super::{Endpoint, Flags, Message, entry_of, post};
use crate::abi::*;
use crate::cq::Reader;
use crate::info::{MAX_MESSAGE_BYTES, TX_DEFAULT_FLAGS};

impl Endpoint {
    pub(super) fn may_be_plain(&self) -> bool {
        let own = &self.own;
        !self.attentive && own.counted == 0 && own.tx.queue.is_some() && own.tx.queue == own.rx.queue
    }

    #[inline(always)]
    unsafe fn plain_bytes(&self, message: &Message<'_>) -> Option<Bytes> {
        // SAFETY: promised by the caller.
        let location = unsafe { self.location(message.descriptors, message.parts.len()) };
        let &[bytes] = message.parts else { return None };
        (self.is_plain && location == weftline::raw::Location::Host).then_some(bytes)
    }

    /// # Safety
    /// As for [`Endpoint::send`].
    #[inline(always)]
    pub unsafe fn send_plainly(&mut self, message: Message<'_>) -> Option<()> {
        // SAFETY: promised by the caller.
        let bytes = unsafe { self.plain_bytes(&message) }?;
        let flags = self.own.tx.flags(message.flags, TX_DEFAULT_FLAGS | FI_REMOTE_CQ_DATA).ok()?;
        if flags & (FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE) != 0
            || self.open_accesses > 0
        {
            return None;
        }
        let (peer, (kind, space)) = (self.directory.known(message.address)?, message.kind_and_space());
        let mut header = Header::tag(message.tag.unwrap_or(0)).space(space);
        if message.flags.has_data() {
            header = header.data(message.word);
        }
        let post = (flags & FI_COMPLETION != 0).then(|| post(kind | FI_SEND, FI_COMPLETION, message.context));
        // SAFETY: promised by the caller.
        let sent = unsafe { self.port.inner.raw().send_now(Reach::Line, (peer, header), bytes, post) };
        self.has_sent = true;
        sent.then_some(())
    }

    /// # Safety
    /// As for [`Endpoint::receive`].
    #[inline(always)]
    pub unsafe fn receive_plainly(&mut self, message: Message<'_>) -> Option<()> {
        // SAFETY: promised by the caller.
        let room = unsafe { self.plain_bytes(&message) }.filter(|room| room.len <= MAX_MESSAGE_BYTES)?;
        let flags = self.own.rx.flags(message.flags, FI_COMPLETION).ok()?;
        if flags & !(FI_COMPLETION | FI_MORE) != 0 {
            return None;
        }
        let (kind, space) = message.kind_and_space();
        let mut filter = Filter::tag(message.tag.unwrap_or(0)).mask(!message.word).space(space);
        if message.address != FI_ADDR_UNSPEC && self.info.caps & FI_DIRECTED_RECV != 0 {
            filter = filter.peer(self.directory.known(message.address)?);
        }
        let post = post(kind | FI_RECV, flags & FI_COMPLETION, message.context);
        // SAFETY: promised by the caller.
        unsafe { self.port.inner.raw().post_in_place(room, || (filter, post)) }.map(drop)
    }

    /// Gives the reader, which has room, the completions that are there, or else one that the next frame brings.
    #[inline(always)]
    pub fn read_plainly(&mut self, ahead: Ahead, reader: &mut Reader) {
        if self.is_plain && self.read_one(ahead, reader) {
            while !reader.is_full() && self.read_one(Ahead::Nowhere, reader) {}
        }
    }

    #[inline(always)]
    fn read_one(&mut self, ahead: Ahead, reader: &mut Reader) -> bool {
        let read = self.port.inner.raw().pop_labelled(
            ahead,
            |label| u64::from(label) & (FI_COMPLETION | FI_RMA | FI_ATOMIC) == FI_COMPLETION,
            #[inline(always)]
            |completion| reader.write(entry_of(completion)),
        );
        read.is_some()
    }
}

impl Flags {
    /// Whether a send has immediate data, which the calls that take no flags know without looking.
    #[inline(always)]
    fn has_data(self) -> bool {
        let (Self::Default(flags) | Self::Given(flags) | Self::Inject(flags)) = self;
        flags & FI_REMOTE_CQ_DATA != 0
    }
}
