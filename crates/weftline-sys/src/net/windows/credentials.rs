//! Questions and answers between processes of one user, each on a pipe of its own.

use std::io;
use std::time::Duration;

use super::pipe::{FOLDER, Pipe, PipeListener};
use crate::descriptor::{AsFd, BorrowedFd};
use crate::poll::wait_readable;
use crate::process::User;

/// How long a caller has to ask its question, which it does as it connects.
const PATIENCE: Duration = Duration::from_millis(5);

/// A socket for questions and answers.
#[derive(Debug)]
pub struct CredentialSocket(Kind);

#[derive(Debug)]
enum Kind {
    Answering(PipeListener),
    Asking(Pipe),
}

/// Who sent a message, on the kernel's word.
#[derive(Debug)]
pub struct Sender {
    /// The process.
    pub pid: u32,
    /// Its user.
    pub user: User,
    /// Unless the message was an answer.
    pipe: Option<Pipe>,
}

impl CredentialSocket {
    /// A socket that takes questions at `name`.
    pub fn bind(name: &str) -> io::Result<Self> {
        Ok(Self(Kind::Answering(PipeListener::bind(name, 2)?)))
    }

    /// A socket that asks the one at `name`, once.
    pub fn connect(name: &str) -> io::Result<Self> {
        Ok(Self(Kind::Asking(Pipe::connect(name)?)))
    }

    /// The names that can be asked, among others.
    pub fn names() -> io::Result<Vec<String>> {
        Ok(std::fs::read_dir(FOLDER)?
            .flatten()
            .map(|entry| entry.file_name().to_string_lossy().into())
            .collect())
    }

    /// Sends to the socket that this is connected to.
    pub fn send(&self, bytes: &[u8]) -> io::Result<()> {
        let Kind::Asking(pipe) = &self.0 else { return Err(io::ErrorKind::NotConnected.into()) };
        pipe.send(bytes, &[])
    }

    /// Answers a sender.
    pub fn reply(&self, to: &Sender, bytes: &[u8]) -> io::Result<()> {
        to.pipe.as_ref().ok_or(io::ErrorKind::NotConnected)?.send(bytes, &[])
    }

    /// The next message, if one has come.
    pub fn receive<'a>(&self, buffer: &'a mut [u8]) -> Option<(&'a [u8], Sender)> {
        let (len, pid, pipe) = match &self.0 {
            Kind::Asking(pipe) => (pipe.receive(buffer).ok()?.len, pipe.peer_id, None),
            Kind::Answering(listener) => {
                let pipe = listener.accept().ok()??;
                wait_readable([pipe.as_fd()], Some(PATIENCE)).ok()?;
                (pipe.receive(buffer).ok()?.len, pipe.peer_id, Some(pipe))
            }
        };
        Some((&buffer[..len], Sender { pid, user: User::current(), pipe }))
    }
}

impl AsFd for CredentialSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match &self.0 {
            Kind::Answering(listener) => listener.as_fd(),
            Kind::Asking(pipe) => pipe.as_fd(),
        }
    }
}
