//! The sealed messages with which a link sets a path up, over the socket that was greeted.

use std::io::{self, ErrorKind};

use weftline_sys::net::Socket;

use super::{kind, open, record_len, seal_onto};
use crate::Watched;
use crate::cipher::{Keys, Sequence};

pub struct Control {
    pub socket: Watched<Socket>,
    sending: Sequence,
    receiving: Sequence,
    /// The start of the next record.
    inbox: Vec<u8>,
}

impl Control {
    pub fn new(socket: Watched<Socket>, keys: Keys) -> Self {
        let (sending, receiving) = (Sequence::new(keys.sending), Sequence::new(keys.receiving));
        Self { socket, sending, receiving, inbox: Vec::new() }
    }

    /// All that a path ever sends is far less than the socket's buffer holds.
    pub fn send(&mut self, message: &[u8]) -> io::Result<()> {
        let mut record = Vec::new();
        seal_onto(&mut self.sending, kind::DATA, message.into(), &mut record);
        self.socket.send_whole(&record)
    }

    /// The next message, if it has come whole. The stream's end is an error.
    pub fn receive(&mut self) -> io::Result<Option<Vec<u8>>> {
        let mut piece = [0; 2048];
        loop {
            let missing = record_len(&self.inbox)? - self.inbox.len();
            if missing == 0 {
                return Ok(Some(open(&mut self.receiving, &mut std::mem::take(&mut self.inbox))?.1.into()));
            }
            let room = missing.min(piece.len());
            match self.socket.receive(&mut piece[..room]) {
                Ok(0) => return Err(io::Error::other("the peer closed the path")),
                Ok(len) => self.inbox.extend_from_slice(&piece[..len]),
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                    return Ok(None);
                }
                Err(error) => return Err(error),
            }
        }
    }
}
