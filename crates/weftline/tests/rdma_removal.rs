//! Removes software RDMA devices in the middle of traffic. Only `cargo xtask vm-test` runs it, in its guest.

use std::process::Command;
use std::time::{Duration, Instant};

use weftline::{Config, Endpoint, Filter, Header, Key, Peer, Remote, Rights};

const PATIENCE: Duration = Duration::from_secs(120);
const LAST: u64 = 1;

fn open() -> Endpoint {
    let devices = format!("{0}0,{0}1", driver());
    let settings = [("WEFTLINE_LINKS", "verbs,tcp"), ("WEFTLINE_VERBS_DEVICES", &devices)];
    let mut endpoint = Endpoint::with_config(Config::from_vars(settings).unwrap()).unwrap();
    endpoint.set_timeout(Some(PATIENCE));
    endpoint
}

fn message(number: u64) -> Vec<u8> {
    number.to_le_bytes().repeat([1, 900, 20_000, 3, 300_000][number as usize % 5])
}

struct Sender {
    endpoint: Endpoint,
    peer: Peer,
    region: Key,
    rounds: u64,
}

impl Sender {
    /// Keeps messages, puts and atomics in flight until `is_done`, and for a round after that.
    fn work_until(&mut self, what: &str, mut is_done: impl FnMut(&str) -> bool) {
        let (start, remote, mut was_done) = (Instant::now(), Remote::new(self.peer, self.region), false);
        loop {
            let numbers = 5 * self.rounds..5 * (self.rounds + 1);
            let sends: Vec<_> =
                numbers.map(|number| self.endpoint.start_send(self.peer, 0, message(number))).collect();
            let (bytes, mut back) = (self.rounds.to_le_bytes().repeat(10_000), vec![0; 80_000]);
            self.endpoint.put(remote.at(8), &bytes).unwrap();
            self.endpoint.get(remote.at(8), &mut back).unwrap();
            assert!(back == bytes, "a put was lost, or landed late");
            assert_eq!(self.endpoint.fetch_add(remote, 1_u64).unwrap(), self.rounds);
            sends.into_iter().for_each(|send| _ = self.endpoint.wait(send).unwrap().result.unwrap());
            self.rounds += 1;
            if was_done {
                return;
            }
            let lead =
                self.endpoint.paths(self.peer).first().map(|path| format!("{} {}", path.link, path.route));
            was_done = lead.as_deref().is_some_and(&mut is_done);
            assert!(start.elapsed() < PATIENCE, "the channel did not come to {what}; it is on {lead:?}");
        }
    }

    /// The command returns only once every process has let go of the device.
    fn remove(&mut self, device: &str, next: &str) {
        let mut removal = Command::new("rdma").args(["link", "delete", device]).spawn().unwrap();
        self.work_until(next, |lead| lead.starts_with(next) && removal.try_wait().unwrap().is_some());
        assert!(removal.wait().unwrap().success());
    }
}

fn driver() -> String {
    std::env::var("DRIVER").expect("this test is for the guest")
}

fn add(rail: u8) {
    let arguments = format!("link add {0}{rail} type {0} netdev net{rail}", driver());
    assert!(Command::new("rdma").args(arguments.split(' ')).status().unwrap().success());
}

#[test]
fn channel_moves_to_the_other_device_then_to_tcp_and_back() {
    let (mut endpoint, mut receiver) = (open(), open());
    let region = receiver.register(vec![0; 80_008], Rights::ALL).unwrap();
    let peer = endpoint.peer(&receiver.address());
    let receiving = std::thread::spawn(move || {
        let is_next = |number: &u64| {
            let (envelope, bytes) = receiver.recv_vec(Filter::ANY, 1 << 22).unwrap();
            assert!(envelope.tag == LAST || bytes == message(*number), "message {number} is another");
            envelope.tag != LAST
        };
        (0..).take_while(is_next).count() as u64
    });
    let mut sender = Sender { endpoint, peer, region: region.key(), rounds: 0 };
    let mut first = String::new();
    sender.work_until("verbs", |lead| {
        lead.strip_prefix("verbs ").map(|route| first = route[..4].into()).is_some()
    });
    let second = &format!("{}{}", driver(), u8::from(first.ends_with('0')));
    sender.remove(&first, &format!("verbs {second}"));
    sender.remove(second, "tcp");
    (0..2).for_each(add);
    sender.work_until("verbs again", |lead| lead.starts_with("verbs"));
    sender.endpoint.send(peer, Header::tag(LAST), &[]).unwrap();
    assert_eq!(receiving.join().unwrap(), 5 * sender.rounds);
}
