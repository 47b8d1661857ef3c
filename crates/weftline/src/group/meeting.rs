//! Where a job's ranks find its first, and what that one keeps while it waits for them.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use weftline_proto::Peer;

use super::card::{Card, random_tag};
use super::roster::{MAX_RANKS, Record, hear};
use crate::config::Rendezvous;
use crate::error::{Error, Result};
use crate::header::Filter;
use crate::key_file;
use crate::launcher::{Launched, launched};
use crate::listen::Listener;
use crate::shared::{Pending, SharedEndpoint};

/// A key-value store that every rank of a job reaches, such as PyTorch's or etcd. A meeting uses one key of it.
pub trait Store: Send {
    /// Replaces a key's value.
    fn set(&mut self, key: &str, value: &[u8]) -> io::Result<()>;

    /// A key's value, if it has one. It does not wait for that.
    fn get(&mut self, key: &str) -> io::Result<Option<Vec<u8>>>;
}

struct Folder(PathBuf);

impl Store for Folder {
    fn set(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        if value.is_empty() {
            return std::fs::remove_file(self.0.join(key));
        }
        weftline_sys::file::create_private_directory(&self.0)?;
        let file = tempfile::NamedTempFile::new_in(&self.0)?;
        weftline_sys::file::write_all_at(file.as_file(), value, 0)?;
        file.persist(self.0.join(key)).map(drop).map_err(|lost| lost.error)
    }

    fn get(&mut self, key: &str) -> io::Result<Option<Vec<u8>>> {
        // NFS remembers that a file was missing, until its folder is opened.
        match std::fs::read_dir(&self.0).and_then(|_| std::fs::read(self.0.join(key))) {
            Err(error)
                if [io::ErrorKind::NotFound, io::ErrorKind::StaleNetworkFileHandle]
                    .contains(&error.kind()) =>
            {
                Ok(None)
            }
            read => read.map(Some),
        }
    }
}

pub(super) enum Place {
    /// As the endpoint's settings say.
    Unchosen,
    Socket(String),
    /// With its name for people, and whether the user's own key file seals a card in it.
    Store(Box<dyn Store>, String, bool),
}

/// A rank that has said hello, and how to answer it.
pub(super) struct Guest {
    pub peer: Peer,
    pub tag: u64,
    pub record: Record,
}

/// The first rank's side.
pub(super) struct Reception {
    pub tag: u64,
    pub next: Pending,
    pub guests: BTreeMap<usize, Guest>,
    pub listener: Option<Listener>,
    card: Option<Vec<u8>>,
}

/// Which rank of which job this process is, and where it meets the others.
pub struct Meeting {
    pub(super) rank: usize,
    pub(super) size: usize,
    job: String,
    key: Option<Vec<u8>>,
    pub(super) place: Place,
    pub(super) timeout: Duration,
    pub(super) is_interrupted: Option<Box<dyn FnMut() -> bool + Send>>,
    pub(super) reception: Option<Reception>,
}

impl Meeting {
    /// By the variables of `torchrun`, Open MPI, Hydra or Slurm. A process that has none is a job of its own.
    pub fn from_env() -> Result<Self> {
        let Launched { rank, size, job } =
            launched()?.unwrap_or(Launched { rank: 0, size: 1, job: String::new() });
        Ok(Self::new(rank, size)?.job(job))
    }

    /// For one of `size` processes, which meet where `WEFTLINE_RENDEZVOUS` says unless they are told otherwise.
    pub fn new(rank: usize, size: usize) -> Result<Self> {
        if rank >= size || size > MAX_RANKS {
            return Err(Error::Invalid(format!(
                "a group has 1 to {MAX_RANKS} ranks, counted from 0, so none is rank {rank} of {size}"
            )));
        }
        let (job, timeout) = (String::new(), Duration::from_secs(300));
        Ok(Self {
            rank,
            size,
            job,
            key: None,
            place: Place::Unchosen,
            timeout,
            is_interrupted: None,
            reception: None,
        })
    }

    /// How many processes are to meet.
    pub fn size(&self) -> usize {
        self.size
    }

    /// At a `host:port` on which rank 0 listens, or in a folder that all share.
    #[must_use]
    pub fn at(mut self, rendezvous: Rendezvous) -> Self {
        self.choose(rendezvous);
        self
    }

    fn choose(&mut self, rendezvous: Rendezvous) {
        self.place = match rendezvous {
            Rendezvous::Socket(at) => Place::Socket(at),
            Rendezvous::Folder(path) => {
                Place::Store(Box::new(Folder(path.clone())), path.display().to_string(), true)
            }
        };
    }

