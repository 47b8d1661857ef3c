//! Processes that die, leave early, fork, or have signal handlers of their own.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use weftline::{Config, Endpoint, Filter};
use weftline_testkit::{Network, hear, role, tell};

use super::networks::two_hosts;
use super::puppet::*;
use crate::job::{Plan, open, pair};
use crate::raw::inject;
use crate::support::*;

#[test]
fn receive_fails_and_returns_its_buffer_when_the_sender_dies_halfway() {
    Plan::of(2).each_copy().manual_lead().set("WEFTLINE_PEER_TIMEOUT", "never").run(
        |mut a, job| {
            let receive = a.start_recv(1, vec![0; HUGE]);
            until_under_way(&mut a, job.peer);
            job.kill();
            let finished = a.wait(receive).unwrap();
            assert_gone(finished.result, job.peer);
            assert_eq!(finished.buffer.into_vec().len(), HUGE);
        },
        |mut b, job| b.send(job.peer, 1, &pattern(HUGE, 0)).unwrap(),
    );
}

/// The receiver takes no call until the sender is on its way out.
fn message_arrives_from_a_sender_that_leaves(send_and_leave: impl FnOnce(Endpoint, &mut crate::job::Job)) {
    Plan::of(2).manual_lead().run(
        |mut a, job| {
            job.hear::<String>();
            std::thread::sleep(BRIEF.unwrap());
            assert_eq!(a.recv_vec(1, 9).unwrap().1, b"farewell");
            assert_gone(a.recv(Filter::ANY.peer(job.peer), &mut []), job.peer);
        },
        |b, job| {
            job.tell("leaving");
            send_and_leave(b, job);
        },
    );
}

#[test]
fn message_sent_just_before_exit_arrives() {
    message_arrives_from_a_sender_that_leaves(|mut b, job| {
        b.send(job.peer, 1, b"farewell").unwrap();
        std::process::exit(0);
    });
}

#[test]
fn message_injected_before_the_connection_is_up_survives_exit() {
    message_arrives_from_a_sender_that_leaves(|mut b, job| {
        assert_eq!(inject(&mut b, job.peer, 1, b"farewell"), Ok(weftline::raw::Posted::Done));
        std::process::exit(0);
    });
}

#[test]
fn message_started_before_the_connection_is_up_survives_a_drop() {
    message_arrives_from_a_sender_that_leaves(|mut b, job| {
        b.start_send(job.peer, 1, b"farewell".to_vec());
    });
}

/// Runs `child` in a forked copy of this process, which then exits.
fn fork(child: impl FnOnce()) {
    // SAFETY: the child takes no lock that another thread may hold, but for the allocator's, which is safe.
    match unsafe { libc::fork() } {
        0 => {
            let passed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(child)).is_ok();
            std::process::exit((!passed).into());
        }
        pid => assert!(pid > 0),
    }
}

#[test]
fn parents_death_is_noticed_though_its_forked_child_lives_and_has_an_endpoint_of_its_own() {
    if role().as_deref() == Some("parent") {
        let mut endpoint = open();
        let _listener = endpoint.listen("0.0.0.0:7000", crate::listen::KEY).unwrap();
        let peer = endpoint.peer(&hear().parse().unwrap());
        endpoint.send(peer, 1, b"").unwrap();
        tell(endpoint.address());
        let parent = rustix::process::getpid();
        fork(|| {
            let own = Endpoint::open().unwrap();
            tell("forked");
            eventually(|| (rustix::process::getppid() != Some(parent)).then_some(()));
            obey(own);
        });
        loop {
            std::thread::park();
        }
    }
    obey_if_child();
    for (links, same_host) in [("shm", true), ("tcp", true), ("tcp", false), ("udp", false)] {
        let (here, there) = two_hosts(&Network::new());
        let command = |host: &weftline_testkit::Host| {
            let mut command = host.this_test();
            command.env("WEFTLINE_LINKS", links).env("WEFTLINE_PEER_TIMEOUT", "1s");
            command
        };
        let mut peer = Puppet::start(&mut command(if same_host { &here } else { &there }));
        let mut family = weftline_testkit::Actor::start("parent", &mut command(&here));
        family.tell(&peer.address);
        let parent = family.hear();
        assert_eq!(family.hear(), "forked");
        assert_eq!(peer.order(format!("hear {parent}")), "heard");

        family.signal("KILL");
        // The second time, it is called anew.
        (0..2).for_each(|_| assert_starts(&peer.order(format!("hear {parent}")), "error: process "));
        let mut child = Puppet { address: family.hear(), actor: family };
        assert_starts(&peer.call(&mut child), links);
        assert_eq!(child.order("listen 0.0.0.0:7000"), "0.0.0.0:7000");
    }
}

#[test]
fn forked_child_that_drops_what_it_inherited_leaves_its_parent_be() {
    Plan::of(2).manual_lead().run(
        |mut a, job| {
            let region = Origin::Allocated.offer(&mut a, job, 4, weftline::Rights::ALL);
            let listener = a.listen("127.0.0.1:0", crate::listen::KEY).unwrap();
            exchange(&mut a, job.peer);
            let mut inherited = Some((a, region, listener));
            fork(|| inherited = None);
            let (_, status) = rustix::process::wait(rustix::process::WaitOptions::empty()).unwrap().unwrap();
            assert_eq!(status.exit_status(), Some(0));
            let (mut a, region, listener) = inherited.unwrap();
            job.tell(listener.local_addr());
            a.accept(&listener).unwrap();
            exchange(&mut a, job.peer);
            assert_eq!(contents(&region), b"data");
        },
        |mut b, job| {
            let remote = offered(job);
            warm(&mut b, remote);
            exchange(&mut b, job.peer);
            open().connect(job.hear::<String>(), crate::listen::KEY).unwrap();
            b.put(remote, b"data").unwrap();
            exchange(&mut b, job.peer);
        },
    );
}

