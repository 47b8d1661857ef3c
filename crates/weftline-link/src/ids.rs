//! The numbers by which links and their paths are known.

use weftline_probe::Unavailable;

/// Which link, numbered as on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct LinkId(u8);

impl LinkId {
    /// From an endpoint to itself.
    pub const SELF: Self = Self(0);
    /// Shared memory.
    pub const SHM: Self = Self(1);
    /// The one whose frames are built and read [in place](crate::InPlaceLink).
    pub const IN_PLACE: Self = Self::SHM;
    /// RDMA verbs.
    pub const VERBS: Self = Self(2);
    /// TCP.
    pub const TCP: Self = Self(3);
    /// Reliable UDP.
    pub const UDP: Self = Self(4);
    /// Another fabric, through libfabric. Stored traces have given the numbers before it to plug-ins.
    pub const OFI: Self = Self(8);
    /// RDMA through NetworkDirect.
    pub const ND: Self = Self(9);
    /// Whichever of `VERBS` and `ND` this system has.
    pub const RDMA: Self = if weftline_sys::IS_LINUX { Self::VERBS } else { Self::ND };
    /// The names of the first five, by index.
    pub const FIRST_NAMES: [&str; 5] = ["self", "shm", "verbs", "tcp", "udp"];
    /// The indices of plug-ins, which differ between processes.
    pub const PLUGINS: std::ops::Range<usize> = Self::FIRST_NAMES.len()..Self::OFI.0 as usize;
    /// Every index is below this.
    pub const COUNT: usize = 10;
    /// The same, as a power of two.
    const STRIDE: usize = Self::COUNT.next_power_of_two();

    /// The link with this index.
    pub fn from_index(index: usize) -> Option<Self> {
        (index < Self::COUNT).then_some(Self(index as u8))
    }

    /// For tables by link.
    #[inline]
    pub fn index(self) -> usize {
        usize::from(self.0).min(Self::COUNT - 1)
    }

    /// Fails for a link that is for another operating system.
    pub fn check_system(self) -> Result<(), Unavailable> {
        match self {
            Self::VERBS | Self::OFI => Unavailable::unless_linux(),
            Self::ND if self != Self::RDMA => {
                Err(Unavailable::absent("it is for Windows alone", "use verbs"))
            }
            _ => Ok(()),
        }
    }

    /// The name in settings and reports.
    pub fn name(self) -> &'static str {
        match self.index().checked_sub(Self::PLUGINS.start) {
            None => Self::FIRST_NAMES[self.index()],
            Some(_) if self == Self::OFI => "ofi",
            Some(_) if self == Self::ND => "nd",
            Some(place) => crate::plugin_names::get(place).unwrap_or("unknown"),
        }
    }
}

/// A path: its link, and a small slot number that the link reuses only after [`Link::close`](crate::Link::close).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PathId(u32);

impl PathId {
    /// The path in `slot` of `link`.
    #[inline]
    pub const fn new(link: LinkId, slot: usize) -> Self {
        Self((slot * LinkId::STRIDE) as u32 + link.0 as u32)
    }

    /// The link that carries it.
    #[inline]
    pub fn link(self) -> LinkId {
        LinkId((self.index() % LinkId::STRIDE) as u8)
    }

    /// The link's own number for it.
    #[inline]
    pub fn slot(self) -> usize {
        self.index() / LinkId::STRIDE
    }

    /// A small number, distinct across links, for tables by path.
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}
