//! The connector: it listens, dials and redials for every link, and hands each link sockets whose
//! other end has proved itself.

mod attempt;
mod card;
mod carrier;
mod contact;
mod epochs;
mod features;
#[cfg(test)]
mod fuzz;
mod greet;
mod greetings;
mod handshake;
mod introductions;
mod listeners;
mod narrowing;
mod noise;
mod own;
mod replays;
mod sockets;
#[cfg(all(test, not(loom)))]
mod tests;

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use hashbrown::{HashMap, HashSet};
use weftline_sys::net::SocketFile;

use self::carrier::CarrierWatch;
use self::contact::{Contact, Doubt, Live, Local, Target};
pub use self::features::expected_protection;
use self::greetings::{Callee, Greetings};
use self::handshake::Epochs;
pub use self::handshake::WIRE_VERSION;
pub use self::noise::Secret;
use self::own::{Interfaces, Own};
use self::{introductions::Introductions, listeners::Listeners};
use crate::descriptors::Use;
use crate::{Address, Destination, EndpointId, Greeted, LinkId, Options, PathEvent, PathId, Poller, Rails};

/// Two paths on one rail born this close together come from calls that crossed.
const CROSSING: Duration = Duration::from_millis(200);

/// For this long after a path has gone to rest, frames are taken to be about that.
const SETTLING: Duration = Duration::from_millis(500);

/// News of listening and of connecting to a listener.
#[derive(Debug)]
pub enum Notice {
    /// A peer that came through this listener has a path.
    Accepted(u64, Address),
    /// Callers are being kept waiting, for this reason.
    CannotAccept(String),
    /// The end of an introduction: who listens there, or what was tried.
    Introduced(u64, Result<Address, String>),
}

/// What the connector needs the links to do.
pub(crate) enum Order {
    /// Pass the socket to its link, and say what came of it in [`Connector::adopted`].
    Adopt(Candidate, Box<Greeted>),
    /// Report this path down, since another has its place.
    Retire(PathId),
    /// Report this path down, for this reason.
    Cut(PathId, String),
    /// Close this idle path, if there are too many.
    Rest(PathId),
    /// Report that this peer is only busy.
    Alive(Address),
    /// Drain these paths, and report the peer lost.
    Lose(Address, Vec<PathId>, String),
}

/// A path that is yet to be adopted.
pub(crate) struct Candidate {
    peer: EndpointId,
    epochs: Epochs,
    target: Target,
    dialed: bool,
    from: Option<IpAddr>,
}

impl Candidate {
    pub fn link(&self) -> LinkId {
        self.target.link
    }
}

/// What a ready descriptor is.
#[derive(Clone, Copy)]
enum Token {
    Listener(usize),
    Greeting(usize),
    Carrier,
}

impl Token {
    fn encode(self) -> u32 {
        let (kind, index) = match self {
            Self::Listener(index) => (0, index),
            Self::Greeting(index) => (1, index),
            Self::Carrier => (2, 0),
        };
        (index as u32) << 2 | kind
    }

    fn decode(token: u32) -> Self {
        let index = token as usize >> 2;
        match token % 4 {
            0 => Self::Listener(index),
            1 => Self::Greeting(index),
            _ => Self::Carrier,
        }
    }
}

pub(crate) struct Connector {
    own: Own,
    listeners: Listeners,
    greetings: Greetings,
    replays: replays::Replays,
    contacts: HashMap<EndpointId, Contact>,
    last_epoch: u64,
    /// The peers that have been reported lost, until the engine has forgotten them.
    lost: HashSet<EndpointId>,
    /// The contacts that may have something to do.
    restless: HashSet<EndpointId>,
    peer_of: HashMap<PathId, EndpointId>,
    /// The paths that are left to peers whose others rest.
    resting: HashSet<PathId>,
    /// The paths of `shm` that are still being set up.
    starting_locally: HashMap<PathId, Use>,
    /// Opened with the first path that leaves this host.
    carrier: Option<CarrierWatch>,
    introductions: Introductions,
    /// The user has been told that callers cannot be accepted, and none has been since.
    complained: bool,
    /// How often a peer that has no path, and holds a call unanswered, is reported to be busy.
    patience_when_pathless: Duration,
    pub orders: VecDeque<Order>,
    pub notices: VecDeque<Notice>,
    poller: Poller,
    socket_file: Option<SocketFile>,
}

fn context(what: String) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{what}: {}", crate::explain(&error)))
}

