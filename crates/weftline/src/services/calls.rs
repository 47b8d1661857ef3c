//! The client's side: calls that have started, and what each message does to them.

use std::collections::BTreeMap;
use std::time::Instant;

use weftline_link::Span;
use weftline_proto::{Fault, Peer, RequestId};
use weftline_trace::hook::{self, Origin};
use weftline_trace::{Op, is_on};

use super::contents::{Contents, Outgoing, Shape};
use super::messages::Kind;
use super::requests::{NOT_LISTENING, OVERLOADED};
use super::slots::MAX_SLOTS;
use super::{BODY, Calls, Services, topics};
use crate::buffer::Buffer;
use crate::error::{Error, Result};
use crate::finished::Finished;
use crate::status::What;
use crate::traced::Outcome;
use crate::worker::{Detail, Errand, Sighting, State, Timer};

/// How many of one endpoint's one-way calls may wait at one server. Further ones wait at the caller.
pub const ONE_WAY_WINDOW: usize = 1024;
/// One in this many one-way calls wants a receipt, which stands for them all.
const PER_RECEIPT: usize = ONE_WAY_WINDOW / 4;

pub(super) struct Entry {
    peer: Peer,
    shape: Shape,
    kind: Kind,
    deadline: Option<Instant>,
    /// A one-way call that waits for its window, and its turn there.
    unsent: Option<(Vec<u8>, Outgoing)>,
    turn: u64,
    /// The send of its body, and then that body.
    sending: Option<RequestId>,
    body: Buffer,
    outcome: Option<Result<Contents>>,
    /// When it began, as the engine's serial and by a trace's clock.
    serial: u64,
    traced: Option<Origin>,
}

impl Entry {
    fn sighting(&self, id: u64) -> Sighting {
        let wanted = (What::Call, Some(self.peer), Detail::Port(self.shape.port));
        Sighting::new(wanted, self.serial, Some(topics::call(id)))
    }
}

impl Calls {
    pub(super) fn unanswered(&self) -> impl Iterator<Item = Sighting> {
        self.outgoing
            .iter()
            .filter(|(_, entry)| entry.outcome.is_none())
            .map(|(id, entry)| entry.sighting(id))
    }
}

impl State {
    /// A call's outcome and its body, once it is over. It is then forgotten.
    #[inline]
    pub(crate) fn take_call(&mut self, id: u64) -> Option<(Result<Contents>, Buffer)> {
        let outgoing = &mut self.services().calls.outgoing;
        outgoing.get(id).filter(|entry| entry.outcome.is_some() && entry.sending.is_none())?;
        let entry = outgoing.remove(id)?;
        if let Some(Err(Error::TimedOut)) = entry.outcome {
            // Another thread may have run its timer, and the words are this one's.
            self.explain_expiry(Ok(entry.sighting(id)));
            crate::expiry::report();
        }
        Some((entry.outcome?, entry.body))
    }
}

/// The one-way calls to one server.
#[derive(Default)]
pub(super) struct Window {
    /// How many no receipt stands for yet.
    open: usize,
    /// The ids of those that wait, by their turns, and the last turn given out.
    unsent: BTreeMap<u64, u64>,
    last_turn: u64,
}

