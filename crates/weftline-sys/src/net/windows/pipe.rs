//! Named pipes between two processes of one user, whose messages can carry handles.
//!
//! A read is always under way, and its event stands for the pipe. The sender puts a handle into the receiver's process,
//! and the message has its number there.

use std::io;
use std::os::windows::io::{AsRawHandle, OwnedHandle};
use std::ptr::{null, null_mut};
use std::sync::{Mutex, MutexGuard, PoisonError};

use windows_sys::Win32::Foundation::{
    DUPLICATE_CLOSE_SOURCE, DUPLICATE_SAME_ACCESS, DuplicateHandle, ERROR_BROKEN_PIPE, ERROR_FILE_NOT_FOUND,
    ERROR_IO_INCOMPLETE, ERROR_IO_PENDING, ERROR_NO_DATA, ERROR_OPERATION_ABORTED, ERROR_PIPE_BUSY,
    ERROR_PIPE_CONNECTED, GENERIC_READ, GENERIC_WRITE, HANDLE,
};
use windows_sys::Win32::Storage::FileSystem::{
    CreateFileW, FILE_FLAG_FIRST_PIPE_INSTANCE, FILE_FLAG_OVERLAPPED, OPEN_EXISTING, PIPE_ACCESS_DUPLEX,
    ReadFile, SECURITY_IDENTIFICATION, SECURITY_SQOS_PRESENT, WriteFile,
};
use windows_sys::Win32::System::IO::{CancelIoEx, GetOverlappedResult, OVERLAPPED};
use windows_sys::Win32::System::Pipes::{
    ConnectNamedPipe, CreateNamedPipeW, GetNamedPipeClientProcessId, GetNamedPipeServerProcessId,
    PIPE_READMODE_MESSAGE, PIPE_REJECT_REMOTE_CLIENTS, PIPE_TYPE_MESSAGE, PIPE_UNLIMITED_INSTANCES,
    PeekNamedPipe, SetNamedPipeHandleState,
};
use windows_sys::Win32::System::Threading::{PROCESS_DUP_HANDLE, PROCESS_QUERY_LIMITED_INFORMATION};
use zerocopy::{FromBytes, IntoBytes};

use crate::descriptor::{AsFd, BorrowedFd, FromRawFd, OwnedFd};
use crate::event::Event;
use crate::net::Received;
use crate::windows::{check, has_code, open_process, owned, privately, this_process, user_of, wide};

pub const FOLDER: &str = r"\\.\pipe\";
/// A message starts with the numbers of its handles, or zeros.
type Handles = [u32; 2];
const MOST_BYTES: usize = size_of::<Handles>() + (64 << 10);

/// A call that goes on in the background, on a pipe whose handle it owns.
struct Call {
    pipe: OwnedHandle,
    /// The system writes it until the call has ended. It is in a box, which is held as a pointer.
    overlapped: *mut OVERLAPPED,
    /// How it ended, if the system will not say so.
    outcome: Option<io::Result<usize>>,
}

// SAFETY: the pointer is of its own box.
unsafe impl Send for Call {}

impl Call {
    fn new(pipe: OwnedHandle) -> Self {
        Self { pipe, overlapped: Box::into_raw(Box::default()), outcome: Some(Ok(0)) }
    }

    /// Starts the next, once the last has ended. `event` is raised when this has.
    ///
    /// # Safety
    /// The event, and whatever `begin` lends to the system, outlive the call.
    unsafe fn start(&mut self, event: &Event, begin: impl FnOnce(HANDLE, *mut OVERLAPPED) -> i32) {
        // SAFETY: the system is done with it.
        unsafe { self.overlapped.write(OVERLAPPED { hEvent: event.raw(), ..Default::default() }) };
        self.outcome = match check(begin(self.pipe.as_raw_handle(), self.overlapped)) {
            Err(error) if !has_code(&error, ERROR_IO_PENDING) => Some(Err(error)),
            _ => None,
        };
        if self.outcome.is_some() {
            event.raise();
        }
    }