static CAUGHT: [AtomicUsize; 32] = [const { AtomicUsize::new(0) }; 32];

/// Counts `signal` from now on. It interrupts system calls, which are not restarted.
fn catch(signal: i32) {
    extern "C" fn count(signal: i32) {
        CAUGHT[signal as usize].fetch_add(1, SeqCst);
    }
    // SAFETY: zeros are an action with no flags, and the handler only adds to an atomic.
    unsafe {
        let action = libc::sigaction { sa_sigaction: count as *const () as usize, ..std::mem::zeroed() };
        assert_eq!(libc::sigaction(signal, &action, std::ptr::null_mut()), 0);
    }
}

/// Every signal's handler and flags, and this thread's mask.
fn signal_state() -> (Vec<(usize, i32)>, String) {
    let action = |signal| {
        // SAFETY: it only writes the action, of which zeros are a valid one.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            (action.sa_sigaction, action.sa_flags)
        }
    };
    ((1..=libc::SIGRTMAX()).map(action).collect(), proc_field("thread-self/status", "SigBlk:"))
}

#[test]
fn no_signal_handler_changes_and_a_broken_pipe_raises_no_signal() {
    let before = role().map(|_| {
        [libc::SIGPIPE, libc::SIGUSR1, libc::SIGINT, libc::SIGIO].into_iter().for_each(catch);
        signal_state()
    });
    Plan::of(2).manual_lead().run(
        |mut a, job| {
            exchange(&mut a, job.peer);
            job.kill();
            // With no progress between them, these write to a socket whose other end has gone.
            for len in [8, 60_000].repeat(5) {
                a.start_send(job.peer, 1, vec![0; len]);
                std::thread::sleep(Duration::from_millis(1));
            }
            assert_gone(a.recv(Filter::ANY.peer(job.peer), &mut []), job.peer);
            let mut config = Config::from_env().unwrap();
            config.progress = weftline::Progress::Thread;
            let with_helper = Endpoint::with_config(config).unwrap();
            assert_eq!(Some(signal_state()), before);
            drop((a, with_helper));
            assert_eq!(Some(signal_state()), before);
            assert!(CAUGHT.iter().all(|count| count.load(SeqCst) == 0), "{CAUGHT:?}");
        },
        |mut b, job| {
            exchange(&mut b, job.peer);
            job.meet();
        },
    );
}

#[test]
fn signals_that_interrupt_every_call_fail_none() {
    let both = |mut endpoint: Endpoint, job: &mut crate::job::Job| {
        catch(libc::SIGUSR1);
        // SAFETY: it has no preconditions.
        let caller = unsafe { libc::pthread_self() };
        let (over, ended) = std::sync::mpsc::channel::<()>();
        let pest = std::thread::spawn(move || {
            while ended.recv_timeout(Duration::from_micros(100)).is_err() {
                // SAFETY: the caller joins this thread before it ends.
                unsafe { libc::pthread_kill(caller, libc::SIGUSR1) };
            }
        });
        eventually(|| (CAUGHT[libc::SIGUSR1 as usize].load(SeqCst) > 0).then_some(()));
        for (round, len) in [8, 20_000, LONG].repeat(7).into_iter().enumerate() {
            if round % 2 == job.rank {
                // So that the other side is asleep.
                std::thread::sleep(Duration::from_millis(1));
                endpoint.send(job.peer, 1, &pattern(len, round)).unwrap();
            } else {
                assert_same(&endpoint.recv_vec(1, len).unwrap().1, &pattern(len, round));
            }
        }
        over.send(()).unwrap();
        pest.join().unwrap();
    };
    pair(both, both);
}

#[test]
fn buffer_that_faults_ends_its_process_as_any_use_of_it_would() {
    const LEN: usize = 4 << 20;
    let Some(role) = weftline_testkit::role() else {
        for (link, role) in crate::job::links().iter().flat_map(|link| [(link, "sender"), (link, "receiver")])
        {
            let mut command = crate::job::on_loopback(link);
            let child = weftline_testkit::Actor::start(role, command.env("WEFTLINE_TEST_TIMEOUT", "20"));
            assert_eq!(child.death(), Some(libc::SIGSEGV), "the {role} on {link}");
        }
        return;
    };
    rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable).unwrap();
    let (mut faulty, mut other) = (crate::job::open(), crate::job::open());
    let (to_other, to_faulty) = (faulty.peer(&other.address()), other.peer(&faulty.address()));
    let buffer = vec![1; LEN].leak();
    let hole = buffer[LEN / 2..].as_mut_ptr().map_addr(|address| address & !0xffff);
    // SAFETY: the page is the buffer's, and the fault that follows is the point.
    assert_eq!(unsafe { libc::mprotect(hole.cast(), 1 << 16, libc::PROT_NONE) }, 0);
    if role == "sender" {
        let _receiving = other.start_recv(1, vec![0; LEN]);
        faulty.send(to_other, 1, buffer).unwrap();
    } else {
        let _sending = other.start_send(to_faulty, 1, vec![0; LEN]);
        faulty.recv(1, buffer).unwrap();
    }
}
