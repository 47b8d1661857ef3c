//! NetworkDirect's provider interface: its tables of methods, its results, and references to its objects.

use std::ffi::c_void;
use std::ops::Deref;
use std::os::windows::io::RawHandle;
use std::ptr::{self, NonNull};
use std::{fmt, io};

pub use weftline_sys::network_direct::Guid;

/// An object, or an `OVERLAPPED`.
pub type Raw = *mut c_void;

/// `ND2_SGE`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Sge {
    pub addr: u64,
    pub length: u32,
    pub lkey: u32,
}

/// `ND2_RESULT`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Completion {
    pub status: u32,
    pub byte_len: u32,
    /// The two halves of its queue pair's context.
    pub qp_num: u32,
    _context_high: u32,
    pub wr_id: u64,
    _request_type: u32,
}

const _: () = assert!(size_of::<usize>() == 8 && size_of::<Completion>() == 32, "these are for 64 bits");

/// What a method returns. The numbers are those of `NTSTATUS`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Status(pub u32);

macro_rules! statuses {
    ($($name:ident = $value:literal),* $(,)?) => {
        impl Status {
            $(pub const $name: Self = Self($value);)*
        }

        impl fmt::Display for Status {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                match *self {
                    $(Self::$name => formatter.write_str(concat!("ND_", stringify!($name))),)*
                    Self(other) => write!(formatter, "status {other:#010x}"),
                }
            }
        }
    };
}

statuses! {
    SUCCESS = 0, PENDING = 0x103, BUFFER_OVERFLOW = 0x8000_0005, NO_MORE_ENTRIES = 0x8000_001a,
    UNSUCCESSFUL = 0xc000_0001, ACCESS_VIOLATION = 0xc000_0005, INVALID_PARAMETER = 0xc000_000d,
    NO_MEMORY = 0xc000_0017, INSUFFICIENT_RESOURCES = 0xc000_009a, IO_TIMEOUT = 0xc000_00b5,
    NOT_SUPPORTED = 0xc000_00bb, INTERNAL_ERROR = 0xc000_00e5, CANCELED = 0xc000_0120, REMOTE_ERROR = 0xc000_013d,
    INVALID_ADDRESS = 0xc000_0141, TOO_MANY_ADDRESSES = 0xc000_0209, CONNECTION_REFUSED = 0xc000_0236,
    CONNECTION_INVALID = 0xc000_023a, NETWORK_UNREACHABLE = 0xc000_023c, HOST_UNREACHABLE = 0xc000_023d,
    CONNECTION_ABORTED = 0xc000_0241, DEVICE_REMOVED = 0xc000_02b6,
}

impl Status {
    /// Unless it is a success, an error that names the method.
    #[inline(always)]
    pub fn check(self, method: &str) -> io::Result<()> {
        if self == Self::SUCCESS { Ok(()) } else { Err(self.error(method)) }
    }

    #[cold]
    pub fn error(self, method: &str) -> io::Error {
        let kind = match self {
            Self::NO_MEMORY | Self::INSUFFICIENT_RESOURCES => io::ErrorKind::OutOfMemory,
            _ => io::ErrorKind::Other,
        };
        io::Error::new(kind, format!("{method}: {self}"))
    }
}

pub const NOTIFY_ANY: u32 = 1;
pub const DO_NOT_SECURE_VM: u32 = 1 << 31;

/// `ND2_ADAPTER_INFO`.
#[derive(Default)]
#[repr(C)]
pub struct AdapterInfo {
    pub version: u32,
    _identity: [u32; 3],
    pub max_registration_bytes: usize,
    _max_window_bytes: usize,
    _max_parts: [u32; 3],
    pub max_transfer_bytes: u32,
    pub max_inline_bytes: u32,
    pub max_inbound_reads: u32,
    pub max_outbound_reads: u32,
    pub max_receive_depth: u32,
    pub max_initiator_depth: u32,
    pub max_shared_receive_depth: u32,
    pub max_completion_depth: u32,
    _thresholds: [u32; 2],
    pub max_caller_bytes: u32,
    _max_callee_bytes: u32,
    _flags: u32,
}

/// A table of methods, which starts with those of [`Unknown`].
pub trait Interface {
    const ID: Guid;
}

/// Declares tables. Each method takes its object first, and `_name` stands for one that we do not call.
macro_rules! interfaces {
    ($($name:ident: $base:ident = $id:literal {
        $($method:ident($($argument:ty),*) $(-> $result:ty)?;)*
    })*) => {$(
        #[repr(C)]
        pub struct $name {
            pub base: $base,
            $(pub $method: unsafe extern "system" fn(Raw $(, $argument)*) $(-> $result)?),*
        }

        impl Interface for $name {
            const ID: Guid = Guid::new($id);
        }
    )*};
}

#[repr(C)]
pub struct Unknown {
    _query_interface: usize,
    add_ref: unsafe extern "system" fn(Raw) -> u32,
    release: unsafe extern "system" fn(Raw) -> u32,
}

pub type GetClassObject = unsafe extern "system" fn(&Guid, &Guid, &mut Raw) -> Status;
/// It fills a `SOCKET_ADDRESS_LIST`.
pub type QueryAddressList = unsafe extern "system" fn(Raw, *mut u64, &mut u32) -> Status;

