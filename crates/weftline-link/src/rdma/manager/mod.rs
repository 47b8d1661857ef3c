//! Connects a path's queue pairs, and takes the events of connections and devices. Each system does that its own way.

#[cfg(windows)]
mod nd;
#[cfg(unix)]
mod verbs;
