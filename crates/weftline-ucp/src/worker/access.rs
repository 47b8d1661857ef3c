//! Puts, gets and atomics, and flushing them.

use std::cell::Cell;
use std::rc::Rc;

use weftline::limits::MAX_INJECT;
use weftline::raw::{AtomicOp, Bytes, Datatype, Location, Post, Raw, Waiting};
use weftline::{Key, Peer, Remote};

use super::Worker;
use super::endpoint::{AtClose, Endpoint, Start, State};
use super::fence::Reach;
use super::request::{Ending, Kind};
use crate::abi::*;
use crate::datatype::{Buffer, Parts};
use crate::status::{Outcome, Result, unsupported};

/// A place in a peer's region.
#[derive(Clone, Copy)]
pub struct Place {
    pub key: Key,
    pub address: u64,
}

pub struct Atomic {
    pub op: AtomicOp,
    pub datatype: Datatype,
    /// The operand, and then any value to compare.
    pub operands: [u8; 16],
    pub old: Option<Parts>,
}

/// Whether a call's caller is given a request. If not, a flush tells it of the end.
#[derive(Clone, Copy)]
pub enum Told<'a> {
    ByRequest(Param<'a>),
    ByFlush,
}

fn reach_of(parts: &Parts) -> Reach {
    if parts.len() <= MAX_INJECT && parts.location == Location::Host { Reach::Short } else { Reach::Long }
}

impl Endpoint {
    fn note_failure(&self, status: Status) {
        if self.unreported.get() == UCS_OK {
            self.unreported.set(status);
        }
    }

    /// Counts an access. Returns whether it must be fenced.
    #[inline(always)]
    fn admit(&self, reach: Reach) -> bool {
        let (worker, mut order) = (self.worker(), self.order.get());
        let waits = order.access(worker.fences.get(), reach);
        self.order.set(order);
        if !self.is_listed.replace(true) {
            worker.unflushed.borrow_mut().push(self.this.clone());
        }
        if waits {
            let _ = self.start_own(
                AtClose::Wait,
                |raw: &mut Raw<'_>, peer, post| raw.flush(peer, post),
                Self::note_failure,
            );
        }
        waits
    }

    #[inline(always)]
    fn access(&self, told: Told<'_>, reach: Reach, start: impl Start) -> Outcome {
        let start = fenced(self.admit(reach), start);
        match told {
            Told::ByRequest(param) => self.call(param, AtClose::Wait, start),
            Told::ByFlush => {
                Outcome::of(self.start_own(AtClose::Wait, start, Self::note_failure).err().unwrap_or(UCS_OK))
            }
        }
    }

    /// Does a put or a get with no call, if it can.
    #[inline(always)]
    pub fn copy_in_place(&self, peer: Peer, place: Place, bytes: Bytes, is_put: bool) -> bool {
        let remote = Remote::new(peer, place.key).at(place.address);
        // SAFETY: the caller vouches for the bytes.
        unsafe { self.worker().raw().copy_in_place(remote, bytes, is_put) }
    }

