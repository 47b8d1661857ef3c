//! On Windows, where there is nothing to do.

use std::ops::Deref;
use std::sync::Weak;

use super::Watcher;

/// The handler never runs.
pub fn run_in_child(_handler: extern "C" fn()) {}

/// The watcher is never told.
pub fn watch(_watcher: Weak<dyn Watcher>) {}

/// A descriptor's owner. None of ours is inherited.
#[derive(Debug)]
pub struct ParentOnly<T>(T);

impl<T> ParentOnly<T> {
    /// Takes it.
    pub fn new(inner: T) -> Self {
        Self(inner)
    }

    /// Gives it back.
    pub fn into_inner(self) -> T {
        self.0
    }
}

impl<T> Deref for ParentOnly<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.0
    }
}
