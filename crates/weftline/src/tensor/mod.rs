//! Tensors that travel with their names, types and shapes.
//!
//! ```
//! # fn main() -> weftline::Result<()> {
//! use weftline::tensor::Spec;
//! use weftline::{SharedEndpoint, Wait};
//!
//! let (alice, bob) = (SharedEndpoint::open()?, SharedEndpoint::open()?);
//! let specs = vec![Spec::new("weight", "float32", [2, 3]), Spec::new("bias", "float32", [2])];
//! alice.send_tensors(alice.peer(&bob.address()), 7, specs, vec![vec![0; 24], vec![0; 8]]).wait().result?;
//!
//! let received = bob.recv_tensors(7, 1 << 20).wait();
//! assert_eq!(received.result?.len, 32);
//! assert_eq!(received.manifest.specs[0].shape, [2, 3]);
//! # Ok(())
//! # }
//! ```
//!
//! Tensors have tags of their own: no other receive sees them, and theirs see no other message.

mod manifest;
mod receive;

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use weftline_proto::{Lane, Peer};

pub use self::manifest::{MAX_AXES, MAX_MANIFEST_BYTES, Manifest, Spec};
pub use self::receive::{Received, Receiving};
use crate::buffer::Buffer;
use crate::error::{Error, Result};
use crate::header::Header;
use crate::limits::contexts::{MANIFESTS, TENSORS};
use crate::shared::{OnDrop, Pending, SharedEndpoint};

fn check_len(manifest: &Manifest, buffer: &Buffer) -> Result<()> {
    match (manifest.len()?, buffer.len()) {
        (wanted, given) if wanted == given => Ok(()),
        (wanted, given) => {
            Err(Error::Invalid(format!("the tensors have {wanted} bytes, and their buffer {given}")))
        }
    }
}

impl SharedEndpoint {
    /// Sends tensors as one message. `buffer` has the bytes of each in turn.
    pub fn send_tensors(
        &self,
        to: Peer,
        tag: u64,
        manifest: impl Into<Manifest>,
        buffer: impl Into<Buffer>,
    ) -> Pending {
        static NUMBERS: AtomicU64 = AtomicU64::new(0);
        let (manifest, buffer, number) = (manifest.into(), buffer.into(), NUMBERS.fetch_add(1, Relaxed));
        let encoded = match check_len(&manifest, &buffer).and_then(|()| manifest.encode()) {
            Ok(encoded) => encoded,
            Err(error) => return Pending::over(buffer, Err(error)),
        };
        self.start(buffer, OnDrop::Cancel, |core, buffer| {
            let body = core.start_send(Lane::Caller, to, Header::tag(number).in_context(TENSORS), buffer);
            let header = Header::tag(tag).data(number).in_context(MANIFESTS);
            let announcement = core.start_send(Lane::Caller, to, header, encoded.into());
            core.detach(announcement, None);
            body
        })
    }
}
