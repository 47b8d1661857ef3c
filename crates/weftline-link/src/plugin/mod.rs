//! Links in shared libraries, behind the C interface in `include/weftline_plugin.h`.
//!
//! A plug-in only moves bytes. `catalog` loads it, `meeting` sets its paths up, and `framed` cuts frames
//! into them. The greeted socket stays open, to tell each end when the other has gone.

mod calls;
mod catalog;
mod framed;
mod meeting;

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use slab::Slab;

use self::calls::Instance;
pub use self::catalog::Plugin;
pub(crate) use self::catalog::{MAX_PLUGINS, Tag, links, tag_of, translate};
use self::{framed::Framed, meeting::Meeting};
use crate::cipher::Keys;
use crate::records::{Control, Rejected};
use crate::{
    Chunk, Driver, Greeted, Head, Interest, Limits, Link, LinkId, PathEvent, PathId, PathInfo, Poller, Sink,
    Span, explain,
};

/// How soon a plug-in that could not yet join is asked again.
const JOIN_RETRY: Duration = Duration::from_millis(1);
/// How often the receipts of encrypted paths are looked at.
const CHECK: Duration = Duration::from_millis(100);
/// The low bit of a token says that it is the socket's, and the rest is the slot.
const SOCKET: u32 = 1;

enum Stage {
    Meeting { meeting: Box<Meeting>, info: PathInfo, keys: Option<Box<Keys>> },
    Up(Framed),
}

struct Path {
    control: Control,
    stage: Stage,
}

/// One plug-in's link, for one endpoint.
struct Loadable {
    /// `None` is a path that is down and not yet closed.
    paths: Slab<Option<Path>>,
    instance: Arc<Instance>,
    loaded: &'static catalog::Loaded,
    poller: Poller,
}

/// Opens a plug-in's link. One that is refused is an error, and one that cannot work here is left out
/// unless it is `required`.
pub(crate) fn open(
    plugin: &Plugin,
    required: bool,
    poller_of: impl FnOnce(LinkId) -> Poller,
) -> io::Result<Option<(LinkId, Box<dyn Driver>)>> {
    let name = plugin.name.escape_debug();
    let loaded =
        plugin.load().map_err(|why| io::Error::other(format!("the {name} link is refused: {why}")))?;
    match Instance::open(&loaded.calls) {
        Ok(instance) => {
            let link = Loadable { paths: Slab::new(), instance, loaded, poller: poller_of(loaded.link) };
            Ok(Some((loaded.link, Box::new(link))))
        }
        Err(why) if required => Err(io::Error::other(format!("the {name} link is required, but: {why}"))),
        Err(why) => {
            weftline_trace::log_later!(DEBUG, "no {name} link: {why}");
            Ok(None)
        }
    }
}

impl Loadable {
    fn framed(&mut self, path: PathId) -> Option<&mut Framed> {
        match self.paths.get_mut(path.slot())? {
            Some(Path { stage: Stage::Up(framed), .. }) => Some(framed),
            _ => None,
        }
    }

    fn all_framed(&mut self) -> impl Iterator<Item = &mut Framed> {
        self.paths.iter_mut().filter_map(|(_, path)| match path {
            Some(Path { stage: Stage::Up(framed), .. }) => Some(framed),
            _ => None,
        })
    }

    /// Moves a path on, and returns whether anything happened.
    fn serve(&mut self, slot: usize, sink: &mut dyn Sink) -> bool {
        let Some(Some(Path { control, stage })) = self.paths.get_mut(slot) else { return false };
        let path = PathId::new(self.loaded.link, slot);
        let outcome = match stage {
            Stage::Up(framed) => {
                let sent = framed.flush();
                framed.deliver(path, sink).map(|received| sent || received)
            }
            Stage::Meeting { meeting, info, keys } => {
                let joined =
                    meeting.advance(control).map(|pipe| pipe.map(|pipe| (pipe, info.clone(), keys.take())));
                joined.and_then(|joined| {
                    let Some((pipe, info, keys)) = joined else { return Ok(false) };
                    let pipe = self.poller.watch(pipe, 2 * slot as u32, Interest::Read)?;
                    *stage = Stage::Up(Framed::new(pipe, keys.map(|keys| *keys)));
                    sink.event(path, PathEvent::Up(info));
                    Ok(true)
                })
            }
        };
        outcome.unwrap_or_else(|error| {
            if let (Some(rejected), Some(framed)) = (Rejected::of(&error), self.framed(path)) {
                if rejected == Rejected::Here {
                    framed.send_rejection();
                }
                sink.event(path, PathEvent::Rejected(1));
            }
            self.end(slot);
            sink.event(path, PathEvent::Down(explain(&error)));
            true
        })
    }