impl Connector {
    pub fn new(poller: Poller, options: &Options, links: [Rails; LinkId::COUNT]) -> io::Result<Self> {
        let has_network = links[LinkId::SHM.index() + 1..].iter().any(|&rails| rails != Rails::None);
        let (mut listeners, mut port, mut socket_file) = (Listeners::new(poller.clone())?, 0, None);
        let interfaces = Interfaces::choose(options, has_network)?;
        if has_network {
            let ports = options.ports.clone().unwrap_or(0..=0);
            let what =
                format!("listening on a port from {} to {} (WEFTLINE_PORTS)", ports.start(), ports.end());
            for socket in sockets::listen_on(interfaces.allowed.as_deref(), ports).map_err(context(what))? {
                port = socket.local_addr()?.port();
                listeners.add(socket)?;
            }
        }
        let own = Own::new(options, links, interfaces, port)?;
        listeners.add(sockets::listen_local(own.id)?)?;
        if let Some(directory) = &own.socket_dir {
            let what = format!("listening in {} (WEFTLINE_SOCKET_DIR)", directory.display());
            let (socket, file) = sockets::listen_in(directory, own.id).map_err(context(what))?;
            listeners.add(socket)?;
            socket_file = Some(file);
        }
        Ok(Self {
            own,
            listeners,
            greetings: Greetings::default(),
            replays: Default::default(),
            contacts: HashMap::new(),
            last_epoch: 0,
            lost: HashSet::new(),
            restless: HashSet::new(),
            peer_of: HashMap::new(),
            resting: HashSet::new(),
            starting_locally: HashMap::new(),
            carrier: None,
            introductions: Introductions::default(),
            complained: false,
            patience_when_pathless: options
                .peer_timeout
                .map_or(greet::PATIENCE, |timeout| greet::PATIENCE.min(timeout / 3)),
            orders: VecDeque::new(),
            notices: VecDeque::new(),
            poller,
            socket_file,
        })
    }

    pub fn address(&self) -> &Address {
        &self.own.card.address
    }

    /// Whether handshakes are under way, which deserve prompt polling.
    pub fn is_greeting(&self) -> bool {
        !self.greetings.is_empty()
    }

    /// Whether another local call may begin. One always may, so that no endpoint waits for another of its process.
    fn has_room_for_local(&self, what: Use) -> bool {
        let awaits_link = |order: &Order| matches!(order, Order::Adopt(it, _) if it.target == Target::LOCAL && Use::of_call(it.dialed) == what);
        what.has_room()
            || !(self.greetings.has_local(what)
                || self.starting_locally.values().any(|&other| other == what)
                || self.orders.iter().any(awaits_link))
    }

    pub fn listen(&mut self, number: u64, at: SocketAddr, secret: Secret) -> io::Result<SocketAddr> {
        self.listeners.listen(number, at, secret)
    }

    pub fn unlisten(&mut self, number: u64) {
        self.listeners.remove(number);
    }

    /// Closes every socket, once no peer has a channel.
    pub fn close(&mut self) {
        self.listeners.close();
        (self.greetings, self.introductions) = Default::default();
        (self.carrier, self.socket_file) = (None, None);
        self.contacts.clear();
        self.orders.clear();
    }

    fn contact(&mut self, address: &Address, now: Instant) -> &mut Contact {
        self.restless.insert(address.id());
        self.contacts.entry(address.id()).or_insert_with(|| {
            self.last_epoch += 1;
            let mut contact = Contact::new(*address, self.last_epoch);
            contact.plan(&self.own, now);
            contact.ends_at = Some(now + greet::PATIENCE * 6);
            contact
        })
    }

    pub fn reach(&mut self, address: &Address) {
        let now = Instant::now();
        self.lost.remove(&address.id());
        if self.contact(address, now).is_stale {
            self.renew(address.id(), now);
        }
        let contact = self.contact(address, now);
        if !std::mem::replace(&mut contact.wanted, true) {
            contact.ends_at = None;
        }
        self.attend(address.id(), now);
    }

    pub fn forget(&mut self, id: EndpointId) -> String {
        self.lost.remove(&id);
        let Some(contact) = self.contacts.get(&id) else { return String::new() };
        let account = contact.account(&self.own);
        if contact.is_found_again || (contact.is_stale && !contact.listeners.is_empty()) {
            self.renew(id, Instant::now());
        } else {
            self.remove_contact(id);
        }
        account
    }

    fn remove_contact(&mut self, id: EndpointId) -> Option<Contact> {
        let contact = self.contacts.remove(&id)?;
        self.greetings.remove_calls_to(Callee::Peer(id));
        Some(contact)
    }

    pub fn ready(&mut self, token: u32, now: Instant) {
        match Token::decode(token) {
            Token::Listener(index) => self.admit(index, now),
            Token::Greeting(index) => self.advance(index, now),
            Token::Carrier => self.follow_carrier(now),
        }
    }

