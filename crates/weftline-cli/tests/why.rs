//! `weftline why` and `metrics`, on jobs whose processes are copies of this program, on hosts of their own.

use std::io::{Read, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use weftline::group::{Collective, Group, Meeting, Reduction};
use weftline::rpc::{Client, Server};
use weftline::status::{PREFIX, Question};
use weftline::stream::{Listener, Stream};
use weftline::{Filter, SharedEndpoint, Wait};
use weftline_sys::descriptor::AsFd;
use weftline_sys::net::CredentialSocket;
use weftline_testkit::{Actor, Fault, Host, PATIENCE, Rig, hear, role, sized, tell, this_test};

const PORT: u16 = 7;

fn join(endpoint: &SharedEndpoint, rank: usize, size: usize, folder: &str) -> Group {
    Meeting::new(rank, size).unwrap().at(folder.into()).key(b"job").join(endpoint).unwrap()
}

fn sum(group: &Group) {
    let _ = group.run(Collective::all_reduce(Reduction::Sum), &[1u32], &mut [0]);
}

/// Does as it is told, a line at a time. It answers each before a call that never returns, and after any other.
fn obey() -> ! {
    let endpoint = SharedEndpoint::open().unwrap();
    let (server, listener) = (Server::new(&endpoint, PORT).unwrap(), Listener::new(&endpoint, PORT).unwrap());
    let (mut group, mut kept) = (None, Vec::<Box<dyn Send>>::new());
    tell(endpoint.address());
    loop {
        let line = hear();
        let words = Vec::from_iter(line.split(' '));
        let (peer, number) =
            (|| endpoint.peer(&words[1].parse().unwrap()), |at: usize| words[at].parse::<usize>().unwrap());
        if line.ends_with('!') {
            tell("");
        }
        match words[0] {
            "send" => _ = endpoint.send(peer(), number(2) as u64, vec![0; 8]).wait(),
            "recv" => _ = endpoint.recv(Filter::tag(number(2) as u64).peer(peer()), vec![0; 8]).wait(),
            "join" => group = Some(join(&endpoint, number(1), number(2), words[3])),
            "sum" => (0..number(1)).for_each(|_| sum(group.as_ref().unwrap())),
            "lag" => loop {
                std::thread::sleep(Duration::from_millis(number(1) as u64));
                sum(group.as_ref().unwrap());
            },
            "call" => _ = Client::new(&endpoint, peer(), PORT).call(b"", b""),
            "take" => kept.push(Box::new(server.recv().unwrap())),
            "read" => _ = Stream::open(&endpoint, peer(), PORT).unwrap().read(&mut [0]),
            "write" => _ = Stream::open(&endpoint, peer(), PORT).unwrap().write_all(&vec![0; 8 << 20]),
            "accept" => kept.push(Box::new(listener.accept().unwrap())),
            "notified" => _ = endpoint.notification_from(Some(peer()), Some(5)).wait(),
            other => panic!("{other}"),
        }
        if !line.ends_with('!') {
            tell("");
        }
    }
}

struct Process {
    actor: Actor,
    address: String,
}

impl Process {
    fn start(host: &Host, home: &Path, rank: Option<usize>) -> Self {
        let mut command = host.this_test();
        command
            .env("HOME", home)
            .env_remove("XDG_CONFIG_HOME")
            .envs(rank.map(|rank| ("PMIX_RANK", rank.to_string())));
        let mut actor = Actor::start("process", &mut command);
        Self { address: actor.hear(), actor }
    }

    fn order(&mut self, line: String) {
        self.actor.tell(line);
        self.actor.hear();
    }
}

/// Two hosts, the second of which has all processes but the first.
struct Site {
    processes: Vec<Process>,
    home: tempfile::TempDir,
    rig: Rig,
}

impl Site {
    fn new(size: usize, has_ranks: bool) -> Self {
        role().inspect(|_| obey());
        let (rig, home) = (Rig::new(), tempfile::tempdir().unwrap());
        let start = |rank| {
            Process::start(
                if rank == 0 { &rig.left } else { &rig.right },
                home.path(),
                has_ranks.then_some(rank),
            )
        };
        Self { processes: (0..size).map(start).collect(), home, rig }
    }

    fn order(&mut self, rank: usize, verb: &str, peer: usize, rest: &str) {
        let line = format!("{verb} {} {rest}", self.processes[peer].address);
        self.processes[rank].order(line);
    }

    fn join(&mut self) {
        let (size, folder) = (self.processes.len(), self.home.path().display());
        for (rank, process) in self.processes.iter_mut().enumerate() {
            process.actor.tell(format!("join {rank} {size} {folder}"));
        }
        self.processes.iter_mut().for_each(|process| _ = process.actor.hear());
    }

    fn weftline(&self, arguments: &str) -> Command {
        let mut command = self.rig.left.command(env!("CARGO_BIN_EXE_weftline"));
        command.args(arguments.split(' ')).env("HOME", self.home.path()).env_remove("XDG_CONFIG_HOME");
        command
    }

    /// Asks until the answer has all these, in which `*` stands for anything within a line.
    fn expect(&self, arguments: &str, sentences: &[&str]) -> String {
        let start = Instant::now();
        loop {
            let output = self.weftline(arguments).output().unwrap();
            let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
            let has = |sentence: &str, line: &str| {
                sentence.split('*').try_fold(line, |rest, part| Some(rest.split_once(part)?.1)).is_some()
            };
            if sentences.iter().all(|sentence| text.lines().any(|line| has(sentence, line))) {
                return text;
            }
            assert!(start.elapsed() < PATIENCE, "{sentences:#?} are not all in:\n{text}");
        }
    }
}

#[test]
fn a_cycle_across_hosts_is_found_with_the_message_that_has_the_wrong_tag() {
    let mut site = Site::new(4, true);
    site.order(2, "send", 3, "41");
    (0..4).for_each(|rank| site.order(rank, "recv", (rank + 3) % 4, "42 !"));
    let text = site.expect(
        "why",
        &[
            ", 4 ranks on host ",
            "- Rank 3 holds a message with tag 41 from rank 2, and waits for tag 42.",
            "- Ranks 0, 1, 2 and 3 wait for each other in a cycle, on tag 42, for * s.",
        ],
    );
    assert_eq!(text.lines().count(), 3, "{text}");

    let json: serde_json::Value = site.expect("why --json", &["\"cycle\""]).parse().unwrap();
    let job = &json["jobs"][0];
    assert_eq!(job["findings"][1]["waiting"], serde_json::json!([0, 1, 2, 3]));
    assert!(job["is_stuck"] == true && job["endpoints"].as_array().unwrap().len() == 4);
}

#[test]
fn a_stopped_or_unreachable_rank_is_named_and_the_job_goes_on_afterwards() {
    let mut site = Site::new(3, true);
    site.order(2, "send", 1, "0");
    site.order(0, "send", 1, "0");
    site.order(0, "recv", 1, "1 !");
    let line = format!("recv {} 2", site.processes[2].address);
    site.processes[1].actor.tell(line);
    site.processes[2].actor.signal("STOP");
    site.expect(
        "why",
        &[
            "Rank 1 has waited * for rank 2 on host * on tag 2. Rank 2 does not answer",
            "Behind that, rank 0 waits for rank 1 on tag 1.",
        ],
    );
    site.processes[2].actor.signal("CONT");
    site.order(2, "send", 1, "2");
    site.processes[1].actor.hear();

    site.processes[0].actor.signal("STOP");
    site.expect("why", &["is stopped, by a signal or a debugger."]);
    site.processes[0].actor.signal("CONT");
    (0..Rig::RAILS).for_each(|rail| site.rig.strike(rail, Fault::Down));
    site.expect("why", &["Rank 0 has waited * on tag 1. Rank 1 cannot be reached"]);
}

#[test]
fn a_collective_names_the_rank_that_has_not_come_and_then_the_straggler() {
    let mut site = Site::new(4, false);
    site.join();
    site.processes.iter_mut().for_each(|process| process.actor.tell("sum 117"));
    site.processes.iter_mut().for_each(|process| _ = process.actor.hear());
    [0, 1, 3].into_iter().for_each(|rank| site.processes[rank].order("lag 0 !".into()));
    let sentence = "- all_reduce 118 waits for rank 2 on host *, which last called Weftline * ago. Ranks 0, 1 and 3 have been in it for";
    assert_eq!(site.expect("why", &[sentence]).lines().count(), 2);

    site.processes[2].order("lag 60 !".into());
    site.expect("why", &["The job moves, at the pace of rank 2 on host"]);
}

#[test]
fn calls_streams_and_notifications_say_whom_they_wait_for() {
    let mut site = Site::new(7, true);
    site.order(0, "call", 1, "!");
    site.order(2, "send", 1, "0");
    site.order(3, "read", 1, "!");
    site.order(4, "write", 1, "!");
    site.order(5, "notified", 1, "!");
    site.order(6, "call", 2, "!");
    site.processes[2].order("take".into());
    site.expect(
        "why --all",
        &[
            "Rank 0 has waited * for rank 1 * to answer a call to port 7. Rank 1 has not taken it from its queue, and last called",
            "Rank 3 has waited * for rank 1 * to write to a stream of port 7.",
            "Rank 4 has waited * for rank 1 * to read a stream of port 7.",
            "Rank 5 has waited * for rank 1 * to put with notification 5.",
            "Rank 6 has waited * for rank 2 * to answer a call to port 7. Rank 2 has taken it, and its handler has not answered.",
        ],
    );
    let pending = format!("top --pending {}", site.processes[0].actor.id());
    site.expect(&pending, &["call *rank 1 on host * tcp *port 7 * 1 * s"]);
}

#[test]
fn a_server_tells_a_client_with_another_key_nothing_of_itself_or_its_other_clients() {
    let mut site = Site::new(1, true);
    let elsewhere = tempfile::tempdir().unwrap();
    site.processes.extend([1, 2].map(|rank| Process::start(&site.rig.right, elsewhere.path(), Some(rank))));
    std::fs::create_dir_all(elsewhere.path().join(".config/weftline")).unwrap();
    std::fs::write(elsewhere.path().join(".config/weftline/key"), "another").unwrap();
    site.order(0, "call", 1, "!");
    site.order(2, "call", 1, "!");
    site.order(1, "recv", 2, "4242 !");
    let text = site.expect("why --json", &["Rank 1 will not say what it does"]);
    assert!(!text.contains("tag 4242") && !text.contains("\"rank\": 2"), "{text}");
}

#[test]
fn another_user_gets_no_answer() {
    if let Some(socket) = role().filter(|role| role.starts_with(PREFIX)) {
        // SAFETY: it takes a number, and touches no memory.
        assert_eq!(unsafe { libc::setuid(hear().parse().unwrap()) }, 0);
        let socket = CredentialSocket::connect(&socket).unwrap();
        socket.send(&serde_json::to_vec(&Question::Totals).unwrap()).unwrap();
        tell("asked");
        weftline_sys::poll::wait_readable(
            [socket.as_fd()],
            Some(hear().parse().map(Duration::from_secs).unwrap()),
        )
        .unwrap();
        return tell(socket.receive(&mut [0; 16]).is_some());
    }
    if !rustix::process::geteuid().is_root() {
        // Anyone may be the users that /etc/subuid lists for them, with the uidmap package.
        let (mut unshare, test) = (Command::new("unshare"), this_test());
        unshare.args(["--map-auto", "--map-root-user"]).arg(test.get_program()).args(test.get_args());
        return Actor::start("root", &mut unshare).finish();
    }
    let mut config = weftline::Config::default();
    config.interfaces = vec!["lo".into()];
    let endpoint = SharedEndpoint::with_config(config).unwrap();
    let socket = format!("{PREFIX}.0.{}.{}", std::process::id(), endpoint.address().id());
    let [stranger, owner] = ["60001", "0"].map(|user| {
        let mut actor = Actor::start(&socket, &mut this_test());
        actor.tell(user);
        actor.hear();
        actor
    });
    // Questions are taken in turn, so the stranger's has been dealt with once the owner has an answer.
    for (mut actor, patience_s, is_answered) in [(owner, PATIENCE.as_secs(), "true"), (stranger, 0, "false")]
    {
        actor.tell(patience_s);
        assert_eq!(actor.hear(), is_answered);
        actor.finish();
    }
}

#[test]
fn many_ranks_behind_one_fit_a_screen() {
    let size = sized(48, 1000);
    let run = |ranks: std::ops::Range<usize>, folder: String| {
        weftline_sys::limits::raise_descriptor_limit(1 << 20).unwrap();
        let joined = std::sync::Barrier::new(ranks.len() + 1);
        std::thread::scope(|scope| {
            for rank in ranks {
                let (folder, joined) = (&folder, &joined);
                scope.spawn(move || {
                    let group = join(&SharedEndpoint::open().unwrap(), rank, size, folder);
                    joined.wait();
                    if rank == size - 7 { std::thread::sleep(Duration::MAX) } else { sum(&group) }
                });
            }
            joined.wait();
            tell("joined");
        })
    };
    match role().as_deref() {
        Some("first") => return run(0..1, hear()),
        Some(_) => return run(1..size, hear()),
        None => {}
    }
    let site = Site::new(0, false);
    let mut actors = [("first", &site.rig.left), ("others", &site.rig.right)]
        .map(|(role, host)| Actor::start(role, &mut host.this_test()));
    actors.iter_mut().for_each(|actor| actor.tell(site.home.path().display()));
    actors.iter_mut().for_each(|actor| _ = actor.hear());
    let (absent, last) = (size - 7, size - 1);
    let sentence = format!(
        "all_reduce 1 waits for rank {absent} on *. Ranks 0 to {} and {} to {last} have been",
        absent - 1,
        absent + 1
    );
    let text = site.expect("why", &[&format!(", {size} ranks on"), &sentence]);
    assert!(text.len() < 400, "{text}");
}

#[test]
fn metrics_come_as_text_as_a_file_and_from_a_port() {
    let mut site = Site::new(2, true);
    (0..3).for_each(|_| site.order(0, "send", 1, "1"));
    site.order(1, "send", 0, "2");
    let series = [
        "weftline_messages_total{host=*,rank=\"0\",program=*,link=\"tcp\",direction=\"sent\"} 3",
        "weftline_traffic_bytes_total{*direction=\"received\"} 8",
        "weftline_queue_depth{*queue=\"unexpected\"} 1",
        "weftline_up{*} 1",
    ];
    site.expect("metrics", &series);
    site.expect("top --json --interval 1ms", &["\"rank\":0*\"messages_sent\":3"]);

    let file = site.home.path().join("weftline.prom");
    assert!(site.weftline("metrics --output").arg(&file).status().unwrap().success());
    assert!(std::fs::read_to_string(file).unwrap().contains("# TYPE weftline_messages_total counter"));

    let mut server = site.weftline("metrics --port 9464").stdout(Stdio::piped()).spawn().unwrap();
    let mut url = [0; 29];
    server.stdout.take().unwrap().read_exact(&mut url).unwrap();
    let get = "exec 3<>/dev/tcp/127.0.0.1/9464; printf 'GET /metrics HTTP/1.0\\r\\n\\r\\n' >&3; cat <&3";
    let response = site.rig.left.command("bash").args(["-c", get]).output();
    server.kill().and_then(|()| server.wait()).unwrap();
    let response = String::from_utf8(response.unwrap().stdout).unwrap();
    assert_eq!(&url, b"http://127.0.0.1:9464/metrics");
    assert!(response.starts_with("HTTP/1.0 200") && response.contains("direction=\"sent\"} 3"), "{response}");
}
