//! The connector's decisions in each handshake: whom to let in, and which of two crossed calls stays.

use std::io;
use std::time::{Duration, Instant};

use weftline_sys::net::Socket;

use super::attempt::{Attempt, Failure, Step};
use super::card::Card;
use super::contact::{Contact, Local, Target};
use super::epochs::Admission;
use super::features::Features;
use super::greetings::{Callee, Greeting, Role};
use super::handshake::{Epochs, Purpose, Refusal, Stance};
use super::narrowing::Narrowing;
use super::noise::Secret;
use super::{Candidate, Connector, Notice, Order, Token, sockets};
use crate::Rails;
use crate::cipher::Shared;
use crate::descriptors::Use;
use crate::greeted::ends;
use crate::{EndpointId, Greeted, Interest, LinkId, explain};

/// How long the other side may take over a handshake.
pub(super) const PATIENCE: Duration = Duration::from_secs(5);
/// How long a first try may take to connect. It doubles with each failure, up to `PATIENCE`.
const FIRST_CONNECT: Duration = Duration::from_millis(250);
/// How long a peer that has ended the channel has to say on a path how far that had come.
const LAST_WORDS: Duration = Duration::from_secs(1);
/// Past this many callers that have proved nothing, the oldest is dropped.
const MAX_STRANGERS: usize = 512;
/// When descriptors run out, callers that have been silent this long are dropped.
const PRESSED_PATIENCE: Duration = Duration::from_millis(250);

impl Connector {
    pub(super) fn call(
        &mut self,
        socket: io::Result<Socket>,
        role: Role,
        (purpose, secret): (Purpose, Secret),
        deadline: Instant,
    ) {
        let token = Token::Greeting(self.greetings.vacant_index()).encode();
        match socket.and_then(|socket| self.poller.watch(socket, token, Interest::ReadWrite)) {
            Ok(socket) => {
                let local = matches!(role, Role::Dial(_, Target::LOCAL));
                self.greetings.insert(Attempt::dial(socket, local, purpose, secret), role, deadline);
            }
            Err(error) => self.failed(role, error.into(), Instant::now()),
        }
    }

    pub(super) fn dial(&mut self, id: EndpointId, target: Target, failures: u32, now: Instant) {
        let secret = Secret::new(self.contacts[&id].address.secret());
        let socket = match target.way {
            Some(way) => Socket::connect_tcp_narrowly(way, self.contacts[&id].segment_bytes(target)),
            None => sockets::connect_local(id, self.own.socket_dir.as_deref()),
        };
        let purpose = Purpose::Path { target: id.to_bits(), link: target.link, rail: target.rail };
        let deadline = now + PATIENCE.min(FIRST_CONNECT * (1 << failures.min(5)));
        self.call(socket, Role::Dial(id, target), (purpose, secret), deadline);
    }

    pub(super) fn admit(&mut self, index: usize, now: Instant) {
        for _ in 0..16 {
            if self.listeners.is_local(index) && !self.has_room_for_local(Use::Answer) {
                return self.listeners.pause(index, now);
            }
            let token = Token::Greeting(self.greetings.vacant_index()).encode();
            let admitted = self.listeners.accept(index, now).and_then(|caller| {
                let Some((socket, listener)) = caller else { return Ok(None) };
                let role = Role::Accept(listener.user_for(&socket));
                let attempt =
                    Attempt::accept(self.poller.watch(socket, token, Interest::Read)?, listener.is_local());
                Ok(Some((attempt, role)))
            });
            match admitted {
                Ok(Some((attempt, role))) => self.greetings.insert(attempt, role, now + PATIENCE),
                Ok(None) => return self.complained = false,
                Err(error) => return self.cannot_accept(&error, now),
            }
            self.greetings.drop_strangers(MAX_STRANGERS, None);
        }
    }

    fn cannot_accept(&mut self, error: &io::Error, now: Instant) {
        let made_room = self.greetings.drop_strangers(MAX_STRANGERS, Some(now + PATIENCE - PRESSED_PATIENCE));
        if !made_room && !std::mem::replace(&mut self.complained, true) {
            let reason = explain(error);
            weftline_trace::log_later!(WARN, "cannot accept a connection: {reason}");
            self.notices.push_back(Notice::CannotAccept(reason));
        }
    }

