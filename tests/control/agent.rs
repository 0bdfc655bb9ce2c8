//! An agent that keeps running while the test plays the user.

use crate::common::Shop;
use crate::harness::{Sandboxed, Talk};

/// A shell in a sandbox, which runs each line that it is sent.
pub struct Agent {
    pub talk: Talk,
    lines: usize,
}

impl Agent {
    pub fn start(shop: &Shop, flags: &[&str]) -> Self {
        let mut agent = Self { talk: Talk::piped(shop.sandbox(flags, "exec bash")), lines: 0 };
        agent.says("true");
        agent
    }

    /// The output of `line`, errors included. Warnings of veilfs itself that come meanwhile are left out.
    #[track_caller]
    pub fn says(&mut self, line: &str) -> String {
        self.lines += 1;
        let (start, end) = (format!("<{}>", self.lines), format!("</{}>", self.lines));
        self.talk.send(&format!("{{ {line}\n}} > /tmp/said 2>&1; echo \"{start}$(< /tmp/said){end}\"\n"));
        self.talk.expect(&end);
        let transcript = self.talk.transcript();
        let said = transcript.split_once(&start).unwrap().1.split_once(&end).unwrap().0;
        Vec::from_iter(said.lines().filter(|line| !line.starts_with("veilfs: warning"))).join("\n")
    }

    /// Ends the agent, and returns all that veilfs and it have printed.
    #[track_caller]
    pub fn end(mut self) -> String {
        self.talk.send("exit 0\n");
        assert_eq!(self.talk.exit_code(), Some(0), "{}", self.talk.transcript());
        self.talk.transcript()
    }
}

/// What `veilfs status --json` prints.
#[track_caller]
pub fn status(shop: &Shop) -> serde_json::Value {
    serde_json::from_str(&shop.veilfs(&["status", "--json"]).ok()).unwrap()
}

/// A line for the agent that prints what the test's server on `port` answers.
pub fn fetch(port: u16) -> String {
    format!("(exec 3<>/dev/tcp/127.0.0.1/{port} && printf 'GET / HTTP/1.0\\r\\n\\r\\n' >&3 && cat <&3)")
}
