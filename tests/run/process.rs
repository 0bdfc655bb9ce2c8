//! The sandbox behaves as its command would, and leaves nothing behind.

use rustix::process::Signal;

use crate::as_both_users;
use crate::common::{Shop, isolated};
use crate::harness::{Sandboxed, Talk, expect_nothing_left};

as_both_users!(
    pipes_and_exit_codes_pass_through,
    nothing_is_left_after_an_exit_or_a_kill,
    the_terminal_resizes_interrupts_and_suspends
);

fn pipes_and_exit_codes_pass_through(shop: &mut Shop) {
    let ran = shop.outside("echo in | veilfs run -q -- sh -c 'cat; echo err >&2; exit 7'");
    assert_eq!((ran.code, ran.out.as_str(), ran.err.as_str()), (7, "in\n", "err\n"));
    assert_eq!(shop.run("kill -TERM $$").code, 143);
    assert_eq!(shop.outside("veilfs run -- yes | head -1; echo ${PIPESTATUS[0]}").ok(), "y\n141\n");
    assert_eq!(shop.veilfs(&["run", "no-such-program"]).fails_with("[sandbox] read").code, 127);
    assert_eq!(shop.veilfs(&["run", "./README.md"]).code, 126);
}

fn nothing_is_left_after_an_exit_or_a_kill(shop: &mut Shop) {
    let busy = "setsid sleep 200 & while :; do cat app.yml > copy; done & echo up";
    shop.run(busy).ok();
    expect_nothing_left();
    for kill in [Talk::signal, Talk::signal_group] {
        let mut agent = Talk::piped(shop.sandbox(&["-q"], &format!("{busy}; wait")));
        agent.expect("up");
        kill(&agent, Signal::KILL);
        assert_eq!(agent.exit_code(), None);
        expect_nothing_left();
    }
}

fn the_terminal_resizes_interrupts_and_suspends(shop: &mut Shop) {
    let script = r#"$| = 1; $SIG{WINCH} = sub { print `stty size` }; $SIG{INT} = sub { print "interrupt ", ++$n, "\n" };
        $SIG{TSTP} = sub { print `cat README.md`; kill STOP => $$ }; print `tty; stty size`;
        while (1) { $_ = <STDIN>; exit 3 if /quit/; print "got $n $_" if $_ }"#;
    shop.write("agent.pl", script);
    let mut shell = Talk::shell(shop);
    shell.send("veilfs run -q -- perl agent.pl\n");
    shell.expect("/dev/console\r\n24 80");
    shell.resize(30, 100);
    shell.expect("30 100");
    shell.send("\x03");
    shell.expect("interrupt 1");
    shell.send("\x1a");
    shell.expect("# Shop");
    shell.expect("Stopped");
    shell.send("fg; echo status $?\nhello\n");
    shell.expect("got 1 hello");
    shell.send("quit\n");
    shell.expect("status 3");
}

#[test]
fn each_signal_arrives_once() {
    isolated(|shop| {
        let script = r#"exec perl -e '$| = 1; $SIG{USR1} = sub { print "signal ", ++$n, "\n" };
            $SIG{TERM} = sub { exit $n }; print "up\n"; sleep 1 while 1'"#;
        let mut agent = Talk::piped(shop.sandbox(&["-q"], script));
        agent.expect("up");
        agent.signal(Signal::USR1);
        agent.expect("signal 1");
        agent.signal_group(Signal::USR1);
        agent.expect("signal 2");
        agent.signal(Signal::TERM);
        assert_eq!(agent.exit_code(), Some(2));
    });
}

#[test]
fn ctrl_c_ends_a_loop_around_it() {
    isolated(|shop| {
        let mut shell = Talk::shell(shop);
        shell.send("bash -c 'for i in 1 2; do veilfs run -q -- sh -c \"echo round-$i; exec sleep 200\"; done'\n");
        shell.expect("round-1");
        shell.send("\x03");
        shell.expect("outer> ");
        assert!(!shell.transcript().contains("round-2"));
    });
}

#[test]
fn a_program_that_suspends_itself_stops_the_script_around_it() {
    isolated(|shop| {
        let mut shell = Talk::shell(shop);
        shell.send("sh -c \"veilfs run -q -- sh -c 'kill -TSTP 0; cat README.md'; true\"\n");
        shell.expect("Stopped");
        shell.send("fg\n");
        shell.expect("# Shop");
    });
}

#[test]
fn a_background_job_waits_for_the_terminal() {
    isolated(|shop| {
        let mut shell = Talk::shell(shop);
        shell.send("set -b; veilfs run -q -- sh -c 'read line; echo got $line' &\n");
        shell.expect("Stopped");
        shell.send("fg; echo status $?\nhello\n");
        shell.expect("got hello");
        shell.expect("status 0");
    });
}

#[test]
fn a_shell_inside_has_job_control_and_gives_the_terminal_back() {
    isolated(|shop| {
        let mut shell = Talk::shell(shop);
        shell.send(
            "sh -c 'veilfs run -q -- env PS1=in\"ner> \" bash --norc -i; echo back-$?; read line; echo got $line'\n",
        );
        shell.expect("inner> ");
        shell.send("sh -c 'echo job-$((1+1)); exec sleep 200'\n");
        shell.expect("job-2");
        shell.send("\x1a");
        shell.expect("Stopped");
        shell.expect("inner> ");
        shell.send("kill -9 %1; kill -9 $$\n");
        shell.expect("back-137");
        shell.send("hello\n");
        shell.expect("got hello");
    });
}

#[test]
fn an_ignored_signal_stays_ignored() {
    isolated(|shop| assert_eq!(shop.outside("nohup veilfs run -- sh -c 'kill -HUP $$; echo alive'").ok(), "alive\n"));
}

#[test]
fn runs_of_one_project_can_start_together() {
    isolated(|shop| {
        let script = "for i in 1 2 3 4; do veilfs run -q --agent claude -- cat README.md & done; wait";
        let ran = shop.outside(script);
        assert_eq!((ran.out, ran.err), ("# Shop\n".repeat(4), String::new()));
    });
}
