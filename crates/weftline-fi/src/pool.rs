//! Receives that wait in the provider: a datagram endpoint's, and those of shared receive contexts.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_void;

use weftline::raw::Bytes;

pub struct Receive {
    pub parts: Vec<Bytes>,
    pub context: *mut c_void,
    pub flags: u64,
}

/// A queue from which any receive can be cancelled in logarithmic time.
#[derive(Default)]
pub struct Receives {
    by_number: BTreeMap<u64, Receive>,
    by_context: BTreeSet<(*mut c_void, u64)>,
    last_number: u64,
}

impl Receives {
    pub fn len(&self) -> usize {
        self.by_number.len()
    }

    pub fn is_empty(&self) -> bool {
        self.by_number.is_empty()
    }

    pub fn push(&mut self, receive: Receive) {
        self.last_number += 1;
        self.by_context.insert((receive.context, self.last_number));
        self.by_number.insert(self.last_number, receive);
    }

    pub fn front(&self) -> Option<&Receive> {
        self.by_number.values().next()
    }

    pub fn pop_front(&mut self) -> Option<Receive> {
        self.remove(*self.by_number.keys().next()?)
    }

    /// The number of the oldest with this context.
    pub fn find(&self, context: *mut c_void) -> Option<u64> {
        self.by_context.range((context, 0)..=(context, u64::MAX)).next().map(|&(_, number)| number)
    }

    pub fn remove(&mut self, number: u64) -> Option<Receive> {
        let receive = self.by_number.remove(&number)?;
        self.by_context.remove(&(receive.context, number));
        Some(receive)
    }
}

/// A shared receive context: buffers that go to whichever connected endpoint has a message waiting.
pub struct Pool {
    pub receives: Receives,
    pub default_flags: u64,
    pub endpoints: Vec<usize>,
}

#[test]
fn cancelling_takes_the_oldest_with_a_context_and_keeps_the_order() {
    let (mut receives, context) = (Receives::default(), std::ptr::without_provenance_mut);
    for (address, flags) in [9, 7, 8, 7, 9].into_iter().zip(0..) {
        receives.push(Receive { parts: Vec::new(), context: context(address), flags });
    }
    assert_eq!(receives.pop_front().unwrap().flags, 0);
    let cancelled =
        [7, 9, 9, 6].map(|address| Some(receives.remove(receives.find(context(address))?)?.flags));
    assert_eq!(cancelled, [Some(1), Some(4), None, None]);
    assert_eq!(Vec::from_iter(std::iter::from_fn(|| Some(receives.pop_front()?.flags))), [2, 3]);
    assert!(receives.by_context.is_empty());
}
