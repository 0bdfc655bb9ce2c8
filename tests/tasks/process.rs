//! A task behaves as its command would.

use rustix::process::Signal;

use crate::common::isolated;
use crate::define;
use crate::harness::{Sandboxed, Talk, expect_nothing_left};

#[test]
fn input_output_and_exit_code_pass_through() {
    isolated(|shop| {
        define(shop, "cat; echo err >&2; exit 7", "");
        for ran in [shop.run("echo in | veilfs task job"), shop.outside("echo in | veilfs task job")] {
            assert_eq!((ran.code, ran.out.as_str(), ran.err.as_str()), (7, "in\n", "err\n"));
        }
        define(shop, "cat", "");
        shop.run("seq 200000 > /tmp/big; veilfs task job < /tmp/big | cmp - /tmp/big").ok();
        define(shop, "cat", "stdin = false");
        assert_eq!(shop.run("echo in | veilfs task job").ok(), "");
        define(shop, "exec yes", "");
        assert_eq!(shop.run("veilfs task job | head -1; echo ${PIPESTATUS[0]}").ok(), "y\n141\n");
        shop.configure("[tasks.job]\ncommand = ['no-such-program']");
        assert_eq!(shop.run("veilfs task job").fails_with("cannot start no-such-program").code, 127);
    });
}

#[test]
fn a_signal_reaches_the_task_and_a_kill_ends_it() {
    isolated(|shop| {
        define(shop, "trap 'echo stopping; exit 5' TERM; sleep 200 & echo up; wait", "");
        let start = || {
            let mut command = shop.command("veilfs");
            command.args(["task", "job"]);
            [command, shop.sandbox(&["-q"], "exec veilfs task job")]
        };
        for command in start() {
            let mut caller = Talk::piped(command);
            caller.expect("up");
            caller.signal(Signal::TERM);
            caller.expect("stopping");
            assert_eq!(caller.exit_code(), Some(5));
        }
        for command in start() {
            let mut caller = Talk::piped(command);
            caller.expect("up");
            caller.signal(Signal::KILL);
            caller.exit_code();
            expect_nothing_left();
        }
    });
}

#[test]
fn a_task_has_a_terminal_of_its_own() {
    isolated(|shop| {
        let script = r#"$| = 1; $SIG{WINCH} = sub { print `stty size` }; $SIG{INT} = sub { print "interrupted\n" };
            open T, ">/dev/tty"; syswrite T, "$ENV{STRIPE_KEY}\n"; print `stty size`; print "name? ";
            while (1) { $_ = <STDIN>; exit 3 if /quit/; print "got $_" if $_ }"#;
        shop.write("task.pl", script);
        define(shop, "exec perl task.pl", "");
        for launch in ["veilfs task job\n", "veilfs run -q -- veilfs task job\n"] {
            let mut shell = Talk::shell(shop);
            shell.send(launch);
            shell.expect("24 80\r\nname? ");
            shell.resize(30, 100);
            shell.expect("30 100");
            shell.send("\x03");
            shell.expect("interrupted");
            shell.send("\x1a");
            shell.expect("Stopped");
            shell.send("fg; echo status $?\nhello\n");
            shell.expect("got hello");
            shell.send("quit\r");
            shell.expect("status 3\r\n");
            crate::common::assert_no_secret(shell.transcript());
        }
    });
}
