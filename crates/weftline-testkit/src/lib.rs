//! Several hosts on one machine, for tests: network namespaces, the cables between them, faults on
//! those cables, and copies of the running test as child processes.
//!
//! It needs `unshare` and `nsenter` (util-linux), `ip`, `tc` and `ss` (iproute2), `nft`, and a kernel
//! that allows user namespaces. Nothing has a name on disk, so a killed test leaves nothing behind.
//! Every failure is a panic that names the command.
//!
//! ```no_run
//! use weftline_testkit::{Actor, Rig, hear, role, tell};
//!
//! // In a `#[test]` function, which each child runs again from the top:
//! if role().as_deref() == Some("echo") {
//!     return tell(hear());
//! }
//! let rig = Rig::new();
//! let mut echo = Actor::start("echo", &mut rig.left.this_test());
//! echo.tell("hello");
//! assert_eq!(echo.hear(), "hello");
//! echo.finish();
//! ```
#![forbid(unsafe_code)]

mod actor;
mod c_facts;
mod fabric;
mod harness;
mod host;
mod rig;
#[cfg(unix)]
mod seccomp;

pub use actor::{Actor, PATIENCE, hear, isolated, role, tell, this_test};
pub use c_facts::{CFact, check_c_facts};
pub use fabric::{FABRIC_DOUBLES, libfabric_for};
pub use host::{Host, Network};
pub use rig::{Fault, Rig};
#[cfg(unix)]
pub use seccomp::{forbid_system_call_with, forbid_system_calls};

/// The size of a test that can run long: `short` under `cargo test`, and `full` when
/// `WEFTLINE_TEST_FULL` is set, as it is by `cargo xtask full`.
pub fn sized<T>(short: T, full: T) -> T {
    if std::env::var_os("WEFTLINE_TEST_FULL").is_some() { full } else { short }
}
