//! One handshake, run over one non-blocking socket.

use std::io;

use weftline_sys::net::Socket;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::card::Card;
use super::handshake::{Opening, Purpose, Refusal, Sealed, Secret, Session, Speaker, Stance};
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
            Self::Refused(refusal) => *refusal != Refusal::Full,
            Self::Io(error) => matches!(error.kind(), ConnectionRefused | NotFound),
        }
    }
}

enum State {
    Connecting(Purpose, Secret),
    AwaitingChallenge(Opening, Secret),
    AwaitingAnswer(Session),
    AwaitingHello,
    AwaitingProof(Purpose, Session),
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
    message: [u8; size_of::<Sealed>()],
    filled: usize,
}

fn nonce() -> io::Result<[u8; 16]> {
    let mut nonce = [0; 16];
    getrandom::fill(&mut nonce).map_err(io::Error::other)?;
    Ok(nonce)
}

impl Attempt {
    fn new(socket: Watched<Socket>, local: bool, state: State) -> Self {
        Self { socket, local, state, message: [0; _], filled: 0 }
    }

    /// `socket` is watched for writing, which shows that it has connected.
    pub fn dial(socket: Watched<Socket>, local: bool, purpose: Purpose, secret: Secret) -> Self {
        Self::new(socket, local, State::Connecting(purpose, secret))
    }

    pub fn accept(socket: Watched<Socket>, local: bool) -> Self {
        Self::new(socket, local, State::AwaitingHello)
    }

    pub fn is_connecting(&self) -> bool {
        matches!(self.state, State::Connecting(..))
    }

    /// Whether the acceptor may already have made a path of this dial.
    pub fn has_proved(&self) -> bool {
        matches!(self.state, State::AwaitingAnswer(_))
    }

    pub fn advance(&mut self) -> Result<Step, Failure> {
        let wanted = match &self.state {
            State::Connecting(purpose, secret) => {
                if self.socket.has_connected()? {
                    let hello = Opening::hello(*purpose, nonce()?);
                    self.state = State::AwaitingChallenge(hello, secret.clone());
                    self.socket.set_interest(Interest::Read)?;
                    self.socket.send_whole(hello.as_bytes())?;
                }
                return Ok(Step::Waiting);
            }
            State::AwaitingChallenge(..) | State::AwaitingHello => size_of::<Opening>(),
            State::AwaitingAnswer(_) | State::AwaitingProof(..) => size_of::<Sealed>(),
        };
        if !self.read(wanted)? {
            return Ok(Step::Waiting);
        }
        Ok(match &self.state {
            State::AwaitingHello => Step::Hello(self.opening().read_hello()),
            State::AwaitingAnswer(session) => {
                let (stance, card) = session.open(Speaker::Acceptor, self.sealed())?;
                Step::Answered(stance, card)
            }
            State::AwaitingProof(purpose, session) => {
                let opened = session.open(Speaker::Dialler, self.sealed());
                // An answer that cannot be opened tells the dialler what is wrong.
                let (stance, card) = opened.inspect_err(|_| _ = self.send_sealed(&Sealed::new_zeroed()))?;
                Step::Proved(*purpose, stance, card)
            }
            _ => self.opening().read_challenge().map(|()| Step::Challenged)?,
        })
    }

    /// Reads no further than the message, since what follows it is the link's.
    fn read(&mut self, wanted: usize) -> Result<bool, Failure> {
        let len = match self.socket.receive(&mut self.message[self.filled..wanted]) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(false),
            other => other?,
        };
        if len == 0 {
            return Err(
                io::Error::new(io::ErrorKind::UnexpectedEof, "it hung up during the handshake").into()
            );
        }
        self.filled += len;
        if wanted == size_of::<Opening>() && !Opening::may_start_with(&self.message[..self.filled]) {
            return Err(Refusal::Stranger.into());
        }
        self.filled %= wanted;
        Ok(self.filled == 0)
    }

    fn opening(&self) -> Opening {
        Opening::read_from_prefix(&self.message).expect("the buffer holds the largest message").0
    }

    fn sealed(&self) -> &Sealed {
        zerocopy::transmute_ref!(&self.message)
    }

    fn send_sealed(&self, sealed: &Sealed) -> io::Result<()> {
        self.socket.send_whole(sealed.as_bytes())
    }

    pub fn prove(&mut self, stance: Stance, own: &Card) -> io::Result<()> {
        let State::AwaitingChallenge(hello, secret) = &self.state else { return Ok(()) };
        let session = Session::new(secret, hello, &self.opening());
        self.send_sealed(&session.seal(Speaker::Dialler, stance, own))?;
        self.state = State::AwaitingAnswer(session);
        Ok(())
    }

    pub fn challenge(&mut self, verdict: Result<(Purpose, Secret), Refusal>) -> Result<(), Failure> {
        let challenge = Opening::challenge(verdict.as_ref().err().copied(), nonce()?);
        self.socket.send_whole(challenge.as_bytes())?;
        let (purpose, secret) = verdict?;
        self.state = State::AwaitingProof(purpose, Session::new(&secret, &self.opening(), &challenge));
        Ok(())
    }

    pub fn answer(&self, stance: Stance, own: &Card) -> io::Result<()> {
        let State::AwaitingProof(_, session) = &self.state else { return Ok(()) };
        self.send_sealed(&session.seal(Speaker::Acceptor, stance, own))
    }
}