    /// In a store. Whoever can read that may join, unless there is a [key](Meeting::key) or `WEFTLINE_KEY_FILE` is set.
    #[must_use]
    pub fn in_store(mut self, store: impl Store + 'static) -> Self {
        self.place = Place::Store(Box::new(store), "the store".into(), false);
        self
    }

    /// Names the job, or this attempt at it. Only ranks that give the same name meet.
    #[must_use]
    pub fn job(mut self, name: impl Into<String>) -> Self {
        self.job = name.into();
        self
    }

    /// With this key in place of the one in the user's key file.
    #[must_use]
    pub fn key(mut self, key: &[u8]) -> Self {
        self.key = Some(key.into());
        self
    }

    /// How long joining may take. The default is five minutes.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Has a wait end as cancelled once `is_interrupted`, which is asked ten times a second or more.
    #[must_use]
    pub fn unless(mut self, is_interrupted: impl FnMut() -> bool + Send + 'static) -> Self {
        self.is_interrupted = Some(Box::new(is_interrupted));
        self
    }

    pub(super) fn job_digest(&self) -> u64 {
        crate::services::groups::digest_of(&self.job)
    }

    /// The tag of hellos at a `host:port`, where there is no card.
    pub(super) fn socket_tag(&self) -> u64 {
        self.job_digest() | 1 << 63
    }

    pub(super) fn describe(&self) -> &str {
        match &self.place {
            Place::Socket(name) | Place::Store(_, name, _) => name,
            Place::Unchosen => "",
        }
    }

    /// Settles the place and the key. An empty key stands for none.
    pub(super) fn prepare(&mut self, endpoint: &SharedEndpoint) -> Result<Vec<u8>> {
        let config = &endpoint.worker().config;
        if let Place::Unchosen = self.place {
            let homeless =
                || Error::Invalid("there is no home directory to meet in: set WEFTLINE_RENDEZVOUS".into());
            let own = || Some(Rendezvous::Folder(std::env::home_dir()?.join(".cache/weftline/jobs")));
            self.choose(config.rendezvous.clone().or_else(own).ok_or_else(homeless)?);
        }
        match (&self.key, &self.place) {
            (Some(key), _) if key.is_empty() => Err(Error::Invalid("the key is empty".into())),
            (Some(key), _) => Ok(key.clone()),
            (None, Place::Store(.., false)) if config.key_file.is_none() => Ok(Vec::new()),
            _ => key_file::read(config.key_file.as_deref()),
        }
    }

    /// Uses the meeting's key in its store. With a socket it does nothing.
    fn with_store<T: Default>(
        &mut self,
        visit: impl FnOnce(&mut dyn Store, &str) -> io::Result<T>,
    ) -> Result<T> {
        let key = format!("weftline-{:016x}", self.job_digest());
        let Place::Store(store, name, _) = &mut self.place else { return Ok(T::default()) };
        visit(&mut **store, &key).map_err(Error::system(format!("meeting in {name}")))
    }

    /// What the first rank has left, if anything.
    pub(super) fn read_card(&mut self) -> Result<Option<Vec<u8>>> {
        Ok(self.with_store(|store, key| store.get(key))?.filter(|card| !card.is_empty()))
    }

    /// Begins to take hellos, unless it has.
    pub(super) fn open(&mut self, endpoint: &SharedEndpoint) -> Result<&mut Reception> {
        if self.reception.is_none() {
            let key = self.prepare(endpoint)?;
            let (tag, listener, card) = if let Place::Socket(at) = &self.place {
                (self.socket_tag(), Some(endpoint.listen(at, Some(&key))?), None)
            } else {
                let tag = random_tag()?;
                let card = Card { address: endpoint.address(), tag }.seal(&key)?;
                self.with_store(|store, key| store.set(key, &card))?;
                (tag, None, Some(card))
            };
            let next = hear(endpoint, Filter::tag(tag));
            self.reception = Some(Reception { tag, next, guests: BTreeMap::new(), listener, card });
        }
        Ok(self.reception.as_mut().expect("it has just been opened"))
    }

    /// Stops taking hellos. Returns the ranks that wait for an answer.
    pub(super) fn close(&mut self) -> BTreeMap<usize, Guest> {
        let Some(Reception { card, guests, .. }) = self.reception.take() else { return BTreeMap::new() };
        // One that stays only makes later ranks wait for the next.
        if card.is_some() && self.read_card().is_ok_and(|found| found == card) {
            let _ = self.with_store(|store, key| store.set(key, &[]));
        }
        guests
    }
}

impl Drop for Meeting {
    fn drop(&mut self) {
        self.close();
    }
}

impl std::fmt::Debug for Meeting {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "meeting for rank {} of {}", self.rank, self.size)
    }
}