interfaces! {
    Provider: Unknown = 0x49eae6c1_76c4_46d0_8003_5c2eaa2c9a8e {
        query_address_list(*mut u64, &mut u32) -> Status;
        resolve_address(*const u8, u32, &mut u64) -> Status;
        open_adapter(&Guid, u64, &mut Raw) -> Status;
    }
    Adapter: Unknown = 0xd89c798c_4823_4d69_846c_dfdccff9e5f3 {
        create_overlapped_file(&mut RawHandle) -> Status;
        query(&mut AdapterInfo, &mut u32) -> Status;
        query_address_list(*mut u64, &mut u32) -> Status;
        create_completion_queue(&Guid, RawHandle, u32, u16, usize, &mut Raw) -> Status;
        create_memory_region(&Guid, RawHandle, &mut Raw) -> Status;
        _create_memory_window();
        create_shared_receive_queue(&Guid, RawHandle, u32, u32, u32, u16, usize, &mut Raw) -> Status;
        create_queue_pair(&Guid, Raw, Raw, usize, u32, u32, u32, u32, u32, &mut Raw) -> Status;
        create_queue_pair_with_srq(&Guid, Raw, Raw, Raw, usize, u32, u32, u32, &mut Raw) -> Status;
        create_connector(&Guid, RawHandle, &mut Raw) -> Status;
        create_listener(&Guid, RawHandle, &mut Raw) -> Status;
    }
    Overlapping: Unknown = 0xabf72719_b016_4a40_a6f7_622791a7044c {
        cancel_overlapped_requests() -> Status;
        get_overlapped_result(Raw, i32) -> Status;
    }
    CompletionQueue: Overlapping = 0x20cc445e_64a0_4cbb_aa75_f6a7251fda9e {
        _get_notify_affinity();
        _resize();
        notify(u32, Raw) -> Status;
        get_results(*mut Completion, u32) -> u32;
    }
    SharedReceiveQueue: Overlapping = 0xaabd67dc_459a_4db1_826b_56cfcc278883 {
        _get_notify_affinity();
        _modify();
        _notify();
        receive(u64, *const Sge, u32) -> Status;
    }
    MemoryRegion: Overlapping = 0x55dfea2f_bc56_4982_8a45_0301be46c413 {
        register(usize, usize, u32, Raw) -> Status;
        deregister(Raw) -> Status;
        get_local_token() -> u32;
        get_remote_token() -> u32;
    }
    QueuePair: Unknown = 0xeef2f332_b75d_4063_bce3_3a0bad2d02ce {
        flush() -> Status;
        send(u64, *const Sge, u32, u32) -> Status;
        receive(u64, *const Sge, u32) -> Status;
        _bind();
        _invalidate();
        read(u64, *const Sge, u32, u64, u32, u32) -> Status;
        write(u64, *const Sge, u32, u64, u32, u32) -> Status;
    }
    Connector: Overlapping = 0x7dd615c4_6b4c_4866_950c_f3b1d25a5302 {
        bind(*const u8, u32) -> Status;
        connect(Raw, *const u8, u32, u32, u32, *const u8, u32, Raw) -> Status;
        complete_connect(Raw) -> Status;
        accept(Raw, u32, u32, *const u8, u32, Raw) -> Status;
        reject(*const u8, u32) -> Status;
        _get_read_limits();
        get_private_data(*mut u8, &mut u32) -> Status;
        _get_local_address();
        _get_peer_address();
        notify_disconnect(Raw) -> Status;
    }
    Listener: Overlapping = 0x65d23d83_3a57_4e02_86a4_350165c2d130 {
        bind(*const u8, u32) -> Status;
        listen(u32) -> Status;
        get_local_address(*mut u64, &mut u32) -> Status;
        get_connection_request(Raw, Raw) -> Status;
    }
}

/// An object that is not kept alive.
pub struct Borrowed<T>(NonNull<*const T>);

// SAFETY: a provider ties no object to a thread, and whoever holds the link makes the calls on each, one at a time.
unsafe impl<T> Send for Borrowed<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Borrowed<T> {}

impl<T> Clone for Borrowed<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Borrowed<T> {}

impl<T> Borrowed<T> {
    #[inline(always)]
    pub fn raw(self) -> Raw {
        self.0.as_ptr().cast()
    }

    /// # Safety
    /// The object is alive. The table lasts for ever, since a provider is never unloaded.
    #[inline(always)]
    pub unsafe fn table<'a>(self) -> &'a T {
        // SAFETY: an object starts with the address of its table.
        unsafe { &**self.0.as_ptr() }
    }
}

/// A counted reference to an object. It dereferences to the object's table.
pub struct Object<T: Interface>(Borrowed<T>);

impl<T: Interface> Object<T> {
    /// # Safety
    /// If `create` succeeds, it has written a new reference to an object with the interface that it is given.
    pub unsafe fn new(create: impl FnOnce(&Guid, &mut Raw) -> Status) -> Result<Self, Status> {
        let mut object = ptr::null_mut();
        match create(&T::ID, &mut object) {
            Status::SUCCESS => Ok(Self(Borrowed(NonNull::new(object.cast()).ok_or(Status::UNSUCCESSFUL)?))),
            failure => Err(failure),
        }
    }

    #[inline(always)]
    pub fn borrowed(&self) -> Borrowed<T> {
        self.0
    }

    #[inline(always)]
    pub fn raw(&self) -> Raw {
        self.0.raw()
    }

    fn unknown(&self) -> &Unknown {
        // SAFETY: every table starts so.
        unsafe { Borrowed::<Unknown>(self.0.0.cast()).table() }
    }

    /// # Safety
    /// Its table starts with that of [`Overlapping`].
    pub unsafe fn to_overlapping(&self) -> Object<Overlapping> {
        // SAFETY: it is alive, and the new reference is counted.
        unsafe { (self.unknown().add_ref)(self.raw()) };
        Object(Borrowed(self.0.0.cast()))
    }
}

impl<T: Interface> Deref for Object<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this reference keeps it alive.
        unsafe { self.0.table() }
    }
}

impl<T: Interface> Drop for Object<T> {
    fn drop(&mut self) {
        // SAFETY: this reference is counted, and goes once.
        unsafe { (self.unknown().release)(self.raw()) };
    }
}
