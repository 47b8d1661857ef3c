//! A fuzz target for the udp link's datagrams, from a peer that has the path's token.

use super::*;

/// Takes everything, as a network that loses it all would.
struct Void;

impl Wire for Void {
    fn max_run(&self) -> usize {
        64
    }

    fn send(&mut self, run: &[u8], stride: usize) -> bool {
        assert!(run.len() <= MAX_DATAGRAM_BYTES && stride >= HEADER_BYTES);
        true
    }

    fn probe(&mut self, _datagram: &[u8]) {}
}

/// Whatever a peer claims, a pipe keeps its window, delivers only what came, and lets its owner sleep.
#[test]
fn datagrams() {
    let inputs = bolero::check!().with_type::<Vec<(u8, [i8; 4], [u16; 4], u8)>>();
    inputs.with_iterations(200).for_each(|steps| {
        let terms = Terms {
            token: 7,
            max_datagram_bytes: 1472,
            overhead_bytes: 0,
            max_in_flight_bytes: 1 << 20,
            keepalive_ns: 500_000_000,
        };
        let (mut pipe, mut pool) = (Pipe::new(terms, 0), Pool::default());
        let (mut now, mut arrived, mut delivered) = (0, 0, 0);
        for &(kind, offsets, [written, len, pause_us, delay_us], fill) in steps {
            pipe.write([0; 4096][..usize::from(written) % 4096].into(), &mut pool);
            // Only counters near the true ones get past the first checks.
            let truths = [pipe.inbox.next, pipe.report_serial, pipe.outbox.first, pipe.serial];
            let [number, serial, ack, echo] = [0, 1, 2, 3]
                .map(|index| (truths[index].wrapping_add_signed(offsets[index].into()) as u32).into());
            let header = Header { number, serial, ack, echo, delay_us: delay_us.into(), ..pipe.header(kind) };
            let mut datagram = header.as_bytes().to_vec();
            datagram.resize(usize::from(len) % 1500, fill);
            arrived += datagram.len().saturating_sub(HEADER_BYTES);
            now += u64::from(pause_us) * 1000;
            pipe.receive((&mut datagram, 1500), now, &mut pool, |bytes| delivered += bytes.len());
            pipe.transmit(now, &mut Void);
            assert!(delivered <= arrived && pipe.outbox.sent_bytes <= WINDOW_BYTES);
            assert!(pipe.deadline() > now, "its owner would spin");
        }
    });
}
