//! Transfers: the bytes of a long message, put or get, moved between users' buffers.
//!
//! The side that has the bytes keeps an [`Op`], and the side that wants them a [`Landing`], under one
//! id. The wanting side drives: it fetches with the ticket if its link can, pulls what is left as
//! bulk, and pulls again what a dead path may have lost. So bulk needs no numbers and no copies.

use std::ops::Range;

use weftline_link::{Chunk, Direct, Fetch, Flow, Link, PathId, Span, SpanMut};
use weftline_trace::hook::Origin;

use crate::channel::{Channel, Op, Violation};
use crate::device::Stage;
use crate::engine::Common;
use crate::frame::{Extent, Frame};
use crate::memory::with_parts;
use crate::ranges::Ranges;
use crate::receive::{Incoming, Receive};
use crate::{Fault, Kind, Target, traced};

/// Set in the id of a get's transfer, which its initiator numbered but its target sends.
pub(crate) const SERVED: u64 = 1 << 63;
/// The most that one pump fetches or streams for a channel, so that short messages get their turn.
pub(crate) const SLICE_BYTES: usize = 1 << 20;
/// The most fetches that a device may have in hand for one transfer.
const FLIGHTS_PER_LANDING: u32 = 4;

/// What a landing is for.
#[derive(Debug)]
pub(crate) enum Purpose {
    /// Its target is the landing's for now.
    Receive(Receive, Incoming),
    Put {
        extent: Extent,
        notify: Option<u64>,
        weight: usize,
    },
    Get,
}

#[derive(Debug)]
pub(crate) struct Landing {
    pub purpose: Purpose,
    pub target: Target,
    pub len: usize,
    pub landed: Ranges,
    pub ticket: Vec<u8>,
    /// The bytes before this have been fetched, pulled or promised.
    pub asked: usize,
    pub flights: u32,
    pub stage: Stage,
    /// It has failed, and ends once its flights have.
    pub fault: Option<Fault>,
    began: Option<Origin>,
}

impl Landing {
    pub fn new(purpose: Purpose, target: Target, len: usize) -> Self {
        Self {
            purpose,
            target,
            len,
            landed: Ranges::default(),
            ticket: Vec::new(),
            asked: len,
            flights: 0,
            stage: Stage::Open,
            fault: None,
            began: traced::begin(),
        }
    }
}

/// Something that a device is doing for us.
#[derive(Debug)]
pub(crate) struct Flight {
    pub path: PathId,
    pub id: u64,
    pub work: Work,
}

#[derive(Debug)]
pub(crate) enum Work {
    Fetch(Range<usize>, Option<Origin>),
    Access(Box<crate::access::QueuedAccess>),
}

impl Channel {
    /// Announces the bytes of `op` with the frame that `header` makes of how many are pushed.
    pub fn start_transfer(
        &mut self,
        common: &mut Common,
        links: &mut impl Link,
        id: u64,
        mut op: Op,
        push_bytes: usize,
        header: impl FnOnce(u64) -> Frame,
    ) {
        op.push = 0..op.len.min(if op.source.is_device() { 0 } else { self.limit_push(push_bytes) });
        let mut ticket = std::mem::take(&mut common.scratch);
        ticket.clear();
        if op.push.end < op.len {
            self.expose(links, &mut op, &mut ticket);
        }
        let pushes = !op.push.is_empty();
        self.emit(common, links, header(op.push.end as u64), ticket[..].into(), pushes);
        common.scratch = ticket;
        self.ops.insert(id, op);
        if pushes {
            self.list_stream(common, id);
            if !self.stream(common, links) {
                links.flush();
            }
        }
    }

    pub fn expose(&self, links: &mut impl Link, op: &mut Op, ticket: &mut Vec<u8>) {
        let Some(lead) = self.lead.filter(|_| op.len > crate::limits::ALWAYS_EAGER && !op.source.is_device())
        else {
            return;
        };
        // SAFETY: the op keeps its source until `Channel::release_source` has the exposure retracted.
        op.exposure = op.source.with_all_parts(|parts| unsafe { links.expose(lead, parts, ticket) });
    }

    /// Lets go of an op's memory.
    pub fn release_source(&mut self, common: &mut Common, op: &mut Op) {
        common.retractions.extend(op.exposure.take());
        (op.source, op.push, op.pull) = (crate::Source::EMPTY, 0..0, 0..0);
        self.unhold(std::mem::take(&mut op.held), op.len);
        self.mark(common);
    }

