//! The name and the end of an operation that owns its buffer.

use std::mem::ManuallyDrop;

use weftline_proto::{Envelope, OpId};

use crate::buffer::{Buffer, aside, take_vector};
use crate::error::{Error, Result};
use crate::traced::Outcome;

/// Names an operation that has been started, until its [`Finished`] has been taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Operation(pub(crate) OpId);

impl Operation {
    /// Stands for one that never started.
    pub(crate) const NONE: Self = Self(OpId::NONE);
}

/// The end of an operation.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct Finished {
    /// Which one.
    pub operation: Operation,
    /// Whether it succeeded, and for a receive with which message.
    pub result: Result<Option<Envelope>>,
    /// The buffer that it was given; or the one allocated for a message, or for an atomic's old value.
    pub buffer: Buffer,
}

impl Finished {
    /// The bytes as [one vector](Buffer::into_vec) if it succeeded. Otherwise they are dropped.
    #[inline(always)]
    pub fn into_vec(self) -> Result<Vec<u8>> {
        #[inline(never)]
        fn slowly((result, buffer): (Result<Option<Envelope>>, Buffer)) -> Result<Vec<u8>> {
            result.map(|_| buffer.into_vec())
        }
        // With nothing to drop on any way out, it can stay in registers.
        let mut this = ManuallyDrop::new((self.result, self.buffer));
        if let (Ok(_), Buffer::Vec(bytes)) = &mut *this {
            return Ok(take_vector(bytes));
        }
        aside(slowly(aside(ManuallyDrop::into_inner(this))))
    }

    /// The end of one that had no request.
    #[inline(always)]
    pub(crate) fn unnamed(buffer: Buffer, result: Result<Option<Envelope>>) -> Self {
        Self { operation: Operation::NONE, result, buffer: buffer.handed_back() }
    }
}

impl Outcome for Finished {
    #[inline(always)]
    fn amend(&self, values: &mut [u64]) -> Option<u64> {
        self.result.as_ref().map_or_else(|error| error.amend(values), |_| Some(0))
    }
}

/// What a future gives if it is polled after its end.
pub(crate) fn spent() -> Error {
    Error::Invalid("this operation's outcome has been taken already".into())
}
