//! The engine's activity records.
//!
//! What a record needs from the start of some work is kept here, by the work's serial, so that no queue
//! grows for it. Work that began while tracing was off has no note, and so no record.

use hashbrown::HashMap;
use weftline_link::{EndpointId, LinkId};
use weftline_trace::hook::{self, Origin, Ticks};
use weftline_trace::{Op, is_on};

use crate::channel::Channel;
use crate::engine::Common;
use crate::frame::Label;
use crate::receive::{Inbox, Incoming, Mode, Receive};
use crate::transfer::{Purpose, SERVED};
use crate::{Engine, Fault, Kind, Lane, Peer};

/// A note has a slot, and needs no hashing, until this many newer serials have been given out.
const RECENT: usize = 256;
/// Work that ends while tracing is off leaves its note behind, so there is a limit.
const MOST_OLDER: usize = 1 << 20;
/// Queues are sampled no more often than this: every 5 to 30 µs, by the clock's rate.
const SAMPLE_TICKS: u64 = 1 << 15;

#[derive(Clone, Copy)]
enum Work {
    Receive,
    /// The values of its `received` record.
    Arrival {
        remote: u64,
        link: LinkId,
        number: u64,
    },
    QueuedSend,
    Rendezvous(usize),
    Access(Kind, usize),
    Failover,
}

#[derive(Clone, Copy)]
struct Note {
    serial: u64,
    origin: Origin,
    work: Work,
}

#[derive(Default)]
pub(crate) struct Tracer {
    /// This endpoint's public name.
    name: u64,
    /// Empty until the first note.
    recent: Vec<Option<Note>>,
    older: HashMap<u64, Note>,
    sending: usize,
    sampled: [usize; 3],
    sampled_at: Ticks,
}

/// When some work begins, if anything is traced.
#[inline(always)]
pub(crate) fn begin() -> Option<Origin> {
    is_on().then(Origin::now)
}

fn number(peer: Peer) -> u64 {
    peer.index().into()
}

impl Tracer {
    #[inline]
    fn note(&mut self, serial: u64, origin: Origin, work: Work) {
        if self.recent.is_empty() {
            self.recent = vec![None; RECENT];
        }
        let old = self.recent[serial as usize % RECENT].replace(Note { serial, origin, work });
        if let Some(old) = old.filter(|old| old.serial != serial) {
            if self.older.len() == MOST_OLDER {
                self.older.clear();
            }
            self.older.insert(old.serial, old);
        }
    }

    #[inline]
    fn take(&mut self, serial: u64) -> Option<Note> {
        let recent = self.recent.get_mut(serial as usize % RECENT)?.take_if(|note| note.serial == serial);
        recent.or_else(|| self.older.remove(&serial))
    }

    fn origin_of(&mut self, serial: u64) -> Option<Origin> {
        self.take(serial).inspect(|note| self.note(serial, note.origin, note.work)).map(|note| note.origin)
    }

    /// Some work has ended with nothing to record.
    #[inline(always)]
    pub fn forget(&mut self, serial: u64) {
        if is_on() {
            self.take(serial);
        }
    }
}

impl Inbox {
    /// How many receives are posted, and how many messages wait for one.
    pub fn depths(&self) -> [usize; 2] {
        [self.posted.iter().map(|it| it.len()).sum(), self.waiting.iter().map(|it| it.len()).sum()]
    }

    #[inline]
    fn sample(&mut self, at: Ticks) {
        if at.since(self.tracer.sampled_at) >= SAMPLE_TICKS {
            self.sample_now(at);
        }
    }

    #[inline(never)]
    fn sample_now(&mut self, at: Ticks) {
        let [posted, unexpected] = self.depths();
        let depths = [posted, unexpected, self.tracer.sending];
        self.tracer.sampled_at = self.tracer.sampled_at.max(at);
        if std::mem::replace(&mut self.tracer.sampled, depths) != depths {
            let [posted, unexpected, sending] = depths.map(|depth| depth as u64);
            let (values, at) = ([self.tracer.name, posted, unexpected, sending], self.tracer.sampled_at);
            hook::record(Op::Queues, Origin { at, correlation: 0 }, at, values);
        }
    }

    /// A receive is about to be posted. Returns the mode that it must have.
    #[inline]
    pub fn trace_posting(&mut self, serial: u64, mode: Mode) -> Mode {
        self.tracer.note(serial, Origin::of_call(), Work::Receive);
        if mode == Mode::Given { Mode::Traced } else { mode }
    }

    /// A receive has been posted, or a message has begun to wait.
    #[inline]
    pub fn trace_growth(&mut self) {
        self.sample(Origin::of_call().at);
    }

