//! Passing `weftline why`'s question to every rank over the job's own paths, and the answers back.
//!
//! An endpoint that hears a question for the first time answers it, and asks all its other peers. Answers go back the
//! way that the question came. Both are asides: they need no credit, and pass whatever is stuck.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use weftline_link::Link;
use weftline_proto::Peer;
use weftline_proto::limits::MAX_INJECT;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::view::{Extent, Profile, View, Witness};
use crate::status::{MAX_ANSWER_BYTES, Survey};
use crate::worker::core::Core;

/// What a link had no room for is tried again this soon, and a question for this long.
const RETRY: Duration = Duration::from_millis(2);
const ASKING: Duration = Duration::from_secs(3);
/// An inquiry is forgotten once nothing has come for it for this long.
const LIFETIME: Duration = Duration::from_secs(10);
/// How many run at once, how many are remembered, and how much each may hold for a slow asker.
const MOST_INQUIRIES: usize = 4;
const MOST_SEEN: usize = 256;
const MOST_HELD_BYTES: usize = 16 << 20;

const QUESTION: u8 = 1;
const WIDE_QUESTION: u8 = 2;
const ANSWER: u8 = 3;

/// A question goes on with its proof, and an answer with a snapshot.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Head {
    kind: u8,
    id: U64,
}

fn aside(kind: u8, id: u64, body: &[u8]) -> Vec<u8> {
    [Head { kind, id: id.into() }.as_bytes(), body].concat()
}

struct Inquiry {
    survey: Survey,
    /// Who asked, unless it was the command on this host.
    asker: Option<Peer>,
    unasked: Vec<Peer>,
    began: Instant,
    last_news: Instant,
    answers: VecDeque<Vec<u8>>,
    held_bytes: usize,
}

impl Inquiry {
    fn hold(&mut self, answer: Vec<u8>, now: Instant) {
        if self.held_bytes < MOST_HELD_BYTES {
            (self.held_bytes, self.last_news) = (self.held_bytes + answer.len(), now);
            self.answers.push_back(answer);
        }
    }

    /// Takes the oldest answers, for as long as `takes` does.
    fn pass_on(&mut self, mut takes: impl FnMut(&[u8]) -> bool) {
        while let Some(answer) = self.answers.pop_front_if(|answer| takes(answer)) {
            self.held_bytes -= answer.len();
        }
    }
}

pub struct Relay {
    inquiries: VecDeque<Inquiry>,
    seen: VecDeque<u64>,
    key_file: Option<PathBuf>,
    /// Made from that file, and when that was last tried.
    key: Option<[u8; 32]>,
    key_read: Option<Instant>,
}

impl Relay {
    pub fn new(key_file: Option<PathBuf>) -> Self {
        Self { inquiries: VecDeque::new(), seen: VecDeque::new(), key_file, key: None, key_read: None }
    }

    /// What shows that the asker can read the user's key file. It holds for these two endpoints alone.
    fn proof(&mut self, now: Instant, asker: u64, asked: u64) -> Option<blake3::Hash> {
        if self.key.is_none() && self.key_read.is_none_or(|read| now > read + ASKING) {
            self.key_read = Some(now);
            let secret = crate::key_file::read(Some(self.key_file.as_deref()?)).ok()?;
            self.key = Some(blake3::derive_key("weftline 2 question proof", &secret));
        }
        Some(blake3::keyed_hash(&self.key?, [asker, asked].map(u64::to_le_bytes).as_flattened()))
    }

    /// Whether a peer is of this endpoint's own job and user. Merely being let in, as a server's client is, proves neither.
    fn trusts(
        &mut self,
        core: &Core,
        profile: &Profile,
        witness: Option<&dyn Witness>,
        peer: Peer,
        proof: &[u8],
    ) -> bool {
        let is_same_user = core.engine.identity(peer).is_some_and(|it| it.user == profile.identity.user);
        let is_fellow = || profile.dialect.is_a_jobs() || witness.is_some_and(|it| it.fellow(peer).is_some());
        (is_same_user && is_fellow()) || {
            let asker = core.engine.address(peer).map(|address| address.id().to_bits());
            let expected = asker.and_then(|asker| self.proof(core.last_housekeeping, asker, core.name));
            expected.zip(proof.first_chunk::<32>()).is_some_and(|(expected, proof)| expected == *proof)
        }
    }

    /// The command on this host asks. Returns the answers that have come since it last did.
    pub fn collect(
        &mut self,
        core: &mut Core,
        profile: &Profile,
        witness: Option<&dyn Witness>,
        survey: Survey,
    ) -> Vec<u8> {
        self.begin(core, profile, witness, survey, None);
        let mut lines = Vec::new();
        if let Some(inquiry) =
            self.inquiries.iter_mut().find(|it| it.survey.id == survey.id && it.asker.is_none())
        {
            inquiry.pass_on(|answer| {
                let fits = lines.len() + answer.len() < MAX_ANSWER_BYTES;
                if fits {
                    lines.extend(answer.iter().chain(b"\n"));
                }
                fits
            });
        }
        lines
    }

