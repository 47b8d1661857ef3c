//! What each rank does in a collective, with no I/O and no clock.
//!
//! A [`Plan`] is one rank's list of steps for one [`Job`]. Start with `schedule`, which writes it. Whoever runs it
//! starts the steps in order, and lets messages overlap as far as [`Step::after`] allows.

mod block;
mod call;
mod exchange;
mod plan;
mod reduce;
mod schedule;
mod topology;

pub use block::Block;
pub use call::{Call, Datatype, Job, Kind, Reduction, Side};
pub use exchange::{Exchange, MOST_EXCHANGED};
pub use plan::{Action, Local, Plan, Step};
pub use schedule::Sizes;
pub use topology::{MOST_IN_ONE_ROUND, Topology};
