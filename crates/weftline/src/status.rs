//! An endpoint's counters: printed for `WEFTLINE_STATS`, and told to `weftline top`.
//!
//! Each endpoint has an abstract datagram socket, on which it answers its own user and root as part of
//! its housekeeping. `docs/tracing.md` specifies the questions and answers.

use std::collections::BTreeMap;
use std::io::{self, Write};

use weftline_link::{Interest, Links, Watched};
use weftline_proto::{Engine, Pending};
use weftline_sys::net::CredentialSocket;
use weftline_sys::process::User;

use crate::{PathCounters, Traffic};

/// A socket's name is this, and then the user's number, the process's and the endpoint's public name.
pub const PREFIX: &str = "weftline-status-1";
/// No answer is longer.
pub const MAX_ANSWER_BYTES: usize = 1 << 16;

pub(crate) struct Responder(Watched<CredentialSocket>);

impl Responder {
    /// An endpoint works without one.
    pub fn open(links: &Links) -> Option<Self> {
        let (user, process, name) = (User::current().0, std::process::id(), links.address().id().to_bits());
        CredentialSocket::bind(&format!("{PREFIX}.{user}.{process}.{name:016x}"))
            .and_then(|socket| links.poller().watch(socket, Links::KNOCK, Interest::Read))
            .map(Self)
            .inspect_err(|error| {
                weftline_trace::log_later!(INFO, "`weftline top` will not see this endpoint: {error}")
            })
            .ok()
    }

    /// Answers one question.
    #[cold]
    pub fn answer(&self, engine: &Engine) {
        let mut buffer = [0; 16];
        let Some((question, asker)) = self.0.receive(&mut buffer) else { return };
        if asker.user == User::current() || asker.user == User::ROOT {
            let answer = match question {
                b"totals" => totals(engine),
                b"pending" => pending(engine),
                _ => String::new(),
            };
            let _ = self.0.reply(&asker, answer.as_bytes());
        }
    }
}

fn totals(engine: &Engine) -> String {
    let ([posted, unexpected, sending], peers) = (engine.depths(), engine.open_peers().count());
    let mut text = format!("depths {peers} {posted} {unexpected} {sending}\n");
    text.extend(weftline_trace::hook::rank().map(|rank| format!("rank {rank}\n")));
    for (link, it) in engine.total_traffic() {
        let (sent, received) = ([it.messages_sent, it.bytes_sent], [it.messages_received, it.bytes_received]);
        text += &format!("link {} {} {} {} {}\n", link.name(), sent[0], sent[1], received[0], received[1]);
    }
    let mut paths = BTreeMap::<_, usize>::new();
    for (link, info) in engine.open_peers().flat_map(|peer| engine.paths(peer)) {
        *paths.entry((link, info.protection)).or_default() += 1;
    }
    for ((link, protection), count) in paths {
        text += &format!("paths {} {protection} {count}\n", link.name());
    }
    text
}

fn pending(engine: &Engine) -> String {
    let mut groups = BTreeMap::<Pending, (u64, usize)>::new();
    engine.for_each_pending(|pending, len| {
        let (count, bytes) = groups.entry(pending).or_default();
        (*count, *bytes) = (*count + 1, bytes.saturating_add(len));
    });
    let (mut text, mut groups) = (String::new(), groups.into_iter());
    while text.len() < MAX_ANSWER_BYTES - 1024
        && let Some((Pending { what, peer, tag }, (count, bytes))) = groups.next()
    {
        let tag = tag.map_or("- - -".into(), |(space, tag, mask)| format!("{space} {tag} {mask}"));
        let peer = peer.and_then(|peer| Some((peer, engine.address(peer)?))).map_or(
            "- - -".into(),
            |(peer, address)| {
                let link = engine.paths(peer).first().map_or("-", |(link, _)| link.name());
                format!("{} {:016x} {link}", peer.index(), address.id().to_bits())
            },
        );
        text += &format!("pending {what} {count} {bytes} {tag} {peer}\n");
    }
    text + &format!("more {}\n", groups.len())
}

fn counters(Traffic { messages_sent, bytes_sent, messages_received, bytes_received, .. }: Traffic) -> String {
    format!(
        "messages_sent={messages_sent} bytes_sent={bytes_sent} messages_received={messages_received} \
         bytes_received={bytes_received}"
    )
}

/// What `WEFTLINE_STATS` asks for, in one write so that processes do not mix their lines.
pub(crate) fn print(engine: &Engine, name: u64) {
    let (pid, mut lines) = (std::process::id(), String::new());
    for peer in engine.known_peers() {
        let number = peer.index();
        for (link, traffic) in engine.traffic(peer) {
            lines += &format!(
                "weftline: stats pid={pid} peer={number} link={} {}\n",
                link.name(),
                counters(traffic)
            );
        }
        if let protections @ [_, ..] = engine.protections(peer) {
            let words: String =
                protections.iter().map(|(link, by)| format!(" {}={by}", link.name())).collect();
            lines += &format!("weftline: protection pid={pid} peer={number}{words}\n");
        }
        let PathCounters { up, stalled, healed, down, failovers, rejected, .. } = engine.path_counters(peer);
        if stalled + failovers + rejected > 0 {
            lines += &format!(
                "weftline: paths pid={pid} peer={number} up={up} stalled={stalled} healed={healed} down={down} \
                 failovers={failovers} rejected={rejected}\n"
            );
        }
    }
    let total = engine.total_traffic().into_iter().map(|(_, traffic)| traffic).sum();
    lines += &format!("weftline: total pid={pid} endpoint={name:#x} {}\n", counters(total));
    let _ = io::stderr().write_all(lines.as_bytes());
}
