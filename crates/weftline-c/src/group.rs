//! Groups: joining them, and making one from another.

use std::ffi::{CString, c_char, c_int, c_void};
use std::io;
use std::time::Duration;

use weftline::group::{Group, Meeting, Store};
use weftline::{Error, Result};

use crate::address::weftline_peer;
use crate::boundary::{call, create, free, given, given_mut, out, slice, text, timeout};
use crate::endpoint::weftline_endpoint;
use crate::status::weftline_status;

/// As a colour in `weftline_group_split`: this rank joins no group.
pub const WEFTLINE_NO_COLOUR: i64 = -1;
/// The longest value that a meeting keeps in a store.
pub const WEFTLINE_STORE_VALUE_BYTES: usize = 256;

/// Processes that know each other by rank. Every rank calls its collectives in the same order.
pub struct weftline_group(pub(crate) Group);

/// Which rank of which job this process is, and where it meets the others. One thread may use it at a time.
pub struct weftline_meeting(Meeting);

/// A key-value store that every rank reaches. Each function returns 0, or else an `errno`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct weftline_store {
    /// Their first argument.
    pub context: *mut c_void,
    /// Replaces a key's value.
    pub set: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            key: *const c_char,
            value: *const c_void,
            len: usize,
        ) -> c_int,
    >,
    /// Writes up to `WEFTLINE_STORE_VALUE_BYTES` of a key's value, and their number, which is 0 if it has none. It
    /// must not wait for one.
    pub get: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            key: *const c_char,
            value: *mut c_void,
            len: *mut usize,
        ) -> c_int,
    >,
}

// SAFETY: the contract: it is called by whichever thread uses its meeting.
unsafe impl Send for weftline_store {}

fn checked(code: Option<c_int>) -> io::Result<()> {
    match code {
        Some(0) => Ok(()),
        Some(code) => Err(io::Error::from_raw_os_error(code)),
        None => Err(io::Error::other("a function of the store is null")),
    }
}

impl Store for weftline_store {
    fn set(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        let key = CString::new(key)?;
        // SAFETY: the contract.
        checked(
            self.set
                .map(|set| unsafe { set(self.context, key.as_ptr(), value.as_ptr().cast(), value.len()) }),
        )
    }

    fn get(&mut self, key: &str) -> io::Result<Option<Vec<u8>>> {
        let (key, mut value, mut len) = (CString::new(key)?, vec![0; WEFTLINE_STORE_VALUE_BYTES], 0);
        let room = value.as_mut_ptr().cast();
        // SAFETY: the contract.
        checked(self.get.map(|get| unsafe { get(self.context, key.as_ptr(), room, &mut len) }))?;
        value.truncate(len);
        Ok(Some(value))
    }
}

/// What a meeting may be told. Start from `{sizeof(weftline_meeting_options)}`.
#[repr(C)]
pub struct weftline_meeting_options {
    /// `sizeof(weftline_meeting_options)`, so that later releases can add fields.
    pub size: usize,
    /// This process's.
    pub rank: usize,
    /// How many there are. With 0, both numbers and the job's name come from the launcher.
    pub ranks: usize,
    /// A `host:port` on which rank 0 listens, or a folder that all share. With null, `WEFTLINE_RENDEZVOUS` says.
    pub at: *const c_char,
    /// Unless it is null, they meet in this instead.
    pub store: *const weftline_store,
    /// Only ranks that give the same name meet. It may be null.
    pub job: *const c_char,
    /// Unless it is null, it replaces the user's key file.
    pub key: *const c_void,
    /// Its length.
    pub key_len: usize,
    /// How long joining may take. With 0 it is five minutes, and with -1 for ever.
    pub timeout_ms: c_int,
}

/// Makes a group, or null where `make` gives none.
///
/// # Safety
/// The contract.
unsafe fn create_group(
    group: *mut *mut weftline_group,
    make: impl FnOnce() -> Result<Option<Group>>,
) -> weftline_status {
    call(|| {
        // SAFETY: as the caller says.
        let group = unsafe { out(group, "group") }?.write(std::ptr::null_mut());
        *group = make()?.map_or(std::ptr::null_mut(), |made| Box::into_raw(Box::new(weftline_group(made))));
        Ok(())
    })
}

/// Joins the job that `torchrun`, `mpirun` or `srun` started this process in, and waits for its other ranks. A process
/// that no launcher started is a group of one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_group_join(
    endpoint: *mut weftline_endpoint,
    group: *mut *mut weftline_group,
) -> weftline_status {
    // SAFETY: the contract.
    unsafe { create_group(group, || Group::join(given(endpoint, "endpoint")?.shared()).map(Some)) }
}

