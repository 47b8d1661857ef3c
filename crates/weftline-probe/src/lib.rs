//! Finds what this machine offers, and explains each absence.
//!
//! A part that cannot be used is an [`Unavailable`], which holds the reason and the remedy.
//! Optional libraries are found by [`Library::open`], as far as the user's [`Wanted`] allows.

mod cores;
mod interfaces;
mod library;
mod limits;
mod netlink;
mod numa;
mod optional;

pub use cores::cores;
pub use interfaces::{Interface, interfaces};
pub use library::{Library, LibrarySpec};
pub use limits::{Limit, cross_copy, descriptor_limit, locked_memory_limit};
pub use numa::{NumaNode, numa_nodes};
pub use optional::{BadWanted, Unavailable, Wanted};