    pub(super) fn expire_greetings(&mut self, now: Instant) {
        for index in self.greetings.late(now) {
            // It may be we who were away.
            self.advance(index, now);
            if self.greetings.get_mut(index).is_some_and(|greeting| greeting.deadline() <= now)
                && !self.hold_for_busy_peer(index, now)
                && let Some(Greeting { attempt, role, .. }) = self.greetings.remove(index)
            {
                // An orderly end would queue behind a message that cannot pass, and the other side would wait on.
                if attempt.is_stuck() {
                    let _ = attempt.socket.reset_on_close();
                }
                self.failed(role, io::Error::new(io::ErrorKind::TimedOut, "no answer").into(), now);
            }
        }
    }

    /// A call that the peer's kernel has taken, and keeps open, shows that the peer is only busy. If
    /// it is our only sign of that, it stays: new calls would in time fill the peer's backlog.
    fn hold_for_busy_peer(&mut self, index: usize, now: Instant) -> bool {
        let Greeting { ref attempt, role: Role::Dial(id, target), began, .. } = self.greetings[index] else {
            return false;
        };
        let is_wanted = |contact: &&mut Contact| !contact.has_path() || contact.has_doubts();
        let Some(contact) = self.contacts.get_mut(&id).filter(is_wanted) else { return false };
        if attempt.has_proved() && attempt.is_stuck() {
            contact.narrow(target, now, Narrowing::strike);
            return false;
        }
        if attempt.is_connecting()
            || attempt.is_cut_short()
            || (!attempt.local && sockets::watch_far_host(&attempt.socket).is_err())
        {
            return false;
        }
        // A peer that is awake drops a call that makes no progress, so one that has been held so long is not.
        if !contact.keeps_rebuffing(target) || now >= began + 2 * PATIENCE {
            self.orders.push_back(Order::Alive(contact.address));
        }
        self.greetings.set_deadline(index, now + self.patience_when_pathless);
        true
    }

    pub(super) fn advance(&mut self, index: usize, now: Instant) {
        let Err(failure) = self.step(index, now) else { return };
        let Some(Greeting { attempt, role, .. }) = self.greetings.remove(index) else { return };
        // The acceptor's patience may run out just before ours.
        if let Role::Dial(id, target) = role
            && attempt.has_proved()
            && attempt.is_stuck()
            && let Some(contact) = self.contacts.get_mut(&id)
        {
            contact.narrow(target, now, Narrowing::strike);
        }
        self.failed(role, failure, now);
    }

