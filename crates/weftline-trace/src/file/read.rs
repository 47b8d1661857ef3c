//! Reads a process's file, however the process ended and wherever the file does.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use zerocopy::FromBytes;
use zerocopy::little_endian::U64;

use super::{MAGIC, ProcessHead, RING_ALIGNMENT, RecordsHead, VERSION, kind, pack};
use crate::clock::{Reading, Scale};
use crate::paired::Repeats;
use crate::record::Raw;
use crate::ring::{DROPPED, HEADER_WORDS, TAKEN, THREAD, WRITTEN};
use crate::{Record, printable};

/// No chunk but a ring is written this long.
const MAX_CHUNK_BYTES: u64 = 1 << 20;

/// Why a file gives no records at all.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReadError {
    /// It could not be read.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// It is something else.
    #[error("it is not a file of Weftline's trace records")]
    Foreign,
    /// Another release wrote it.
    #[error("it has format version {0}, and this release reads versions 1 to {VERSION}")]
    Version(u64),
    /// It ends too soon to hold any.
    #[error("it is cut short before its first record")]
    Empty,
}

/// Who wrote a file.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Process {
    /// The same for processes that share their clocks.
    pub boot_id: String,
    /// Its host's name.
    pub host: String,
    /// Its program's name.
    pub program: String,
    /// Its number.
    pub pid: u32,
    /// Tells apart containers that use the same numbers.
    pub pid_namespace: u64,
    /// The rank that its launcher gave it.
    pub rank: Option<u64>,
    /// What turns a record's time into nanoseconds since 1970, by its host's clock.
    pub epoch_ns: u64,
}

/// Who wrote a record.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Thread {
    /// The kernel's number for it.
    pub id: u32,
    /// Its name at its first record.
    pub name: String,
}

impl Thread {
    fn new([id, name @ ..]: [u64; 3]) -> Self {
        let name = name.map(u64::to_le_bytes);
        Self {
            id: id as u32,
            name: printable(name.as_flattened().split(|&byte| byte == 0).next().unwrap_or(&[])),
        }
    }
}

/// A ring as it was when the file was opened.
struct RingImage {
    header: Vec<u64>,
    /// Where its words lie, as far as the file has them.
    bytes: Range<u64>,
    capacity: u64,
}

/// One file. It holds no descriptor, so a job's thousands can be open at once.
pub struct Recording {
    /// Who wrote it.
    pub process: Process,
    path: PathBuf,
    counts_cycles: bool,
    /// The first and the last.
    readings: [Reading; 2],
    chunks: Vec<Range<u64>>,
    rings: BTreeMap<u64, RingImage>,
    /// By ring, the total of its words that chunks hold.
    taken: BTreeMap<u64, u64>,
    is_cut: bool,
}

/// What the file has of `range`.
fn read(file: &File, range: Range<u64>) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; range.end.min(file.metadata()?.len()).saturating_sub(range.start) as usize];
    weftline_sys::file::read_exact_at(file, &mut bytes, range.start).map(|()| bytes)
}

fn read_words(file: &File, range: Range<u64>) -> io::Result<Vec<u64>> {
    Ok(read(file, range)?.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect())
}

fn reading([ticks, ns]: [U64; 2]) -> Reading {
    Reading { ticks: ticks.get(), ns: ns.get() }
}

impl Recording {
    /// Finds the file's parts. It reads no record yet.
    pub fn open(path: &Path) -> Result<Self, ReadError> {
        let file = File::open(path)?;
        if !MAGIC.starts_with(&read(&file, 0..8)?) {
            return Err(ReadError::Foreign);
        }
        let len = match read_words(&file, 8..32)?[..] {
            [version, ..] if !(1..=VERSION).contains(&version) => return Err(ReadError::Version(version)),
            [_, kind::PROCESS, len @ ..MAX_CHUNK_BYTES] => len,
            [_, _, _] => return Err(ReadError::Foreign),
            _ => return Err(ReadError::Empty),
        };
        let body = read(&file, 32..32 + len)?;
        let (head, names) = ProcessHead::ref_from_prefix(&body).map_err(|_| ReadError::Empty)?;
        let mut names = names.split(|&byte| byte == 0).map(printable);
        let [boot_id, host, program] = std::array::from_fn(|_| names.next().unwrap_or_default());
        let mut recording = Self {
            process: Process {
                boot_id,
                host,
                program,
                pid: head.pid.get() as u32,
                pid_namespace: head.pid_namespace.get(),
                rank: Some(head.rank.get()).filter(|&rank| rank != u64::MAX),
                epoch_ns: head.epoch_ns.get(),
            },
            path: path.into(),
            counts_cycles: head.counts_cycles != 0,
            readings: head.readings.map(reading),
            chunks: Vec::new(),
            rings: BTreeMap::new(),
            taken: BTreeMap::new(),
            is_cut: false,
        };
        let (mut at, file_len) = (32 + len, file.metadata()?.len());
        while at < file_len
            && let Some(next) = recording.index_chunk(&file, at, file_len)?
        {
            at = next;
        }
        // A ring that has given more than the chunks hold shows a cut that fell between two of them.
        let lacks_chunks = |(number, ring): (&u64, &RingImage)| {
            ring.header[TAKEN] > recording.taken.get(number).copied().unwrap_or(0)
        };
        recording.is_cut = at != file_len || recording.rings.iter().any(lacks_chunks);
        Ok(recording)
    }

