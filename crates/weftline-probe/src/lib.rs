//! Finds what this machine offers, and explains each absence.
//!
//! A part that cannot be used is an [`Unavailable`], which holds the reason and the remedy.
//! Optional libraries are found by [`Library::open`], as far as the user's [`Wanted`] allows.

mod cores;
mod cross_copy;
mod interfaces;
mod library;
mod numa;
mod optional;
pub mod pci;

pub use cores::cores;
pub use cross_copy::cross_copy;
pub use interfaces::{check_interface_pattern, choose_interfaces};
pub use library::{Library, LibrarySpec};
pub use numa::{NumaNode, numa_distance, numa_nodes, own_numa_node};
pub use optional::{BadWanted, Unavailable, Wanted};
pub use weftline_sys::limits::{Limit, descriptor_limit, locked_memory_limit};
pub use weftline_sys::net::{Interface, interfaces};