    pub fn put(&self, to: Place, buffer: Buffer, told: Told<'_>) -> Result<Outcome> {
        let parts = buffer.source()?;
        let (len, reach) = (parts.len(), reach_of(&parts));
        // SAFETY: the parts are kept until the put has ended.
        let put = move |raw: &mut Raw<'_>, peer, post| unsafe {
            raw.put(Remote::new(peer, to.key).at(to.address), None, &parts.list, None, parts.post(post))
        };
        Ok(match told {
            Told::ByRequest(param) if param.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) => {
                self.call_at_once(len, fenced(self.admit(reach), put))
            }
            _ => self.access(told, reach, put),
        })
    }

    pub fn get(&self, from: Place, buffer: Buffer, told: Told<'_>) -> Result<Outcome> {
        let sink = buffer.sink()?;
        if !sink.is_plain() {
            sink.finish(0)?;
            return Err(unsupported("gets into generic datatypes"));
        }
        let (reach, parts) = (reach_of(&sink.parts), sink.parts);
        // SAFETY: the caller keeps the parts until the get has ended.
        let get = move |raw: &mut Raw<'_>, peer, post| unsafe {
            raw.get(Remote::new(peer, from.key).at(from.address), None, &parts.list, parts.post(post))
        };
        Ok(match told {
            Told::ByRequest(param) if param.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) => {
                Outcome::of(UCS_ERR_NO_RESOURCE)
            }
            _ => self.access(told, reach, get),
        })
    }

    /// Has a peer on this host share a region, as it does at the first access. Puts that begin before it has done so
    /// go on as frames until they are flushed.
    pub fn ask_for_mapping(&self, start: Place) {
        let own = self.worker().shared();
        let theirs = self.open_peer().and_then(|peer| own.address_of(peer));
        if !theirs.is_some_and(|theirs| theirs.shares_host_with(&own.address()) && theirs != own.address()) {
            return;
        }
        let get = move |raw: &mut Raw<'_>, peer, post| {
            // SAFETY: it names no memory.
            unsafe { raw.get(Remote::new(peer, start.key).at(start.address), None, &[], post) }
        };
        let _ = self.start_own(AtClose::Cancel, get, |_, _| {});
    }

    pub fn atomic(
        &self,
        at: Place,
        Atomic { op, datatype, operands, old }: Atomic,
        told: Told<'_>,
    ) -> Outcome {
        self.access(told, Reach::Short, move |raw: &mut Raw<'_>, peer, post| {
            let (operands, post) =
                (&operands[..op.arity() * datatype.size()], old.as_ref().map_or(post, |old| old.post(post)));
            let (at, old) =
                (Remote::new(peer, at.key).at(at.address), old.as_ref().map(|old| &old.list[..] as &[Bytes]));
            // SAFETY: the caller keeps the place for the old value until the atomic has ended.
            unsafe { raw.atomic(at, (op, datatype, 1), operands, old, post) }
        })
    }

    fn is_flushed(&self) -> bool {
        self.order.get().unflushed().is_none()
            && self.state.get() == State::Open
            && self.unreported.get() == UCS_OK
    }

    /// Tells `then`, perhaps at once, when every access so far is visible and the endpoint has been accepted.
    pub fn flush(&self, then: impl FnOnce(&Self, Status) + 'static) {
        let covered = self.order.get().unflushed();
        let end = move |this: &Self, status| {
            let mut order = this.order.get();
            order.on_flushed(covered.unwrap_or(0));
            this.order.set(order);
            this.note_failure(status);
            then(this, this.unreported.replace(UCS_OK));
        };
        // Flushing a peer that has not been used would connect to it.
        if covered.is_none() && self.state.get() == State::Open {
            return end(self, UCS_OK);
        }
        let _ = self.start_own(AtClose::Wait, |raw: &mut Raw<'_>, peer, post| raw.flush(peer, post), end);
    }
}

#[inline(always)]
fn fenced(fence: bool, start: impl Start) -> impl Start {
    move |raw: &mut Raw<'_>, peer, mut post: Post| {
        post.fence = fence;
        start(raw, peer, post)
    }
}

impl Worker {
    pub fn fence(&self) {
        std::sync::atomic::fence(std::sync::atomic::Ordering::AcqRel);
        self.fences.set(self.fences.get() + 1);
    }

    pub fn flush_all(&self, param: Param<'_>) -> Outcome {
        let mut endpoints = Vec::new();
        // One stays listed until it is clean, so that a second flush waits for what the first does.
        self.unflushed.borrow_mut().retain(|endpoint| {
            let Some(endpoint) = endpoint.upgrade() else { return false };
            endpoint.is_listed.set(endpoint.order.get().unflushed().is_some());
            endpoints.extend(endpoint.is_listed.get().then(|| endpoint.clone()));
            endpoint.is_listed.get()
        });
        self.flush(&endpoints, param)
    }

    pub fn flush(&self, endpoints: &[Rc<Endpoint>], param: Param<'_>) -> Outcome {
        // Stores into mapped regions are not counted, and need no more than this.
        std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
        if endpoints.iter().all(|endpoint| endpoint.is_flushed()) {
            return self.done(param);
        }
        let request = self.request(Kind::Send, param);
        self.blocked.set(Some(Waiting::Flushing));
        // How many have yet to end, this call among them, and the first failure.
        let left = Rc::new(Cell::new((endpoints.len() + 1, UCS_OK)));
        let count_down = |left: &Cell<(usize, Status)>, status| {
            let (count, first) = left.get();
            left.set((count - 1, if first == UCS_OK { status } else { first }));
            (count == 1).then(|| Ending::of(left.get().1))
        };
        for endpoint in endpoints {
            let left = left.clone();
            endpoint.flush(move |endpoint, status| {
                count_down(&left, status)
                    .into_iter()
                    .for_each(|ending| endpoint.worker().finish(request, ending));
            });
        }
        count_down(&left, UCS_OK).map_or(request.outcome(), |ending| self.finish_now(request, param, ending))
    }
}
