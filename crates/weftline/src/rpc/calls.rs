//! The client's side: calls that have started, and what each parcel does to them.

use std::collections::VecDeque;
use std::time::Instant;

use weftline_link::Span;

use super::ONE_WAY_WINDOW;
use super::message::{Contents, Outgoing, Shape};
use super::requests::{NOT_LISTENING, OVERLOADED};
use crate::shared::parcel::{Kind, MAX_SLOTS};
use crate::shared::state::{Purpose, Timer};
use crate::shared::{Errand, State, Topic};
use crate::{Buffer, Error, Fault, Finished, Operation, Peer, Result};

/// One in this many one-way calls wants a receipt, which stands for them all.
const PER_RECEIPT: usize = ONE_WAY_WINDOW / 4;

pub(super) struct Entry {
    peer: Peer,
    shape: Shape,
    kind: Kind,
    deadline: Option<Instant>,
    /// A one-way call that waits for its window.
    unsent: Option<(Vec<u8>, Outgoing)>,
    /// The send of its body, and then that body.
    sending: Option<Operation>,
    body: Buffer,
    outcome: Option<Result<Contents>>,
}

/// The one-way calls to one server.
#[derive(Default)]
pub(super) struct Window {
    /// How many no receipt stands for yet.
    open: usize,
    unsent: VecDeque<u64>,
}

impl State {
    #[inline(always)]
    pub(super) fn next_call_id(&mut self) -> Result<u64> {
        #[cold]
        fn too_many() -> Error {
            Error::Invalid(format!("an endpoint may have at most {MAX_SLOTS} calls in flight"))
        }
        self.open()?;
        self.calls.outgoing.next_id().ok_or_else(too_many)
    }

    /// Notes a call under the id that was just given out.
    pub(super) fn add_call(
        &mut self,
        (peer, kind, id): (Peer, Kind, u64),
        shape: Shape,
        deadline: Option<Instant>,
    ) {
        let entry = Entry {
            peer,
            shape,
            kind,
            deadline,
            unsent: None,
            sending: None,
            body: Buffer::NONE,
            outcome: None,
        };
        self.calls.outgoing.insert(id, entry);
        deadline.into_iter().for_each(|deadline| self.set_timer(deadline, Timer::Call(id)));
    }