    /// A message has stopped waiting.
    #[inline(never)]
    pub fn trace_match(&mut self, &Incoming { peer, label, len, arrival, .. }: &Incoming) {
        if let Some(origin) = self.tracer.origin_of(arrival) {
            let (origin, now) = (Origin { correlation: hook::correlation(), ..origin }, hook::now());
            hook::record(
                Op::Unexpected,
                origin,
                now,
                [self.tracer.name, number(peer), label.tag, len as u64],
            );
        }
    }

    /// A receive has ended, with this message.
    #[inline(never)]
    pub fn trace_finish(&mut self, receive: &Receive, incoming: &Incoming, outcome: Result<(), Fault>) {
        let (tracer, now) = (&mut self.tracer, hook::now());
        let posted = match receive.mode {
            Mode::Part => tracer.origin_of(receive.serial),
            _ => tracer.take(receive.serial).map(|note| note.origin),
        };
        if outcome.is_ok() {
            self.trace_received(posted, now, incoming);
        } else {
            tracer.take(incoming.arrival);
        }
    }

    /// A message has reached its user.
    pub fn trace_received(&mut self, posted: Option<Origin>, now: Ticks, incoming: &Incoming) {
        if let Some(Note { work: Work::Arrival { remote, link, number }, .. }) =
            self.tracer.take(incoming.arrival)
        {
            let values = message(
                [self.tracer.name, remote],
                incoming.peer,
                link,
                incoming.label,
                incoming.len,
                number,
            );
            hook::record(Op::Received, posted.unwrap_or(Origin { at: now, correlation: 0 }), now, values);
        }
        self.sample(now);
    }
}

#[inline(always)]
fn message(
    [own, remote]: [u64; 2],
    peer: Peer,
    link: LinkId,
    label: Label,
    len: usize,
    count: u64,
) -> [u64; 8] {
    [own, remote, number(peer), link.index() as u64, label.space.into(), label.tag, len as u64, count]
}

impl Tracer {
    /// A piece of a transfer has been copied or fetched.
    #[inline(always)]
    pub fn copied(&self, peer: Peer, began: Option<Origin>, link: LinkId, offset: u64, len: usize) {
        if let Some(began) = began.filter(|_| len > 0) {
            let values = [self.name, number(peer), link.index() as u64, offset, len as u64];
            hook::record(Op::Copy, began, hook::now(), values);
        }
    }

    /// A short message has gone straight to a receive. `behind` others of its run are yet to be counted.
    #[inline(always)]
    pub fn taken(
        &mut self,
        channel: &Channel,
        posted: Option<(u64, Lane)>,
        label: Label,
        len: usize,
        behind: usize,
    ) {
        let ending = if posted.is_none_or(|(_, lane)| lane == Lane::Blocking) { Op::Recv } else { Op::Poll };
        let now = hook::end_of(ending);
        let origin = match posted {
            Some((serial, _)) => {
                self.take(serial).map_or(Origin { at: now, correlation: 0 }, |note| note.origin)
            }
            None => Origin::of_call(),
        };
        let number = channel.messages_received() + behind as u64;
        let values = message([self.name, channel.name], channel.peer, LinkId::SHM, label, len, number);
        hook::record(Op::Received, origin, now, values);
    }
}

impl Channel {
    #[inline(always)]
    fn messages_received(&self) -> u64 {
        self.traffic.iter().map(|traffic| traffic.messages_received).sum()
    }

    /// A message has just been counted as sent.
    #[inline(always)]
    pub fn trace_sent(&self, common: &Common, (origin, end): (Origin, Ticks), label: Label, len: usize) {
        let number = self.traffic.iter().map(|traffic| traffic.messages_sent).sum::<u64>() - 1;
        let names = [common.inbox.tracer.name, self.name];
        hook::record(Op::Sent, origin, end, message(names, self.peer, self.lead_link(), label, len, number));
    }

    /// A send must wait before it is issued.
    #[inline(never)]
    pub fn trace_queued(&self, common: &mut Common, id: u64) {
        common.inbox.tracer.note(id, Origin::of_call(), Work::QueuedSend);
        common.inbox.tracer.sending += 1;
        common.inbox.trace_growth();
    }

    /// A send has been counted, and is about to go. It may stay open until the receiver answers.
    #[inline(never)]
    pub fn trace_issue(&self, common: &mut Common, id: u64, label: Label, len: usize, stays_open: bool) {
        let tracer = &mut common.inbox.tracer;
        let queued = tracer.take(id).map(|note| note.origin);
        let origin = queued.unwrap_or_else(Origin::of_call);
        let at = if queued.is_some() { hook::now() } else { origin.at };
        tracer.sending = (tracer.sending + usize::from(stays_open)).saturating_sub(queued.is_some().into());
        if stays_open {
            tracer.note(id, Origin { at, ..origin }, Work::Rendezvous(len));
        }
        self.trace_sent(common, (origin, at), label, len);
        common.inbox.sample(at);
    }

