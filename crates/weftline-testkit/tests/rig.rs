//! The rig's faults do what they say, or the tests built on it would prove nothing.

use std::io::ErrorKind;
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use weftline_testkit::{Actor, Fault, Rig, hear, isolated, role, tell};

#[test]
fn each_fault_strikes_one_rail_until_it_is_healed() {
    match role().as_deref() {
        Some("server") => {
            let _listener = TcpListener::bind("0.0.0.0:7000").unwrap();
            tell("listening");
            return drop(hear());
        }
        Some(_) => loop {
            let request = hear();
            let Some((rail, millis)) = request.split_once(' ') else { return };
            let address = format!("10.77.{rail}.2:7000").parse().unwrap();
            let outcome =
                TcpStream::connect_timeout(&address, Duration::from_millis(millis.parse().unwrap()));
            tell(outcome.map_or_else(|error| error.kind().to_string(), |_| "connected".into()));
        },
        None => {}
    }
    let rig = Rig::new();
    let mut server = Actor::start("server", &mut rig.right.this_test());
    assert_eq!(server.hear(), "listening");
    let mut client = Actor::start("client", &mut rig.left.this_test());
    let mut connect = |rail: usize, millis: u32| {
        client.tell(format!("{rail} {millis}"));
        client.hear()
    };
    for (fault, millis, symptom) in [
        (Fault::Drop, 100, ErrorKind::TimedOut),
        (Fault::Loss(100), 100, ErrorKind::TimedOut),
        (Fault::Reset, 60_000, ErrorKind::ConnectionRefused),
        (Fault::Down, 60_000, ErrorKind::NetworkUnreachable),
    ] {
        rig.strike(0, fault);
        assert_eq!(connect(0, millis), symptom.to_string(), "{fault:?}");
        assert_eq!(connect(1, 60_000), "connected");
        rig.heal(0);
        let before = rig.carried_bytes(0);
        assert_eq!(connect(0, 60_000), "connected");
        assert!(rig.carried_bytes(0) > before);
    }
    client.tell("stop");
    client.finish();
}

#[test]
fn an_isolated_test_cannot_leave_its_host() {
    isolated(|| assert_eq!(std::fs::read_to_string("/proc/net/route").unwrap().lines().skip(1).count(), 0));
}
