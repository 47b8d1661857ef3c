//! The links that are called through [`Driver`].

use crate::verbs::VerbsDriver;
use crate::{Driver, LinkId};

#[derive(Default)]
pub struct Drivers {
    /// Apart from the others, so that its briefest calls are not virtual.
    pub verbs: Option<Box<VerbsDriver>>,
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
        let verbs = self.verbs.as_deref().map(|verbs| (LinkId::VERBS, verbs as &dyn Driver));
        verbs.into_iter().chain(self.others.iter().map(|(link, driver)| (*link, &**driver)))
    }

    #[inline]
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (LinkId, &mut dyn Driver)> {
        let verbs = self.verbs.as_deref_mut().map(|verbs| (LinkId::VERBS, verbs as &mut dyn Driver));
        verbs.into_iter().chain(self.others.iter_mut().map(|(link, driver)| (*link, &mut **driver as _)))
    }

    #[inline]
    pub fn find(&mut self, link: LinkId) -> Option<&mut dyn Driver> {
        Some(self.iter_mut().find(|(id, _)| *id == link)?.1)
    }
}