    /// A message has begun to arrive, and is about to be counted.
    #[inline(never)]
    pub fn trace_arrival(&self, common: &mut Common, incoming: &Incoming, link: LinkId) {
        let work = Work::Arrival { remote: self.name, link, number: self.messages_received() };
        common.inbox.tracer.note(incoming.arrival, Origin::now(), work);
    }

    /// An access has been posted. With no id it has been done too.
    #[inline(never)]
    pub fn trace_access(&self, common: &mut Common, id: Option<u64>, kind: Kind, len: usize) {
        let id_or_spare = id.unwrap_or_else(|| common.next_serial());
        common.inbox.tracer.note(id_or_spare, Origin::of_call(), Work::Access(kind, len));
        if id.is_none() {
            self.record_end(common, id_or_spare, Ok(()));
        }
    }

    /// A send or an access of ours has ended.
    #[inline(always)]
    pub fn trace_end(&self, common: &mut Common, id: u64, outcome: Result<(), Fault>) {
        if is_on() {
            self.record_end(common, id, outcome);
        }
    }

    #[inline(never)]
    fn record_end(&self, common: &mut Common, id: u64, outcome: Result<(), Fault>) {
        let tracer = &mut common.inbox.tracer;
        let Some(Note { origin, work, .. }) = tracer.take(id) else { return };
        let (now, peer, error) = (hook::now(), number(self.peer), Fault::to_wire(outcome));
        match work {
            Work::Access(kind, len) => {
                let values =
                    [tracer.name, self.name, peer, self.lead_link().index() as u64, len as u64, error];
                return hook::record_text(Op::Access, origin, now, values, kind.name().as_bytes());
            }
            Work::Rendezvous(len) => {
                hook::record(Op::Rendezvous, origin, now, [tracer.name, peer, len as u64, error])
            }
            _ => {}
        }
        tracer.sending = tracer.sending.saturating_sub(1);
        common.inbox.sample(now);
    }

    /// Long data has landed, or never will.
    #[inline(never)]
    pub fn trace_transfer(
        &self,
        common: &mut Common,
        began: Origin,
        (id, purpose): (u64, &Purpose),
        len: usize,
        fault: Option<Fault>,
    ) {
        let serial = match purpose {
            Purpose::Receive(receive, _) => Some(receive.serial),
            Purpose::Get => Some(id & !SERVED),
            Purpose::Put { .. } => None,
        };
        let tracer = &mut common.inbox.tracer;
        let correlation =
            serial.and_then(|serial| tracer.origin_of(serial)).map_or(0, |posted| posted.correlation);
        let values = [tracer.name, number(self.peer), len as u64, fault.map_or(0, |fault| fault as u64)];
        hook::record(Op::Transfer, Origin { correlation, ..began }, hook::now(), values);
    }

    /// The leading path, which has this name, has failed.
    pub fn trace_lost_lead(&self, common: &mut Common, name: u64) {
        if let Some(origin) = begin() {
            common.inbox.tracer.note(name, origin, Work::Failover);
        }
    }

    /// A path on `link` has taken over from it.
    pub fn trace_failover(&self, common: &mut Common, name: u64, link: LinkId) {
        let tracer = &mut common.inbox.tracer;
        if let Some(Note { origin, .. }) = tracer.take(name) {
            hook::record(
                Op::Failover,
                origin,
                hook::now(),
                [tracer.name, number(self.peer), link.index() as u64],
            );
        }
    }

    pub fn trace_path(&self, common: &Common, link: LinkId, change: &crate::PathChange) {
        if let Some(origin) = begin() {
            let values = [common.inbox.tracer.name, number(self.peer), link.index() as u64];
            hook::record_text(Op::Path, origin, origin.at, values, change.to_string().as_bytes());
        }
    }
}

impl Engine {
    /// Tells it the endpoint's public name, which its records bear.
    pub fn set_name(&mut self, name: EndpointId) {
        self.common.inbox.tracer.name = name.to_bits();
    }

    /// Samples the queues as they are now, however lately that was done.
    #[inline(never)]
    pub(crate) fn trace_queues(&mut self) {
        self.common.inbox.tracer.sending = self.depths()[2];
        self.common.inbox.sample_now(hook::now());
    }
}

#[test]
fn faults_and_links_have_their_names_in_traces() {
    use weftline_trace::Arg;
    for (fault, name) in
        [(Fault::Cancelled, "cancelled"), (Fault::BadKey, "bad_key"), (Fault::Device, "device")]
    {
        assert_eq!(Arg::Error.value(fault as u64).to_string(), name);
    }
    assert!(Arg::LINKS.starts_with(&LinkId::BUILT_IN) && Arg::LINKS.len() == LinkId::COUNT);
}