    fn begin(
        &mut self,
        core: &mut Core,
        profile: &Profile,
        witness: Option<&dyn Witness>,
        survey: Survey,
        asker: Option<Peer>,
    ) {
        if self.seen.contains(&survey.id) || core.is_closed() {
            return;
        }
        self.seen.push_front(survey.id);
        self.seen.truncate(MOST_SEEN);
        let own = View::new(core, profile, witness)
            .snapshot(Extent::BRIEF)
            .into_json(MAX_INJECT - size_of::<Head>());
        if survey.is_wide {
            call_neighbours(core, profile, witness);
        }
        let (unasked, now) =
            (core.engine.open_peers().filter(|&peer| Some(peer) != asker).collect(), core.last_housekeeping);
        let mut inquiry = Inquiry {
            survey,
            asker,
            unasked,
            began: now,
            last_news: now,
            answers: VecDeque::new(),
            held_bytes: 0,
        };
        inquiry.hold(own, now);
        self.inquiries.push_front(inquiry);
        self.inquiries.truncate(MOST_INQUIRIES);
    }

    /// Takes the asides that have come, and sends those that are due. Returns whether it did either, and when to come again.
    #[inline]
    pub fn serve(
        &mut self,
        core: &mut Core,
        profile: &Profile,
        witness: Option<&dyn Witness>,
    ) -> (bool, Option<Instant>) {
        let mut moved = false;
        while let Some((peer, bytes)) = core.engine.next_aside() {
            self.on_aside(core, profile, witness, peer, &bytes);
            moved = true;
        }
        if self.inquiries.is_empty() && !moved { (false, None) } else { self.send(core, moved) }
    }

    #[cold]
    fn on_aside(
        &mut self,
        core: &mut Core,
        profile: &Profile,
        witness: Option<&dyn Witness>,
        peer: Peer,
        bytes: &[u8],
    ) {
        let Ok((&Head { kind, id }, body)) = Head::ref_from_prefix(bytes) else { return };
        let id = id.get();
        match kind {
            QUESTION | WIDE_QUESTION if self.seen.contains(&id) => {}
            QUESTION | WIDE_QUESTION if self.trusts(core, profile, witness, peer, body) => {
                self.begin(core, profile, witness, Survey { id, is_wide: kind == WIDE_QUESTION }, Some(peer))
            }
            QUESTION | WIDE_QUESTION => {
                let refusal = View::new(core, profile, witness).refusal().into_json(MAX_INJECT);
                core.engine.send_aside(&mut core.links, peer, &aside(ANSWER, id, &refusal));
            }
            ANSWER if bytes.len() <= MAX_INJECT => {
                if let Some(inquiry) = self.inquiries.iter_mut().find(|it| it.survey.id == id) {
                    inquiry.hold(body.to_vec(), core.last_housekeeping);
                }
            }
            _ => {}
        }
    }

    #[cold]
    fn send(&mut self, core: &mut Core, mut moved: bool) -> (bool, Option<Instant>) {
        let (now, mut inquiries) = (core.last_housekeeping, std::mem::take(&mut self.inquiries));
        inquiries.retain(|inquiry| now < inquiry.last_news + LIFETIME);
        for inquiry in &mut inquiries {
            let Survey { id, is_wide } = inquiry.survey;
            let is_late = now > inquiry.began + ASKING;
            inquiry.unasked.retain(|&peer| {
                let Some(asked) = core.engine.address(peer).filter(|_| !is_late) else { return false };
                let proof = self.proof(now, core.name, asked.id().to_bits());
                let proof = proof.as_ref().map_or(&[][..], |proof| proof.as_bytes());
                let question = aside(if is_wide { WIDE_QUESTION } else { QUESTION }, id, proof);
                let sent = core.engine.send_aside(&mut core.links, peer, &question);
                moved |= sent;
                !sent
            });
            if let Some(asker) = inquiry.asker {
                inquiry.pass_on(|answer| {
                    let sent = core.engine.send_aside(&mut core.links, asker, &aside(ANSWER, id, answer));
                    moved |= sent;
                    sent
                });
            }
        }
        core.links.flush();
        let next = |it: &Inquiry| match it.unasked.is_empty() && (it.asker.is_none() || it.answers.is_empty())
        {
            true => it.last_news + LIFETIME,
            false => now + RETRY,
        };
        self.inquiries = inquiries;
        (moved, self.inquiries.iter().map(next).min())
    }
}

/// Connects to the ranks that are next to this one in a binary tree. An MPI or a group makes its peers in the order of
/// their ranks, and may never have used most of them.
fn call_neighbours(core: &mut Core, profile: &Profile, witness: Option<&dyn Witness>) {
    let mut ranks = core.engine.known_peers();
    ranks.retain(|&peer| profile.dialect.is_a_jobs() || witness.is_some_and(|it| it.fellow(peer).is_some()));
    let Some(own) = profile.identity.rank.map(|rank| rank as usize) else { return };
    for place in
        [own.saturating_sub(1) / 2, 2 * own + 1, 2 * own + 2].into_iter().filter(|&place| place != own)
    {
        if let Some(&peer) = ranks.get(place).filter(|&&peer| core.engine.ending(peer).is_none()) {
            // One that cannot be called is reported as silent.
            let _ = core.engine.connect(&mut core.links, peer);
        }
    }
}