    fn step(&mut self, index: usize, now: Instant) -> Result<(), Failure> {
        let Some(greeting) = self.greetings.get_mut(index) else { return Ok(()) };
        let was_connecting = greeting.attempt.is_connecting();
        let step = greeting.attempt.advance(&self.own.identity)?;
        let moved = !matches!(step, Step::Waiting) || was_connecting != greeting.attempt.is_connecting();
        let mut deadline = greeting.deadline();
        if moved {
            deadline = deadline.max(now + PATIENCE);
        }
        if let (true, &Role::Dial(id, target)) = (moved, &greeting.role)
            && let Some(contact) = self.contacts.get(&id).filter(|contact| !contact.has_path())
        {
            self.orders.extend(
                (contact.hangs_on(target)
                    && !contact.seems_narrow(target)
                    && !contact.keeps_rebuffing(target))
                .then_some(Order::Alive(contact.address)),
            );
            // So that `hold_for_busy_peer` speaks up well within the peer's timeout.
            deadline = now + self.patience_when_pathless;
        }
        self.greetings.set_deadline(index, deadline);
        let greeting = &mut self.greetings[index];
        let allowed = || ends(&greeting.attempt.socket).is_none_or(|(ours, _)| self.own.allows(ours.ip()));
        match (step, &greeting.role) {
            (Step::Hello(purpose), Role::Accept(listener)) => {
                let verdict = purpose.and_then(|purpose| match (purpose, listener) {
                    _ if !self.listeners.has_room(now) => Err(Refusal::Full),
                    (Purpose::Introduction, Some((_, key))) => Ok((purpose, key.clone())),
                    (Purpose::Introduction, None) => Err(Refusal::NotListening),
                    (Purpose::Path { target, link, .. }, _)
                        if target == self.own.id.to_bits()
                            && (link == LinkId::SHM) == greeting.attempt.local
                            && allowed() =>
                    {
                        Ok((purpose, self.own.secret.clone()))
                    }
                    _ => Err(Refusal::OtherEndpoint),
                });
                greeting.attempt.challenge(verdict, &self.own.identity, &mut self.replays)?;
            }
            (Step::Challenged, &Role::Dial(id, target)) => {
                if !allowed() {
                    return Err(
                        io::Error::other("it leaves by an interface not in WEFTLINE_INTERFACES").into()
                    );
                }
                let lost =
                    self.contacts.get_mut(&id).map_or(Vec::new(), |contact| contact.settle_doubts(now));
                let cut = |path| Order::Cut(path, "what was sent on it has vanished on the way".into());
                self.orders.extend(lost.into_iter().map(cut));
                let contact = &self.contacts[&id];
                let is_adopting = self.adoptions(id).any(|other| other.target.same_rail(target));
                if contact.covers(target) || is_adopting || self.is_proving(id, target) {
                    self.greetings.remove(index);
                    self.ended(id, target, now);
                } else {
                    let (contact, attempt) = (&self.contacts[&id], &mut self.greetings[index].attempt);
                    let peer = if contact.has_had_path { contact.epochs.peer } else { 0 };
                    let features = self.own.features(ends(&attempt.socket), &contact.address);
                    let stance =
                        Stance { epochs: Epochs { peer, ..contact.epochs }, features, ..Stance::default() };
                    attempt.prove(stance, &self.own.card)?;
                }
            }
            (Step::Challenged, _) => greeting.attempt.prove(Stance::default(), &self.own.card)?,
            (Step::Proved(Purpose::Path { link, rail, .. }, Stance { epochs, features, .. }, card), _) => {
                let (id, admission) = (card.address.id(), self.check_call(&card.address, epochs, now));
                let yields =
                    admission != Admission::Path || (epochs.peer == 0 && self.prevails_over(id, index));
                let Some(Greeting { attempt, .. }) = self.greetings.remove(index) else { return Ok(()) };
                let Some(contact) = self.contacts.get(&id).filter(|_| admission != Admission::Hangup) else {
                    return Ok(());
                };
                let features = self.own.features(ends(&attempt.socket), &card.address).common(features);
                let stance = Stance { epochs: contact.epochs, yields, is_stale: contact.is_stale, features };
                if let Some(keyed) = attempt.answer(stance, &self.own.card)?.filter(|_| !yields) {
                    self.greeted(keyed, (card, features), (link, rail), false, now);
                }
            }
            (Step::Proved(Purpose::Introduction, _, card), &Role::Accept(Some((listener, _)))) => {
                let Some(Greeting { attempt, .. }) = self.greetings.remove(index) else { return Ok(()) };
                attempt.answer(Stance::default(), &self.own.card)?;
                self.introduced(listener, card, now);
            }
            (
                Step::Answered(Stance { epochs, yields, is_stale, features }, card),
                &Role::Dial(id, target),
            ) => {
                if !greeting.attempt.local {
                    sockets::unwatch_far_host(&greeting.attempt.socket)?;
                }
                let Some(Greeting { attempt, .. }) = self.greetings.remove(index) else { return Ok(()) };
                self.ended(id, target, now);
                if is_stale && let Some(contact) = self.contacts.get_mut(&id) {
                    contact.ends_at.get_or_insert(now + LAST_WORDS);
                }
                let features = self.own.features(ends(&attempt.socket), &card.address).common(features);
                if self.follow_epoch(id, epochs.own)
                    && let Some(keyed) = attempt.finish().filter(|_| !yields)
                {
                    self.greeted(keyed, (card, features), (target.link, target.rail), true, now);
                }
            }
            (Step::Answered(_, card), &Role::Introduce(request, at)) => {
                self.abandon(request);
                self.notices.push_back(Notice::Introduced(request, Ok(card.address)));
                let contact = self.contact(&card.address, now);
                (contact.found_at, contact.is_found_again) = (Some(at), contact.has_had_path);
                self.learn(card, now);
            }
            _ => {}
        }
        Ok(())
    }

    /// The peer's calls that have ended well, and that their links have yet to make paths of.
    fn adoptions(&self, id: EndpointId) -> impl Iterator<Item = &Candidate> {
        self.orders.iter().filter_map(move |order| match order {
            Order::Adopt(candidate, _) if candidate.peer == id => Some(candidate),
            _ => None,
        })
    }

    /// Whether a call of ours to the peer, on the rail of `target`, may already be a path there.
    fn is_proving(&self, id: EndpointId, target: Target) -> bool {
        self.proved_targets(id).any(|other| other.same_rail(target))
    }

    /// Where those of our calls to the peer go that have proved themselves.
    fn proved_targets(&self, id: EndpointId) -> impl Iterator<Item = Target> {
        self.greetings.calls_to(Callee::Peer(id)).filter_map(|(_, greeting)| match greeting.role {
            Role::Dial(_, target) if greeting.attempt.has_proved() => Some(target),
            _ => None,
        })
    }

