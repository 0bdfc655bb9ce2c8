//! Being traced changes nothing else about a process.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};

use crate::common::{eventually, isolated};
use crate::harness::Talk;
use crate::{agent, sandboxed};

const LIST: &str = "commands.allow = ['^sleep ', '^grep ']";

#[test]
fn exit_codes_and_signals_pass_through() {
    isolated(|shop| {
        assert_eq!(agent(shop, LIST, "exit 7").code, 7);
        assert_eq!(agent(shop, LIST, "grep -q absent README.md").code, 1);
        let script = "trap 'echo usr1' USR1; trap 'echo realtime' RTMIN+3; kill -USR1 $$; kill -RTMIN+3 $$
                      sh -c 'kill -TERM $$'; echo $?; sh -c 'kill -TRAP $$'; echo $?";
        assert_eq!(agent(shop, LIST, &format!("ulimit -c 0; {script}")).ok(), "usr1\nrealtime\n143\n133\n");
    });
}

#[test]
fn a_stopped_job_stays_stopped_until_it_is_continued() {
    isolated(|shop| {
        let script = "set -m; sh -c 'kill -STOP $$; echo continued' & wait $!
                      echo stopped $?; sleep 0.2; echo continuing; fg > /dev/null";
        assert_eq!(agent(shop, LIST, script).ok(), "stopped 147\ncontinuing\ncontinued\n");
    });
}

#[test]
fn veilfs_stops_and_goes_on_with_a_traced_agent() {
    isolated(|shop| {
        shop.write("veilfs.toml", LIST);
        let mut shell = Talk::shell(shop);
        shell.send("veilfs run -q -- bash -c 'kill -TSTP 0; cat README.md'\n");
        shell.expect("Stopped");
        shell.send("fg\n");
        shell.expect("refused `cat README.md`");
    });
}

#[test]
fn a_shell_is_traced_and_an_allowed_command_is_not() {
    isolated(|shop| {
        let out = agent(shop, LIST, "grep -h TracerPid /proc/$$/status /proc/self/status; true").ok();
        assert_eq!(out, "TracerPid:\t1\nTracerPid:\t0\n");
    });
}

#[test]
fn a_refusal_that_cannot_be_written_stalls_nothing_else() {
    isolated(|shop| {
        let script = "cat README.md 2>&-; echo $?
                      { printf '%65536s' ''; cat README.md 2>&1; } | { sleep 0.2; grep -c refused; }";
        assert_eq!(agent(shop, LIST, script).ok(), "126\n1\n");
    });
}

#[test]
fn the_agent_cannot_end_the_tracer_and_does_not_outlive_it() {
    isolated(|shop| {
        let script = "kill -KILL 1; kill -STOP 1; cat README.md; echo $?; sleep 201 & while :; do sleep 1; done";
        let mut run = sandboxed(shop, LIST).args(["bash", "-c", script]).stdout(Stdio::piped()).spawn().unwrap();
        assert_eq!(BufReader::new(run.stdout.take().unwrap()).lines().next().unwrap().unwrap(), "126");

        // This /proc shows the test's own processes alone.
        let of_each = |file: &str| -> Vec<String> {
            let processes = fs::read_dir("/proc").unwrap().map(|entry| entry.unwrap().path().join(file));
            processes.filter_map(|file| fs::read_to_string(file).ok()).collect()
        };
        let sleeping = || of_each("cmdline").iter().any(|line| line == "sleep\x00201\0");
        eventually("an allowed command runs", sleeping);
        let tracer = of_each("status")
            .concat()
            .lines()
            .find_map(|line| Pid::from_raw(line.strip_prefix("TracerPid:\t")?.parse().unwrap()));
        kill_process(tracer.unwrap(), Signal::KILL).unwrap();
        assert!(!run.wait().unwrap().success());
        eventually("all that the agent started has ended", || !sleeping());
    });
}