    /// Sends a call that has been added, or has it wait for its window.
    pub(super) fn send_call(&mut self, id: u64, header: &[u8], body: Outgoing) {
        let Some(entry) = self.calls.outgoing.get(id) else { return };
        let (peer, kind, mut shape) = (entry.peer, entry.kind, entry.shape);
        if kind == Kind::OneWay {
            let window = self.calls.windows.entry((peer, shape.port)).or_default();
            if window.open >= ONE_WAY_WINDOW {
                entry.unsent = Some((header.to_vec(), body));
                return window.unsent.push_back(id);
            }
            window.open += 1;
            shape.receipt = window.open.is_multiple_of(PER_RECEIPT);
        }
        match self.post_message((peer, kind, id), shape, header, body) {
            Ok(operation) => {
                self.calls.outgoing.get(id).into_iter().for_each(|entry| entry.sending = Some(operation));
                self.assign(operation, Purpose::Body(id));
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

    pub(crate) fn on_body_sent(&mut self, id: u64, finished: Finished) {
        self.on_sent(id, finished.buffer, finished.result.map(|_| ()));
    }

    fn on_sent(&mut self, id: u64, body: Buffer, sent: Result<()>) {
        let Some(entry) = self.calls.outgoing.get(id) else { return self.seat.defer(Errand::Free(body)) };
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
        if let Some(deadline) = self.calls.outgoing.get(id).and_then(|entry| entry.deadline.take()) {
            self.timers.remove(&(deadline, Timer::Call(id)));
        }
        self.seat.wake(Topic::Call(id));
    }

    pub(crate) fn on_receipt(&mut self, peer: Peer, port: u64) {
        let key = (peer, port as u16);
        let Some(window) = self.calls.windows.get_mut(&key) else { return };
        window.open = window.open.saturating_sub(PER_RECEIPT);
        while let Some(window) =
            self.calls.windows.get_mut(&key).filter(|window| window.open < ONE_WAY_WINDOW)
            && let Some(id) = window.unsent.pop_front()
        {
            if let Some((header, body)) = self.calls.outgoing.get(id).and_then(|entry| entry.unsent.take()) {
                self.send_call(id, &header, body);
            }
        }
    }

    #[inline]
    pub(crate) fn on_answer(&mut self, peer: Peer, kind: Kind, id: u64, data: u64, bytes: Span<'_>) {
        let (shape, tag) = (Shape::decode(data), kind.tag(id));
        let awaits =
            |entry: &&mut Entry| entry.peer == peer && entry.kind == Kind::Call && entry.outcome.is_none();
        let Some(port) = self.calls.outgoing.get(id).filter(awaits).map(|entry| entry.shape.port) else {
            return if shape.apart {
                self.discard_body(peer, tag)
            };
        };
        let outcome = match (kind, data) {
            (Kind::Reply, _) => {
                self.unpack(peer, tag, shape, bytes).ok_or_else(|| self.explain(peer, Fault::Withdrawn))
            }
            (_, NOT_LISTENING) => Err(Error::NotListening { peer, port }),
            (_, OVERLOADED) => Err(Error::Overloaded { peer, port }),
            _ => Err(Error::CallFailed { peer, reason: String::from_utf8_lossy(&bytes.to_vec()).into() }),
        };
        let Some(entry) = self.calls.outgoing.get(id) else { return };
        entry.outcome = Some(outcome);
        if entry.sending.is_none() {
            self.conclude(id);
        }
    }

    /// Ends a call now. An answer that has come stands; and otherwise the server is told.
    pub(crate) fn fail_call(&mut self, id: u64, error: Error) {
        let Some(entry) = self.calls.outgoing.get(id) else { return };
        let (peer, awaited) = (entry.peer, entry.kind == Kind::Call && entry.outcome.is_none());
        entry.outcome.get_or_insert(Err(error));
        if let Some((_, body)) = entry.unsent.take() {
            if let Outgoing::Owned(body) = body {
                entry.body = body;
            }
            if let Some(window) = self.calls.windows.get_mut(&(peer, entry.shape.port)) {
                window.unsent.retain(|&other| other != id);
            }
        }
        if let Some(operation) = entry.sending {
            let body = self.abandon(operation).buffer;
            self.on_sent(id, body, Ok(()));
        }
        if awaited && !self.has_lost(peer) {
            self.tell(peer, Kind::Cancel, id, 0);
        }
        self.conclude(id);
    }

    /// A call's outcome and its body, once it is over. It is then forgotten.
    #[inline]
    pub(super) fn take_call(&mut self, id: u64) -> Option<(Result<Contents>, Buffer)> {
        self.calls.outgoing.get(id).filter(|entry| entry.outcome.is_some() && entry.sending.is_none())?;
        let entry = self.calls.outgoing.remove(id)?;
        Some((entry.outcome?, entry.body))
    }

    fn unanswered(&self) -> Vec<(u64, Peer)> {
        let open = self
            .calls
            .outgoing
            .iter()
            .filter(|(_, entry)| entry.outcome.is_none() || entry.sending.is_some());
        open.map(|(id, entry)| (id, entry.peer)).collect()
    }

    pub(crate) fn fail_calls_of_lost_peers(&mut self) {
        let core = self.endpoint.runtime.enter();
        self.calls.windows.retain(|&(peer, _), _| core.engine.is_connected(peer).is_some());
        self.calls.awaited.retain(|&peer, _| core.engine.is_connected(peer).is_some());
        drop(core);
        self.seat.wake(Topic::Cancellations);
        for (id, peer) in self.unanswered() {
            if self.has_lost(peer) {
                let error = self.explain(peer, Fault::PeerFailed);
                self.fail_call(id, error);
            }
        }
    }

    pub(crate) fn end_calls(&mut self) {
        self.calls.windows.clear();
        self.unanswered().into_iter().for_each(|(id, _)| self.fail_call(id, Error::Closed));
        Vec::from_iter(self.calls.servers.keys().copied())
            .into_iter()
            .for_each(|port| self.stop_serving(port));
    }
}
