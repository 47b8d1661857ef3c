//! The three packets by which two endpoints come to share a segment.

use std::io;
use std::sync::Arc;
use weftline_sys::descriptor::{AsFd, OwnedFd};

use weftline_sys::descriptor::is_too_many_in_transit;
use weftline_sys::net::Socket;

use super::line::{Exchange, Line};
use super::notice::{Notice, Terms};
use super::pair::Pair;
use super::segment::{MappedDoorbell, Segment};
use crate::descriptors::{Counted, Use};
use crate::{Poller, Watched};

/// What this endpoint has for all its pairs.
pub(super) struct Own {
    pub doorbell: OwnedFd,
    pub heavy_fences: bool,
    /// The name at which it is woken by peers that have no socket to it, and what listens there once there are any.
    pub name: u64,
    pub exchange: Option<Arc<Exchange>>,
}

impl Own {
    fn exchange(&mut self, poller: &Poller) -> io::Result<Arc<Exchange>> {
        let exchange =
            self.exchange.take().map_or_else(|| Exchange::open(self.name, poller).map(Arc::new), Ok)?;
        Ok(self.exchange.insert(exchange).clone())
    }
}

/// What has been learned of the peer.
struct Met {
    terms: Terms,
    doorbell: MappedDoorbell,
    segment: Segment,
}

enum Stage {
    /// The dialler has yet to send its terms, with a new segment.
    Offering,
    AwaitingOffer,
    Answering(Met),
    AwaitingAnswer(Segment),
    AwaitingReady(Met),
}

pub(super) struct Setup {
    socket: Watched<Socket>,
    slot: usize,
    stage: Stage,
    /// This side would keep the socket.
    kept: Option<Counted>,
    _call: Counted,
}

#[allow(clippy::large_enum_variant, reason = "either is put in a box at once")]
pub(super) enum Step {
    Waiting(Setup),
    /// With the peer's process and user, on the kernel's word.
    Done(Pair, Option<(i32, weftline_sys::process::User)>),
}

impl Setup {
    pub fn new(socket: Watched<Socket>, dialed: bool, slot: usize) -> Self {
        // Containers that meet by a file know none of each other's names.
        let kept = (Use::Pair.has_room() || !socket.has_abstract_name()).then(|| Use::Pair.count());
        let stage = if dialed { Stage::Offering } else { Stage::AwaitingOffer };
        Self { socket, slot, stage, kept, _call: Use::of_call(dialed).count() }
    }

    /// Whether its user had as many descriptors on their way between processes as the kernel allows. Try again soon.
    pub fn is_blocked(&self) -> bool {
        matches!(self.stage, Stage::Offering | Stage::Answering(_))
    }

    /// The dialler's first step.
    pub fn offer(self, own: &Own) -> io::Result<Self> {
        let (segment, file) = Segment::create()?;
        let is_sent = self.send_terms(own, Some(&file))?;
        Ok(Self { stage: if is_sent { Stage::AwaitingAnswer(segment) } else { Stage::Offering }, ..self })
    }

    /// Sends our terms. Returns whether the kernel took them.
    fn send_terms(&self, own: &Own, segment: Option<&OwnedFd>) -> io::Result<bool> {
        let terms = Terms {
            slot: self.slot as u64,
            heavy_fences: own.heavy_fences,
            keeps_socket: self.kept.is_some(),
            name: own.name,
        };
        let files = Vec::from_iter([&own.doorbell].into_iter().chain(segment).map(AsFd::as_fd));
        match Notice::Setup(terms).send(&self.socket, &files) {
            Err(error) if is_too_many_in_transit(&error) => Ok(false),
            sent => sent.map(|()| true),
        }
    }

    /// Takes the peer's terms, and gets ready to be woken as they say.
    fn meet(
        &mut self,
        own: &mut Own,
        poller: &Poller,
        terms: Terms,
        doorbell: &OwnedFd,
        segment: Segment,
    ) -> io::Result<Met> {
        self.kept.take_if(|_| !terms.keeps_socket);
        if self.kept.is_none() {
            own.exchange(poller)?;
        }
        Ok(Met { terms, doorbell: MappedDoorbell::open(doorbell)?, segment })
    }

    fn finish(
        self,
        own: &mut Own,
        poller: &Poller,
        Met { terms, doorbell, segment }: Met,
    ) -> io::Result<Step> {
        let process = self.socket.peer_process();
        let line = match self.kept {
            Some(_counted) => Line::Socket { socket: self.socket, _counted },
            None => Line::Name(own.exchange(poller)?, terms.name),
        };
        let heavy_fences = terms.heavy_fences && own.heavy_fences;
        Ok(Step::Done(Pair::new(line, segment, (doorbell, terms.slot as usize), heavy_fences), process))
    }

    pub fn advance(mut self, own: &mut Own, poller: &Poller) -> io::Result<Step> {
        let received = Notice::receive(&self.socket)?;
        let received = received.as_ref().map(|(notice, files)| (*notice, &files[..]));
        let met = match (std::mem::replace(&mut self.stage, Stage::Offering), received) {
            (Stage::Offering, None) => return self.offer(own).map(Step::Waiting),
            (Stage::AwaitingOffer, Some((Notice::Setup(terms), [doorbell, segment]))) => {
                self.meet(own, poller, terms, doorbell, Segment::open(segment)?)?
            }
            (Stage::Answering(met), None) => met,
            (Stage::AwaitingAnswer(segment), Some((Notice::Setup(terms), [doorbell]))) => {
                let met = self.meet(own, poller, terms, doorbell, segment)?;
                Notice::Ready.send(&self.socket, &[])?;
                return self.finish(own, poller, met);
            }
            (Stage::AwaitingReady(met), Some((Notice::Ready, []))) => return self.finish(own, poller, met),
            (stage, None) => return Ok(Step::Waiting(Self { stage, ..self })),
            _ => return Err(io::Error::other("the peer sent a packet out of turn")),
        };
        let stage =
            if self.send_terms(own, None)? { Stage::AwaitingReady(met) } else { Stage::Answering(met) };
        Ok(Step::Waiting(Self { stage, ..self }))
    }
}
