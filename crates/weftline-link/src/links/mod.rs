//! Every link of an endpoint behind one [`Transport`](crate::Transport).

mod drivers;
mod progress;
mod route;
mod tap;

use std::io;
use std::net::SocketAddr;

use self::drivers::Drivers;
use crate::connect::Connector;
use crate::loopback::Loopback;
use crate::options::Options;
use crate::shm::Shm;
use crate::tcp::Tcp;
use crate::udp::Udp;
use crate::{Address, LinkId, Notice, PathId, Poller, Rails, Secret};

/// The connector's number among the owners of watched descriptors. Links have their indices.
const CONNECTOR: u32 = LinkId::COUNT as u32;
/// Descriptors that only end a sleep.
const BYSTANDER: u32 = CONNECTOR + 1;
/// The links of one endpoint.
pub struct Links {
    /// Apart from the rest, so that its messages meet no virtual call.
    shm: Shm,
    /// Whether any link but `shm` has a path, or the connector has work.
    slow_work: bool,
    /// A link may be holding frames back until the next flush.
    sent_since_flush: bool,
    slow_paths: usize,
    skips: u32,
    skips_left: u32,
    /// How many paths are on links that [poll memory](Driver::polls_memory), and by link, which those are.
    memory_paths: usize,
    polls_memory: [bool; LinkId::COUNT],
    /// With more of those than this, idle ones are closed.
    idle_paths: usize,
    socket_skips: u32,
    socket_skips_left: u32,
    loopback: Loopback,
    /// The path to ourselves is wanted, and not yet reported.
    loopback_due: bool,
    knocked: bool,
    drivers: Drivers,
    connector: Connector,
    /// Paths that died before the engine heard of them.
    stillborn: Vec<PathId>,
    poller: Poller,
}

impl Links {
    /// Opens the links that `options` allow, and starts listening.
    pub fn open(options: &Options) -> io::Result<Self> {
        let poller = Poller::new(BYSTANDER)?;
        let poller_of = |link: LinkId| poller.for_owner(link.index() as u32);
        let mut rails = [Rails::None; LinkId::COUNT];
        let mut drivers = Drivers::default();
        let mut shm = Shm::new(poller_of(LinkId::SHM), options.cross_copy)?;
        let enabled = options.shm.then(|| shm.enable());
        if let Some(Ok(())) = enabled {
            rails[LinkId::SHM.index()] = Rails::Fixed(1);
        }
        for (link, settings) in [(LinkId::VERBS, &options.verbs), (LinkId::ND, &options.nd)] {
            let (name, Some(settings)) = (link.name(), settings) else { continue };
            match link.check_system().and_then(|()| crate::rdma::open(poller_of(link), settings)) {
                Ok((driver, count)) => {
                    rails[link.index()] = Rails::Fixed(count);
                    drivers.rdma = Some(driver);
                }
                Err(why) if settings.library.is_required() || settings.rdmacm.is_required() => {
                    return Err(io::Error::other(format!("the {name} link is required, but: {why}")));
                }
                Err(why) => weftline_trace::log_later!(DEBUG, "no {name} link: {why}"),
            }
        }
        if let Some(settings) = &options.ofi {
            match crate::ofi::open(poller_of(LinkId::OFI), settings) {
                Ok((driver, count)) => {
                    rails[LinkId::OFI.index()] = count;
                    drivers.ofi = Some(driver);
                }
                Err(why) if settings.is_required() => {
                    return Err(io::Error::other(format!("the ofi link is required, but: {why}")));
                }
                Err(why) => crate::ofi::report_absence(&why),
            }
        }
        if options.tcp {
            rails[LinkId::TCP.index()] = Rails::PerInterface;
            drivers.push(LinkId::TCP, Box::new(Tcp::new(poller_of(LinkId::TCP), options)));
        }
        if options.udp {
            rails[LinkId::UDP.index()] = Rails::PerInterface;
            let ports = options.ports.clone().unwrap_or(0..=0);
            drivers.push(
                LinkId::UDP,
                Box::new(Udp::new(poller_of(LinkId::UDP), ports, !options.interfaces.is_empty())),
            );
        }
        for plugin in &options.plugins {
            // With no other link to fall back on, the reason for its absence is the error to give.
            let is_last_hope = drivers.is_empty() && !options.shm && options.plugins.last() == Some(plugin);
            if let Some((link, driver)) = crate::plugin::open(plugin, is_last_hope, poller_of)? {
                rails[link.index()] = Rails::Fixed(1);
                drivers.push(link, driver);
            }
        }
        match enabled {
            Some(Err(error)) if weftline_sys::descriptor::is_exhausted(&error) => return Err(error),
            Some(Err(error)) if drivers.is_empty() => {
                return Err(io::Error::other(format!(
                    "shm is the only link, and cannot make a segment: {error}"
                )));
            }
            Some(Err(error)) => weftline_trace::log_later!(
                WARN,
                "cannot make a segment of shared memory, so local peers go by the network: {error}"
            ),
            _ => {}
        }
        let mut polls_memory = [false; LinkId::COUNT];
        drivers.iter().for_each(|(link, driver)| polls_memory[link.index()] = driver.polls_memory());
        Ok(Self {
            shm,
            slow_work: false,
            sent_since_flush: false,
            slow_paths: 0,
            skips: 0,
            skips_left: 0,
            memory_paths: 0,
            polls_memory,
            idle_paths: options.idle_paths,
            socket_skips: 0,
            socket_skips_left: 0,
            loopback: Loopback::default(),
            loopback_due: false,
            knocked: false,
            drivers,
            connector: Connector::new(poller.for_owner(CONNECTOR), options, rails)?,
            stillborn: Vec::new(),
            poller,
        })
    }

