//! Many peers within ordinary limits.

use rustix::process::{Resource, Rlimit, setrlimit};
use weftline::{Config, Endpoint, Filter};
use weftline_testkit::sized;

use crate::heap;
use crate::job::{BUSY, Job, Plan, open};
use crate::support::*;

fn limit_descriptors(most: u64) {
    setrlimit(Resource::Nofile, Rlimit { current: Some(most), maximum: Some(most) }).unwrap();
    // With these, there is no limit on descriptors that are on their way between processes.
    let mut own = rustix::thread::capabilities(None).unwrap();
    own.effective -= rustix::thread::CapabilitySet::SYS_ADMIN | rustix::thread::CapabilitySet::SYS_RESOURCE;
    rustix::thread::set_capabilities(None, own).unwrap();
}

#[test]
fn more_local_peers_than_descriptors_all_share_memory_and_a_death_is_noticed() {
    let rank = |mut endpoint: Endpoint, job: &mut Job| {
        limit_descriptors(if job.rank == 0 { 200 } else { 32 });
        // A rank that is called before it has its limit keeps more sockets than that leaves room for.
        job.meet();
        let others = Vec::from_iter(job.peers.iter().copied().filter(|&peer| peer != job.peers[job.rank]));
        for len in [8, 100_000] {
            let sends = Vec::from_iter(
                others.iter().map(|&peer| endpoint.start_send(peer, 1, pattern(len, job.rank))),
            );
            for (rank, &peer) in job.peers.iter().enumerate().filter(|(rank, _)| *rank != job.rank) {
                assert_same(
                    &endpoint.recv_vec(Filter::tag(1).peer(peer), len).unwrap().1,
                    &pattern(len, rank),
                );
            }
            sends.into_iter().for_each(|send| _ = succeed(&mut endpoint, send));
        }
        others.iter().for_each(|&peer| assert_eq!(endpoint.paths(peer)[0].link, "shm"));
        std::fs::File::open("/dev/null").unwrap();
        job.meet();
        if job.rank == 0 {
            job.kill();
        }
        if job.rank != 1 {
            assert_gone(endpoint.recv(Filter::ANY.peer(job.peers[1]), &mut []), job.peers[1]);
        }
        job.meet();
    };
    Plan::of(40).links("shm,tcp").set("WEFTLINE_LOG", "off").run(rank, rank);
}

#[test]
fn server_spends_one_descriptor_on_a_tcp_client() {
    const CLIENTS: usize = 50;
    Plan::of(2).links("tcp").run(
        |mut a, job| {
            let before = open_descriptors();
            job.meet();
            (0..CLIENTS).for_each(|_| _ = a.recv(1, &mut []).unwrap());
            eventually(|| (open_descriptors() == before + CLIENTS).then_some(()));
            job.meet();
        },
        |_, job| {
            job.meet();
            let _clients = [(); CLIENTS].map(|()| {
                let mut client = open();
                let server = client.peer(&job.addresses[0]);
                client.send(server, 1, b"").unwrap();
                client
            });
            job.meet();
        },
    );
}

#[test]
fn server_that_was_stopped_serves_all_its_clients_again() {
    let count: usize = sized(100, 1000);
    Plan::of(2).set("WEFTLINE_LOG", "off").run(
        |_, job| {
            weftline_sys::limits::raise_descriptor_limit(20 * count as u64).unwrap();
            let mut clients = Vec::from_iter((0..count).map(|_| open()));
            let mut call_all = |job: &Job| {
                for (number, client) in clients.iter_mut().enumerate() {
                    let server = client.peer(&job.addresses[1]);
                    client.send(server, 1, &number.to_le_bytes()).unwrap();
                    assert_eq!(client.recv_vec(1, 8).unwrap().1, number.to_le_bytes());
                    weftline_testkit::tell(BUSY);
                }
            };
            call_all(job);
            job.stop();
            std::thread::sleep(std::time::Duration::from_secs(2));
            job.resume();
            call_all(job);
            job.meet();
        },
        |mut server, job| {
            weftline_sys::limits::raise_descriptor_limit(20 * count as u64).unwrap();
            for _ in 0..2 * count {
                let (envelope, bytes) = server.recv_vec(1, 8).unwrap();
                server.send(envelope.peer, 1, &bytes).unwrap();
            }
            job.meet();
        },
    );
}

#[test]
fn million_unread_words_are_buffered() {
    let count: u64 = sized(100_000, 1_000_000);
    crate::job::pair(
        |mut a, job| {
            (0..count).for_each(|n| a.send(job.peer, n, &n.to_le_bytes()).unwrap());
            exchange(&mut a, job.peer);
            job.meet();
        },
        |mut b, job| {
            exchange(&mut b, job.peer);
            job.meet();
            (0..count).for_each(|n| assert_eq!(b.recv(Filter::ANY, &mut [0; 8]).unwrap().tag, n));
        },
    );
}

#[test]
fn messages_of_clients_that_have_left_fill_one_pool_and_posted_receives_still_complete() {
    const BUDGET: usize = 4 << 20;
    Plan::of(2).set("WEFTLINE_EAGER_BUDGET", "4m").set("WEFTLINE_LOG", "off").run(
        |_, job| {
            let (mut config, mut sent) = (Config::from_env().unwrap(), 0);
            config.progress = weftline::Progress::Manual;
            for _ in 0..30 {
                let mut client = Endpoint::with_config(config.clone()).unwrap();
                let server = client.peer(&job.addresses[1]);
                client.send(server, 2, b"wanted").unwrap();
                client.set_timeout(BRIEF);
                sent += (0..200).take_while(|_| client.send(server, 1, &[7; 4000]).is_ok()).count();
                weftline_testkit::tell(BUSY);
            }
            job.tell(sent);
        },
        |mut b, job| {
            let before = heap::bytes();
            (0..30).for_each(|_| _ = b.recv(2, &mut [0; 6]).unwrap());
            let (sent, held) = (job.hear::<usize>(), heap::bytes() - before);
            assert!(sent * 4000 > BUDGET / 2 && held < BUDGET * 5 / 4, "{sent} messages hold {held} bytes");
            (0..sent).for_each(|_| assert_same(&b.recv_vec(1, 4000).unwrap().1, &[7; 4000]));
        },
    );
}
