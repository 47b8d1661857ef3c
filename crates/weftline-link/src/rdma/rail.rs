//! A rail: a port that carries paths, with the queues and buffers that they share.

use std::io;
use std::sync::Arc;

use hashbrown::HashMap;
use slab::Slab;

use super::Work;
use super::exposures::Exposures;
use super::pending::{PendingRdma, Purpose};
use super::pinning::Pinner;
use super::receive::{RECEIVE_MARK, Receiver};
use super::settings::Settings;
use super::sizes::{Sizes, lockable_bytes};
use super::system::{
    Binder, CompletionQueue, Connections, GpuPins, Port, Registration, explain_completion, sys,
};
use super::transmit::{RESULT_WORDS, Transmitter};
use super::wire::PortAddress;
use crate::{Interest, Poller, Watched};

const POLL_BATCH: usize = 32;

pub struct Rail {
    pub port: Port,
    pub sizes: Sizes,
    /// Tells this rail's tickets from others'.
    pub identity: u64,
    /// The access that memory needs to be the target of our RDMA reads.
    pub read_sink: u32,
    // The queue pairs come first, to be destroyed before the memory that they use.
    pub transmitter: Transmitter,
    pub receiver: Receiver,
    /// Missing where the device has no memory windows.
    pub binder: Option<Binder>,
    pub operations: Slab<PendingRdma>,
    pub free_result_words: Vec<u16>,
    pub exposures: Exposures,
    /// Our regions that peers access through this rail, by key.
    pub regions: HashMap<u64, Registration>,
    pub pinner: Pinner,
    pub gpu_pins: GpuPins,
    pub connections: Connections,
    /// Operations that have ended: the path, the purpose, and whether it was met.
    pub finished: Vec<(usize, Purpose, bool)>,
    /// Senders that have failed, and why. `None` stands for all.
    pub broken: Vec<(Option<usize>, String)>,
    pub completions: Watched<Arc<CompletionQueue>>,
    pub armed: bool,
    batch: [sys::Completion; POLL_BATCH],
    /// How many of `batch` have yet to be taken in. It is negative if the poll failed.
    polled: i32,
    unblocked: Vec<usize>,
}

impl Rail {
    /// `own` is the address of its first path.
    pub fn open(
        port: Port,
        own: &PortAddress,
        settings: &Settings,
        poller: &Poller,
        token: u32,
    ) -> io::Result<Self> {
        let (device, node, lockable) = (&port.device, port.node, lockable_bytes());
        let (limits, read_sink) = (port.limits(), port.read_sink());
        let sizes = Sizes::new(&limits, lockable);
        let completions = CompletionQueue::new(device, sizes.completions())?;
        let connections = Connections::new(device, settings)?;
        let shared =
            limits.shared_receives.map(|_| connections.shared_queue(&completions, sizes.receive_limit));
        Ok(Self {
            sizes,
            identity: getrandom::u64().map_err(io::Error::other)?,
            read_sink,
            transmitter: Transmitter::new(device, node, sizes, read_sink)?,
            receiver: Receiver::new(device, node, sizes, shared.transpose()?),
            binder: Binder::new(&port, own)
                .inspect_err(|error| {
                    weftline_trace::log_later!(INFO, "{} has no memory windows: {error}", port.name())
                })
                .ok(),
            operations: Slab::new(),
            free_result_words: (0..RESULT_WORDS as u16 - 1).collect(),
            exposures: Exposures::new(device, node)?,
            gpu_pins: Default::default(),
            regions: HashMap::new(),
            pinner: Pinner::new(&port, settings, lockable),
            connections,
            finished: Vec::new(),
            broken: Vec::new(),
            completions: poller.watch(completions, token, Interest::Read)?,
            armed: false,
            batch: Default::default(),
            polled: 0,
            unblocked: Vec::new(),
            port,
        })
    }

    /// The sizes for a queue pair that sends.
    pub fn pair_sizes(&self, max_inline_data: u32) -> sys::QpCap {
        let own_receives = u32::from(self.receiver.shared.is_none());
        sys::QpCap {
            max_send_wr: self.sizes.pair_requests,
            max_recv_wr: own_receives * self.sizes.pair_requests,
            max_send_sge: 1,
            max_recv_sge: own_receives,
            max_inline_data,
        }
    }

    /// Posts what waits at a sender.
    #[inline]
    pub fn post(&mut self, sender: usize, work: &mut Work) {
        if let Err(error) = self.transmitter.post(sender, work) {
            self.fail_sender(sender, error);
        }
    }

