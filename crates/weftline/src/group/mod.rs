//! Groups of processes, which know each other by rank, and their collectives. `docs/collectives.md` is the manual.
//!
//! ```
//! # fn main() -> weftline::Result<()> {
//! use weftline::SharedEndpoint;
//! use weftline::group::{Group, Reduction};
//!
//! let group = Group::join(&SharedEndpoint::open()?)?;
//! let mut sums = [group.rank() as f32; 4];
//! group.all_reduce(&mut sums, Reduction::Sum)?;
//! # Ok(())
//! # }
//! ```

mod card;
mod collective;
mod handle;
mod join;
mod meeting;
mod regroup;
mod roster;
mod staging;

pub use weftline_collective::{Datatype, Kind, Reduction};

pub use self::collective::{Collective, Element, Truth};
pub use self::handle::{Handle, Operands};
pub use self::meeting::{Meeting, Store};
pub use self::roster::{Group, MAX_RANKS};
