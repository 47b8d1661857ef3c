//! A worker that waits serves the puts and gets that come to its thread's other workers.
//!
//! Open MPI has one worker for messages and others for windows, and polls only the one that it waits on, but for once in
//! a hundred times. Serving runs none of the caller's code.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use weftline::RawEndpoint;

thread_local!(static SIBLINGS: RefCell<Vec<Weak<RawEndpoint>>> = const { RefCell::new(Vec::new()) });

/// Has an endpoint served by the thread that made it, for as long as this lasts.
pub struct Sibling {
    _endpoint: Arc<RawEndpoint>,
}

impl Sibling {
    pub fn new(endpoint: RawEndpoint) -> Self {
        let endpoint = Arc::new(endpoint);
        let _ = SIBLINGS.try_with(|siblings| {
            let mut siblings = siblings.borrow_mut();
            siblings.retain(|sibling| sibling.strong_count() > 0);
            siblings.push(Arc::downgrade(&endpoint));
        });
        Self { _endpoint: endpoint }
    }
}

pub fn serve() {
    let _ = SIBLINGS.try_with(|siblings| {
        for endpoint in siblings.borrow().iter().filter_map(Weak::upgrade) {
            // SAFETY: it is one call, on the calling thread.
            unsafe { endpoint.raw() }.serve();
        }
    });
}
