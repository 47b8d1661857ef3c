//! The few messages of Perfetto's trace format that we write and read. A trace is a run of packets.

use prost::Message;

/// A packet is field 1 of the trace, with a length.
pub const PACKET_KEY: u8 = 0x0a;
/// A sequence's first packet has both flags, and the rest the second.
pub const STATE_CLEARED: u32 = 1;
pub const NEEDS_STATE: u32 = 2;

pub const BEGIN: i32 = 1;
pub const END: i32 = 2;
pub const INSTANT: i32 = 3;
pub const COUNTER: i32 = 4;

/// The first packet is an empty track whose name is this, a space and the trace's length in nanoseconds.
pub const FIRST_TRACK: &str = "weftline trace 1";
/// The last is one with this name, so that a cut shows wherever it falls.
pub const LAST_TRACK: &str = "weftline trace end";

/// The annotations that are not an operation's own arguments.
pub const CORRELATION: &str = "correlation";
/// The pid, in the trace, of a peer's process.
pub const PROCESS: &str = "process";
/// That process's rank.
pub const RANK: &str = "rank";
/// What a message is part of, such as `MPI_Allreduce`, if its tag is not the program's own.
pub const PART_OF: &str = "part_of";
/// The communicator or other set of tags, if it is not the usual one.
pub const SCOPE: &str = "scope";
/// An endpoint's snapshot, as JSON. A trace has the last two of each.
pub const SNAPSHOT: &str = "snapshot";
/// For how long a message's send or receive had been posted.
pub const POSTED_NS: &str = "posted_ns";
/// The names of the moments that say what a process's records lack. The first has their `count`.
pub const DROPPED: &str = "records dropped";
pub const CUT: &str = "records cut short";

#[derive(Clone, PartialEq, Message)]
pub struct Packet {
    #[prost(uint64, optional, tag = "8")]
    pub timestamp: Option<u64>,
    #[prost(uint32, tag = "10")]
    pub sequence: u32,
    #[prost(message, optional, tag = "11")]
    pub event: Option<Event>,
    #[prost(message, optional, boxed, tag = "12")]
    pub interned: Option<Box<Interned>>,
    #[prost(uint32, tag = "13")]
    pub sequence_flags: u32,
    #[prost(message, optional, tag = "59")]
    pub defaults: Option<Defaults>,
    #[prost(message, optional, boxed, tag = "60")]
    pub track: Option<Box<Track>>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Event {
    #[prost(uint64, optional, tag = "3")]
    pub category_iid: Option<u64>,
    #[prost(message, repeated, tag = "4")]
    pub annotations: Vec<Annotation>,
    #[prost(int32, tag = "9")]
    pub kind: i32,
    #[prost(uint64, optional, tag = "10")]
    pub name_iid: Option<u64>,
    #[prost(uint64, optional, tag = "11")]
    pub track: Option<u64>,
    #[prost(string, optional, tag = "23")]
    pub name: Option<String>,
    #[prost(int64, optional, tag = "30")]
    pub counter: Option<i64>,
    #[prost(fixed64, optional, tag = "47")]
    pub flow: Option<u64>,
    #[prost(fixed64, optional, tag = "48")]
    pub ended_flow: Option<u64>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Annotation {
    #[prost(uint64, tag = "1")]
    pub name_iid: u64,
    #[prost(uint64, optional, tag = "3")]
    pub number: Option<u64>,
    #[prost(string, optional, tag = "6")]
    pub text: Option<String>,
    #[prost(uint64, optional, tag = "7")]
    pub bits: Option<u64>,
    #[prost(uint64, optional, tag = "17")]
    pub word_iid: Option<u64>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Interned {
    #[prost(message, repeated, tag = "1")]
    pub categories: Vec<Name>,
    #[prost(message, repeated, tag = "2")]
    pub event_names: Vec<Name>,
    #[prost(message, repeated, tag = "3")]
    pub annotation_names: Vec<Name>,
    #[prost(message, repeated, tag = "29")]
    pub words: Vec<Name>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Name {
    #[prost(uint64, tag = "1")]
    pub iid: u64,
    #[prost(string, tag = "2")]
    pub text: String,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct Defaults {
    #[prost(message, optional, tag = "11")]
    pub event: Option<EventDefaults>,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct EventDefaults {
    #[prost(uint64, tag = "11")]
    pub track: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Track {
    #[prost(uint64, tag = "1")]
    pub uuid: u64,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(message, optional, tag = "3")]
    pub process: Option<Process>,
    #[prost(message, optional, tag = "4")]
    pub thread: Option<Thread>,
    #[prost(uint64, tag = "5")]
    pub parent: u64,
    #[prost(message, optional, tag = "8")]
    pub counter: Option<()>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Process {
    #[prost(uint32, tag = "1")]
    pub pid: u32,
    #[prost(string, tag = "6")]
    pub name: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct Thread {
    #[prost(uint32, tag = "1")]
    pub pid: u32,
    #[prost(uint32, tag = "2")]
    pub tid: u32,
    #[prost(string, tag = "5")]
    pub name: String,
}
