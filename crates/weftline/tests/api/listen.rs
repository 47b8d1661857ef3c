//! Servers and clients that meet at a `host:port`, and their keys.

use std::process::Command;
use std::time::Duration;

use weftline::{Config, Endpoint, Error, Filter, Header, Level, SharedEndpoint};
use weftline_testkit::{Actor, PATIENCE, role};

use crate::job::{Plan, alone, be_patient, links, on_loopback, open, pair};
use crate::support::*;

pub const KEY: Option<&[u8]> = Some(b"a key for tests");

#[test]
fn clients_are_accepted_on_ipv4_and_ipv6() {
    const HOSTS: [&str; 3] = ["127.0.0.1:0", "[::1]:0", "localhost:0"];
    Plan::of(4).run(
        |mut a, job| {
            for at in HOSTS {
                let listener = a.listen(at, KEY).unwrap();
                job.tell(listener.local_addr());
                let clients = [(); 3].map(|()| a.accept(&listener).unwrap());
                assert_eq!(a.try_accept(&listener).unwrap(), None);
                drop(listener);
                for client in clients {
                    let (_, bytes) = a.recv_vec(Filter::ANY.peer(client), 1).unwrap();
                    a.send(client, 2, &pattern(LONG, bytes[0].into())).unwrap();
                }
            }
        },
        |_, job| {
            for _ in HOSTS {
                let mut client = open();
                let server = client.connect(job.hear::<String>(), KEY).unwrap();
                assert_eq!(client.address_of(server), Some(job.addresses[0]));
                assert_eq!(client.paths(server)[0].link, job.link);
                client.send(server, 1, &[job.rank as u8]).unwrap();
                assert_same(&client.recv_vec(2, LONG).unwrap().1, &pattern(LONG, job.rank));
            }
        },
    );
}

#[test]
fn connecting_need_not_block_and_a_server_may_speak_and_leave() {
    pair(
        |mut a, job| {
            let mut connecting = a.start_connect(job.hear::<String>(), KEY).unwrap();
            let server = eventually(|| a.try_connect(&mut connecting).unwrap());
            job.outlive();
            assert_eq!(a.recv_vec(Filter::ANY.peer(server), 9).unwrap().1, b"banner");
        },
        |mut b, job| {
            let listener = b.listen("127.0.0.1:0", KEY).unwrap();
            job.tell(listener.local_addr());
            let client = b.accept(&listener).unwrap();
            b.send(client, 1, b"banner").unwrap();
        },
    );
}

#[test]
fn mistakes_in_listening_and_connecting_are_named() {
    alone(|mut a, job| {
        let listener = a.listen("127.0.0.1:0", KEY).unwrap();
        let at = listener.local_addr();
        let taken = a.listen(at, KEY);
        assert!(
            matches!(&taken, Err(Error::System { source, .. }) if source.kind() == std::io::ErrorKind::AddrInUse)
        );
        assert_says(taken, &format!("listening on {at}"));
        assert_says(a.listen("127.0.0.1", KEY), "host:port");
        assert_says(a.connect(at, Some(b"")), "the key is empty");
        assert_says(open().connect(at, Some(b"another")), "different keys");
        assert_says(open().accept(&listener), "another endpoint's");
        a.set_timeout(BRIEF);
        assert_timed_out(a.accept(&listener));
        // It takes the call, and never answers.
        let mute = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        assert_timed_out(a.connect(mute.local_addr().unwrap(), KEY));
        be_patient(&mut a);
        assert_eq!((a.connect(at, KEY).unwrap(), a.accept(&listener).unwrap()), (job.peer, job.peer));
    });
}

#[cfg(unix)]
#[test]
fn closed_port_is_named() {
    // In a namespace, so that no other test's listener can take the port.
    weftline_testkit::isolated(|| {
        let mut endpoint = open();
        let at = endpoint.listen("127.0.0.1:0", KEY).unwrap().local_addr();
        let refused = endpoint.connect(at, KEY);
        assert!(matches!(refused, Err(Error::Connect { .. })));
        assert_says(refused, &format!("{at}: Connection refused"));
    });
}

#[test]
fn key_file_may_have_any_line_end_and_its_faults_are_named() {
    alone(|mut a, _| {
        let directory = tempfile::tempdir().unwrap();
        let listener = a.listen("127.0.0.1:0", Some(b"two words")).unwrap();
        let connect = |name: &str, text: Option<&[u8]>| {
            let mut config = Config::from_env().unwrap();
            let path = config.key_file.insert(directory.path().join(name));
            text.inspect(|text| std::fs::write(path, text).unwrap());
            Endpoint::with_config(config).unwrap().connect(listener.local_addr(), None)
        };
        for text in ["two words", "two words\n", " two words\r\n\r\n", "\u{feff}two words\r\n"] {
            connect("key", Some(text.as_bytes())).unwrap();
        }
        assert_says(connect("key", Some(b"twowords")), "different keys");
        assert_says(connect("blank", Some(b"\r\n")), "blank is empty");
        assert_says(connect("vast", Some(&[b'x'; 5000])), "vast is longer than");
        assert_says(connect("absent", None), &format!("absent: {NO_FILE}"));
    });
}