    fn list_stream(&mut self, common: &mut Common, id: u64) {
        if self.ops.get_mut(&id).is_some_and(|op| !std::mem::replace(&mut op.streaming, true)) {
            self.streams.push_back(id);
            self.mark(common);
        }
    }

    pub fn on_pull(
        &mut self,
        common: &mut Common,
        id: u64,
        range: Range<usize>,
        to_gpu: bool,
    ) -> Result<(), Violation> {
        match self.ops.get_mut(&id) {
            // The receiver had claimed the message, and so did not heed the first.
            Some(op) if op.abandoned => {
                self.queue(common, Frame::Withdraw { id, abandoned: true }, Span::EMPTY)
            }
            Some(op) if range.end > op.source.len() => {
                return Err(Violation("pulled bytes that were not offered"));
            }
            Some(op) => {
                op.pull = range;
                let Some(device) = op.source.device() else {
                    self.list_stream(common, id);
                    return Ok(());
                };
                device.on_pull(to_gpu);
                self.devices.streams.extend((!std::mem::replace(&mut op.streaming, true)).then_some(id));
                self.mark(common);
            }
            None => {}
        }
        Ok(())
    }

    /// Sends bulk on every path that has room. Returns whether any had.
    pub fn stream(&mut self, common: &Common, links: &mut impl Link) -> bool {
        let (mut sent, lead) = (0, self.clear_lead());
        while let Some(&id) = self.streams.front().filter(|_| sent < SLICE_BYTES) {
            let (others_wait, shares) = (self.streams.len() > 1, self.shares(links));
            let Some(op) = self.ops.get_mut(&id).filter(|op| !(op.push.is_empty() && op.pull.is_empty()))
            else {
                self.ops.entry(id).and_modify(|op| op.streaming = false);
                self.streams.pop_front();
                continue;
            };
            let before = sent;
            for rail in self.rails.iter().filter(|rail| rail.is_usable()) {
                // Pushed bytes must follow their header, and frames go before any bulk.
                let (range, share) = match (op.push.is_empty(), Some(rail.path) == self.lead) {
                    (_, true) if lead.is_none() => continue,
                    (false, true) => (&mut op.push, usize::MAX),
                    _ if op.pull.is_empty() => continue,
                    _ => (&mut op.pull, shares.of(rail.path)),
                };
                let room = links.bulk_room(rail.path).min(share);
                let (began, offset) = (traced::begin(), range.start as u64);
                let len = with_parts(op.source.range(range.start, range.len().min(room)), |parts| {
                    let len: usize = parts.iter().map(|part| part.len()).sum();
                    if len > 0 {
                        let chunk = Chunk { transfer: id, offset };
                        // The rest may take another rail, and a tail held back on this one stalls BBR.
                        let more = self.rails.len() == 1 && (others_wait || len < range.len());
                        links.send_bulk(rail.path, chunk, parts, more);
                    }
                    len
                });
                common.inbox.tracer.copied(self.peer, began, rail.path.link(), offset, len);
                self.traffic[rail.path.link().index()].bytes_sent += len as u64;
                (range.start, op.streamed, sent) = (range.start + len, op.streamed + len, sent + len);
            }
            if sent == before {
                break;
            }
        }
        sent > 0
    }

    /// The peer has ended one of our operations, or a get that we serve.
    pub fn on_done(
        &mut self,
        common: &mut Common,
        path: PathId,
        id: u64,
        outcome: Result<(), Fault>,
        payload: Span<'_>,
    ) -> Result<Flow, Violation> {
        if id == 0 {
            self.accesses.unanswered_fault = self.accesses.unanswered_fault.or(outcome.err());
            return Ok(Flow::Continue);
        }
        let Some(op) = self.ops.get(&id) else { return Ok(Flow::Continue) };
        if id & SERVED != 0 {
            self.stop_serving(common, id);
            return Ok(Flow::Continue);
        }
        let kind = op.kind;
        if outcome.is_ok() && matches!(kind, Kind::Send | Kind::Put) {
            // The rest was fetched, or left out by a short receive.
            self.traffic[path.link().index()].bytes_sent += op.len.saturating_sub(op.streamed) as u64;
        }
        match (self.landings.get_mut(&(id | SERVED)), outcome) {
            (Some(landing), Ok(())) if payload.len() == landing.len && landing.flights == 0 => {
                landing.target.write(0, payload);
                if landing.target.is_device() {
                    return self.on_landed(common, path, id | SERVED, 0..payload.len());
                }
                self.traffic[path.link().index()].bytes_received += payload.len() as u64;
                self.landings.remove(&(id | SERVED));
                self.end_op(common, id, Ok(()));
            }
            (Some(_), Ok(())) => return Err(Violation("answered with the wrong number of bytes")),
            (Some(_), Err(fault)) => self.fail_landing(common, id | SERVED, fault),
            (None, _) => self.end_op(common, id, outcome),
        }
        // The user will now post the receive for the answer, whose bytes may be right behind.
        Ok(if kind == Kind::Send && self.sends_open == 0 { common.flow_after(0) } else { Flow::Continue })
    }