    fn has_ended(&mut self) -> bool {
        if self.outcome.is_none() {
            let mut len = 0;
            // SAFETY: it was started on this pipe.
            let ended = check(unsafe {
                GetOverlappedResult(self.pipe.as_raw_handle(), self.overlapped, &mut len, 0)
            });
            if !ended.as_ref().is_err_and(|error| has_code(error, ERROR_IO_INCOMPLETE)) {
                self.outcome = Some(ended.map(|()| len as usize));
            }
        }
        self.outcome.is_some()
    }

    /// How it ended, if it has. It is then over, and says so no more.
    fn take(&mut self) -> Option<io::Result<usize>> {
        self.has_ended().then(|| self.outcome.replace(Ok(0)))?
    }

    fn cancel(&mut self) {
        if !self.has_ended() {
            // SAFETY: it was started on this pipe.
            unsafe { CancelIoEx(self.pipe.as_raw_handle(), self.overlapped) };
            // Its event may be shared, and raised for another.
            while !self.has_ended() {
                std::thread::yield_now();
            }
        }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.cancel();
        // SAFETY: the system is done with it.
        drop(unsafe { Box::from_raw(self.overlapped) });
    }
}

/// One end of a connection.
pub struct Pipe {
    // Each call is before what it borrows.
    reading: Mutex<(Call, Vec<u8>)>,
    writing: Mutex<(Call, Event)>,
    readable: Event,
    peer: OwnedHandle,
    pub peer_id: u32,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Pipe {
    /// Connects at once, or not at all.
    pub fn connect(name: &str) -> io::Result<Self> {
        let (name, rights) = (wide(format!("{FOLDER}{name}")), GENERIC_READ | GENERIC_WRITE);
        // Whoever listens may learn who we are, and cannot act as us.
        let flags = FILE_FLAG_OVERLAPPED | SECURITY_SQOS_PRESENT | SECURITY_IDENTIFICATION;
        // SAFETY: it reads only the name.
        let pipe = match unsafe {
            owned(CreateFileW(name.as_ptr(), rights, 0, null(), OPEN_EXISTING, flags, null_mut()))
        } {
            Err(error) if has_code(&error, ERROR_FILE_NOT_FOUND) => {
                Err(io::ErrorKind::ConnectionRefused.into())
            }
            Err(error) if has_code(&error, ERROR_PIPE_BUSY) => Err(io::ErrorKind::WouldBlock.into()),
            opened => opened,
        }?;
        // SAFETY: it reads only the mode.
        check(unsafe {
            SetNamedPipeHandleState(pipe.as_raw_handle(), &PIPE_READMODE_MESSAGE, null(), null())
        })?;
        Self::new(Call::new(pipe), true)
    }

    /// Anyone can take a name first, so the other end's user is checked on both sides.
    fn new(call: Call, has_dialled: bool) -> io::Result<Self> {
        let ask = if has_dialled { GetNamedPipeServerProcessId } else { GetNamedPipeClientProcessId };
        let mut peer_id = 0;
        // SAFETY: it writes only the number.
        check(unsafe { ask(call.pipe.as_raw_handle(), &mut peer_id) })?;
        let peer = open_process(peer_id, PROCESS_DUP_HANDLE | PROCESS_QUERY_LIMITED_INFORMATION)?;
        if user_of(peer.as_raw_handle())? != user_of(this_process())? {
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, "the other end is another user's"));
        }
        let writing = Mutex::new((Call::new(call.pipe.try_clone()?), Event::new()?));
        let reading = Mutex::new((call, vec![0; MOST_BYTES]));
        let this = Self { reading, writing, readable: Event::new()?, peer, peer_id };
        this.read_next(&mut lock(&this.reading));
        Ok(this)
    }

    fn read_next(&self, (call, room): &mut (Call, Vec<u8>)) {
        let (start, len) = (room.as_mut_ptr(), room.len() as u32);
        // SAFETY: the call is dropped before the room and the event, and the room is read only once it has ended.
        unsafe {
            call.start(&self.readable, |pipe, overlapped| ReadFile(pipe, start, len, null_mut(), overlapped))
        }
    }

    /// Sends one message, if the pipe has room for it.
    pub fn send(&self, bytes: &[u8], descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut theirs = Handles::default();
        if descriptors.len() > theirs.len() || size_of::<Handles>() + bytes.len() > MOST_BYTES {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "too much for one packet"));
        }
        let given = theirs.iter_mut().zip(descriptors).try_for_each(|(number, descriptor)| {
            let (ours, peer, mut copy) =
                (descriptor.handle()?.as_raw_handle(), self.peer.as_raw_handle(), null_mut());
            // SAFETY: it writes only the new handle.
            check(unsafe {
                DuplicateHandle(this_process(), ours, peer, &mut copy, 0, 0, DUPLICATE_SAME_ACCESS)
            })?;
            *number = copy.addr() as u32;
            Ok(())
        });
        given.and_then(|()| self.write(&[theirs.as_bytes(), bytes].concat())).inspect_err(|_| {
            for number in theirs.into_iter().filter(|&number| number != 0) {
                let (peer, copy, none) = (self.peer.as_raw_handle(), number as usize as HANDLE, null_mut());
                // SAFETY: it closes a handle of which the peer has not heard.
                unsafe { DuplicateHandle(peer, copy, none, null_mut(), 0, 0, DUPLICATE_CLOSE_SOURCE) };
            }
        })
    }

    fn write(&self, message: &[u8]) -> io::Result<()> {
        let ((call, event), (start, len)) =
            (&mut *lock(&self.writing), (message.as_ptr(), message.len() as u32));
        // SAFETY: the call ends just below.
        unsafe { call.start(event, |pipe, overlapped| WriteFile(pipe, start, len, null_mut(), overlapped)) };
        call.cancel();
        match call.take().expect("it has been ended") {
            Err(error) if has_code(&error, ERROR_OPERATION_ABORTED) => Err(io::ErrorKind::WouldBlock.into()),
            written => written.map(drop),
        }
    }

    /// Receives one message, and drops what does not fit.
    pub fn receive(&self, bytes: &mut [u8]) -> io::Result<Received> {
        let mut reading = lock(&self.reading);
        let outcome = reading.0.take().ok_or(io::ErrorKind::WouldBlock)?;
        let received = match outcome {
            Ok(len) => open_message(&reading.1[..len], bytes),
            Err(error) if has_code(&error, ERROR_BROKEN_PIPE) => {
                open_message(Handles::default().as_bytes(), bytes)
            }
            // The thread that began the read has ended.
            Err(error) if has_code(&error, ERROR_OPERATION_ABORTED) => Err(io::ErrorKind::WouldBlock.into()),
            Err(error) => Err(error),
        };
        self.read_next(&mut reading);
        received
    }

    /// Whether the other end has closed, and nothing is left in the pipe.
    pub fn has_hung_up(&self) -> bool {
        let pipe = lock(&self.reading).0.pipe.as_raw_handle();
        // SAFETY: it is given no memory.
        unsafe { PeekNamedPipe(pipe, null_mut(), 0, null_mut(), null_mut(), null_mut()) == 0 }
    }
}