    /// Ends the paths whose interface has gone down, and redials at once when one has come up.
    fn follow_carrier(&mut self, now: Instant) {
        // If the interfaces cannot be listed just now, their paths are still found stalled.
        let Some(Ok(change)) = self.carrier.as_mut().map(CarrierWatch::take_change) else { return };
        for (id, contact) in &mut self.contacts {
            for live in &contact.paths {
                if let Some((_, interface)) = change.lost.iter().find(|(ip, _)| Some(*ip) == live.from) {
                    self.orders.push_back(Order::Cut(live.path, format!("interface {interface} went down")));
                }
            }
            if change.gained {
                contact.retry_all(now);
                self.restless.insert(*id);
            }
        }
    }

    pub fn tick(&mut self, now: Instant) -> Option<Instant> {
        self.expire_greetings(now);
        let retry = self.retry_introductions(now);
        let next = self.attend_all(now).into_iter().chain(retry).chain(self.listeners.tick(now));
        next.chain(self.greetings.next_deadline()).min()
    }

    /// Does what contacts have due, and returns when the next thing is.
    pub fn attend_all(&mut self, now: Instant) -> Option<Instant> {
        let mut next: Option<Instant> = None;
        for id in Vec::from_iter(self.restless.drain()) {
            self.attend(id, now);
            if let Some(due) = self.contacts.get(&id).and_then(Contact::next_due) {
                self.restless.insert(id);
                next = Some(next.map_or(due, |next| next.min(due)));
            }
        }
        next
    }

    /// Dials what is due, and gives up a peer that is gone.
    fn attend(&mut self, id: EndpointId, now: Instant) {
        while let Some((target, failures)) =
            self.contacts.get_mut(&id).and_then(|contact| contact.take_due(now))
        {
            if target != Target::LOCAL || self.has_room_for_local(Use::Dial) {
                self.dial(id, target, failures, now);
            } else if let Some(contact) = self.contacts.get_mut(&id) {
                contact.defer(now + listeners::PAUSE);
            }
        }
        let Some(contact) = self.contacts.get_mut(&id) else { return };
        // Had its process ended, the kernel would have closed the local socket.
        if contact.busy_at.take_if(|at| *at <= now).is_some() && contact.is_setting_up_locally() {
            self.orders.push_back(Order::Alive(contact.address));
        }
        let next = contact.busy_at.unwrap_or(now + self.patience_when_pathless);
        contact.busy_at = contact.is_setting_up_locally().then_some(next);
        if contact.ends_at.is_some_and(|end| end <= now) {
            self.lose(id, Some("it has given this endpoint up"));
        } else if contact.is_hopeless(&self.own) {
            self.lose(id, None);
        }
    }

    /// With no `reason`, what was tried is the reason.
    fn lose(&mut self, id: EndpointId, reason: Option<&str>) {
        let Some(contact) = self.remove_contact(id) else { return };
        let (up, starting): (Vec<_>, Vec<_>) = contact.paths.iter().partition(|live| live.up);
        let paths = up.iter().map(|live| live.path).collect();
        self.orders.extend(starting.iter().map(|live| Order::Retire(live.path)));
        if contact.wanted {
            let tried = || format!("it cannot be reached: {}", contact.account(&self.own));
            self.orders.push_back(Order::Lose(
                contact.address,
                paths,
                reason.map_or_else(tried, str::to_owned),
            ));
            self.lost.insert(id);
        }
    }

    pub fn adopted(&mut self, candidate: Candidate, result: io::Result<PathId>) {
        let Candidate { peer, epochs, target, dialed, from } = candidate;
        if self.carrier.is_none() && from.is_some_and(|ip| !ip.is_loopback()) {
            self.carrier = (CarrierWatch::open(&self.poller, Token::Carrier.encode()))
                .inspect_err(|error| {
                    weftline_trace::log_later!(
                        WARN,
                        "cannot watch the interfaces, so failover may be slower: {error}"
                    )
                })
                .ok();
        }
        let now = Instant::now();
        match (result, self.contacts.get_mut(&peer).filter(|contact| contact.epochs == epochs)) {
            (Ok(path), Some(contact)) => {
                contact.paths.push(Live {
                    path,
                    target,
                    from,
                    dialed,
                    born: now,
                    up: false,
                    stalled: None,
                    doubt: None,
                });
                self.peer_of.insert(path, peer);
                self.starting_locally
                    .extend((target == Target::LOCAL).then_some((path, Use::of_call(dialed))));
                self.restless.insert(peer);
            }
            (Ok(path), None) => self.orders.push_back(Order::Retire(path)),
            (Err(error), _) => self.start_failed(peer, target, crate::explain(&error), now),
        }
    }

    fn start_failed(&mut self, peer: EndpointId, target: Target, reason: String, now: Instant) {
        let Some(contact) = self.contacts.get_mut(&peer) else { return };
        // A rail that has worked is tried for ever.
        if contact.failed_to_start(target) {
            weftline_trace::log_later!(WARN, "{peer}: {target} could not be set up: {reason}");
        } else {
            weftline_trace::log_later!(DEBUG, "{peer}: {target} still cannot be set up: {reason}");
        }
        if target == Target::LOCAL {
            contact.local = Local::Present;
        }
        contact.rebuffed(target, &reason);
        contact.ended(target, Some((reason, false)), now);
        self.restless.insert(peer);
    }