    /// This endpoint's address.
    pub fn address(&self) -> &Address {
        self.connector.address()
    }

    /// Readable when, after [`Links::arm`], there is something to do. What is watched through it
    /// ends a sleep too, and is its owner's to clear.
    pub fn poller(&self) -> &Poller {
        &self.poller
    }

    /// The token for the one descriptor in that set whose readiness [`Links::take_knock`] reports.
    pub const KNOCK: u32 = 1;

    /// Whether a look has found that descriptor ready since this was last asked.
    pub fn take_knock(&mut self) -> bool {
        std::mem::take(&mut self.knocked)
    }

    /// Lets in, as listener `number`, whoever calls `at` and proves `secret`. Returns where it listens.
    pub fn listen(&mut self, number: u64, at: SocketAddr, secret: Secret) -> io::Result<SocketAddr> {
        self.connector.listen(number, at, secret)
    }

    /// Closes a listener. Its peers stay.
    pub fn unlisten(&mut self, number: u64) {
        self.connector.unlisten(number);
    }

    /// Asks who listens at any of `candidates`. The answer is a [`Notice::Introduced`]. If it `is_patient`, it goes
    /// on asking where nothing listens yet.
    pub fn introduce(&mut self, request: u64, candidates: &[SocketAddr], secret: Secret, is_patient: bool) {
        self.connector.introduce(request, candidates, secret, is_patient);
        (self.slow_work, self.skips_left) = (true, 0);
    }

    /// Stops an introduction, and returns for people what was tried, and whether any of that failed.
    pub fn abandon_introduction(&mut self, request: u64) -> (String, bool) {
        self.connector.abandon(request)
    }

    /// Frees every port and socket, once no peer has a channel. The last bytes of a path may take a moment to go.
    pub fn shut_down(&mut self) {
        self.connector.close();
        self.shm.shut_down();
        self.drivers = Drivers::default();
    }

    #[cfg(all(test, not(loom)))]
    pub(crate) fn ofi(&self) -> &crate::ofi::Ofi {
        self.drivers.ofi.as_ref().unwrap()
    }

    #[cfg(all(test, not(loom)))]
    pub(crate) fn shm(&mut self) -> &mut Shm {
        &mut self.shm
    }

    /// The next news of listeners and introductions.
    pub fn next_notice(&mut self) -> Option<Notice> {
        self.connector.notices.pop_front()
    }
}
