//! The buffers that operations own, each in the slot of its request.

use weftline_proto::Requests;

use crate::buffer::{Buffer, take_vector};

/// A slot that is not in use holds an empty vector.
#[derive(Default)]
pub(super) struct Buffers {
    slots: Vec<Buffer>,
    held: usize,
}

/// A slot that holds one vector.
pub(super) struct Vector<'a> {
    bytes: &'a mut Vec<u8>,
    held: &'a mut usize,
}

impl Vector<'_> {
    #[inline(always)]
    pub fn take(self) -> Vec<u8> {
        *self.held -= 1;
        take_vector(self.bytes)
    }
}

impl Buffers {
    /// How many slots are in use.
    #[inline(always)]
    pub fn held(&self) -> usize {
        self.held
    }

    /// Whether every request of the pool has a slot.
    #[inline(always)]
    pub fn covers(&self, requests: &Requests) -> bool {
        self.slots.len() == requests.slots()
    }

    pub fn cover(&mut self, requests: &Requests) {
        self.slots.resize_with(requests.slots(), Buffer::default);
    }

    #[inline(always)]
    pub fn put(&mut self, slot: usize, buffer: Buffer) {
        self.held += 1;
        // An empty vector needs no drop.
        std::mem::forget(std::mem::replace(&mut self.slots[slot], buffer));
    }

    /// The same for a vector, which it takes.
    #[inline(always)]
    pub fn put_vector(&mut self, slot: usize, bytes: &mut Vec<u8>) {
        self.held += 1;
        // The slot comes first. With a panic between, the vector would go by way of the stack, and stall.
        let slot = &mut self.slots[slot];
        std::mem::forget(std::mem::replace(slot, Buffer::Vec(take_vector(bytes))));
    }

    /// Puts a buffer in place of the empty one that a slot was given.
    pub fn replace(&mut self, slot: usize, buffer: Buffer) {
        self.slots[slot] = buffer;
    }

    pub fn take(&mut self, slot: usize) -> Buffer {
        self.held -= 1;
        std::mem::take(&mut self.slots[slot])
    }

    #[inline(always)]
    pub fn vector(&mut self, slot: usize) -> Option<Vector<'_>> {
        let Buffer::Vec(bytes) = self.slots.get_mut(slot)? else { return None };
        Some(Vector { bytes, held: &mut self.held })
    }
}