    /// Follows a path's news, and returns where it leads if the engine is to hear it too.
    pub fn observe(&mut self, path: PathId, event: &PathEvent) -> Option<Destination> {
        self.starting_locally.remove(&path);
        let (now, &id) = (Instant::now(), self.peer_of.get(&path)?);
        let contact = self.contacts.get_mut(&id)?;
        let index = contact.paths.iter().position(|live| live.path == path)?;
        let (address, rail) = (contact.address, contact.paths[index].target.rail);
        let to = Destination { address, rail, epoch: contact.epochs.peer, is_stale: contact.is_stale };
        self.restless.insert(id);
        match event {
            PathEvent::Up(_) => self.came_up(id, index, now),
            PathEvent::Stalled | PathEvent::Healed => {
                contact.paths[index].stalled = (*event == PathEvent::Stalled).then_some(now);
                contact.hurry(now);
            }
            PathEvent::Doubted(is_doubted) => {
                contact.paths[index].doubt = is_doubted.then_some(Doubt::new(now))
            }
            // A socket stays, to carry the next message and to tell of the peer's end.
            PathEvent::Idle if contact.sockets().next().is_some() => self.orders.push_back(Order::Rest(path)),
            PathEvent::Resting => {
                contact.resting_since = Some(now);
                self.resting.extend(contact.sockets());
            }
            PathEvent::Down(reason) => {
                let live = contact.paths.remove(index);
                if !live.up {
                    self.start_failed(id, live.target, reason.clone(), now);
                    return None;
                }
                // A path that dies young is not replaced at once, lest that become a loop.
                if now >= live.born + CROSSING || !live.dialed {
                    contact.hurry(now);
                }
            }
            PathEvent::Idle
            | PathEvent::Rejected(_)
            | PathEvent::Finished { .. }
            | PathEvent::Shared(_)
            | PathEvent::Unshared(_) => {}
        }
        Some(to)
    }

    fn came_up(&mut self, id: EndpointId, index: usize, now: Instant) {
        let Some(contact) = self.contacts.get_mut(&id) else { return };
        contact.paths[index].up = true;
        let Live { path, target, dialed, .. } = contact.paths[index];
        contact.worked(target);
        contact.keeps_rails |= dialed && !contact.has_had_path;
        if !contact.wanted {
            contact.ends_at = None;
        }
        (contact.wanted, contact.has_had_path) = (true, true);
        let address = contact.address;
        if !contact.is_stale {
            self.notices
                .extend(contact.listeners.drain(..).map(|listener| Notice::Accepted(listener, address)));
        }

        let twin =
            contact.paths.iter().find(|old| old.up && old.path != path && old.target.same_rail(target));
        if let Some(old) = twin.filter(|_| target.link != LinkId::SHM && target.rail != u8::MAX) {
            // Both sides pick the same one: after a crossing the lower endpoint's, else the newer.
            let crossed = old.dialed != dialed && old.stalled.is_none() && now < old.born + CROSSING;
            let keep_old = crossed && old.dialed == (self.own.id < id);
            self.orders.push_back(Order::Retire(if keep_old { path } else { old.path }));
            if let (born, Some(stalled)) = (old.born, old.stalled) {
                contact.narrow(target, now, |rail| rail.on_replaced(born, stalled, now));
            }
        }
    }

    /// A frame goes on `path`. If its peer's other paths rest, they are dialled again.
    #[inline]
    pub fn stir(&mut self, path: PathId) {
        if !self.resting.is_empty() && self.resting.contains(&path) {
            self.wake(path);
        }
    }

    #[cold]
    fn wake(&mut self, path: PathId) {
        let Some((id, contact)) =
            self.peer_of.get(&path).and_then(|id| Some((*id, self.contacts.get_mut(id)?)))
        else {
            return;
        };
        contact.resting_since.take_if(|since| since.elapsed() > SETTLING);
        if contact.resting_since.is_none() {
            self.resting.remove(&path);
            self.restless.insert(id);
        }
    }

    pub fn closed(&mut self, path: PathId) {
        self.resting.remove(&path);
        self.starting_locally.remove(&path);
        let Some(id) = self.peer_of.remove(&path) else { return };
        if let Some(contact) = self.contacts.get_mut(&id) {
            contact.paths.retain(|live| live.path != path);
            self.restless.insert(id);
        }
        self.orders
            .retain(|order| !matches!(order, Order::Retire(ended) | Order::Cut(ended, _) | Order::Rest(ended) if *ended == path));
    }
}