#[test]
fn default_key_file_is_private_and_shared_by_processes_that_race_to_make_it() {
    if role().is_some() {
        let mut endpoint = open();
        let listener = endpoint.listen("127.0.0.1:0", None).unwrap();
        weftline_testkit::tell(listener.local_addr());
        let next = endpoint.connect(weftline_testkit::hear(), None).unwrap();
        weftline_testkit::tell(endpoint.paths(next).len());
        return drop(weftline_testkit::hear());
    }
    let home = tempfile::tempdir().unwrap();
    let mut command = on_loopback("shm");
    command
        .env("HOME", home.path())
        .env("APPDATA", home.path().join(".config"))
        .env_remove("WEFTLINE_KEY_FILE");
    let mut ring = [(); 4].map(|()| Actor::start("member", &mut command));
    let ports = ring.each_mut().map(Actor::hear);
    ring.iter_mut().zip(ports.iter().cycle().skip(1)).for_each(|(member, next)| member.tell(next));
    ring.iter_mut().for_each(|member| assert_eq!(member.hear(), "1"));

    let directory = home.path().join(".config/weftline");
    #[cfg(unix)]
    for (path, mode) in [(directory.clone(), 0o700), (directory.join("key"), 0o600)] {
        assert_eq!(std::os::unix::fs::MetadataExt::mode(&path.metadata().unwrap()) & 0o777, mode);
    }
    assert_eq!(directory.read_dir().unwrap().count(), 1);
}

#[cfg(unix)]
#[test]
fn connect_with_a_timeout_waits_for_its_server() {
    weftline_testkit::isolated(|| {
        let (mut client, mut server) = (open(), open());
        client.set_timeout(Some(Duration::from_millis(300)));
        assert_says(client.connect("127.0.0.1:7000", KEY), "127.0.0.1:7000: Connection refused");
        client.set_timeout(Some(PATIENCE));
        std::thread::scope(|scope| {
            let connecting = scope.spawn(|| client.connect("localhost:7000", KEY));
            std::thread::sleep(Duration::from_millis(300));
            let listener = server.listen("127.0.0.1:7000", KEY).unwrap();
            connecting.join().unwrap().unwrap();
            // Waiting would not mend this, though the name's other address may yet come up.
            let mut stranger = open();
            stranger.set_timeout(Some(2 * PATIENCE));
            assert_says(stranger.connect("localhost:7000", Some(b"another")), "different keys");
            drop(listener);
        });
    });
}

#[cfg(unix)]
#[test]
fn listener_may_have_the_endpoints_own_port() {
    weftline_testkit::isolated(|| {
        let mut server =
            Endpoint::with_config(Config::from_vars([("WEFTLINE_PORTS", "7000")]).unwrap()).unwrap();
        assert_says(server.listen("192.0.2.1:7000", KEY), "Cannot assign");
        let listener = server.listen("127.0.0.1:7000", KEY).unwrap();
        assert_says(server.listen("127.0.0.1:7000", KEY), "already in use");
        let mut client = open();
        assert_says(client.connect("127.0.0.2:7000", KEY), "takes no connection by key");
        client.connect("127.0.0.1:7000", KEY).unwrap();
        server.accept(&listener).unwrap();
        drop(listener);
        assert_says(open().connect("127.0.0.1:7000", KEY), "takes no connection by key");
        let mut by_address =
            Endpoint::with_config(Config::from_vars([("WEFTLINE_LINKS", "tcp")]).unwrap()).unwrap();
        let peer = by_address.peer(&server.address());
        by_address.send(peer, Header::tag(1).level(Level::Delivered), b"").unwrap();
    });
}

#[cfg(unix)]
#[test]
fn closed_endpoint_whose_handle_lives_has_no_socket_and_is_not_waited_for() {
    weftline_testkit::isolated(|| {
        for link in links() {
            let config =
                Config::from_vars([("WEFTLINE_LINKS", &*link), ("WEFTLINE_PEER_TIMEOUT", "never")]).unwrap();
            let server = SharedEndpoint::with_config(config.clone()).unwrap();
            let _listener = server.listen("127.0.0.1:7000", KEY).unwrap();
            Endpoint::with_config(config.clone()).unwrap().connect("127.0.0.1:7000", KEY).unwrap();
            server.close().unwrap();
            let listening =
                Command::new("ss").args(["--no-header", "--listening", "--tcp", "--udp", "--unix"]).output();
            assert_eq!(String::from_utf8(listening.unwrap().stdout).unwrap(), "", "on {link}");
            let mut client = Endpoint::with_config(config).unwrap();
            let peer = client.peer(&server.address());
            assert_gone(client.send(peer, Header::tag(1).level(Level::Delivered), b""), peer);
        }
    });
}
