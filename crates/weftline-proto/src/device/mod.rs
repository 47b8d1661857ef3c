//! GPU memory in transfers. Host memory never comes here.
//!
//! A short buffer is copied in one step and travels as host memory. A longer one, or one whose stream
//! is still busy, waits at the sender for its pull. The first pull is answered with a ticket if the
//! receiver or its network card might fetch the bytes, and any other with staged bulk. A GPU tells no
//! one when it has finished, so whatever waits for one is polled in each pump.

mod regions;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use weftline_mem::device::{Drivers, Memory, SMALL_BYTES};

use crate::completion::Fault;
use crate::memory::{Device, Source, device_fault};
use crate::message::{Message, Receive};

/// How often a sleeper looks whether the program's stream has finished.
const STREAM_POLL: Duration = Duration::from_micros(100);

/// What the whole engine has going with GPUs.
#[derive(Default)]
pub(crate) struct Devices {
    /// Eager messages whose receives wait for the program's stream, by the receive's serial and then in
    /// the order of parking. A buffer for many can have several.
    parked: BTreeMap<(u64, u64), (Message, Receive)>,
    /// How many have ever been parked.
    parkings: u64,
    /// The keys of the regions on a GPU.
    pub regions: HashMap<u64, &'static Drivers>,
    /// Something has waited for a GPU since the last tick.
    pub waits: bool,
    /// Whose caches may hold something, and when to sweep them.
    sweep: Option<(&'static Drivers, Option<Instant>)>,
}

impl Devices {
    pub fn park(&mut self, message: Message, receive: Receive) {
        self.parkings += 1;
        self.parked.insert((receive.serial, self.parkings), (message, receive));
        self.waits = true;
    }

    #[inline]
    pub fn parked_count(&self) -> usize {
        self.parked.len()
    }

    /// Takes out what is parked for the receive with this serial, or with `None` for any.
    pub fn unpark(&mut self, serial: Option<u64>) -> Vec<(Message, Receive)> {
        let keys = (serial.unwrap_or(0), 0)..=(serial.unwrap_or(u64::MAX), u64::MAX);
        self.parked.extract_if(keys, |_, _| true).map(|(_, parked)| parked).collect()
    }

    pub fn note_use(&mut self, memory: &Memory) {
        self.sweep.get_or_insert((memory.drivers(), None));
    }

    /// Returns when to pump and tick again.
    #[inline]
    pub fn tick(&mut self, now: Instant, is_pumping: bool) -> Option<Instant> {
        if let Some((drivers, due)) = self.sweep
            && due.is_none_or(|due| due <= now)
        {
            self.sweep = drivers.sweep(now).map(|next| (drivers, Some(next)));
        }
        self.waits &= is_pumping;
        self.waits.then(|| now + STREAM_POLL).or(self.sweep.and_then(|sweep| sweep.1))
    }
}

impl Source {
    /// Replaces a short buffer on a GPU with a copy of it, unless its stream is busy. One to `inject`
    /// cannot wait for that.
    #[cold]
    pub(crate) fn copy_if_short(&mut self, devices: &mut Devices, inject: bool) -> Result<(), Fault> {
        if let Some(Device { memory, .. }) = self.device().filter(|device| device.len() <= SMALL_BYTES)
            && memory.is_ready().map_err(device_fault)?
        {
            devices.note_use(memory);
            let mut bytes = vec![0; memory.len()];
            memory.read_now(0, &mut bytes).map_err(device_fault)?;
            *self = bytes.into();
        }
        if inject && self.is_device() { Err(Fault::Invalid) } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::{Body, Incoming, Mode};
    use crate::{Kind, Label, Lane, Peer, Report, Requests, Target};

    #[test]
    fn one_receives_messages_are_unparked_alone_and_in_order() {
        let request = Requests::new().open(Report::new(Lane::Raw, 0), Kind::Receive, None);
        let (mut devices, peer) = (Devices::default(), Peer::from_index(0));
        for (arrival, serial) in (0..).zip([5, 4, 5, 6]) {
            let label = Label { context: 0, tag: 0, data: None };
            let incoming = Incoming { peer, label, len: 0, id: 0, arrival, is_interrupted: false };
            let receive = Receive { request, serial, target: Target::EMPTY, mode: Mode::Part };
            devices.park(Message { incoming, body: Body::Stored(Vec::new()) }, receive);
        }
        for (serial, arrivals) in [(Some(5), [0, 2]), (None, [1, 3])] {
            assert!(devices.unpark(serial).iter().map(|(message, _)| message.incoming.arrival).eq(arrivals));
        }
        assert_eq!(devices.parked_count(), 0);
    }
}
