//! `weftline trace`, `report` and `top`, and `WEFTLINE_STATS`. The program that they watch is this one.

use std::path::Path;
use std::process::{Command, Output};
use std::time::{Duration, Instant};

use weftline::group::{Collective, Meeting};
use weftline::{Endpoint, Filter, Rendezvous, SharedEndpoint, Wait, rpc, stream, trace};
use weftline_testkit::{Actor, PATIENCE, hear, role, tell, this_test};

const SCRIPT: &str = "WEFTLINE_TEST_SCRIPT";
const NAME: &[u8] = b"\"</title><script>&\xff\x1b[2J";

fn weftline(folder: &Path, arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_weftline"));
    command.args(arguments.split(' ')).current_dir(folder).env("WEFTLINE_INTERFACES", "lo");
    command
}

/// Its stdout with single spaces, and its stderr.
fn run(command: &mut Command, code: i32) -> (String, String) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(status.code(), Some(code), "{command:?}: {stdout}{stderr}");
    (stdout.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" ") + "\n").collect(), stderr)
}

fn services() {
    let [alice, bob] = [(); 2].map(|()| SharedEndpoint::open().unwrap());
    let (server, listener) = (rpc::Server::new(&bob, 1).unwrap(), stream::Listener::new(&bob, 1).unwrap());
    let (to_bob, folder) = (alice.peer(&bob.address()), tempfile::tempdir().unwrap());
    let meet = |endpoint, rank| {
        let meeting = Meeting::new(rank, 2).unwrap().at(Rendezvous::Folder(folder.path().into()));
        let group = meeting.key(b"job").join(endpoint).unwrap();
        (0..20).for_each(|_| group.run::<u8>(Collective::barrier(), &[], &mut []).unwrap());
    };
    std::thread::scope(|scope| {
        scope.spawn(|| {
            (0..3).for_each(|_| server.recv().unwrap().reply(b"").unwrap());
            listener.accept().unwrap().read_for(&mut [0; 9], None).unwrap();
            meet(&bob, 1);
        });
        (0..3).for_each(|_| _ = rpc::Client::new(&alice, to_bob, 1).call(b"", b"").unwrap());
        stream::Stream::open(&alice, to_bob, 1).unwrap().write_for(b"bytes", None).unwrap();
        alice.send(to_bob, 41, vec![0]).wait().result.unwrap();
        meet(&alice, 0);
    });
}

#[test]
fn program() {
    let Ok(script) = std::env::var(SCRIPT) else { return };
    if script == "services" {
        return services();
    }
    let (mut alice, mut bob) = (Endpoint::open().unwrap(), Endpoint::open().unwrap());
    let (to_bob, _range) = (alice.peer(&bob.address()), trace::range(NAME));
    for _ in 0..500 {
        alice.send(to_bob, 1, &[0; 1024]).unwrap();
        bob.recv_vec(1, 1024).unwrap();
    }
    assert_eq!(alice.total_traffic(), alice.traffic(to_bob));
    if script == "killed" {
        nix::sys::signal::raise(nix::sys::signal::SIGKILL).unwrap();
    }
    drop(bob);
    std::process::exit(3);
}

fn traced(folder: &Path, options: &str, script: &str) -> Command {
    let mut command = weftline(folder, &format!("trace --no-inject {options} --"));
    command.arg(std::env::current_exe().unwrap()).args(["--exact", "program"]).env(SCRIPT, script);
    command
}

#[test]
fn the_report_has_every_message_however_the_program_ends() {
    let folder = tempfile::tempdir().unwrap();
    for (script, code, file) in [("exits", 3, "plain"), ("killed", 137, "small.gz")] {
        run(&mut traced(folder.path(), &format!("-o {file}"), script), code);
        let (report, warnings) = run(&mut weftline(folder.path(), &format!("report {file}")), 0);
        for row in [
            "\nsend 500 ",
            "\nrecv 500 ",
            "\nreceived 500 ",
            "\n1 KiB 500 500 KiB\n",
            " shm 500 0 500 KiB\n",
            "Late receivers",
        ] {
            assert!(report.contains(row) && warnings.is_empty(), "{row:?}: {report}{warnings}");
        }
    }
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 2);
}

#[test]
fn services_appear_as_themselves_and_a_message_that_nobody_received_is_listed() {
    let folder = tempfile::tempdir().unwrap();
    run(&mut traced(folder.path(), "-o trace", "services"), 0);
    let (report, _) = run(&mut weftline(folder.path(), "report --rows 99 trace"), 0);
    assert!(report.starts_with("- One operation or message was left unfinished.\n"), "{report}");
    for row in [
        "\nbarrier 40 ",
        "\nrpc 3 ",
        "\nserve 3 ",
        "\nread 1 ",
        "\nwrite 1 ",
        "\nsent: a call 6 ",
        "holds a message with tag 41",
    ] {
        assert!(report.contains(row), "{row:?}: {report}");
    }
}

