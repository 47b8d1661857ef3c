//! Transfers between many regions of ours and many of a peer's.

use std::sync::Arc;

use weftline_mem::device::{DeviceError, Drivers, Mark, Memory};
use weftline_proto::{Kind, Pages, Peer, PlanError, Series};

use crate::device::Stream;
use crate::error::{Error, Result};
use crate::remote::{Key, Remote};

impl From<PlanError> for Error {
    fn from(error: PlanError) -> Self {
        Self::Invalid(error.to_string())
    }
}

/// Pieces of some of an endpoint's regions, each with its place in one of a peer's. It is checked once, and can be run
/// any number of times, with any peer.
///
/// ```
/// # fn main() -> weftline::Result<()> {
/// use weftline::{Endpoint, Rights};
///
/// let (mut prefill, mut decode) = (Endpoint::open()?, Endpoint::open()?);
/// let ours = [prefill.register(vec![1; 4096], Rights::NONE)?, prefill.register(vec![2; 4096], Rights::NONE)?];
/// let theirs = [decode.register(vec![0; 4096], Rights::WRITE)?, decode.register(vec![0; 4096], Rights::WRITE)?];
/// let plan = prefill.paged_plan(&ours.each_ref().map(|layer| layer.key()), 1024)?;
///
/// let grant = decode.grant(&theirs.each_ref().map(|layer| layer.key()), Rights::WRITE)?;
/// let peer = prefill.peer(&decode.address());
/// prefill.transfer(plan.put(peer, grant.keys()).pages([0, 1], [3, 0]).notify(7))?;
/// assert_eq!(decode.notification_from(None, Some(7))?.len, 4096);
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Plan {
    pub(crate) rows: Arc<weftline_proto::Plan>,
    /// An address in the first of its regions that is on a GPU.
    pub(crate) gpu: Option<(&'static Drivers, usize)>,
}

impl Plan {
    /// Writes the pieces to the regions that `to` has under `keys`.
    pub fn put(&self, to: Peer, keys: &[Key]) -> Transfer {
        self.transfer(Kind::Put, to, keys)
    }

    /// Fills the pieces from the regions that `from` has under `keys`.
    pub fn get(&self, from: Peer, keys: &[Key]) -> Transfer {
        self.transfer(Kind::Get, from, keys)
    }

    fn transfer(&self, kind: Kind, peer: Peer, keys: &[Key]) -> Transfer {
        let keys = keys.iter().map(|key| key.to_bits()).collect();
        Transfer { plan: self.clone(), kind, peer, keys, pages: None, notify: None, after: Ok(None) }
    }
}

impl std::fmt::Debug for Plan {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Plan").finish_non_exhaustive()
    }
}

/// One run of a [`Plan`], for [`Endpoint::transfer`](crate::Endpoint::transfer). It ends once its bytes are visible. One that
/// fails or is cancelled may have been written in part, and so may one whose own region is closed, which cancels it.
#[must_use = "it does nothing until an endpoint is given it"]
pub struct Transfer {
    plan: Plan,
    pub(crate) kind: Kind,
    pub(crate) peer: Peer,
    keys: Vec<u64>,
    pages: Option<(Vec<u32>, Vec<u32>)>,
    notify: Option<u64>,
    after: Result<Option<Arc<Mark>>, DeviceError>,
}

impl Transfer {
    /// With every piece moved once for each pair of page numbers: from `local[i]` pages further in our region, and
    /// `remote[i]` pages further in the peer's.
    pub fn pages(self, local: impl Into<Vec<u32>>, remote: impl Into<Vec<u32>>) -> Self {
        Self { pages: Some((local.into(), remote.into())), ..self }
    }

    /// Once all of a put is visible, the peer gets one [`Notification`](crate::Notification) with `data` and the first key.
    pub fn notify(self, data: u64) -> Self {
        Self { notify: Some(data), ..self }
    }

    /// Regions on a GPU are not touched until the work that is now queued on `stream` has ended.
    pub fn after(self, stream: Stream) -> Self {
        let Some((drivers, address)) = self.plan.gpu else { return self };
        // SAFETY: the byte is never touched, and the driver checks its address.
        let memory = unsafe { Memory::on_device(drivers, [(address, 1)], Some(stream)) };
        Self { after: memory.map(|memory| memory?.busy_until()), ..self }
    }

    pub(crate) fn remote(&self) -> Remote {
        Remote::whole(self.peer).until_visible()
    }

    pub(crate) fn into_series(self) -> Result<Series> {
        if self.kind == Kind::Get && self.notify.is_some() {
            return Err(Error::Invalid("only a put can notify".into()));
        }
        let pages = self.pages.map(|(local, remote)| Pages::new(local, remote)).transpose()?;
        let mut series = Series::of_plan(self.plan.rows, self.keys, pages, (self.kind, self.notify))?;
        series.wait_for(self.after?);
        Ok(series)
    }
}

impl std::fmt::Debug for Transfer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Transfer").field("kind", &self.kind).field("peer", &self.peer).finish_non_exhaustive()
    }
}
