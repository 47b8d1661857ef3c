//! One handshake, run over one non-blocking socket.

use std::io;

use weftline_sys::net::Socket;
use zerocopy::{FromBytes, IntoBytes};

use super::card::Card;
use super::handshake::{MAX_MESSAGE_BYTES, Opening, Purpose, Refusal, Stance, Statement};
use super::noise::{Identity, Noise, Pin, Secret};
use super::replays::Replays;
use crate::cipher::{Cipher, Keys, Shared};
use crate::{Interest, Watched, explain};

/// Why an attempt failed.
#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("{}", explain(.0))]
    Io(#[from] io::Error),
}

impl Failure {
    /// Whether it shows that the peer is not there, so that trying again is pointless.
    pub fn is_final(&self) -> bool {
        use io::ErrorKind::{ConnectionRefused, NotFound};
        match self {
            Self::Refused(refusal) => {
                !matches!(refusal, Refusal::Full | Refusal::Altered | Refusal::Impostor)
            }
            Self::Io(error) => matches!(error.kind(), ConnectionRefused | NotFound),
        }
    }

    /// Whether something took the call, and then made nothing of it.
    pub fn is_rebuff(&self) -> bool {
        use io::ErrorKind::{ConnectionReset, UnexpectedEof};
        match self {
            Self::Refused(_) => true,
            Self::Io(error) => matches!(error.kind(), ConnectionReset | UnexpectedEof),
        }
    }
}

enum State {
    Connecting(Purpose, Secret),
    AwaitingChallenge(Purpose, Secret, Noise),
    Challenged(Noise),
    AwaitingAnswer(Option<Pin>, Shared),
    AwaitingHello,
    AwaitingProof(Purpose, Noise),
    Keyed(Shared),
    Failed,
}

/// How far an attempt has got. Each but `Waiting` needs a decision.
pub(super) enum Step {
    Waiting,
    /// The dialler has reached the right endpoint: `prove`, or drop.
    Challenged,
    /// The acceptor has proved itself.
    Answered(Stance, Card),
    /// A dialler says what it wants: `challenge`.
    Hello(Result<Purpose, Refusal>),
    /// The dialler has proved itself: `answer`.
    Proved(Purpose, Stance, Card),
}

pub(super) struct Attempt {
    pub socket: Watched<Socket>,
    /// It runs over a Unix socket.
    pub local: bool,
    state: State,
    /// What has come of the message that is awaited.
    message: Vec<u8>,
}

/// For the answer, which is the only record under them.
fn answer_keys(shared: &Shared) -> Keys {
    shared.keys("answer", Cipher::ChaCha20Poly1305)
}

/// What a proof or an answer says, if its card is that of whoever holds the key with this pin.
fn read_statement(bytes: &[u8], pin: Option<Pin>) -> Result<(Stance, Card), Refusal> {
    let (stance, card) = Statement::read(bytes)?;
    if pin.is_some_and(|pin| pin == card.address.secret()) {
        Ok((stance, card))
    } else {
        Err(Refusal::Impostor)
    }
}

impl Attempt {
    /// `socket` is watched for writing, which shows that it has connected.
    pub fn dial(socket: Watched<Socket>, local: bool, purpose: Purpose, secret: Secret) -> Self {
        Self { socket, local, state: State::Connecting(purpose, secret), message: Vec::new() }
    }

    pub fn accept(socket: Watched<Socket>, local: bool) -> Self {
        Self { socket, local, state: State::AwaitingHello, message: Vec::new() }
    }

    pub fn is_connecting(&self) -> bool {
        matches!(self.state, State::Connecting(..))
    }

    /// Whether the acceptor may already have made a path of this dial.
    pub fn has_proved(&self) -> bool {
        matches!(self.state, State::AwaitingAnswer(..))
    }

    /// Whether the other host has yet to acknowledge what was sent.
    pub fn is_stuck(&self) -> bool {
        !self.local && self.socket.queued_bytes() > 0
    }

    /// Whether part of a message has come. Even a busy peer sends each whole.
    pub fn is_cut_short(&self) -> bool {
        !self.message.is_empty()
    }

    pub fn advance(&mut self, identity: &Identity) -> Result<Step, Failure> {
        if let State::Connecting(purpose, secret) = &self.state {
            if self.socket.has_connected()? {
                let hello = Opening::hello(*purpose);
                let mut noise = Noise::new(identity, secret, hello.as_bytes(), true)?;
                self.socket.set_interest(Interest::Read)?;
                self.send(hello.as_bytes(), &noise.write(&[])?)?;
                self.state = State::AwaitingChallenge(*purpose, secret.clone(), noise);
            }
            return Ok(Step::Waiting);
        }
        let is_whole = self.read();
        if matches!(self.state, State::AwaitingHello) {
            return Ok(match is_whole {
                Err(Failure::Refused(other @ Refusal::Version(_))) => Step::Hello(Err(other)),
                Err(failure) => return Err(failure),
                Ok(true) => Step::Hello(self.opening().read_hello()),
                Ok(false) => Step::Waiting,
            });
        }
        if !is_whole? {
            return Ok(Step::Waiting);
        }
        let step = self.take_message();
        self.message.clear();
        step
    }