    /// Completes an operation of ours.
    pub fn end_op(&mut self, common: &mut Common, id: u64, outcome: Result<(), Fault>) {
        let Some(mut op) = self.ops.remove(&id) else { return };
        self.release_source(common, &mut op);
        self.trace_end(common, id, outcome);
        if op.kind == Kind::Send {
            self.sends_open -= 1;
            common.completions.end(op.report, op.kind, Some(self.peer), outcome.map(|()| op.len));
        } else {
            self.accesses.ended(&mut common.completions, self.peer, id, &op, outcome);
        }
    }

    /// Starts to land a message whose first `pushed` bytes are on their way.
    pub fn start_receiving(
        &mut self,
        common: &mut Common,
        incoming: Incoming,
        mut receive: Receive,
        ticket: Vec<u8>,
        pushed: usize,
    ) {
        let target = std::mem::replace(&mut receive.target, Target::EMPTY);
        let len = incoming.len.min(target.len());
        self.start_landing(
            common,
            incoming.id,
            Landing::new(Purpose::Receive(receive, incoming), target, len),
            ticket,
            pushed,
        );
    }

    pub fn start_landing(
        &mut self,
        common: &mut Common,
        id: u64,
        mut landing: Landing,
        ticket: Vec<u8>,
        pushed: usize,
    ) {
        (landing.asked, landing.ticket) = (pushed.min(landing.len), ticket);
        if let Some(twin) = self.landings.insert(id, landing) {
            // Only a claim can hide an id from `check_new`.
            self.condemn(common, "it broke the protocol: it used one number twice".into(), false);
            self.landings.insert(common.next_serial() | SERVED, twin);
        }
        self.ask(common, id);
        self.settle(common, id);
    }

    /// Sees that the rest of a landing's bytes will come.
    pub fn ask(&mut self, common: &mut Common, id: u64) {
        let Some(landing) = self.landings.get_mut(&id).filter(|landing| landing.asked < landing.len) else {
            return;
        };
        if landing.target.device().is_some_and(|device| device.is_busy()) {
            return self.watch(common, id, Stage::Unasked);
        }
        if landing.ticket.is_empty() {
            let from = std::mem::replace(&mut landing.asked, landing.len);
            let pull = Frame::Pull {
                id,
                from: from as u64,
                to: landing.len as u64,
                to_gpu: landing.target.is_device(),
            };
            self.queue(common, pull, Span::EMPTY);
        } else {
            self.fetches.push_back(id);
            self.mark(common);
        }
    }

    /// Gives up fetching, and pulls all from the first byte that has not landed.
    pub fn pull_again(&mut self, common: &mut Common, id: u64) {
        if let Some(landing) = self.landings.get_mut(&id).filter(|landing| landing.fault.is_none()) {
            (landing.asked, landing.ticket) = (landing.landed.prefix(), Vec::new());
            self.ask(common, id);
        }
    }

    pub fn on_offer(&mut self, common: &mut Common, id: u64, ticket: Vec<u8>) {
        if let Some(landing) = self.landings.get_mut(&(id | SERVED)).filter(|landing| landing.flights == 0) {
            (landing.asked, landing.ticket) = (landing.landed.prefix(), ticket);
            self.ask(common, id | SERVED);
        }
    }

    pub fn on_rewind(&mut self, common: &mut Common) {
        self.pushing = None;
        self.landing_ids(|_| true).into_iter().for_each(|id| self.pull_again(common, id));
    }

    /// The landings that `chosen` picks, in an order that does not depend on hashing.
    pub fn landing_ids(&self, chosen: impl Fn(&Purpose) -> bool) -> Vec<u64> {
        let mut ids: Vec<_> =
            self.landings.iter().filter(|(_, landing)| chosen(&landing.purpose)).map(|(&id, _)| id).collect();
        ids.sort_unstable();
        ids
    }

