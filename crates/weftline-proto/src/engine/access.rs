//! Posting remote memory accesses.

use weftline_link::{Link, Transport, Window};

use super::Engine;
use crate::access::{AccessOptions, Place, Plain, Request, Series};
use crate::completion::{Fault, Kind, Posted};
use crate::limits::{MAX_INJECT, MAX_PIECES, MAX_SENT_PIECES};
use crate::peer::Peer;
use crate::plan::PlanError;

impl Engine {
    /// Posts an access. If it is done at once, a get's or an atomic's result is in place on return.
    pub fn access(
        &mut self,
        links: &mut impl Transport,
        peer: Peer,
        request: Request,
        place: Place,
        options: AccessOptions,
    ) -> Result<Posted, Fault> {
        let len = request.len();
        let valid = match (&place, &request) {
            (Place::At(_), Request::Atomic(atomic)) => atomic.is_valid(),
            (Place::At(_), Request::Series(_)) => !options.inject,
            (Place::At(_), _) => true,
            (Place::List(pieces), Request::Put(..) | Request::Get(_)) => {
                pieces.len() <= if options.inject { MAX_SENT_PIECES } else { MAX_PIECES }
                    && pieces.iter().try_fold(0u64, |sum, piece| sum.checked_add(piece[1]))
                        == Some(len as u64)
            }
            _ => false,
        };
        if !valid || (options.inject && len > MAX_INJECT) {
            return Err(Fault::Invalid);
        }
        let (channel, common) = self.open(links, peer)?;
        let (request, place) = match place {
            Place::List(pieces) if pieces.len() > MAX_SENT_PIECES => {
                (Request::Series(Series::of_list(options.key, request, pieces).into()), Place::At(0))
            }
            place => (request, place),
        };
        let kind = request.kind();
        let posted = channel.post_access(common, links, request, place, options)?;
        if posted != Posted::Busy {
            common.count_started(kind);
        }
        Ok(posted)
    }

    /// Readies a series of a plan for [`Engine::access`].
    pub fn prepare(&self, series: Series) -> Result<Request, PlanError> {
        for (index, &key) in series.regions().iter().enumerate() {
            if !self.own_region(index, key)?.is_writable && series.kind == Kind::Get {
                return Err(PlanError::ReadOnly(index));
            }
        }
        Ok(Request::Series(series.into()))
    }

    /// Does a put or a get at a key and an offset as [`Engine::access`] would, if that takes no call. It is then
    /// visible, and so is every earlier access. The caller sees to tracing.
    #[inline(always)]
    pub fn copy_in_place(
        &mut self,
        links: &mut impl Link,
        peer: Peer,
        at: (u64, u64),
        copy: Plain<'_>,
    ) -> bool {
        let kind = if matches!(copy, Plain::Put(_)) { Kind::Put } else { Kind::Get };
        let is_done =
            self.channels.get_mut(peer).is_some_and(|channel| channel.copy_in_place(links, at, copy));
        if is_done {
            self.common.count_started(kind);
        }
        is_done
    }

    /// A peer's region, if it is mapped here. That happens some time after the first access to it.
    pub fn window<'a>(&self, links: &'a mut impl Link, peer: Peer, key: u64) -> Option<Window<'a>> {
        links.window(self.channel(peer)?.shared_path(key)?, key)
    }
}
