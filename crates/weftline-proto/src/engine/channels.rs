//! The table of channels, by [`Peer::slot`].

use crate::channel::Channel;
use crate::peer::Peer;

pub(super) struct Channels {
    slots: Vec<Option<Box<Channel>>>,
    /// One less than the number of slots, which is a power of two.
    mask: u32,
}

impl Channels {
    pub fn new() -> Self {
        Self { slots: vec![None], mask: 0 }
    }

    /// Makes room for a table of peers with this many slots.
    pub fn grow_to(&mut self, len: usize) {
        if self.slots.len() < len {
            crate::peers::grow_table(&mut self.slots, len, |channel| channel.peer());
            self.mask = u32::try_from(len - 1).expect("peers have numbers of 32 bits");
        }
    }

    /// Where a peer's channel would be. Another's may be there if this peer has been forgotten.
    #[inline(always)]
    pub fn slot(&mut self, peer: Peer) -> &mut Option<Box<Channel>> {
        // SAFETY: the mask is less than the length.
        unsafe { self.slots.get_unchecked_mut((peer.number() & self.mask) as usize) }
    }

    pub fn get(&self, peer: Peer) -> Option<&Channel> {
        self.slots[peer.slot(self.slots.len())].as_deref().filter(|channel| channel.peer() == peer)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, peer: Peer) -> Option<&mut Channel> {
        self.slot(peer).as_deref_mut().filter(|channel| channel.peer() == peer)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Channel> + Clone {
        self.slots.iter().filter_map(Option::as_deref)
    }

    /// Visits every channel, and those that are to follow them.
    pub fn for_each(&mut self, mut visit: impl FnMut(&mut Channel)) {
        for mut next in self.slots.iter_mut().map(Option::as_deref_mut) {
            while let Some(channel) = next {
                visit(channel);
                next = channel.successor();
            }
        }
    }
}
