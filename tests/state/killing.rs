//! A daemon can be killed at any moment, and its view can then be cleared and mounted again.

use std::fs::{self, File};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use rustix::mount::UnmountFlags;
use rustix::process::Signal;

use crate::as_both_users;
use crate::common::{Ran, Shop, eventually};
use crate::harness::{Sandboxed, Talk, expect_nothing_left, processes};

const KILLS: u32 = 12;

/// Keeps changing names in `busy/`, and a large file there.
const OUTSIDE_LOAD: &str = r#"perl -e '$| = 1; chdir "busy"; print "going\n"; for (;;) {
    open F, "+<", "large"; print F "some"; close F; select undef, undef, undef, 0.001;
    if (++$n % 10 == 0) { open F, ">", "f"; close F; rename "f", "g"; mkdir "d"; rmdir "d"; unlink "g" } }'"#;

/// Keeps reading that file, and changing the same names.
const INSIDE_LOAD: &str = r#"perl -e '$| = 1; chdir "busy"; for (;;) {
    open F, "<", "large" or exit; read F, $x, 1e6; print "going\n" if ++$n == 1;
    if ($n % 10 == 0) { open F, ">", "f"; print F "x"; close F; rename "f", "g"; mkdir "d"; rmdir "d" } }'"#;

const PREPARE_LOAD: &str = "mkdir busy; yes some text | head -c 1000000 > busy/large";

/// Set for a process of this test program that embeds the library.
const EMBEDDED: &str = "VEILFS_TEST_EMBEDDED";

as_both_users!(
    a_mount_dies_whenever_it_is_killed,
    a_sandbox_dies_whenever_it_is_killed,
    a_program_that_waits_on_its_own_view_dies_when_it_is_killed,
    a_view_is_cleared_after_all_its_processes_were_killed,
    no_command_waits_for_a_daemon_that_does_not_answer,
);

/// A process group that is killed when this is dropped.
struct Load(Talk);

impl Load {
    fn start(shop: &Shop, dir: &std::path::Path) -> Self {
        let (mut command, load) = (shop.command("sh"), if dir == shop.real { OUTSIDE_LOAD } else { INSIDE_LOAD });
        command.args(["-c", &format!("cd \"$0\" && exec {load}")]).arg(dir);
        let mut load = Self(Talk::piped(command));
        load.0.expect("going");
        load
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        let _ = rustix::process::kill_process_group(rustix::process::Pid::from_child(&self.0.child), Signal::KILL);
        let _ = self.0.child.wait();
    }
}