fn open_message(message: &[u8], bytes: &mut [u8]) -> io::Result<Received> {
    let (handles, body) = Handles::read_from_prefix(message).map_err(|_| io::ErrorKind::InvalidData)?;
    let len = body.len().min(bytes.len());
    bytes[..len].copy_from_slice(&body[..len]);
    // SAFETY: the peer has made each for us. It can do what it likes with our handles in any case.
    let own = |number| unsafe { OwnedFd::from_raw_fd(number as i32) };
    let descriptors = handles.into_iter().filter(|&number| number != 0).map(own).collect();
    Ok(Received { len, descriptors, descriptors_lost: false })
}

impl Drop for Pipe {
    /// The handles in unread messages are this process's to close.
    fn drop(&mut self) {
        /// So that a peer that keeps sending cannot hold this up.
        const MOST_UNREAD: usize = 4096;
        (0..MOST_UNREAD).all(|_| self.receive(&mut [0]).is_ok_and(|received| received.len > 0));
    }
}

impl AsFd for Pipe {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.readable.as_fd()
    }
}

impl std::fmt::Debug for Pipe {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "a pipe to process {}", self.peer_id)
    }
}

/// Readable when a connection waits to be accepted. Only this user can connect.
pub struct PipeListener {
    /// One for each caller that can wait. They come before their event.
    instances: Mutex<Vec<Call>>,
    called: Event,
    name: Vec<u16>,
}