    /// Whether the peer's first call, `index`, crossed one of ours that stays in its place.
    fn prevails_over(&self, id: EndpointId, index: usize) -> bool {
        let Some(contact) = self.contacts.get(&id).filter(|_| self.own.id < id) else { return false };
        let local = self.greetings[index].attempt.local;
        // A local call that only finds out that there is no shared memory is no rival.
        let rival =
            |target: Target| (target == Target::LOCAL) == local && (!local || self.own.card.has(LinkId::SHM));
        contact.paths.iter().any(|live| live.dialed && live.stalled.is_none() && rival(live.target))
            || self.adoptions(id).any(|candidate| candidate.dialed && rival(candidate.target))
            || self.proved_targets(id).any(rival)
    }

    fn learn(&mut self, card: Card, now: Instant) -> EndpointId {
        let id = card.address.id();
        self.contact(&card.address, now);
        self.contacts.entry(id).and_modify(|contact| contact.learn(card, &self.own, now));
        id
    }

    fn introduced(&mut self, listener: u64, card: Card, now: Instant) {
        let (address, to_self) = (card.address, card.address.id() == self.own.id);
        let id = self.learn(card, now);
        match self.contacts.get_mut(&id).filter(|contact| !contact.has_had_path && !to_self) {
            Some(contact) if contact.listeners.contains(&listener) => {}
            Some(contact) => contact.listeners.push(listener),
            None => self.notices.push_back(Notice::Accepted(listener, address)),
        }
    }

    fn greeted(
        &mut self,
        (socket, shared): (Socket, Shared),
        (card, features): (Card, Features),
        (link, asked): (LinkId, u8),
        dialed: bool,
        now: Instant,
    ) {
        let common = card.has(link) && self.own.card.has(link);
        let id = self.learn(card, now);
        let Some(contact) = self.contacts.get_mut(&id) else { return };
        let way = ends(&socket).map(|(_, theirs)| theirs);
        if link == LinkId::SHM {
            contact.local = if common { Local::Shared } else { Local::Present };
        } else if contact.local == Local::Unknown {
            // The peer would not be calling this way if the local socket gave shared memory.
            contact.local = Local::Absent;
        }
        if common {
            let target =
                Target { way, link, rail: way.map_or(0, |way| contact.rail_of(link, way, asked, &self.own)) };
            let by_interface = self.own.card.links[link.index()] == Rails::PerInterface;
            let from = ends(&socket).filter(|_| by_interface).map(|(ours, _)| ours.ip());
            let epochs = contact.epochs;
            let greeted = Greeted::new(socket, dialed, asked, features.protection(link), shared);
            self.orders.push_back(Order::Adopt(
                Candidate { peer: id, epochs, target, dialed, from },
                greeted.into(),
            ));
        }
    }

    fn ended(&mut self, id: EndpointId, target: Target, now: Instant) {
        self.contacts.entry(id).and_modify(|contact| contact.ended(target, None, now));
        self.restless.insert(id);
    }

    fn failed(&mut self, role: Role, failure: Failure, now: Instant) {
        match role {
            Role::Accept(_) => weftline_trace::log_later!(DEBUG, "dropped a caller: {failure}"),
            Role::Introduce(request, at) => self.introduction_failed(request, at, &failure, now),
            Role::Dial(id, target) => {
                let Some(contact) = self.contacts.get_mut(&id) else { return };
                let reason = failure.to_string();
                // Nothing vouches for a refusal, and one damaged byte could have caused it. So it must come twice.
                let is_sure =
                    !failure.is_rebuff() || contact.rebuffed(target, &reason) || target == Target::LOCAL;
                if let (false, Failure::Refused(Refusal::Altered | Refusal::Impostor)) = (is_sure, &failure) {
                    weftline_trace::log_later!(WARN, "{id}: {target}: {failure}");
                }
                contact.ended(target, Some((reason, failure.is_final() && is_sure)), now);
                self.restless.insert(id);
                let denied =
                    matches!(&failure, Failure::Io(error) if error.kind() == io::ErrorKind::PermissionDenied);
                if matches!(failure, Failure::Refused(Refusal::OtherEndpoint | Refusal::Stranger))
                    && is_sure
                    && contact.hangs_on(target)
                {
                    return self.lose(id, Some("another process has taken its address"));
                }
                if matches!(failure, Failure::Refused(Refusal::Full)) {
                    contact.unprove(target);
                } else if contact.is_refused_everywhere(now) {
                    return self.lose(id, Some("its process has ended: its port refuses every call"));
                }
                match contact.local {
                    _ if target != Target::LOCAL || !(failure.is_final() || denied) => {}
                    Local::Unknown | Local::Absent => contact.local = Local::Absent,
                    // It answered there once, so it has gone.
                    _ => self.lose(id, Some("its process ended, or closed its endpoint")),
                }
            }
        }
    }
}