/// Describes a meeting. Nothing is sent yet.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_meeting_new(
    options: *const weftline_meeting_options,
    meeting: *mut *mut weftline_meeting,
) -> weftline_status {
    // SAFETY: the contract.
    unsafe {
        create(meeting, "meeting", || {
            if *given(options.cast::<usize>(), "options")? != size_of::<weftline_meeting_options>() {
                return Err(Error::Invalid(
                    "the options' size is not sizeof(weftline_meeting_options)".into(),
                ));
            }
            let options = &*options;
            let mut meeting = if options.ranks == 0 {
                Meeting::from_env()
            } else {
                Meeting::new(options.rank, options.ranks)
            }?;
            if let Some(&store) = options.store.as_ref() {
                meeting = meeting.in_store(store);
            } else if !options.at.is_null() {
                meeting = meeting.at(text(options.at, "at")?.into());
            }
            if !options.job.is_null() {
                meeting = meeting.job(text(options.job, "job")?);
            }
            if !options.key.is_null() {
                meeting = meeting.key(slice(options.key.cast(), options.key_len, "key")?);
            }
            if options.timeout_ms != 0 {
                meeting = meeting.timeout(timeout(options.timeout_ms).unwrap_or(Duration::MAX));
            }
            Ok(weftline_meeting(meeting))
        })
    }
}

/// Waits until every rank has called it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_meeting_join(
    meeting: *mut weftline_meeting,
    endpoint: *mut weftline_endpoint,
    group: *mut *mut weftline_group,
) -> weftline_status {
    // SAFETY: the contract.
    unsafe {
        create_group(group, || {
            given_mut(meeting, "meeting")?.0.join(given(endpoint, "endpoint")?.shared()).map(Some)
        })
    }
}

/// Joins a group that is running, in place of a rank that it has lost. It waits until that calls `weftline_group_admit`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_meeting_rejoin(
    meeting: *mut weftline_meeting,
    endpoint: *mut weftline_endpoint,
    group: *mut *mut weftline_group,
) -> weftline_status {
    // SAFETY: the contract.
    unsafe {
        create_group(group, || {
            given_mut(meeting, "meeting")?.0.rejoin(given(endpoint, "endpoint")?.shared()).map(Some)
        })
    }
}

/// Frees a meeting. Its groups stay.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_meeting_free(meeting: *mut weftline_meeting) {
    // SAFETY: the contract.
    unsafe { free(meeting) }
}

/// This process's rank, from 0. It is 0 for a null group.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_group_rank(group: *const weftline_group) -> usize {
    // SAFETY: the contract.
    unsafe { group.as_ref() }.map_or(0, |group| group.0.rank())
}

/// How many ranks it has. It is 0 for a null group.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_group_size(group: *const weftline_group) -> usize {
    // SAFETY: the contract.
    unsafe { group.as_ref() }.map_or(0, |group| group.0.size())
}

/// A rank as a peer of the group's endpoint.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_group_peer(
    group: *mut weftline_group,
    rank: usize,
    peer: *mut weftline_peer,
) -> weftline_status {
    // SAFETY: the contract.
    call(|| unsafe {
        out(peer, "peer")?.write(given(group, "group")?.0.peer(rank)?.index());
        Ok(())
    })
}

/// Limits each later collective, and those of the groups that are made from this one. The default, -1, waits for as
/// long as the other ranks live. A timeout fails the group, and names the ranks that did not arrive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_group_set_timeout(
    group: *mut weftline_group,
    timeout_ms: c_int,
) -> weftline_status {
    // SAFETY: the contract.
    call(|| unsafe { given(group, "group") }.map(|group| group.0.set_timeout(timeout(timeout_ms))))
}

/// Makes a group for each colour, whose ranks are ordered by their keys. Every rank calls it. One with
/// `WEFTLINE_NO_COLOUR` gets null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_group_split(
    group: *mut weftline_group,
    colour: i64,
    key: i64,
    part: *mut *mut weftline_group,
) -> weftline_status {
    // SAFETY: the contract.
    unsafe {
        create_group(part, || {
            given(group, "group")?.0.split((colour != WEFTLINE_NO_COLOUR).then_some(colour), key)
        })
    }
}

/// Ends a group, and makes one of the ranks that live and call this too. The old one must still be freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_group_shrink(
    group: *mut weftline_group,
    smaller: *mut *mut weftline_group,
) -> weftline_status {
    // SAFETY: the contract.
    unsafe { create_group(smaller, || given(group, "group")?.0.shrink().map(Some)) }
}

/// Makes a group with the ranks that wait in `weftline_meeting_rejoin` too, or gives null if none does. Every rank calls
/// it, with the meeting that it joined by.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_group_admit(
    group: *mut weftline_group,
    meeting: *mut weftline_meeting,
    larger: *mut *mut weftline_group,
) -> weftline_status {
    // SAFETY: the contract.
    unsafe { create_group(larger, || given(group, "group")?.0.admit(&mut given_mut(meeting, "meeting")?.0)) }
}

/// Fails the collectives that are under way, and all later ones, on every rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_group_abort(group: *mut weftline_group) -> weftline_status {
    // SAFETY: the contract.
    call(|| unsafe { given(group, "group") }.map(|group| group.0.abort()))
}

/// Leaves a group. The other ranks need not do so at the same time.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_group_free(group: *mut weftline_group) {
    // SAFETY: the contract.
    unsafe { free(group) }
}