    fn take_message(&mut self) -> Result<Step, Failure> {
        let mut body = self.message.split_off(self.head_bytes());
        match std::mem::replace(&mut self.state, State::Failed) {
            State::AwaitingChallenge(purpose, secret, mut noise) => {
                let is_pinned = purpose != Purpose::Introduction;
                match self.opening().read_challenge() {
                    // It has owned to the name that the secret gives, so it has the secret.
                    Err(Refusal::WrongKey) if is_pinned => Err(Refusal::Altered),
                    verdict => verdict,
                }?;
                noise.read(&body).ok_or(Refusal::Altered)?;
                if is_pinned && !noise.peer_owns(&secret) {
                    return Err(Refusal::Impostor.into());
                }
                self.state = State::Challenged(noise);
                Ok(Step::Challenged)
            }
            State::AwaitingProof(purpose, mut noise) => {
                // An answer that cannot be opened tells the dialler what is wrong.
                let said =
                    noise.read(&body).ok_or(Refusal::Altered).inspect_err(|_| _ = self.send(&[], &[]))?;
                let (stance, card) = read_statement(&said, noise.peer_pin())?;
                self.state = State::Keyed(noise.finish());
                Ok(Step::Proved(purpose, stance, card))
            }
            State::AwaitingAnswer(pin, shared) => {
                let said = answer_keys(&shared).receiving.for_record(0).open_in_place(&[], &mut body);
                let (stance, card) = read_statement(said.ok_or(Refusal::Altered)?, pin)?;
                self.state = State::Keyed(shared);
                Ok(Step::Answered(stance, card))
            }
            _ => Err(Refusal::Stranger.into()),
        }
    }

    fn opening_bytes(&self) -> usize {
        if matches!(self.state, State::AwaitingHello | State::AwaitingChallenge(..)) {
            size_of::<Opening>()
        } else {
            0
        }
    }

    fn head_bytes(&self) -> usize {
        self.opening_bytes() + size_of::<u16>()
    }

    /// The length of the message that is awaited, or of its head until that has come.
    fn wanted(&self) -> Result<usize, Refusal> {
        let has_opening = self.opening_bytes() > 0;
        if has_opening && !Opening::may_start_with(&self.message) {
            return Err(Refusal::Stranger);
        }
        let Some(&[.., low, high]) = self.message.get(..self.head_bytes()) else {
            return Ok(self.head_bytes());
        };
        if has_opening {
            self.opening().check()?;
        }
        let len = self.head_bytes() + usize::from(u16::from_le_bytes([low, high]));
        if len <= MAX_MESSAGE_BYTES { Ok(len) } else { Err(Refusal::Altered) }
    }

    /// Returns whether the message is whole. Reads no further, since what follows it is the link's.
    fn read(&mut self) -> Result<bool, Failure> {
        let mut piece = [0; MAX_MESSAGE_BYTES];
        while let missing @ 1.. = self.wanted()?.saturating_sub(self.message.len()) {
            // A local socket keeps messages apart, and drops what a read leaves of one.
            let room = if self.local { MAX_MESSAGE_BYTES } else { missing };
            match self.socket.receive(&mut piece[..room]) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(false),
                Ok(0) if self.is_cut_short() => return Err(Refusal::Altered.into()),
                Ok(0) => {
                    Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it hung up during the handshake"))?
                }
                len => self.message.extend_from_slice(&piece[..len?]),
            }
        }
        Ok(true)
    }

    fn opening(&self) -> Opening {
        Opening::read_from_prefix(&self.message).expect("its head has come").0
    }

    fn send(&self, opening: &[u8], body: &[u8]) -> io::Result<()> {
        self.socket.send_whole(&[opening, &(body.len() as u16).to_le_bytes(), body].concat())
    }

    pub fn challenge(
        &mut self,
        verdict: Result<(Purpose, Secret), Refusal>,
        identity: &Identity,
        replays: &mut Replays,
    ) -> Result<(), Failure> {
        let (purpose, secret) = verdict.map_err(|refusal| self.refuse(refusal))?;
        let hello = &self.message[self.head_bytes()..];
        if replays.holds(hello) {
            return Err(self.refuse(Refusal::Altered).into());
        }
        let mut noise = Noise::new(identity, &secret, self.opening().as_bytes(), false)?;
        noise.read(hello).ok_or_else(|| self.refuse(Refusal::WrongKey))?;
        if !self.local {
            replays.note(hello);
        }
        self.send(Opening::challenge(None).as_bytes(), &noise.write(&[])?)?;
        self.message.clear();
        self.state = State::AwaitingProof(purpose, noise);
        Ok(())
    }

    fn refuse(&self, refusal: Refusal) -> Refusal {
        let _ = self.send(Opening::challenge(Some(refusal)).as_bytes(), &[]);
        refusal
    }

    pub fn prove(&mut self, stance: Stance, own: &Card) -> io::Result<()> {
        let State::Challenged(mut noise) = std::mem::replace(&mut self.state, State::Failed) else {
            return Ok(());
        };
        self.send(&[], &noise.write(Statement::new(stance, own).as_bytes())?)?;
        self.state = State::AwaitingAnswer(noise.peer_pin(), noise.finish());
        Ok(())
    }

    /// Ends the acceptor's part.
    pub fn answer(self, stance: Stance, own: &Card) -> io::Result<Option<(Socket, Shared)>> {
        let State::Keyed(shared) = &self.state else { return Ok(None) };
        let (statement, mut body) = (Statement::new(stance, own), Vec::new());
        answer_keys(shared).sending.for_record(0).seal_onto(&[], statement.as_bytes().into(), &mut body);
        self.send(&[], &body)?;
        Ok(self.finish())
    }

    /// The socket and the secrets of a handshake that has ended well.
    pub fn finish(self) -> Option<(Socket, Shared)> {
        let State::Keyed(shared) = self.state else { return None };
        Some((self.socket.into_inner(), shared))
    }
}
