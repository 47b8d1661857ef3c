//! A made-up connector: it dials, joins two nodes by a path, and tells their channels apart as the real one does.

use weftline_link::stream::Decoder;
use weftline_link::udp::FramedPipe;
use weftline_link::udp::pipe::Terms;
use weftline_link::{LinkId, PathId};

use super::{End, Event, MS, Network, News, SECOND, Stage, US};

const REDIAL_NS: u64 = 200 * MS;

/// What one node knows of another.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Contact {
    /// Each side's number for the channel.
    pub epochs: [u64; 2],
    pub wanted: bool,
    pub has_had_path: bool,
    pub is_stale: bool,
    /// It has been reported lost, and the engine has yet to forget it.
    pub is_lost: bool,
}

impl Network {
    fn contact(&mut self, node: usize, peer: usize) -> &mut Contact {
        self.event_count += 1;
        self.contacts
            .entry((node, peer))
            .or_insert(Contact { epochs: [self.event_count, 0], ..Contact::default() })
    }

    pub(super) fn wants(&self, node: usize, peer: usize) -> bool {
        self.contacts.get(&(node, peer)).is_some_and(|contact| contact.wanted && !contact.is_lost)
    }

    pub(super) fn reach(&mut self, node: usize, peer: usize) {
        if self.contact(node, peer).is_stale {
            self.contacts.remove(&(node, peer));
        }
        self.contact(node, peer).wanted = true;
        self.want(node, peer, 0);
    }

    /// Has `node` dial soon, if it wants `peer`.
    pub(super) fn want(&mut self, node: usize, peer: usize, delay_ns: u64) {
        if self.wants(node, peer) && self.dialling.insert((node, peer)) {
            let delay_ns = delay_ns + self.random.time_below(MS);
            self.after(delay_ns, Event::Dial(node, peer));
        }
    }

    pub(super) fn lose(&mut self, node: usize, peer: usize) {
        if self.wants(node, peer) {
            self.contact(node, peer).is_lost = true;
            self.tell(node, News::Lost(peer));
        }
    }

    /// The contact that an end belongs to, unless that has ended.
    pub(super) fn contact_of(&self, end: usize) -> Option<Contact> {
        let End { node, epochs, .. } = self.ends[end];
        let contact = self.contacts.get(&(node, self.ends[end ^ 1].node))?;
        (contact.epochs == epochs && !contact.is_lost).then_some(*contact)
    }

    pub(super) fn dial(&mut self, from: usize, to: usize) {
        self.dialling.remove(&(from, to));
        for rail in 0..self.rails.len() {
            if !self.wants(from, to) || self.nodes[from].crashed {
                return;
            }
            let epochs = self.contact(from, to).epochs;
            let mut open = self.open_ends.get(&(from, to)).into_iter().flatten().map(|&end| &self.ends[end]);
            if open.any(|end| {
                (end.rail, end.epochs) == (rail, epochs) && end.stage != Stage::Down && !end.stalled
            }) {
                continue;
            }
            let reaches = !self.is_out(rail, from, to) && !self.is_out(rail, to, from);
            match (reaches && self.is_present(from) && !self.nodes[to].crashed, self.is_present(to)) {
                (true, true) if self.greet(from, to) => {
                    self.join(from, to, rail);
                    continue;
                }
                // Its kernel takes the call, and nobody answers.
                (true, false) => self.tell(from, News::Alive(to)),
                _ => {}
            }
            self.want(from, to, REDIAL_NS);
        }
    }

    /// The handshake. Returns whether it ends in a path.
    fn greet(&mut self, from: usize, to: usize) -> bool {
        let (caller, callee) = (*self.contact(from, to), *self.contact(to, from));
        let (epoch, known) = (caller.epochs[0], if caller.has_had_path { caller.epochs[1] } else { 0 });
        if callee.is_lost || epoch < callee.epochs[1] {
            return false;
        } else if known != 0 && known != callee.epochs[0] {
            if callee.wanted && !callee.is_stale {
                self.lose(from, to);
                return false;
            }
            self.after(SECOND, Event::GivenUp(from, to, epoch));
            *self.contact(to, from) =
                Contact { epochs: [known, epoch], is_stale: true, ..Contact::default() };
        } else if epoch != callee.epochs[1] && callee.is_stale {
            self.contacts.remove(&(to, from));
        } else if epoch != callee.epochs[1] && callee.has_had_path {
            self.lose(to, from);
            return false;
        }
        self.contact(to, from).epochs[1] = epoch;
        self.contact(from, to).epochs[1] = self.contact(to, from).epochs[0];
        true
    }

    fn join(&mut self, from: usize, to: usize, rail: usize) {
        let link = self.rails[rail].link;
        for (node, peer) in [(from, to), (to, from)] {
            let (end, paths) = (self.ends.len(), &mut self.nodes[node].paths);
            let mut slots = (0..).map(|slot| PathId::new(link, slot));
            let path = slots.find(|path| paths.get(path.index()).is_none_or(Option::is_none)).unwrap();
            paths.resize(paths.len().max(path.index() + 1), None);
            paths[path.index()] = Some(end);
            let terms = Terms {
                token: 1,
                max_datagram_bytes: 8972,
                overhead_bytes: 0,
                max_in_flight_bytes: 1 << 18,
                keepalive_ns: SECOND,
            };
            let pipe = (link == LinkId::UDP)
                .then(|| Box::new(FramedPipe::new(path, self.info(rail), terms, self.now)));
            let delay_ns = if link == LinkId::SHM { 0 } else { self.random.time_below(100 * US) };
            self.after(delay_ns, if pipe.is_some() { Event::PipeTimer(end) } else { Event::Born(end) });
            self.open_ends.entry((node, peer)).or_default().push(end);
            let epochs = self.contact(node, peer).epochs;
            self.ends.push(End {
                node,
                epochs,
                rail,
                path,
                stage: Stage::Unborn,
                stalled: false,
                severed: false,
                sent: Vec::new(),
                arrived: 0,
                carrying: false,
                held_since: None,
                decoder: Decoder::default(),
                pipe,
                datagrams: Vec::new(),
                pipe_timer_at: self.now + delay_ns,
                work: Default::default(),
            });
        }
    }
}
