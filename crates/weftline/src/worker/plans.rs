//! Checks the rows of a plan against the endpoint's regions.

use weftline_proto::Row;

use super::Caller;
use crate::error::{Error, Result};
use crate::remote::Key;
use crate::transfer::Plan;

impl Caller<'_> {
    pub fn plan(self, regions: &[Key], rows: Vec<Row>, page_bytes: usize) -> Result<Plan> {
        let (keys, guard) = (regions.iter().map(|key| key.to_bits()), self.lock_open()?);
        let gpu = keys.clone().find_map(|key| guard.engine.region_on_device(key));
        let regions = guard.engine.measure_regions(keys)?;
        drop(guard);
        Ok(Plan { rows: weftline_proto::Plan::new(&regions, rows, page_bytes)?.into(), gpu })
    }

    pub fn paged_plan(self, regions: &[Key], page_bytes: usize) -> Result<Plan> {
        let row = |index| Row { region: index, key: index, local: 0, remote: 0, len: page_bytes };
        if page_bytes == 0 {
            return Err(Error::Invalid("a page cannot be empty".into()));
        }
        self.plan(regions, (0..).take(regions.len()).map(row).collect(), page_bytes)
    }
}
