//! GPU memory between real processes, on the doubles or on a real GPU.

mod messages;
mod remote;
mod streams;

use weftline::device::{DeviceBuffer, DeviceSlice, DeviceSliceMut, Gpu, Stream, Vendor};
use weftline::{Config, Endpoint, Peer};
use weftline_gpu_doubles::{Platform, Program, pair_on, pattern};
use weftline_testkit::{PATIENCE, hear, tell};

const MIB: usize = 1 << 20;
/// Around each change of method: GDRCopy, one frame, one copy, one chunk, and more than the window.
const SIZES: [usize; 9] = [0, 1, 8, 2000, 8193, 16384, 16385, 300_001, 5 * MIB + 3];
const MEETING: u64 = u64::MAX;

/// One of two processes that run the same test.
struct Side {
    endpoint: Endpoint,
    peer: Peer,
    is_first: bool,
    link: &'static str,
    gpu: Gpu,
    program: Program,
}

impl Side {
    fn upload(&self, bytes: &[u8]) -> DeviceBuffer {
        let mut buffer = self.gpu.allocate(bytes.len()).unwrap();
        buffer.write(0, bytes).unwrap();
        buffer
    }

    /// What the program itself sees there.
    fn download(&self, buffer: &DeviceBuffer) -> Vec<u8> {
        if buffer.is_empty() { Vec::new() } else { self.program.read(buffer.as_ptr().addr(), buffer.len()) }
    }

    fn holds(&self, buffer: &DeviceBuffer, seed: u64) -> bool {
        self.download(buffer) == pattern(seed, buffer.len())
    }

    /// Gives the other side a number, and returns its own once it has come this far.
    fn swap(&mut self, value: u64) -> u64 {
        let mut theirs = [0; 8];
        self.endpoint.send(self.peer, MEETING, &value.to_le_bytes()).unwrap();
        self.endpoint.recv(MEETING, &mut theirs).unwrap();
        u64::from_le_bytes(theirs)
    }

    fn meet(&mut self) {
        self.swap(0);
    }

    /// How many bytes `step` fetches straight from GPU memory.
    fn direct_bytes(&mut self, step: impl FnOnce(&mut Self)) -> usize {
        let before = self.endpoint.device_counters().direct_bytes;
        step(self);
        (self.endpoint.device_counters().direct_bytes - before) as usize
    }
}

fn vendor() -> Vendor {
    if Platform::current() == Platform::Hip { Vendor::Hip } else { Vendor::Cuda }
}

fn raw(start: usize, len: usize) -> DeviceSlice<'static> {
    // SAFETY: each test leaves its memory alone during the call that takes the slice.
    unsafe { DeviceSlice::from_raw(start as *const u8, len) }
}

fn raw_mut(start: usize, len: usize) -> DeviceSliceMut<'static> {
    // SAFETY: as above.
    unsafe { DeviceSliceMut::from_raw(start as *mut u8, len) }
}

fn stream(handle: usize) -> Stream {
    // SAFETY: the tests never destroy a stream, and use one context.
    unsafe { Stream::from_raw(handle as _) }
}

/// Runs `test` in two processes, over each of `links` on each of `platforms`.
fn between(platforms: &[Platform], links: &[&'static str], test: impl Fn(&mut Side)) {
    let run = |is_first, swap: &mut dyn FnMut(String) -> String| {
        for &link in links {
            let mut config = Config::from_env().unwrap();
            (config.links, config.interfaces) = (Some(vec![link.into()]), vec!["lo".into()]);
            let mut endpoint = Endpoint::with_config(config).unwrap();
            endpoint.set_timeout(Some(PATIENCE));
            let peer = endpoint.peer(&swap(endpoint.address().to_string()).parse().unwrap());
            let gpu = endpoint.gpu(vendor(), 0).unwrap();
            let mut side = Side { endpoint, peer, is_first, link, gpu, program: Program::start() };
            side.meet();
            test(&mut side);
            side.program.check_last_error();
            swap(String::new());
        }
    };
    let first = |second: &mut weftline_testkit::Actor| {
        run(true, &mut |ours| {
            second.tell(ours);
            second.hear()
        })
    };
    pair_on(platforms, first, || {
        run(false, &mut |ours| {
            tell(ours);
            hear()
        })
    });
}