    /// Notes the chunk at `at`, and returns where the next begins.
    fn index_chunk(&mut self, file: &File, at: u64, file_len: u64) -> io::Result<Option<u64>> {
        let start = read(file, at..at + 16 + size_of::<RecordsHead>() as u64)?;
        let Ok(([kind, len], body)) = <[U64; 2]>::read_from_prefix(&start) else { return Ok(None) };
        let (Some(end), Ok((number, _))) = ((at + 16).checked_add(len.get()), U64::read_from_prefix(body))
        else {
            return Ok(None);
        };
        match kind.get() {
            kind::RING => {
                let header_at = (at + 24).next_multiple_of(RING_ALIGNMENT);
                let words_at = header_at + 8 * HEADER_WORDS as u64;
                let (header, capacity) =
                    (read_words(file, header_at..words_at)?, end.saturating_sub(words_at) / 8);
                if header.len() < HEADER_WORDS || !capacity.is_power_of_two() || capacity > 1 << 27 {
                    return Ok(None);
                }
                self.rings
                    .insert(number.get(), RingImage { header, bytes: words_at..end.min(file_len), capacity });
            }
            kind::RECORDS if len < MAX_CHUNK_BYTES => {
                let Ok(head) = RecordsHead::ref_from_bytes(body) else { return Ok(None) };
                // The part of one that a killed process left is still in its ring.
                let is_in_ring =
                    self.rings.get(&number.get()).is_some_and(|ring| ring.header[TAKEN] < head.taken.get());
                if end <= file_len || !is_in_ring {
                    self.readings[1] = self.readings[1].max(reading(head.reading));
                    self.taken.insert(number.get(), head.taken.get());
                    self.chunks.push(at + 16..end);
                }
            }
            kind::RECORDS | 0 => return Ok(None),
            _ => {}
        }
        Ok(Some(end))
    }

    /// Gives the files of each host one scale for their ticks, so that their order is kept exactly.
    pub fn share_clocks(recordings: &mut [Self]) {
        let mut hosts = BTreeMap::new();
        for recording in recordings.iter() {
            let [first, last] = recording.readings;
            let widest = hosts.entry(recording.clock()).or_insert([first, last]);
            *widest = [widest[0].min(first), widest[1].max(last)];
        }
        recordings.iter_mut().for_each(|recording| recording.readings = hosts[&recording.clock()]);
    }

    fn clock(&self) -> (String, bool) {
        (self.process.boot_id.clone(), self.counts_cycles)
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// How many records its process lost to a full buffer or a full disk.
    pub fn dropped(&self) -> u64 {
        self.rings.values().fold(0, |sum, ring| sum.saturating_add(ring.header[DROPPED]))
    }

    /// Visits every record, each thread's in order. Returns `false` if the file is cut short or damaged.
    pub fn for_each(&self, mut visit: impl FnMut(&Thread, Record<'_>)) -> io::Result<bool> {
        let (file, scale) = (File::open(&self.path)?, Scale::new(self.readings[0], self.readings[1]));
        let mut repeats = BTreeMap::<u64, Repeats>::new();
        let mut visit = |thread: &Thread, repeats: &mut Repeats, raw: Raw<'_>| {
            if let Some(raw) = repeats.spell_out(raw) {
                raw.decode(thread.id, &scale).for_each(|record| visit(thread, record));
            }
        };
        let mut is_whole = !self.is_cut;
        for chunk in &self.chunks {
            let body = read(&file, chunk.clone())?;
            let unpacked = RecordsHead::ref_from_prefix(&body).ok().and_then(|(head, packed)| {
                let thread = Thread::new(head.thread.map(U64::get));
                let repeats = repeats.entry(head.ring.get()).or_default();
                pack::unpack(packed, |raw| visit(&thread, repeats, raw)).or_else(|| {
                    *repeats = Repeats::default();
                    None
                })
            });
            is_whole &= unpacked.is_some();
        }
        for (number, ring) in &self.rings {
            let from = ring.header[TAKEN].max(self.taken.get(number).copied().unwrap_or(0));
            let words = ring.read(&file, from)?;
            let (thread, mut rest) =
                (Thread::new(std::array::from_fn(|i| ring.header[THREAD + i])), &words[..]);
            // After a cut, what the ring's repeats name may be missing.
            let mut repeats = repeats
                .remove(number)
                .filter(|_| self.taken.get(number).is_none_or(|&taken| taken == from))
                .unwrap_or_default();
            std::iter::from_fn(|| Raw::take(&mut rest)).for_each(|raw| visit(&thread, &mut repeats, raw));
            is_whole &= rest.is_empty();
        }
        Ok(is_whole)
    }
}

impl RingImage {
    /// The words from number `from` on, as far as the file has them.
    fn read(&self, file: &File, from: u64) -> io::Result<Vec<u64>> {
        let (len, index) =
            (self.header[WRITTEN].saturating_sub(from).min(self.capacity), from % self.capacity);
        let part = |index: u64, len: u64| {
            let start = self.bytes.start + 8 * index;
            read_words(file, start..self.bytes.end.min(start + 8 * len))
        };
        let before_wrap = len.min(self.capacity - index);
        let mut words = part(index, before_wrap)?;
        if words.len() as u64 == before_wrap {
            words.extend(part(0, len - before_wrap)?);
        }
        Ok(words)
    }
}