/// Whether the killed `daemon` ends. If not, the view's connection is broken by force, so that the test can go on.
fn dies(shop: &Shop, daemon: &mut Child) -> bool {
    let began = Instant::now();
    while daemon.try_wait().unwrap().is_none() {
        if began.elapsed() > Duration::from_secs(3) {
            let _ = rustix::mount::unmount(&shop.view, UnmountFlags::FORCE);
            return false;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    true
}

/// The state letter of each thread of `daemon` whose name starts with `name`.
fn thread_states(daemon: &Talk, name: &str) -> Vec<char> {
    let threads = fs::read_dir(format!("/proc/{}/task", daemon.child.id())).unwrap().flatten();
    let stats = threads.filter_map(|thread| fs::read_to_string(thread.path().join("stat")).ok());
    stats.filter_map(|stat| stat.split_once(&format!("({name}"))?.1.split_once(") ")?.1.chars().next()).collect()
}

fn mount_command(shop: &Shop) -> Command {
    let mut command = shop.command("veilfs");
    command.arg("mount").arg(&shop.real).arg(&shop.view);
    command
}

fn started(command: Command) -> Talk {
    let mut daemon = Talk::piped(command);
    daemon.expect("audit log");
    daemon
}

fn embedding_command(shop: &Shop) -> Command {
    let program = shop.dir.join("bin/embedding");
    if !program.exists() {
        fs::write(&program, "").unwrap();
        rustix::mount::mount_bind(std::env::current_exe().unwrap(), &program).unwrap();
    }
    let mut command = shop.command(program);
    command.args(["--exact", "killing::embedding", "--nocapture"]).env(EMBEDDED, &shop.view);
    command
}

/// The program of [`embedding_command`]. As a test of its own, it checks that a mount leaves no process behind.
#[test]
fn embedding() {
    let Some(view) = std::env::var_os(EMBEDDED) else {
        return crate::common::isolated(|shop| {
            let before = processes().len();
            drop(veilfs::Mount::new(&shop.real, &shop.view, &Default::default()).unwrap());
            assert_eq!(processes().len(), before);
        });
    };
    let mount = veilfs::Mount::new(".", &view, &Default::default()).unwrap();
    println!("{}", mount.summary());
    // The test holds this lock outside, so the request waits in the view for as long as the program lives.
    File::open(std::path::Path::new(&view).join("README.md")).unwrap().lock().unwrap();
}

/// Starts a daemon again and again while the project changes outside, and has `kill` end it under load.
fn kill_again_and_again(shop: &Shop, start: impl Fn() -> (Talk, Option<Load>), kill: impl Fn(&Talk)) {
    shop.outside(PREPARE_LOAD).ok();
    let _outside = Load::start(shop, &shop.real);
    let mut random = fastrand::Rng::with_seed(1);
    let mut stuck = 0;
    for round in 0..KILLS {
        let (mut daemon, inside) = start();
        std::thread::sleep(Duration::from_millis(random.u64(0..20)));
        // The worst moment is when the daemon waits for a kernel lock that a request holds.
        let began = Instant::now();
        while !thread_states(&daemon, "notify").contains(&'D') && began.elapsed() < Duration::from_millis(300) {
            std::thread::sleep(Duration::from_micros(200));
        }
        if round % 3 == 0 {
            daemon.signal(Signal::TERM);
            std::thread::sleep(Duration::from_micros(random.u64(0..500)));
        }
        kill(&daemon);
        stuck += u32::from(!dies(shop, &mut daemon.child));
        drop(inside);
    }
    assert_eq!(stuck, 0, "of {KILLS} killed daemons, these did not end");
}

fn assert_view_works_again(shop: &Shop) {
    shop.mount();
    assert_eq!(shop.inside("cat conf/dev.txt").ok(), "dev\n");
    shop.unmount();
    expect_nothing_left();
    eventually("no sentry is left", || sentries().is_empty());
}

fn sentries() -> Vec<u32> {
    processes().into_iter().filter(|(_, line)| line.starts_with("fuse-sentry")).map(|(pid, _)| pid).collect()
}

fn a_mount_dies_whenever_it_is_killed(shop: &mut Shop) {
    let start = || (started(mount_command(shop)), Some(Load::start(shop, &shop.view)));
    kill_again_and_again(shop, start, |daemon| daemon.signal_group(Signal::KILL));
    assert_view_works_again(shop);
}

fn a_sandbox_dies_whenever_it_is_killed(shop: &mut Shop) {
    let start = || {
        let mut agent = Talk::piped(shop.sandbox(&["-q"], INSIDE_LOAD));
        agent.expect("going");
        (agent, None)
    };
    kill_again_and_again(shop, start, |host| host.signal(Signal::KILL));
    assert_view_works_again(shop);
}

fn a_program_that_waits_on_its_own_view_dies_when_it_is_killed(shop: &mut Shop) {
    let held = File::open(shop.real.join("README.md")).unwrap();
    held.lock().unwrap();
    let start = || (started(embedding_command(shop)), Some(Load::start(shop, &shop.view)));
    kill_again_and_again(shop, start, |program| program.signal_group(Signal::KILL));
    assert_view_works_again(shop);
}

/// This is how a service manager ends a service.
fn a_view_is_cleared_after_all_its_processes_were_killed(shop: &mut Shop) {
    shop.outside(PREPARE_LOAD).ok();
    let mut daemon = started(mount_command(shop));
    let loads = [Load::start(shop, &shop.real), Load::start(shop, &shop.view)];
    let [sentry] = sentries()[..] else { panic!("{:?}", processes()) };
    shop.outside(&format!("kill -9 {sentry} {}", daemon.child.id())).ok();
    shop.unmount();
    drop(loads);
    assert!(dies(shop, &mut daemon.child));
    assert_view_works_again(shop);
}

fn no_command_waits_for_a_daemon_that_does_not_answer(shop: &mut Shop) {
    let mut stopped = started(mount_command(shop));
    stopped.signal(Signal::STOP);
    eventually("the daemon has stopped", || thread_states(&stopped, "fuser-").iter().all(|&state| state == 'T'));
    let briefly = |words: &str| Ran::of(shop.command("sh").args(["-c", &format!("timeout -s KILL 15 veilfs {words}")]));
    briefly("mount --background . ../safe/").fails_with("does not answer; run `veilfs unmount`");
    briefly("unmount ../safe/").ok();

    // When the old daemon ends, it leaves the new view alone.
    shop.mount();
    stopped.signal(Signal::TERM);
    stopped.signal(Signal::CONT);
    stopped.exit_code();
    assert_eq!(shop.inside("cat conf/dev.txt").ok(), "dev\n");
    shop.unmount();
}
