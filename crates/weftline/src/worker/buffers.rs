//! The buffers that operations own. One vector lies in its request's record, and any other kind here.

use weftline_proto::{Record, Requests};

use crate::buffer::{Buffer, take_some_vector, take_vector};

#[derive(Default)]
pub(super) struct Buffers {
    /// By the slot of the request.
    others: Vec<Buffer>,
    held: usize,
}

impl Buffers {
    /// How many requests have one.
    #[inline(always)]
    pub fn held(&self) -> usize {
        self.held
    }

    /// Gives a request its buffer. Unless it `is_plain`, [`Self::take_vector`] will not find it.
    #[inline(always)]
    pub fn put(&mut self, record: &mut Record, buffer: Buffer, is_plain: bool) {
        match buffer {
            Buffer::Vec(mut bytes) if is_plain => self.put_vector(record, &mut bytes),
            other => {
                self.others.resize_with(self.others.len().max(record.slot() + 1), Buffer::default);
                self.others[record.slot()] = other;
                self.held += 1;
            }
        }
    }

    /// The same for a vector, which it takes.
    #[inline(always)]
    pub fn put_vector(&mut self, record: &mut Record, bytes: &mut Vec<u8>) {
        self.held += 1;
        // It had none.
        std::mem::forget(record.vector.replace(take_vector(bytes)));
    }

    pub fn take(&mut self, record: &mut Record) -> Buffer {
        self.held -= 1;
        record.vector.take().map_or_else(|| std::mem::take(&mut self.others[record.slot()]), Buffer::Vec)
    }

    /// Takes a record's vector, if it has one.
    #[inline(always)]
    pub fn take_vector(&mut self, vector: &mut Option<Vec<u8>>) -> Option<Vec<u8>> {
        let bytes = take_some_vector(vector)?;
        self.held -= 1;
        Some(bytes)
    }

    /// Takes over all vectors, as the engine is about to go.
    pub fn outlive(&mut self, requests: &mut Requests) {
        self.others.extend(requests.take_vectors().map(Buffer::Vec));
    }
}
