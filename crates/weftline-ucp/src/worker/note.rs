//! What workers send each other beside tagged messages: active messages, streams' bytes and news of connections.
//!
//! Each is one message in [`SPACE`], so they keep their order. Its tag has the topic in bits 61 and up, a length in
//! 48..61, an id in 32..48 and a number below. Its immediate data, if it has any, names the connection.

use weftline::Header;

/// Tagged messages are in the first space.
pub const SPACE: u8 = 1;
/// Carries the data of active messages that go by rendezvous, under their notes' numbers.
pub const BODY_SPACE: u8 = 2;
pub const MAX_HEADER_BYTES: usize = (1 << 13) - 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topic {
    /// For the handler `id`: the data, and then `len` bytes of header.
    Active,
    /// The same with only the header. The data has been sent just before it.
    Announcement,
    /// The handler has refused that with the status `id`. With no status, its sender has heard.
    Refusal,
    Stream,
    /// A client asks the listener at port `id` for a connection. The bytes are its own id, if it gives one.
    Connect,
    Accept,
    Reject,
    Close,
}

/// Pairs an endpoint with one of its peer's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Connection {
    /// Each side has made this many earlier endpoints from the other's address.
    Paired(u64),
    /// The ends of one that a listener made, under the client's random number.
    Client(u64),
    Server(u64),
}

impl Connection {
    pub const NUMBER_BITS: u32 = 62;

    fn to_bits(self) -> u64 {
        let (side, number) = match self {
            Self::Paired(number) => (0, number),
            Self::Client(number) => (1, number),
            Self::Server(number) => (2, number),
        };
        side << Self::NUMBER_BITS | number
    }

    /// The other end of the one that a peer has named.
    fn answering(bits: u64) -> Self {
        let number = bits % (1 << Self::NUMBER_BITS);
        match bits >> Self::NUMBER_BITS {
            1 => Self::Server(number),
            2 => Self::Client(number),
            _ => Self::Paired(number),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Note {
    pub topic: Topic,
    pub len: usize,
    pub id: u16,
    pub number: u32,
    /// The end that is on this side.
    pub connection: Option<Connection>,
}

impl Note {
    #[inline(always)]
    pub fn new(topic: Topic, connection: Option<Connection>) -> Self {
        Self { topic, len: 0, id: 0, number: 0, connection }
    }

    #[inline(always)]
    pub fn header(self) -> Header {
        let fields = (self.topic as u64) << 61 | (self.len as u64) << 48 | u64::from(self.id) << 32;
        let header = Header::tag(fields | u64::from(self.number)).space(SPACE);
        self.connection.map_or(header, |connection| header.data(connection.to_bits()))
    }

    #[inline(always)]
    pub fn parse(tag: u64, data: Option<u64>) -> Self {
        use Topic::*;
        const TOPICS: &[Topic; 8] = &[Active, Announcement, Refusal, Stream, Connect, Accept, Reject, Close];
        let topic = TOPICS[(tag >> 61) as usize];
        let (len, id) = ((tag >> 48) as usize & MAX_HEADER_BYTES, (tag >> 32) as u16);
        Self { topic, len, id, number: tag as u32, connection: data.map(Connection::answering) }
    }
}

#[test]
fn any_tag_is_a_note_that_has_that_tag_and_the_ends_of_a_connection_answer_each_other() {
    for tag in (0..8).map(|topic| topic << 61 | 0x1abc_def0_1234_5678) {
        assert_eq!(Note::parse(tag, None).header(), Header::tag(tag).space(SPACE));
    }
    let most = (1 << Connection::NUMBER_BITS) - 1;
    for [ours, theirs] in [[Connection::Paired(3); 2], [Connection::Client(most), Connection::Server(most)]] {
        assert_eq!(Connection::answering(ours.to_bits()), theirs);
        assert_eq!(Connection::answering(theirs.to_bits()), ours);
    }
}
