//! What an endpoint's groups tell `weftline why`.

use weftline_proto::Peer;

use super::Groups;
use super::entry::Entry;
use crate::services::topics;
use crate::status::{Standing, What, Who};
use crate::worker::{Core, Detail, Sighting};

/// An answer names no more groups than this.
const MOST_NAMED: usize = 32;

impl Entry {
    /// The first rank's endpoint, and its number for the group.
    fn public_name(&self, core: &Core) -> String {
        let first = &self.members[0];
        format!("{:x}.{}", core.engine.address(first.peer).map_or(0, |it| it.id().to_bits()), first.id)
    }
}

impl Groups {
    /// Each collective that runs, once for each rank that it needs next.
    pub fn list_waits(&self, core: &Core, most: usize, found: &mut Vec<Sighting>) {
        for entry in self.formed.values() {
            let Some(first) = entry.queue.front() else { continue };
            let unfinished = entry.awaited().filter(|&(_, request)| !core.engine.has_ended(request));
            let ranks = unfinished.map(|(rank, _)| rank).chain(entry.late_on_board()).take(most);
            let peers = Vec::from_iter(ranks.map(|rank| Some(entry.members[rank].peer)));
            let detail = Detail::Collective(first.job.call.kind.name(), entry.id, entry.done + 1);
            let topic = match entry.progress.flying.front().filter(|_| entry.is_attended) {
                Some(&(_, request)) => crate::worker::Topic::Request(request),
                None => topics::group(entry.id),
            };
            let sighting = |peer| Sighting::new((What::Collective, peer, detail), first.serial, Some(topic));
            found.extend(peers.is_empty().then_some(None).into_iter().chain(peers).map(sighting));
        }
    }

    pub fn standings(&self, core: &Core) -> Vec<Standing> {
        let mut entries = Vec::from_iter(self.formed.values());
        entries.sort_by_key(|entry| (!entry.is_busy(), entry.id));
        let standing = |entry: &Entry| Standing {
            group: entry.public_name(core),
            size: entry.members.len() as u32,
            done: entry.done,
            started: entry.done + entry.queue.len() as u64,
        };
        entries.into_iter().take(MOST_NAMED).map(|entry| standing(entry)).collect()
    }

    pub fn name_of(&self, core: &Core, id: u32) -> Option<String> {
        Some(self.formed.get(&id)?.public_name(core))
    }

    pub fn fellow(&self, peer: Peer) -> Option<Who> {
        let member = self.formed.values().find_map(|entry| Some(&entry.members[entry.rank_of(peer)?]))?;
        Some(Who { rank: Some(member.origin), host: member.host.to_string(), pid: 0 })
    }
}