    /// Fetches about a slice. Returns whether anything moved.
    pub fn fetch_next(&mut self, common: &mut Common, links: &mut impl Link) -> bool {
        let (mut moved, mut budget) = (false, SLICE_BYTES / 8);
        while let Some(&id) = self.fetches.front().filter(|_| budget > 0) {
            let issuer = self.landings.get(&id).and_then(|landing| self.fetcher(*landing.ticket.first()?));
            let wanted = |landing: &&mut Landing| {
                landing.asked < landing.len && !landing.ticket.is_empty() && landing.fault.is_none()
            };
            let Some(landing) = self.landings.get_mut(&id).filter(wanted) else {
                self.fetches.pop_front();
                continue;
            };
            let (from, token, began) = (landing.asked, common.next_serial(), traced::begin());
            let mut range = from..landing.len.min(from + SLICE_BYTES);
            let outcome = (landing.flights < FLIGHTS_PER_LANDING).then(|| {
                let (ticket, total) = (&landing.ticket[..], landing.len as u64);
                let fetch = || Fetch { ticket, offset: from as u64, total, into: &[], token };
                // A ticket may be good on only one of its link's paths, and the others decline it.
                let usable = self.rails.iter().filter(|rail| rail.is_usable()).map(|rail| rail.path);
                let others = usable
                    .filter(|&path| issuer.is_some_and(|first| first != path && first.link() == path.link()));
                let mut outcomes = issuer.into_iter().chain(others).map(|path| {
                    if let Some(device) = landing.target.device() {
                        // SAFETY: as below.
                        return (path, unsafe { device.fetch_by_link(links, path, fetch(), range.end) });
                    }
                    with_parts(landing.target.range(from, range.len()), |into| {
                        range.end = from + into.iter().map(|part| part.len()).sum::<usize>();
                        // SAFETY: a landing keeps its target while it has flights, unless their paths are closed.
                        (path, unsafe { links.fetch(path, Fetch { into, ..fetch() }) })
                    })
                });
                outcomes
                    .find(|outcome| outcome.1 != Direct::Declined)
                    .unwrap_or((PathId::new(weftline_link::LinkId::SELF, 0), Direct::Declined))
            });
            match outcome {
                None | Some((_, Direct::Later)) => break,
                Some((_, Direct::Declined)) => {
                    landing.ticket.clear();
                    self.ask(common, id);
                }
                Some((path, started)) => {
                    (landing.asked, landing.flights) = (range.end, landing.flights + 1);
                    budget = budget.saturating_sub(range.len());
                    let flight = Flight { path, id, work: Work::Fetch(range, began) };
                    if started == Direct::Done {
                        self.end_flight(common, flight, true)
                    } else {
                        _ = self.flights.insert(token, flight)
                    }
                }
            }
            moved = true;
        }
        moved
    }

    pub fn on_flight_end(&mut self, common: &mut Common, token: u64, ok: bool) {
        if let Some(flight) = self.flights.remove(&token) {
            self.end_flight(common, flight, ok);
        }
    }

    fn end_flight(&mut self, common: &mut Common, Flight { path, id, work }: Flight, ok: bool) {
        let range = match work {
            Work::Fetch(range, began) => {
                common.inbox.tracer.copied(self.peer, began, path.link(), range.start as u64, range.len());
                range
            }
            Work::Access(access) => return self.on_device_access_end(common, path, *access, ok),
        };
        self.landings.entry(id).and_modify(|landing| landing.flights -= 1);
        if !ok {
            self.pull_again(common, id);
            self.settle(common, id);
        } else if self.on_landed(common, path, id, range).is_err() {
            self.pull_again(common, id);
        }
    }

    /// The part of a landing that `len` bytes at `chunk` fall in.
    fn place_of(&mut self, chunk: Chunk, len: usize) -> Option<(&mut Target, Range<usize>)> {
        let landing = self.landings.get_mut(&chunk.transfer).filter(|landing| landing.fault.is_none())?;
        let start = usize::try_from(chunk.offset).ok().filter(|&start| start < landing.len)?;
        Some((&mut landing.target, start..start + len.min(landing.len - start)))
    }

