//! The operating system's part in the `verbs` link, apart from what libibverbs asks of it.

use std::fs::{File, OpenOptions};
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::{io, ptr};

pub use libc::{AF_IB, O_CREAT, pthread_mutex_t};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
pub use rustix::param::page_size;
pub use rustix::thread::sched_getcpu as current_cpu;
use rustix::thread::{CapabilitySet, capabilities};
use socket2::Socket;

/// The process that made an object. A forked child shares its descriptors, and must destroy nothing.
#[derive(Clone, Copy)]
pub struct Maker(u32);

impl Maker {
    pub fn this_process() -> Self {
        Self(std::process::id())
    }

    pub fn is_us(self) -> bool {
        self.0 == std::process::id()
    }
}

pub fn set_non_blocking(descriptor: impl AsFd) -> io::Result<()> {
    Ok(rustix::io::ioctl_fionbio(descriptor, true)?)
}

pub fn send(socket: &Socket, bytes: &[u8]) -> io::Result<usize> {
    socket.send_with_flags(bytes, libc::MSG_NOSIGNAL)
}

pub fn is_exempt_from_lock_limit() -> bool {
    capabilities(None).is_ok_and(|own| own.effective.contains(CapabilitySet::IPC_LOCK))
}

/// Opens or makes a temporary file that only this user can open. Also returns a number for its inode.
pub fn private_file(prefix: &str) -> io::Result<(File, u64)> {
    let user = rustix::process::geteuid().as_raw();
    let name = std::env::temp_dir().join(format!("{prefix}-{user}"));
    let named = |error: io::Error| io::Error::new(error.kind(), format!("{}: {error}", name.display()));
    let mut options = OpenOptions::new();
    options
        .write(true)
        .create(true)
        .truncate(false)
        .mode(0o600)
        .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
    let file = options.open(&name).map_err(named)?;
    let inode = file.metadata()?;
    // Whoever can open the file can send to our receive queues.
    if inode.uid() != user || inode.mode() & 0o077 != 0 {
        return Err(named(io::Error::other("others can open it; remove it, or set TMPDIR")));
    }
    Ok((file, inode.dev().rotate_left(32) ^ inode.ino()))
}

/// Whole pages that a forked child does not get.
pub struct Mapping(Range<usize>, Maker);

impl Mapping {
    /// Maps `len` bytes, on NUMA node `node` if that has room.
    pub fn new(len: usize, node: Option<u32>) -> io::Result<Self> {
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping, at an address that the kernel picks.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, rights, MapFlags::PRIVATE) }?;
        let mapping = Self(start.expose_provenance()..start.addr() + len, Maker::this_process());
        // SAFETY: only a forked child notices, and it has no use for the pages. Were they shared with it,
        // an older kernel would give this process fresh copies that the device does not know.
        unsafe { mm::madvise(start, len, Advice::LinuxDontFork) }?;
        if let Some(node) = node {
            prefer_node(&mapping.0, node);
        }
        Ok(mapping)
    }

    #[inline]
    pub fn addresses(&self) -> Range<usize> {
        self.0.clone()
    }
}

fn prefer_node(range: &Range<usize>, node: u32) {
    const BITS: u32 = libc::c_ulong::BITS;
    let mut nodes: Vec<libc::c_ulong> = vec![0; (node / BITS + 1) as usize];
    nodes[(node / BITS) as usize] = 1 << (node % BITS);
    // The kernel reads one bit fewer than it is told.
    let bits = nodes.len() * BITS as usize + 1;
    // SAFETY: the mask holds that many bits, and a policy changes no contents.
    let status = unsafe {
        libc::syscall(
            libc::SYS_mbind,
            range.start,
            range.len(),
            libc::MPOL_PREFERRED,
            nodes.as_ptr(),
            bits,
            0,
        )
    };
    if status != 0 {
        tracing::debug!("cannot place RDMA buffers on NUMA node {node}: {}", io::Error::last_os_error());
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // In a forked child the addresses may belong to something else.
        if self.1.is_us() {
            // SAFETY: the mapping is ours, and the device has let go of it.
            let _ = unsafe { mm::munmap(ptr::with_exposed_provenance_mut(self.0.start), self.0.len()) };
        }
    }
}