impl Services<'_> {
    #[inline(always)]
    pub fn next_call_id(&mut self) -> Result<u64> {
        #[cold]
        fn too_many() -> Error {
            Error::Invalid(format!("an endpoint may have at most {MAX_SLOTS} calls in flight"))
        }
        self.core.check_open()?;
        self.calls.outgoing.next_id().ok_or_else(too_many)
    }

    /// Notes a call under the id that was just given out.
    pub fn add_call(&mut self, (peer, kind, id): (Peer, Kind, u64), shape: Shape, deadline: Option<Instant>) {
        let entry = Entry {
            peer,
            shape,
            kind,
            deadline,
            unsent: None,
            turn: 0,
            sending: None,
            body: Buffer::NONE,
            outcome: None,
            serial: self.core.engine.requests().next_serial(),
            traced: is_on().then(Origin::now),
        };
        self.calls.outgoing.insert(id, peer, entry);
        if let Some(deadline) = deadline {
            self.core.set_timer(deadline, Timer::Service(id));
        }
    }

    /// Sends a call that has been added, or has it wait for its window.
    pub fn send_call(&mut self, id: u64, header: &[u8], body: Outgoing) {
        let Some(entry) = self.calls.outgoing.get(id) else { return };
        let (peer, kind, mut shape) = (entry.peer, entry.kind, entry.shape);
        if kind == Kind::OneWay {
            let window = self.calls.windows.entry((peer, shape.port)).or_default();
            if window.open >= ONE_WAY_WINDOW {
                window.last_turn += 1;
                (entry.unsent, entry.turn) = (Some((header.to_vec(), body)), window.last_turn);
                window.unsent.insert(entry.turn, id);
                return;
            }
            window.open += 1;
            shape.receipt = window.open.is_multiple_of(PER_RECEIPT);
        }
        match self.post_message((peer, kind, id), shape, header, body) {
            Ok(request) => {
                if let Some(entry) = self.calls.outgoing.get(id) {
                    entry.sending = Some(request);
                }
                self.core.detach(request, Some((BODY, id)));
            }
            Err((body, sent)) => {
                if let (Kind::OneWay, Err(_), Some(window)) =
                    (kind, &sent, self.calls.windows.get_mut(&(peer, shape.port)))
                {
                    window.open -= 1;
                }
                self.on_sent(id, body, sent);
            }
        }
    }

    pub fn on_body_sent(&mut self, id: u64, finished: Finished) {
        self.on_sent(id, finished.buffer, finished.result.map(|_| ()));
    }

    fn on_sent(&mut self, id: u64, body: Buffer, sent: Result<()>) {
        let Some(entry) = self.calls.outgoing.get(id) else { return self.core.defer(Errand::Free(body)) };
        (entry.sending, entry.body) = (None, body);
        if entry.outcome.is_none() && (sent.is_err() || entry.kind == Kind::OneWay) {
            entry.outcome = Some(sent.map(|()| Contents::empty()));
        }
        if entry.outcome.is_some() {
            self.conclude(id);
        }
    }

    /// Tells of a call that has its outcome, and needs its body no more.
    fn conclude(&mut self, id: u64) {
        if let Some(entry) = self.calls.outgoing.get(id) {
            if let Some(deadline) = entry.deadline.take() {
                self.core.cancel_timer(deadline, Timer::Service(id));
            }
            if let Some(origin) = entry.traced.take() {
                let error = entry.outcome.iter().find_map(|outcome| outcome.as_ref().err()?.amend(&mut []));
                let values =
                    [self.core.name, entry.peer.index().into(), entry.shape.port.into(), error.unwrap_or(0)];
                hook::record(Op::Rpc, origin, hook::now(), values);
            }
        }
        self.core.wake(topics::call(id));
    }

    pub fn on_receipt(&mut self, peer: Peer, port: u64) {
        let key = (peer, port as u16);
        let Some(window) = self.calls.windows.get_mut(&key) else { return };
        window.open = window.open.saturating_sub(PER_RECEIPT);
        while let Some(window) =
            self.calls.windows.get_mut(&key).filter(|window| window.open < ONE_WAY_WINDOW)
            && let Some((_, id)) = window.unsent.pop_first()
        {
            if let Some((header, body)) = self.calls.outgoing.get(id).and_then(|entry| entry.unsent.take()) {
                self.send_call(id, &header, body);
            }
        }
    }

    #[inline]
    pub fn on_answer(&mut self, peer: Peer, kind: Kind, id: u64, data: u64, bytes: Span<'_>) {
        let (shape, tag) = (Shape::decode(data), kind.tag(id));
        let awaits =
            |entry: &&mut Entry| entry.peer == peer && entry.kind == Kind::Call && entry.outcome.is_none();
        let Some(port) = self.calls.outgoing.get(id).filter(awaits).map(|entry| entry.shape.port) else {
            return if shape.apart {
                self.core.discard_body(peer, tag)
            };
        };
        let outcome = match (kind, data) {
            (Kind::Reply, _) => {
                self.unpack(peer, tag, shape, bytes).ok_or_else(|| self.core.explain(peer, Fault::Withdrawn))
            }
            (_, NOT_LISTENING) => Err(Error::NotListening { peer, name: self.core.title(peer), port }),
            (_, OVERLOADED) => Err(Error::Overloaded { peer, name: self.core.title(peer), port }),
            _ => Err(Error::CallFailed {
                peer,
                name: self.core.title(peer),
                reason: String::from_utf8_lossy(&bytes.to_vec()).into(),
            }),
        };
        let Some(entry) = self.calls.outgoing.get(id) else { return };
        entry.outcome = Some(outcome);
        if entry.sending.is_none() {
            self.conclude(id);
        }
    }

    /// Ends a call now. An answer that has come stands; and otherwise the server is told.
    pub fn fail_call(&mut self, id: u64, error: Error) {
        let Some(entry) = self.calls.outgoing.get(id) else { return };
        let (peer, awaited) = (entry.peer, entry.kind == Kind::Call && entry.outcome.is_none());
        entry.outcome.get_or_insert(Err(error));
        if let Some((_, body)) = entry.unsent.take() {
            if let Outgoing::Owned(body) = body {
                entry.body = body.handed_back();
            }
            if let Some(window) = self.calls.windows.get_mut(&(peer, entry.shape.port)) {
                window.unsent.remove(&entry.turn);
            }
        }
        if let Some(request) = entry.sending {
            let body = self.core.abandon(request).buffer;
            self.on_sent(id, body, Ok(()));
        }
        if awaited && !self.core.has_lost(peer) {
            self.tell(peer, Kind::Cancel, id, 0);
        }
        self.conclude(id);
    }

    fn is_unanswered(&mut self, id: u64) -> bool {
        self.calls.outgoing.get(id).is_some_and(|entry| entry.outcome.is_none() || entry.sending.is_some())
    }

    pub fn fail_calls_of(&mut self, peer: Peer) {
        self.calls.windows.extract_if((peer, 0)..=(peer, u16::MAX), |_, _| true).for_each(drop);
        self.calls.file_awaited();
        if self.calls.awaited.remove(&peer).is_some() {
            self.core.wake(topics::CANCELLATIONS);
        }
        for id in self.calls.outgoing.ids_of(peer) {
            if self.is_unanswered(id) {
                let error = self.core.explain(peer, Fault::PeerFailed);
                self.fail_call(id, error);
            }
        }
    }

    pub fn end_calls(&mut self) {
        self.calls.windows.clear();
        for id in self.calls.outgoing.ids() {
            if self.is_unanswered(id) {
                self.fail_call(id, Error::Closed);
            }
        }
        Vec::from_iter(self.calls.servers.keys().copied())
            .into_iter()
            .for_each(|port| self.stop_serving(port));
    }
}