    fn end(&mut self, slot: usize) {
        if let Some(path) = self.paths.get_mut(slot).and_then(Option::take) {
            // Closing would not do, since a forked child may hold the socket too.
            let _ = path.control.socket.shutdown(std::net::Shutdown::Both);
        }
    }
}

impl Link for Loadable {
    fn send(&mut self, path: PathId, head: Head<'_>, payload: Span<'_>, more: bool) -> bool {
        self.framed(path).is_some_and(|framed| framed.send(head, payload, more))
    }

    fn bulk_room(&mut self, path: PathId) -> usize {
        self.framed(path).map_or(0, |framed| framed.bulk_room())
    }

    fn send_bulk(&mut self, path: PathId, chunk: Chunk, parts: &[Span<'_>], _more: bool) {
        self.framed(path).into_iter().for_each(|framed| framed.send_bulk(chunk, parts));
    }

    fn flush(&mut self) {
        self.all_framed().for_each(|framed| _ = framed.flush());
    }

    fn limits(&mut self, _path: PathId) -> Limits {
        Limits { push_bytes: 128 << 10, ..Limits::default() }
    }

    fn close(&mut self, path: PathId) {
        self.framed(path).map(Framed::flush);
        self.end(path.slot());
        self.paths.try_remove(path.slot());
    }
}

impl Driver for Loadable {
    fn adopt(&mut self, greeted: Greeted) -> io::Result<PathId> {
        let (slot, latency_ns) = (self.paths.vacant_key(), self.loaded.calls.latency_ns);
        let info =
            PathInfo { durable: false, latency_ns, route: greeted.route(), protection: greeted.protection };
        greeted.keep_watch()?;
        let socket = self.poller.watch(greeted.socket, 2 * slot as u32 + SOCKET, Interest::Read)?;
        let mut control = Control::new(socket, greeted.setup_keys);
        let meeting = Meeting::begin(&self.instance, &self.loaded.plugin.name, &mut control, greeted.dialed)?;
        let stage = Stage::Meeting { meeting: Box::new(meeting), info, keys: greeted.keys.map(Box::new) };
        self.paths.insert(Some(Path { control, stage }));
        Ok(PathId::new(self.loaded.link, slot))
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        (0..self.paths.capacity()).filter(|&slot| self.serve(slot, sink)).count() > 0
    }

    fn ready(&mut self, token: u32, sink: &mut dyn Sink) -> bool {
        let slot = token as usize / 2;
        if let (SOCKET, Some(Some(Path { control, stage: Stage::Up(framed) }))) =
            (token % 2, self.paths.get_mut(slot))
            && let Err(error) = control.receive()
        {
            framed.fault.get_or_insert(error);
        }
        self.serve(slot, sink);
        true
    }

    fn tick(&mut self, now: Instant, sink: &mut dyn Sink) -> Option<Instant> {
        let mut next = None;
        for slot in 0..self.paths.capacity() {
            match self.paths.get_mut(slot) {
                Some(Some(Path { stage: Stage::Meeting { .. }, .. })) => {
                    self.serve(slot, sink);
                    next = Some(now + JOIN_RETRY);
                }
                Some(Some(Path { stage: Stage::Up(framed), .. })) if framed.needs_checks() => {
                    framed
                        .check(now)
                        .into_iter()
                        .for_each(|event| sink.event(PathId::new(self.loaded.link, slot), event));
                    next.get_or_insert(now + CHECK);
                }
                _ => {}
            }
        }
        next
    }

    fn arm(&mut self) {
        self.all_framed().for_each(Framed::arm);
    }

    fn disarm(&mut self) {
        self.all_framed().for_each(Framed::disarm);
    }

    fn drain(&mut self, path: PathId, sink: &mut dyn Sink) {
        while self.serve(path.slot(), sink) {}
    }
}