    /// Bulk for a transfer that has ended, or was never matched, is dropped.
    pub fn on_bulk(
        &mut self,
        common: &mut Common,
        path: PathId,
        chunk: Chunk,
        bytes: Span<'_>,
    ) -> Result<Flow, Violation> {
        let Some((target, range)) = self.place_of(chunk, bytes.len()) else {
            self.pushing = None;
            return Ok(Flow::Continue);
        };
        let began = traced::begin();
        target.write(range.start, bytes.take(range.len()));
        common.inbox.tracer.copied(self.peer, began, path.link(), chunk.offset, range.len());
        self.on_landed(common, path, chunk.transfer, range)
    }

    /// Has `fill` write bulk in place, and returns what it wrote.
    pub fn land(
        &mut self,
        chunk: Chunk,
        len: usize,
        fill: &mut dyn FnMut(&[SpanMut<'_>]) -> usize,
    ) -> Option<Range<usize>> {
        let (target, range) = self.place_of(chunk, len)?;
        if let Some(device) = target.device() {
            return device.fill(range.start, range.len(), fill).map(|len| range.start..range.start + len);
        }
        let filled = with_parts(target.range(range.start, range.len()), fill);
        Some(range.start..range.start + filled.min(range.len()))
    }

    pub fn on_landed(
        &mut self,
        common: &mut Common,
        path: PathId,
        id: u64,
        range: Range<usize>,
    ) -> Result<Flow, Violation> {
        self.traffic[path.link().index()].bytes_received += range.len() as u64;
        if self.landings.get_mut(&id).is_some_and(|landing| !landing.landed.insert(range)) {
            return Err(Violation("cut a transfer into too many pieces"));
        }
        Ok(self.settle(common, id))
    }

    pub fn on_withdraw(&mut self, common: &mut Common, id: u64, abandoned: bool) {
        match self.landings.get(&id).map(|landing| &landing.purpose) {
            Some(Purpose::Receive(..)) if abandoned => self.fail_landing(common, id, Fault::Withdrawn),
            Some(Purpose::Put { .. }) => self.fail_landing(common, id, Fault::Cancelled),
            Some(_) => {}
            None => {
                if self.stop_serving(common, id | SERVED) {
                    self.queue(common, Frame::Done { id, outcome: Err(Fault::Cancelled) }, Span::EMPTY);
                }
            }
        }
    }

    pub fn fail_landing(&mut self, common: &mut Common, id: u64, fault: Fault) {
        self.landings.entry(id).and_modify(|landing| _ = landing.fault.get_or_insert(fault));
        self.settle(common, id);
    }

    /// Ends a landing if it is whole or has failed, and no device is writing to it.
    pub fn settle(&mut self, common: &mut Common, id: u64) -> Flow {
        let over = |landing: &Landing| {
            landing.flights == 0 && (landing.fault.is_some() || landing.landed.prefix() >= landing.len)
        };
        let hashbrown::hash_map::Entry::Occupied(mut entry) = self.landings.entry(id) else {
            return Flow::Continue;
        };
        if !over(entry.get()) {
            return Flow::Continue;
        }
        if entry.get().target.is_device() && !entry.get_mut().is_visible(common) {
            self.watch(common, id, Stage::Settling);
            return Flow::Continue;
        }
        let Landing { purpose, target, fault, len, began, .. } = entry.remove();
        if let Some(began) = began {
            self.trace_transfer(common, began, (id, &purpose), len, fault);
        }
        let outcome = fault.map_or(Ok(()), Err);
        let told = outcome.map_err(|fault| {
            if matches!(fault, Fault::BadKey | Fault::PeerClosing | Fault::Device) {
                fault
            } else {
                Fault::Cancelled
            }
        });
        self.queue(common, Frame::Done { id, outcome: told }, Span::EMPTY);
        match purpose {
            Purpose::Receive(receive, incoming) => {
                common.inbox.finish(
                    &mut common.completions,
                    Receive { target, ..receive },
                    &incoming,
                    outcome,
                );
                return common.flow_after(incoming.label.space);
            }
            Purpose::Put { extent, notify, weight } => {
                self.put_landed(common, extent, notify, weight, outcome.is_ok())
            }
            Purpose::Get => self.end_op(common, id & !SERVED, outcome),
        }
        Flow::Continue
    }

    /// Makes sure that no device is working on transfer or operation `id`, by closing paths if one is.
    pub fn ground(&mut self, common: &mut Common, links: &mut impl Link, id: u64, fetches: bool) {
        let concerned =
            |flight: &&Flight| flight.id == id && matches!(flight.work, Work::Fetch(..)) == fetches;
        while let Some(path) = self.flights.values().filter(concerned).map(|flight| flight.path).min() {
            self.cut(common, links, path);
        }
    }
}