impl PipeListener {
    pub fn bind(name: &str, backlog: usize) -> io::Result<Self> {
        let this = Self {
            instances: Mutex::default(),
            called: Event::new()?,
            name: wide(format!("{FOLDER}{name}")),
        };
        for place in 0..backlog {
            let instance = this.listen(if place == 0 { FILE_FLAG_FIRST_PIPE_INSTANCE } else { 0 })?;
            lock(&this.instances).push(instance);
        }
        this.review(&mut lock(&this.instances));
        Ok(this)
    }

    fn listen(&self, flags: u32) -> io::Result<Call> {
        let (flags, room) = (flags | PIPE_ACCESS_DUPLEX | FILE_FLAG_OVERLAPPED, 2 * MOST_BYTES as u32);
        let (mode, count) = (
            PIPE_TYPE_MESSAGE | PIPE_READMODE_MESSAGE | PIPE_REJECT_REMOTE_CLIENTS,
            PIPE_UNLIMITED_INSTANCES,
        );
        // SAFETY: it reads the name and the attributes.
        let create = |attributes| unsafe {
            owned(CreateNamedPipeW(self.name.as_ptr(), flags, mode, count, room, room, 0, attributes))
        };
        let mut call = Call::new(privately(create)?);
        // SAFETY: the call is dropped before the event, or has ended by the time that it is handed on.
        unsafe { call.start(&self.called, |pipe, overlapped| ConnectNamedPipe(pipe, overlapped)) };
        Ok(call)
    }

    /// Starting a call clears the event, whatever the others have to say.
    fn review(&self, instances: &mut [Call]) {
        self.called.clear();
        if instances.iter_mut().any(|call| call.has_ended()) {
            self.called.raise();
        }
    }

    /// The next connection, if one waits.
    pub fn accept(&self) -> io::Result<Option<Pipe>> {
        let (mut instances, mut accepted) = (lock(&self.instances), None);
        while accepted.is_none()
            && let Some(place) = instances.iter_mut().position(|call| call.has_ended())
        {
            let mut call = std::mem::replace(&mut instances[place], self.listen(0)?);
            // A caller may have come before the call, and may even have gone.
            let has_come = call.take().is_some_and(|outcome| {
                outcome.err().is_none_or(|error| {
                    has_code(&error, ERROR_PIPE_CONNECTED) || has_code(&error, ERROR_NO_DATA)
                })
            });
            accepted = has_come.then(|| Pipe::new(call, false).ok()).flatten();
        }
        self.review(&mut instances);
        Ok(accepted)
    }

    /// Refuses connections from now on.
    pub fn stop(&self) {
        lock(&self.instances).clear();
    }
}

impl AsFd for PipeListener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.called.as_fd()
    }
}

impl std::fmt::Debug for PipeListener {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(String::from_utf16_lossy(&self.name).trim_end_matches('\0'))
    }
}
