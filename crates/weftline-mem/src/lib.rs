//! Kinds of memory, copies between them, and their registration with network cards.

pub mod device;
pub mod registration;
mod spares;

pub use spares::Spares;
