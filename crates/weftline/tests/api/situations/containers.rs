//! Containers: what they hide, what they forbid, and what a killed one leaves behind.

use std::path::Path;
use std::process::Command;

use rustix::process::{Resource, Rlimit, setrlimit};
use weftline::{Endpoint, Rights};
use weftline_testkit::{Actor, Network, forbid_system_call_with, forbid_system_calls, role, this_test};

use super::networks::two_hosts;
use super::puppet::*;
use crate::job::{Plan, on_loopback, open};
use crate::support::*;

fn names_in(directory: &Path) -> Vec<std::ffi::OsString> {
    directory.read_dir().unwrap().map(|entry| entry.unwrap().file_name()).collect()
}

#[test]
fn shared_memory_serves_when_dev_shm_is_tiny_or_read_only() {
    obey_if_child();
    let host = Network::new().host();
    for options in ["size=4k", "ro"] {
        let script = format!("for place in /dev/shm /tmp; do mount -t tmpfs -o {options} none $place; done");
        let [mut a, mut b] = [(); 2].map(|()| Puppet::start(&mut container(&host, "--mount", &script)));
        assert_starts(&a.call(&mut b), "shm");
    }
}

#[test]
fn killed_job_leaves_nothing_behind_and_binds_its_port_again_at_once() {
    obey_if_child();
    let (far, host) = two_hosts(&Network::new());
    // Every place where a file might be left is this one directory.
    let disk = tempfile::tempdir().unwrap();
    let script = "cd \"$HOME\"; for place in /dev/shm /run /var/tmp /tmp; do mount -nc --bind . $place; done";
    let start = || {
        let mut command = container(&host, "--mount", script);
        command.env("HOME", disk.path()).env_remove("TMPDIR").env_remove("XDG_RUNTIME_DIR");
        Puppet::start(&mut command)
    };
    // It outlives each job, so the kernel still has the old connections to the port.
    let mut remote = Puppet::on(&far);
    for _ in 0..2 {
        let (mut server, mut neighbour) = (start(), start());
        assert_eq!(server.order("listen 0.0.0.0:7000"), "0.0.0.0:7000");
        assert_starts(&remote.connect("10.1.0.2:7000", &mut server), "tcp");
        assert_starts(&neighbour.connect("10.1.0.2:7000", &mut server), "shm");
        drop((server, neighbour));
        assert_eq!(names_in(disk.path()), [""; 0]);
        assert_eq!(host.run("ss --no-header --listening --tcp --udp --unix"), "");
    }
}

#[test]
fn answers_are_right_when_seccomp_denies_cross_process_copies() {
    if role().is_some() {
        forbid_system_calls(&[libc::SYS_process_vm_readv, libc::SYS_process_vm_writev]);
        assert!(weftline_probe::cross_copy().is_err());
        if role().unwrap() == "in an old container" {
            forbid_system_calls(&[libc::SYS_membarrier, libc::SYS_pidfd_open]);
        }
    }
    obey_if_child();
    for (role, cross_copy) in [("puppet", "auto"), ("puppet", "always"), ("in an old container", "always")] {
        let start = || Puppet::in_role(role, on_loopback("shm").env("WEFTLINE_CROSS_COPY", cross_copy));
        let (mut a, mut b) = (start(), start());
        assert_starts(&a.call(&mut b), "shm");
        drop(b);
        a.assert_bereaved();
    }
}

#[test]
fn transfer_survives_a_seccomp_filter_that_comes_halfway_through() {
    Plan::of(2).links("shm").set("WEFTLINE_CROSS_COPY", "always").manual_lead().run(
        |mut a, job| {
            let receive = a.start_recv(1, vec![0; HUGE]);
            until_under_way(&mut a, job.peer);
            forbid_system_calls(&[libc::SYS_process_vm_readv]);
            assert_same(&succeed(&mut a, receive), &pattern(HUGE, 0));
        },
        |mut b, job| b.send(job.peer, 1, &pattern(HUGE, 0)).unwrap(),
    );
}

#[test]
fn peers_that_are_each_pid_1_of_their_own_namespaces_share_memory() {
    obey_if_child();
    let host = Network::new().host();
    for flags in ["--pid --kill-child", "--user --map-root-user --pid --kill-child"] {
        let start = |command: &mut Command| {
            Puppet::start(command.env("WEFTLINE_CROSS_COPY", "always").env("WEFTLINE_PEER_TIMEOUT", "never"))
        };
        let [mut a, mut b] = [(); 2].map(|()| start(&mut container(&host, flags, "")));
        assert_eq!([a.order("pid"), b.order("pid")], ["1", "1"]);
        assert_starts(&a.call(&mut b), "shm");
        // One outside can name those inside, which cannot name it.
        assert_starts(&start(&mut host.this_test()).call(&mut b), "shm");
        drop(b);
        a.assert_bereaved();
    }
}

