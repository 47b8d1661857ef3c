//! The lines that `WEFTLINE_STATS` asks for.

use std::io::{self, Write};

use weftline_proto::{Engine, Identity, PathCounters, Traffic};

fn place(prefix: &str, Identity { rank, host, .. }: &Identity) -> String {
    let rank = rank.map_or(String::new(), |rank| format!(" {prefix}rank={rank}"));
    format!("{rank} {prefix}host={}", host.replace(' ', "_"))
}

fn counters(Traffic { messages_sent, bytes_sent, messages_received, bytes_received, .. }: Traffic) -> String {
    format!(
        "messages_sent={messages_sent} bytes_sent={bytes_sent} messages_received={messages_received} \
         bytes_received={bytes_received}"
    )
}

/// It is one write, so that processes do not mix their lines.
pub fn print(engine: &Engine, name: u64, own: &Identity) {
    let (pid, mut lines) = (std::process::id(), String::new());
    for peer in engine.known_peers() {
        let number = peer.index();
        for (link, traffic) in engine.traffic(peer) {
            lines += &format!(
                "weftline: stats pid={pid} peer={number} link={} {}{}\n",
                link.name(),
                counters(traffic),
                engine.identity(peer).map_or(String::new(), |it| place("peer_", it))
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
    lines += &format!("weftline: total pid={pid} endpoint={name:#x} {}{}\n", counters(total), place("", own));
    let _ = io::stderr().write_all(lines.as_bytes());
}