    #[cold]
    pub fn fail_sender(&mut self, sender: usize, error: io::Error) {
        self.broken.push((Some(sender), error.to_string()));
    }

    /// Empties the completion queue, and says whether it held anything.
    #[inline]
    pub fn collect(&mut self, work: &mut Work) -> bool {
        let mut any = self.polled != 0 && self.take_in(work);
        loop {
            self.polled = self.completions.poll(&mut self.batch[..]);
            let is_full = self.polled == POLL_BATCH as i32;
            any |= self.polled != 0 && self.take_in(work);
            if !is_full {
                return any;
            }
        }
    }

    /// Whether it has nothing to take in, to deliver or to report.
    #[inline]
    pub fn is_quiet(&self) -> bool {
        self.polled == 0
            && self.receiver.arrivals.is_empty()
            && self.finished.is_empty()
            && self.broken.is_empty()
    }

    /// Keeps what a poll for one completion has brought, while the rail was quiet, for the next [`Self::collect`].
    pub fn hold(&mut self, polled: i32, completion: sys::Completion) {
        (self.polled, self.batch[0]) = (polled, completion);
    }

    /// Takes in the success of a send, unless more could follow from that than room. Returns whether it did.
    #[inline]
    pub fn complete_plain_send(&mut self, completion: &sys::Completion) -> bool {
        let is_plain = completion.status == sys::WC_SUCCESS
            && self.operations.is_empty()
            && !self.transmitter.has_blocked();
        if is_plain && let Some(sender) = self.transmitter.sender_of(completion.wr_id) {
            self.transmitter.complete(sender, completion.wr_id);
        }
        is_plain
    }

    /// Takes in what the last poll has brought, and says whether that was anything.
    #[inline]
    fn take_in(&mut self, work: &mut Work) -> bool {
        let Ok(count) = usize::try_from(std::mem::take(&mut self.polled)) else {
            self.broken
                .push((None, "its completion queue cannot be read; the adapter may have failed".into()));
            return true;
        };
        let mut sends = false;
        for place in 0..count {
            let completion = self.batch[place];
            if completion.status != sys::WC_SUCCESS {
                self.note_failure(&completion);
            }
            if completion.wr_id & RECEIVE_MARK != 0 {
                self.receiver.complete(&completion);
            } else if completion.status == sys::WC_SUCCESS
                && let Some(sender) = self.transmitter.sender_of(completion.wr_id)
            {
                sends = true;
                if let Some(operation) = self.transmitter.complete(sender, completion.wr_id) {
                    self.finish(operation);
                }
            }
        }
        if sends && self.transmitter.has_blocked() {
            self.retry_blocked(work);
        }
        count > 0
    }

    fn retry_blocked(&mut self, work: &mut Work) {
        self.transmitter.take_blocked(&mut self.unblocked);
        while let Some(sender) = self.unblocked.pop() {
            self.post(sender, work);
        }
    }

    pub fn sender_with_pair(&self, number: u32) -> Option<usize> {
        self.transmitter
            .senders
            .iter()
            .find(|(_, sender)| sender.pair.number == number)
            .map(|(index, _)| index)
    }

    #[cold]
    fn note_failure(&mut self, completion: &sys::Completion) {
        let sender = match completion.wr_id & RECEIVE_MARK {
            0 => self.transmitter.sender_of(completion.wr_id),
            // A flushed receive is the echo of a failure that is reported elsewhere, and better.
            _ if completion.status == sys::WC_WR_FLUSH_ERR => None,
            _ => self.sender_with_pair(completion.qp_num),
        };
        if sender.is_some() && self.broken.iter().all(|(broken, _)| *broken != sender) {
            self.broken.push((sender, explain_completion(&self.port, completion)));
        }
    }

    /// Ends a queue pair and its operations. On return the device touches none of their memory.
    pub fn destroy_sender(&mut self, sender: usize, work: &mut Work) {
        let doomed = &mut self.transmitter.senders[sender];
        doomed.transfers.clear();
        doomed.pair.halt();
        // Some drivers drop a pair's completions as they destroy it, and we would lose their buffers.
        self.collect(work);
        self.transmitter.remove(sender);
        self.broken.retain(|(broken, _)| *broken != Some(sender));
        let ended: Vec<_> = self
            .operations
            .iter()
            .filter(|(_, operation)| operation.sender == sender)
            .map(|(key, _)| key)
            .collect();
        for operation in ended {
            self.discard(operation);
        }
        self.retry_blocked(work);
    }
}