#[test]
fn peers_of_different_users_share_memory() {
    if let Some(user) = role().and_then(|role| role.parse().ok()) {
        // SAFETY: it takes a number, and touches no memory.
        assert_eq!(unsafe { libc::setuid(user) }, 0, "cannot become user {user}");
        obey(open());
    }
    if !rustix::process::geteuid().is_root() {
        // Anyone may be the users that /etc/subuid lists for them, with the uidmap package.
        let (mut unshare, test) = (Command::new("unshare"), this_test());
        unshare.args(["--map-auto", "--map-root-user"]).arg(test.get_program()).args(test.get_args());
        return Actor::start("root", &mut unshare).finish();
    }
    let start = |user| Puppet::in_role(user, on_loopback("shm").env("WEFTLINE_CROSS_COPY", "always"));
    let (mut a, mut b) = (start("60001"), start("60002"));
    assert_starts(&a.call(&mut b), "shm");
    assert_starts(&start("0").call(&mut b), "shm");
    drop(b);
    a.assert_bereaved();
}

#[test]
fn containers_with_one_host_name_use_the_network_unless_they_share_a_directory() {
    obey_if_child();
    let (near, far) = two_hosts(&Network::new());
    let start = |host| container(host, "--uts --ipc --mount --pid --kill-child", "hostname twin");
    assert_starts(
        &Puppet::start(&mut start(&near)).call(&mut Puppet::start(&mut start(&far))),
        "tcp 10.1.0.1",
    );

    let shared = tempfile::tempdir().unwrap();
    let sharing = |host| Puppet::start(start(host).env("WEFTLINE_SOCKET_DIR", shared.path()));
    let (mut a, mut b) = (sharing(&near), sharing(&far));
    assert_starts(&a.call(&mut b), "shm");
    drop(b);
    a.assert_bereaved();
    // The next endpoint clears away the socket of one that was killed.
    let _next = sharing(&far);
    assert_eq!(names_in(shared.path()).len(), 2);
}

#[test]
fn missing_netlink_costs_only_calls_from_other_hosts() {
    if role().as_deref() == Some("without netlink") {
        forbid_system_call_with(libc::SYS_socket, libc::AF_NETLINK as u64);
        assert!(weftline_probe::interfaces().is_err());
    }
    obey_if_child();
    let (near, far) = two_hosts(&Network::new());
    for link in ["shm", "tcp", "udp"] {
        let start = || Puppet::in_role("without netlink", near.this_test().env("WEFTLINE_LINKS", link));
        assert_starts(&start().call(&mut start()), link);
    }
    assert_starts(
        &Puppet::in_role("without netlink", &mut near.this_test()).call(&mut Puppet::on(&far)),
        "tcp",
    );
}

#[test]
fn missing_segments_or_a_low_limit_on_file_size_cost_only_shared_memory() {
    let limit_files =
        |bytes| setrlimit(Resource::Fsize, Rlimit { current: Some(bytes), maximum: None }).unwrap();
    match role().as_deref() {
        Some("without memfd") => forbid_system_calls(&[libc::SYS_memfd_create]),
        Some("with no files") => limit_files(0),
        // A doorbell fits, and a pair's segment does not.
        Some(_) => limit_files(1 << 20),
        None => {}
    }
    if role().is_some() {
        assert_eq!(contents(&open().allocate(2 << 20, Rights::ALL).unwrap()), vec![0; 2 << 20]);
        if role().unwrap() != "with small files" {
            let only_shm = weftline::Config::from_vars([("WEFTLINE_LINKS", "shm")]).unwrap();
            assert_says(Endpoint::with_config(only_shm), "cannot make a segment");
        }
    }
    obey_if_child();
    let traces = tempfile::tempdir().unwrap();
    for role in ["without memfd", "with no files", "with small files"] {
        // The limit would stop this test's own output too, were that a file.
        let mut command = on_loopback("shm,tcp");
        command.env("WEFTLINE_TRACE", traces.path()).stderr(std::process::Stdio::null());
        let [mut a, mut b] = [(); 2].map(|()| Puppet::in_role(role, &mut command));
        assert_starts(&a.call(&mut b), "tcp");
    }
}

#[test]
fn low_limits_on_memory_refuse_an_endpoint_or_make_senders_wait() {
    let limit =
        |resource, bytes| setrlimit(resource, Rlimit { current: Some(bytes), maximum: None }).unwrap();
    let leave = |spare_bytes: u64| {
        let sizes = std::fs::read_to_string("/proc/self/statm").unwrap();
        let pages: u64 = sizes.split(' ').next().unwrap().parse().unwrap();
        limit(Resource::As, pages * rustix::param::page_size() as u64 + spare_bytes);
    };
    // With more arenas, the C library has room that it has mapped already.
    Plan::of(1).set("WEFTLINE_LOG", "off").set("MALLOC_ARENA_MAX", "1").run(
        |mut sender, _| {
            setrlimit(Resource::Memlock, Rlimit { current: Some(0), maximum: Some(0) }).unwrap();
            // So that little of a high limit is left.
            let _ballast = std::hint::black_box(Vec::<u8>::with_capacity(4 << 30));
            leave(6 << 20);
            assert_says(Endpoint::open(), "ulimit -v");
            leave(100 << 20);
            let mut receiver = open();
            let peer = sender.peer(&receiver.address());
            sender.send(peer, 2, b"").unwrap();
            sender.set_timeout(BRIEF);
            let sent = (0..10_000).take_while(|_| sender.send(peer, 1, &[7; 20_000]).is_ok()).count();
            assert!((1..2000).contains(&sent), "{sent}");
            (0..sent).for_each(|_| assert_same(&receiver.recv_vec(1, 20_000).unwrap().1, &[7; 20_000]));
        },
        |_, _| unreachable!(),
    );
}