#[test]
fn names_stay_text_and_cut_files_give_what_they_hold() {
    let folder = tempfile::tempdir().unwrap();
    let (folder, read) = (folder.path(), |name| std::fs::read(folder.path().join(name)).unwrap());
    run(&mut traced(folder, "-o whole --keep records --ops marker,send", "exits"), 3);
    let (report, _) = run(&mut weftline(folder, "report whole"), 0);
    assert!(report.contains(r#""</title><script>&\xff\u{1b}[2J 1 "#) && !report.contains("recv"), "{report}");
    run(&mut weftline(folder, "report whole --html page"), 0);
    let page = String::from_utf8(read("page")).unwrap();
    assert!(page.contains(r"&quot;&lt;/title&gt;&lt;script&gt;&amp;\xff") && !page.contains("<script"));

    run(&mut weftline(folder, "trace -o merged --merge records records"), 0);
    assert_eq!(run(&mut weftline(folder, "report merged"), 0).0, report);
    let whole = read("whole");
    std::fs::write(folder.join("half"), &whole[..whole.len() / 2]).unwrap();
    let (report, warnings) = run(&mut weftline(folder, "report half"), 0);
    let sends = report.lines().find_map(|line| line.strip_prefix("send ")?.split(' ').next()?.parse().ok());
    assert!((100..400).contains(&sends.unwrap()) && warnings.contains("cut short"), "{report}{warnings}");

    assert!(run(&mut weftline(folder, "report page"), 1).1.contains("it is not a trace"));
    assert!(run(&mut traced(folder, "--keep records", "exits"), 1).1.contains("an earlier run"));
    assert!(run(&mut traced(folder, "--ops sned", "exits"), 2).1.contains("\"sned\" is not"));
}

#[test]
fn counters_are_printed_at_close_and_at_exit() {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", "program"]).envs([
        (SCRIPT, "exits"),
        ("WEFTLINE_STATS", "yes"),
        ("WEFTLINE_INTERFACES", "lo"),
    ]);
    let (_, stats) = run(&mut command, 3);
    for counters in [
        "messages_sent=500 bytes_sent=512000 messages_received=0 bytes_received=0 ",
        "messages_sent=0 bytes_sent=0 messages_received=500 bytes_received=512000 ",
    ] {
        assert!(stats.contains(&format!("peer=0 link=shm {counters}")), "{stats}");
        assert_eq!(stats.matches(counters).count(), 2, "{stats}");
    }
    assert_eq!(stats.matches(" peer=0 shm=local\n").count(), 2, "{stats}");
}

/// Runs `top` until its output is as wanted: a starved process may answer late.
fn await_top(arguments: &str, is_wanted: impl Fn(&str) -> bool) {
    let start = Instant::now();
    loop {
        let output = weftline(Path::new("."), arguments).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        if is_wanted(&(Vec::from_iter(text.split_whitespace()).join(" ") + " ")) {
            return;
        }
        assert!(start.elapsed() < PATIENCE, "{text}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[test]
fn top_shows_rates_and_what_a_hung_process_waits_for() {
    let mut config = weftline::Config::default();
    config.interfaces = vec!["lo".into()];
    let mut endpoint = Endpoint::with_config(config).unwrap();
    if role().is_some() {
        let peer = endpoint.peer(&hear().parse().unwrap());
        tell(std::process::id());
        while endpoint.try_probe(1).unwrap().is_none() {
            endpoint.send(peer, 0, b"busy").unwrap();
            std::thread::sleep(Duration::from_millis(1));
        }
        (0..2).for_each(|_| _ = endpoint.start_send(peer, 7, vec![0; 4 << 20]));
        endpoint.start_recv(Filter::ANY.space(2), vec![0; 16]);
        endpoint.recv(Filter::tag(9).peer(peer), &mut [0; 8]).unwrap_err();
        return;
    }
    let mut child = Actor::start("hangs", &mut this_test());
    child.tell(endpoint.address().to_string());
    let (pid, own) = (child.hear(), std::process::id());
    await_top("top --interval 100ms", |table| {
        let sent = table.split_once(&format!(" {pid} ")).and_then(|(_, row)| row.split(' ').nth(1));
        sent.is_some_and(|sent| sent.parse::<u32>().is_ok_and(|sent| sent > 0))
            && table.contains(" shm:local ")
    });
    let peer = endpoint.recv(0, &mut [0; 4]).unwrap().peer;
    endpoint.send(peer, 1, b"abc").unwrap();
    let us = format!("process {own} on host {}", weftline_sys::host::name());
    let rows = [
        "receive any sender any tag of space 2 1 16 B ".into(),
        format!("receive {us} shm tag 9 1 8 B "),
        format!("send {us} shm tag 7 2 8 MiB "),
        format!("unexpected {us} shm tag 1 1 3 B "),
    ];
    await_top(&format!("top --pending {pid}"), |table| rows.iter().all(|row| table.contains(row)));

    child.signal("STOP");
    await_top(&format!("top --pending {pid}"), |error| error.contains("is stopped, by a signal"));
    child.signal("CONT");
    drop(endpoint);
    child.finish();
    await_top(&format!("top --pending {pid}"), |error| error.contains("has no endpoint open"));
}
