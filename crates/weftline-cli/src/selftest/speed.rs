//! How fast a link is between two hosts, and what it could be.

use std::collections::VecDeque;
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use weftline::{Header, Level};

use super::side::{DATA, Side, pattern};

const LEN: usize = 1 << 20;
const IN_FLIGHT: usize = 8;
const TIME: Duration = Duration::from_millis(300);
const LAST: u64 = 1;
const PERFTEST: &str = "ib_write_bw";

/// Half of the median round trip of 8 bytes, in microseconds.
pub fn latency(side: &mut Side) -> Result<f64> {
    let mut trips = Vec::new();
    for _ in 0..500 {
        let start = Instant::now();
        if side.leads {
            side.endpoint.send(side.peer, DATA, &[0; 8])?;
        }
        side.endpoint.recv(DATA, &mut [0; 8])?;
        if !side.leads {
            side.endpoint.send(side.peer, DATA, &[0; 8])?;
        }
        trips.push(start.elapsed());
    }
    trips.sort_unstable();
    Ok(trips[trips.len() / 2].as_secs_f64() * 1e6 / 2.0)
}

/// Gigabits a second from this side to the other, which meanwhile runs [`take_stream`].
pub fn give_stream(side: &mut Side) -> Result<f64> {
    let header = Header::tag(DATA).level(Level::Delivered);
    let mut sends = VecDeque::from_iter(
        (0..IN_FLIGHT).map(|_| side.endpoint.start_send(side.peer, header, pattern(0, LEN))),
    );
    let (mut start, mut count) = (Instant::now(), 0);
    while let Some(send) = sends.pop_front() {
        let finished = side.endpoint.wait(send)?;
        finished.result?;
        count += 1;
        // The first use of each buffer registers it.
        if count == IN_FLIGHT {
            start = Instant::now();
        }
        if count <= 2 * IN_FLIGHT || start.elapsed() < TIME {
            sends.push_back(side.endpoint.start_send(side.peer, header, finished.buffer));
        }
    }
    let seconds = start.elapsed().as_secs_f64();
    (0..IN_FLIGHT).try_for_each(|_| side.endpoint.send(side.peer, Header::tag(DATA).data(LAST), &[]))?;
    Ok(((count - IN_FLIGHT) * LEN * 8) as f64 / seconds / 1e9)
}

pub fn take_stream(side: &mut Side) -> Result<()> {
    let mut receives =
        VecDeque::from_iter((0..IN_FLIGHT).map(|_| side.endpoint.start_recv(DATA, vec![0; LEN])));
    while let Some(receive) = receives.pop_front() {
        let finished = side.endpoint.wait(receive)?;
        if finished.result?.is_some_and(|envelope| envelope.data == Some(LAST)) {
            ensure!(finished.buffer.into_vec() == pattern(0, LEN), "the stream brought other bytes");
        } else {
            receives.push_back(side.endpoint.start_recv(DATA, finished.buffer));
        }
    }
    Ok(())
}

/// One end of `ib_write_bw`, which is ended if it is dropped.
pub struct Perftest(Option<Child>);

impl Perftest {
    /// On a port such as `mlx5_0:1`. `None` if it is not installed.
    fn start(port: &str, gid: Option<u32>, socket: u16, server: Option<&str>) -> Option<Self> {
        let (device, number) = port.rsplit_once(':')?;
        let mut command = Command::new("timeout");
        command.args([
            "30",
            PERFTEST,
            "--ib-dev",
            device,
            "--ib-port",
            number,
            "--port",
            &socket.to_string(),
        ]);
        command.args([
            "--size",
            &LEN.to_string(),
            "--iters",
            "64",
            "--tx-depth",
            "8",
            "--noPeak",
            "--CPU-freq",
            "--report_gbits",
        ]);
        command
            .args(gid.map(|gid| format!("--gid-index={gid}")))
            .args(server.into_iter().flat_map(|host| ["--", host]));
        Some(Self(Some(
            command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().ok()?,
        )))
    }

    /// Also returns the TCP port at which it will wait.
    pub fn serve(port: &str, gid: Option<u32>) -> Option<(Self, u16)> {
        Command::new(PERFTEST).arg("--version").output().ok()?;
        let socket = TcpListener::bind(("0.0.0.0", 0)).ok()?.local_addr().ok()?.port();
        Some((Self::start(port, gid, socket, None)?, socket))
    }

    /// Gigabits a second to a server. That does not say when it is ready, so this tries a few times.
    pub fn measure(port: &str, gid: Option<u32>, (host, socket): (&str, u16)) -> Option<f64> {
        (0..5).find_map(|_| {
            std::thread::sleep(Duration::from_millis(300));
            let output = Self::start(port, gid, socket, Some(host))?.0.take()?.wait_with_output().ok()?;
            let text = String::from_utf8_lossy(&output.stdout).into_owned();
            let row = text.lines().find(|line| line.split_whitespace().next() == Some(&LEN.to_string()))?;
            row.split_whitespace().nth(3)?.parse().ok()
        })
    }
}

impl Drop for Perftest {
    fn drop(&mut self) {
        if let Some(mut child) = self.0.take() {
            // `timeout` passes this signal on.
            let _ = weftline_sys::process::terminate(&mut child);
            let _ = child.wait();
        }
    }
}
