//! The objects of a domain that endpoints are bound to.

use std::collections::HashMap;

use slab::Slab;

use crate::av::Table;
use crate::counter::Counter;
use crate::cq::Queue;
use crate::pool::Pool;

/// It is apart from the endpoints so that one of them can be borrowed beside it.
#[derive(Default)]
pub struct Bound {
    pub queues: Slab<Queue>,
    pub counters: Slab<Counter>,
    /// By a region's key, the counter of the changes that peers make to it.
    pub region_counters: HashMap<u64, usize>,
    pub tables: Slab<Table>,
    pub pools: Slab<Pool>,
}
