//! The links that are called through [`Driver`].

use crate::ofi::Ofi;
use crate::rdma::RdmaDriver;
use crate::{Driver, LinkId};

#[derive(Default)]
pub struct Drivers {
    /// These two are apart from the others, so that their briefest calls are not virtual.
    pub rdma: Option<Box<RdmaDriver>>,
    pub ofi: Option<Box<Ofi>>,
    others: Vec<(LinkId, Box<dyn Driver>)>,
}

impl Drivers {
    pub fn push(&mut self, link: LinkId, driver: Box<dyn Driver>) {
        self.others.push((link, driver));
    }

    pub fn is_empty(&self) -> bool {
        self.iter().next().is_none()
    }

    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = (LinkId, &dyn Driver)> {
        let rdma = self.rdma.as_deref().map(|rdma| (LinkId::RDMA, rdma as &dyn Driver));
        let ofi = self.ofi.as_deref().map(|ofi| (LinkId::OFI, ofi as &dyn Driver));
        rdma.into_iter().chain(ofi).chain(self.others.iter().map(|(link, driver)| (*link, &**driver)))
    }

    #[inline]
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (LinkId, &mut dyn Driver)> {
        let rdma = self.rdma.as_deref_mut().map(|rdma| (LinkId::RDMA, rdma as &mut dyn Driver));
        let ofi = self.ofi.as_deref_mut().map(|ofi| (LinkId::OFI, ofi as &mut dyn Driver));
        rdma.into_iter()
            .chain(ofi)
            .chain(self.others.iter_mut().map(|(link, driver)| (*link, &mut **driver as _)))
    }

    /// The `ofi` link, unless packets are more likely to come by the RDMA link.
    #[inline(always)]
    pub fn ofi_for_packets(&mut self) -> Option<&mut Ofi> {
        self.ofi.as_deref_mut().filter(|_| !self.rdma.as_ref().is_some_and(|rdma| rdma.has_paths()))
    }

    #[inline]
    pub fn find(&mut self, link: LinkId) -> Option<&mut dyn Driver> {
        match link {
            LinkId::RDMA => Some(self.rdma.as_deref_mut()?),
            LinkId::OFI => Some(self.ofi.as_deref_mut()?),
            _ => Some(&mut *self.others.iter_mut().find(|(id, _)| *id == link)?.1),
        }
    }
}
