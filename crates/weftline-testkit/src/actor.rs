//! The running test as a child process, and lines of text between it and its parent.

use std::fmt::Display;
use std::io::{BufRead, BufReader, Write};
#[cfg(unix)]
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::Duration;

use crate::Network;
use crate::harness::test_arguments;

/// How long a test waits for something that should happen at once, on a machine that may be busy.
pub const PATIENCE: Duration = Duration::from_secs(120);

const ROLE_VARIABLE: &str = "TESTKIT_ROLE";
/// Sets a child's own words apart from the test harness's output.
const MARK: &str = "@parent ";

/// The role that this process was started in, or `None` in the test proper.
pub fn role() -> Option<String> {
    std::env::var(ROLE_VARIABLE).ok()
}

/// In a child: sends one line to the parent.
pub fn tell(line: impl Display) {
    println!("{MARK}{line}");
}

/// In a child: waits for the parent's next line.
pub fn hear() -> String {
    std::io::stdin().lines().next().expect("the parent has gone").unwrap()
}

/// A command that runs the calling test again; see [`Actor::start`].
pub fn this_test() -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(test_arguments());
    command
}

/// Runs `body` in a child process, as root of a host of its own that has only loopback.
pub fn isolated(body: impl FnOnce()) {
    if role().is_some() {
        body();
        return tell("passed");
    }
    let host = Network::new().host();
    let mut child = Actor::start("isolated", &mut host.this_test());
    assert_eq!(child.hear(), "passed");
    child.finish();
}

/// A child process that plays a role. Dropping it kills it with SIGKILL.
pub struct Actor {
    role: String,
    child: Child,
    input: ChildStdin,
    lines: Receiver<String>,
}

impl Actor {
    /// Starts `command`, in which [`role`] returns `role`.
    pub fn start(role: &str, command: &mut Command) -> Self {
        command.env(ROLE_VARIABLE, role).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let input = child.stdin.take().unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        let (sender, lines) = channel();
        std::thread::spawn(move || {
            for line in output.lines().map_while(Result::ok) {
                if let Some((_, words)) = line.split_once(MARK) {
                    let _ = sender.send(words.to_owned());
                }
            }
        });
        Self { role: role.to_owned(), child, input, lines }
    }

    /// The child's process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Sends one line to the child.
    pub fn tell(&mut self, line: impl Display) {
        let sent = self.input.write_all(format!("{line}\n").as_bytes());
        sent.unwrap_or_else(|error| panic!("{} has gone: {error}", self.role));
    }

    /// Waits for the child's next line, for at most [`PATIENCE`].
    pub fn hear(&mut self) -> String {
        match self.lines.recv_timeout(PATIENCE) {
            Ok(line) => line,
            Err(RecvTimeoutError::Timeout) => panic!("{} said nothing for {PATIENCE:?}", self.role),
            Err(RecvTimeoutError::Disconnected) => panic!("{} ended with {:?}", self.role, self.child.wait()),
        }
    }

    /// Sends the child a signal, named as for `kill -s`: `STOP`, `CONT`, `KILL`.
    pub fn signal(&self, name: &str) {
        let status = Command::new("sh").args(["-c", &format!("kill -s {name} {}", self.id())]).status();
        assert!(status.unwrap().success(), "could not send {name} to {}", self.role);
    }

    /// Kills the child with SIGKILL, and checks that it had not failed before that.
    #[cfg(unix)]
    pub fn kill(mut self) {
        self.child.kill().unwrap();
        let status = self.child.wait().unwrap();
        assert_eq!(status.signal(), Some(9), "{} had ended with {status}", self.role);
    }

    /// Waits for the child to end, for at most [`PATIENCE`], and checks that it passed.
    pub fn finish(mut self) {
        let status = self.end();
        assert!(status.success(), "{} ended with {status}", self.role);
    }

    /// Waits in the same way, and returns the signal that ended it, if one did.
    #[cfg(unix)]
    pub fn death(mut self) -> Option<i32> {
        self.end().signal()
    }

    fn end(&mut self) -> std::process::ExitStatus {
        match self.lines.recv_timeout(PATIENCE) {
            Ok(line) => panic!("{} said {line:?}, which nobody heard", self.role),
            Err(RecvTimeoutError::Timeout) => panic!("{} did not end in {PATIENCE:?}", self.role),
            Err(RecvTimeoutError::Disconnected) => {}
        }
        self.child.wait().unwrap()
    }
}

impl Drop for Actor {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
