//! Starts plans' transfers for callers that must not wait.
//!
//! Starting one takes the endpoint's lock, which another transfer holds for a slice of copying, and wakes the progress
//! thread, which is a system call. So a caller only queues it. While transfers keep coming, a thread looks at the queue
//! after each nap, and whoever waits for a handle empties it at once. The naps pause for that wait, since each one's end
//! takes a core from the copying.

use std::pin::Pin;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Context, Poll};
use std::thread::Thread;
use std::time::{Duration, Instant};

use weftline::{Finished, Pending, Progress, Wait};

use crate::closable::locked;

const NAP: Duration = Duration::from_micros(200);
/// After so long with no transfer the thread parks, and the next caller has to wake it.
const VIGIL: Duration = Duration::from_secs(1);

/// Where a started transfer waits for its handle. One that has none goes on.
#[derive(Default)]
struct Slot(Mutex<Option<Pending>>);

impl Drop for Slot {
    fn drop(&mut self) {
        if let Some(pending) = locked(&self.0).take() {
            pending.detach();
        }
    }
}

type Start = Box<dyn FnOnce() -> Pending + Send>;

#[derive(Default)]
struct Queue {
    waiting: Vec<(Start, Arc<Slot>)>,
    latest: Option<Instant>,
    /// How many threads are waiting for a handle.
    waiters: usize,
    is_napping: bool,
    is_stopped: bool,
}

pub struct Starter {
    queue: Mutex<Queue>,
    /// Held from taking transfers off the queue until they are in their slots.
    turn: Mutex<()>,
    thread: OnceLock<Option<Thread>>,
}

impl Starter {
    pub fn new(progress: Progress) -> Arc<Self> {
        let thread = if progress == Progress::Manual { None.into() } else { OnceLock::new() };
        Arc::new(Self { queue: Mutex::default(), turn: Mutex::default(), thread })
    }

    /// Starts its thread, once. Without one, callers start their transfers themselves.
    pub fn launch(self: &Arc<Self>) {
        let this = self.clone();
        let spawn = || weftline_sys::thread::spawn("weftline-start", move || this.run());
        self.thread.get_or_init(|| Some(spawn().ok()?.thread().clone()));
    }

    fn run(&self) {
        weftline_sys::thread::sleep_precisely();
        loop {
            self.flush();
            let mut queue = locked(&self.queue);
            if queue.is_stopped {
                return;
            }
            let expects_more = queue.waiters == 0 && queue.latest.is_some_and(|at| at.elapsed() < VIGIL);
            let naps = expects_more || !queue.waiting.is_empty();
            queue.is_napping = naps;
            drop(queue);
            if naps { std::thread::park_timeout(NAP) } else { std::thread::park() }
        }
    }

    /// Starts all that has been queued.
    fn flush(&self) {
        let _turn = locked(&self.turn);
        let mut queue = locked(&self.queue);
        if queue.waiting.is_empty() {
            return;
        }
        let waiting = Vec::from_iter(queue.waiting.drain(..));
        queue.latest = Some(Instant::now());
        drop(queue);
        for (start, slot) in waiting {
            *locked(&slot.0) = Some(start());
        }
    }

    fn wake(&self) {
        self.thread.get().into_iter().flatten().for_each(Thread::unpark);
    }

    fn without_naps<T>(&self, wait: impl FnOnce() -> T) -> T {
        locked(&self.queue).waiters += 1;
        let outcome = wait();
        let mut queue = locked(&self.queue);
        queue.waiters -= 1;
        if !std::mem::replace(&mut queue.is_napping, true) {
            self.wake();
        }
        outcome
    }

    /// Ends the thread, and starts what is left.
    pub fn stop(&self) {
        locked(&self.queue).is_stopped = true;
        self.wake();
        self.flush();
    }

    pub fn submit(self: &Arc<Self>, start: impl FnOnce() -> Pending + Send + 'static) -> Submitted {
        let slot = Arc::<Slot>::default();
        let mut queue = locked(&self.queue);
        queue.waiting.push((Box::new(start), slot.clone()));
        let (was_napping, is_stopped) = (std::mem::replace(&mut queue.is_napping, true), queue.is_stopped);
        drop(queue);
        match self.thread.get() {
            Some(Some(_)) if was_napping && !is_stopped => {}
            Some(Some(thread)) if !is_stopped => thread.unpark(),
            _ => self.flush(),
        }
        Submitted { starter: self.clone(), slot }
    }
}

/// A transfer that has been queued. Dropping it lets it go on.
pub struct Submitted {
    starter: Arc<Starter>,
    slot: Arc<Slot>,
}

impl Submitted {
    fn started<T>(&self, with: impl FnOnce(&mut Option<Pending>) -> T) -> T {
        if locked(&self.slot.0).is_none() {
            self.starter.flush();
        }
        with(&mut locked(&self.slot.0))
    }

    pub fn into_pending(self) -> Pending {
        self.started(Option::take).expect("it has been started")
    }
}

impl Future for Submitted {
    type Output = Finished;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Finished> {
        self.started(|pending| Pin::new(pending.as_mut().expect("it has been started")).poll(context))
    }
}

impl Wait for Submitted {
    fn wait_for(&mut self, timeout: Duration) -> Option<Finished> {
        let wait = || self.started(|pending| pending.as_mut()?.wait_for(timeout));
        if timeout.is_zero() { wait() } else { self.starter.without_naps(wait) }
    }
}
