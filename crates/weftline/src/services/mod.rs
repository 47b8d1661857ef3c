//! Streams, calls and groups as the worker's one [`Service`]: their tables, and what each message does to them.
//!
//! [`stream`](crate::stream), [`rpc`](crate::rpc) and [`group`](crate::group) are the handles that users hold. The worker
//! knows none of them, and sees only tagged messages.

mod calls;
mod chunks;
pub(crate) mod contents;
pub(crate) mod groups;
mod loans;
pub(crate) mod messages;
mod requests;
mod slots;
pub(crate) mod streams;
pub(crate) mod topics;
mod unread;

use std::collections::{BTreeMap, VecDeque};

use hashbrown::HashMap;
use weftline_proto::Peer;

pub use self::calls::ONE_WAY_WINDOW;
use self::groups::Groups;
use self::messages::{Kind, Lines};
pub use self::requests::BACKLOG;
pub(crate) use self::requests::{Arrived, HANDLER};
use self::slots::Slots;
use self::streams::Streams;
use crate::finished::Finished;
use crate::limits::SERVICE_SPACE;
use crate::status::{Dialect, Standing, Who};
use crate::worker::{Core, Guard, Purpose, Service, Sighting, State, Witness};

/// The kinds of operation that services detach: the send of a stream's bytes or of a call's body, and the
/// receive of a long message for a stream or for the calls.
const CHUNK: u8 = 0;
const BODY: u8 = 1;
const STREAM_BYTES: u8 = 2;
const CALL_BYTES: u8 = 3;

/// An endpoint's calls, as a client and as a server.
#[derive(Default)]
pub(crate) struct Calls {
    outgoing: Slots<calls::Entry>,
    windows: BTreeMap<(Peer, u16), calls::Window>,
    /// By port, the requests that have yet to be taken.
    servers: HashMap<u16, VecDeque<Arrived>>,
    /// For each client, the id of the call that it awaits in each of its slots.
    awaited: HashMap<Peer, Vec<u64>>,
    /// The latest of those, unless it has been filed there.
    last_awaited: Option<(Peer, u64)>,
}

#[derive(Default)]
pub(crate) struct Tables {
    pub streams: Streams,
    pub calls: Calls,
    pub lines: Lines,
    groups: Groups,
}

/// The tables, with the core that they run on.
pub(crate) struct Services<'a> {
    pub core: &'a mut Core,
    streams: &'a mut Streams,
    calls: &'a mut Calls,
    lines: &'a mut Lines,
    groups: &'a mut Groups,
}

impl Tables {
    pub fn install(state: &mut State) {
        state.core.engine.drain_context(SERVICE_SPACE.into());
        state.install(Self::default());
        state.monitor.set_dialect(Dialect::Services);
    }

    #[inline(always)]
    fn on<'a>(&'a mut self, core: &'a mut Core) -> Services<'a> {
        Services {
            core,
            streams: &mut self.streams,
            calls: &mut self.calls,
            lines: &mut self.lines,
            groups: &mut self.groups,
        }
    }
}

impl State {
    #[inline(always)]
    pub(crate) fn services(&mut self) -> Services<'_> {
        let (core, tables) = self.with_service::<Tables>();
        tables.on(core)
    }
}

impl Guard<'_> {
    #[inline(always)]
    pub(crate) fn services(&mut self) -> Services<'_> {
        self.state().services()
    }
}

impl Services<'_> {
    /// `bytes` starts with the message's, and may be taken.
    #[inline]
    fn deliver(&mut self, envelope: weftline_proto::Envelope, bytes: &mut Vec<u8>) {
        let Some((kind, id)) = Kind::split(envelope.tag) else { return };
        let (peer, data) = (envelope.peer, envelope.data.unwrap_or(0));
        let span = bytes[..envelope.len].into();
        match kind {
            Kind::Data => self.on_stream_bytes(id, bytes, envelope.len),
            Kind::Open => self.on_open(peer, id, data),
            Kind::Accept | Kind::Refuse | Kind::Credit | Kind::Shut => {
                self.on_stream_word(peer, kind, id, data)
            }
            Kind::Call | Kind::OneWay => self.on_request(peer, kind, id, data, span),
            Kind::Reply | Kind::Fail => self.on_answer(peer, kind, id, data, span),
            Kind::Cancel => self.on_cancel(peer, id),
            Kind::Receipt => self.on_receipt(peer, data),
            Kind::Ask => self.on_ask(peer, id, data, &bytes[..envelope.len]),
            Kind::Tell => self.on_tell(peer, id, &bytes[..envelope.len]),
            Kind::Abort => self.on_abort(peer, id, &bytes[..envelope.len]),
            Kind::Board => self.on_board(peer, id, data),
            Kind::Wake => self.advance_group(id as u32),
        }
    }
}

impl Witness for Tables {
    fn list_waits(&self, core: &Core, most: usize, found: &mut Vec<Sighting>) {
        found.extend(self.calls.unanswered().take(most));
        found.extend(self.calls.untaken().take(most));
        found.extend(self.streams.stalled().take(most));
        self.groups.list_waits(core, most, found);
    }

    fn standings(&self, core: &Core) -> Vec<Standing> {
        self.groups.standings(core)
    }

    fn group_name(&self, core: &Core, id: u32) -> Option<String> {
        self.groups.name_of(core, id)
    }

    fn fellow(&self, peer: Peer) -> Option<Who> {
        self.groups.fellow(peer)
    }
}

impl Service for Tables {
    fn take_messages(&mut self, core: &mut Core) -> bool {
        self.on(core).take_message()
    }

    fn on_finished(&mut self, core: &mut Core, Purpose { kind, peer, number }: Purpose, finished: Finished) {
        let mut services = self.on(core);
        match (kind, peer) {
            (CHUNK, _) => services.on_chunk_sent(number, finished),
            (BODY, _) => services.on_body_sent(number, finished),
            (_, Some(peer)) => {
                services.on_fetched((peer, (kind == STREAM_BYTES).then_some(number)), finished)
            }
            _ => {}
        }
    }

    fn on_watched(&mut self, core: &mut Core, group: u64) {
        self.on(core).advance_group(group as u32);
    }

    fn flush(&mut self, core: &mut Core) {
        self.on(core).end_bursts();
    }

    fn on_timer(&mut self, core: &mut Core, number: u64) {
        match number & groups::TIMERS {
            0 => self.on(core).fail_call(number, crate::error::Error::TimedOut),
            _ => self.on(core).on_group_timer(number as u32),
        }
    }

    fn on_peer_ended(&mut self, core: &mut Core, peer: Peer) {
        let mut services = self.on(core);
        services.fail_streams_of(peer);
        services.fail_calls_of(peer);
        services.review_groups();
    }

    fn on_close(&mut self, core: &mut Core) {
        let mut services = self.on(core);
        services.end_bursts();
        services.end_streams();
        services.end_calls();
        services.end_groups();
    }
}
