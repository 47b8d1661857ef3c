//! Messages and remote memory between processes, over the fastest link at hand.
