//! Kernels that lack a layer. `tests/install/kernels.sh` boots real ones; these tests take the layer away.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener};

use crate::as_both_users;
use crate::common::{Shop, assert_no_secret, isolated, token};
use crate::harness::{Sandboxed, expect_nothing_left};
use crate::refusals::without;

as_both_users!(
    without_landlock_the_hosts_abstract_sockets_are_still_shut,
    without_landlock_its_own_sockets_work,
    without_landlock_a_redirected_file_gives_no_more_than_its_descriptor
);

/// Runs the rest of its arguments under a seccomp listener that is asked nothing, as WSL2's mirrored networking does.
pub fn under_a_listener() -> String {
    format!(
        r#"perl -e 'syscall({}, 38, 1, 0, 0, 0); $allow = pack("SCCL", 6, 0, 0, 0x7fff0000); $program = pack("Sx6P", 1, $allow);
            syscall({}, 1, 8, $program) > 0 or die $!; system @ARGV; exit $? >> 8'"#,
        libc::SYS_prctl,
        libc::SYS_seccomp
    )
}

fn without_landlock_the_hosts_abstract_sockets_are_still_shut(shop: &mut Shop) {
    let _stream = UnixListener::bind_addr(&SocketAddr::from_abstract_name("stream").unwrap()).unwrap();
    let _datagram = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name("datagram").unwrap()).unwrap();
    let script = r#"
from socket import *
def attempt(call):
    try:
        call()
        print("open", end=" ")
    except ConnectionRefusedError:
        print("shut", end=" ")
attempt(lambda: socket(AF_UNIX).connect("\0stream"))
for kind in SOCK_DGRAM, SOCK_RAW:
    attempt(lambda: socket(AF_UNIX, kind).sendto(b"x", "\0datagram"))
    attempt(lambda: socketpair(AF_UNIX, kind)[0].connect("\0datagram"))
"#;
    shop.write("reach.py", script);
    without(libc::SYS_landlock_create_ruleset);
    assert_eq!(shop.outside("/usr/bin/python3 reach.py").ok(), "open ".repeat(5));
    let ran = shop.veilfs(&["run", "/usr/bin/python3", "reach.py"]);
    assert_eq!(ran.err.matches("no Landlock").count(), 1, "{ran}");
    assert_eq!(ran.ok(), "shut ".repeat(5));
    expect_nothing_left();
}

fn without_landlock_its_own_sockets_work(shop: &mut Shop) {
    let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let script = r#"
import fcntl, os, struct, sys
from socket import *
for name in "/tmp/s", "\0own":
    server, client = socket(AF_UNIX), socket(AF_UNIX)
    server.bind(name), server.listen(), client.connect(name)
    assert struct.unpack("3i", server.accept()[0].getsockopt(SOL_SOCKET, SO_PEERCRED, 12))[0] == os.getpid()
one, other = socketpair(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK)
one.send(b"x")
assert other.recv(1) == b"x" and not os.get_blocking(one.fileno()) and fcntl.fcntl(other, fcntl.F_GETFD)
create_connection(("127.0.0.1", sys.argv[1]))
"#;
    shop.write("own.py", script);
    without(libc::SYS_landlock_create_ruleset);
    let port = server.local_addr().unwrap().port();
    assert!(shop.run(&format!("/usr/bin/python3 own.py {port}; veilfs explain .env")).ok().contains("empt"));
}

fn without_landlock_a_redirected_file_gives_no_more_than_its_descriptor(shop: &mut Shop) {
    without(libc::SYS_landlock_create_ruleset);
    shop.outside(&format!("echo {} > ../out; echo input > ../in", token())).ok();
    let inner = "cat; echo two >&2; dd if=/dev/fd/5 iflag=nonblock status=none 5>&1 of=copy 2>&-; echo x > /dev/stdin";
    let script = format!("veilfs run -q -- sh -c '{inner}' < ../in >> ../out 2>&1; cat ../in copy");
    let seen = shop.outside(&script).ok();
    assert!(seen.starts_with("input\n"), "{seen}");
    assert_no_secret(seen);
    let written =
        "veilfs run -q -- sh -c 'cat; echo two >&2; seq 50000' < ../in > ../out 2>&1; sed -n '1,3p;$p' ../out";
    assert_eq!(shop.outside(written).ok(), "input\ntwo\n1\n50000\n");
}

#[test]
fn a_landlock_that_claims_more_than_it_has_is_used_as_far_as_it_goes() {
    isolated(|shop| {
        // RHEL 9 reports version 6, and refuses the scope for signals.
        let library = r#"
            #define _GNU_SOURCE
            #include <dlfcn.h>
            #include <errno.h>
            #include <sys/syscall.h>
            long syscall(long number, long *a, long b, long c, long d, long e, long f) {
                long (*real)(long, ...) = dlsym(RTLD_NEXT, "syscall");
                if (number == SYS_landlock_create_ruleset && a && a[2] & 2) return errno = EINVAL, -1;
                return real(number, a, b, c, d, e, f);
            }"#;
        shop.write("../rhel.c", library);
        shop.own_system(&["/etc", "/usr"]);
        shop.outside("cc -shared -fPIC -o /usr/lib/rhel.so ../rhel.c; echo /usr/lib/rhel.so > /etc/ld.so.preload").ok();
        let ran = shop.veilfs(&["run", "echo", "ran"]);
        assert!(ran.err.contains("an old Landlock, so the command can signal"), "{ran}");
        assert_eq!(ran.ok(), "ran\n");
        assert!(shop.veilfs(&["doctor"]).ok().contains("an old Landlock"));
    });
}

#[test]
fn doctor_succeeds_exactly_when_a_run_does() {
    isolated(|shop| {
        let expect = |prefix: &str, works: bool| {
            let [run, doctor] =
                ["run true", "doctor"].map(|command| shop.outside(&format!("{prefix} veilfs {command}")));
            assert_eq!((run.code == 0, doctor.code == 0), (works, works), "{run}\n{doctor}");
        };
        without(libc::SYS_landlock_create_ruleset);
        without(libc::SYS_ptrace);
        expect("", true);
        expect(&under_a_listener(), false);
        shop.write("veilfs.toml", "[network]\nallow = []");
        expect(&under_a_listener(), true);
        shop.write("veilfs.toml", "[commands]\nallow = []");
        expect("", false);
        shop.write("veilfs.toml", "[comands]");
        expect("", false);
    });
}

#[test]
fn where_apparmor_restricts_namespaces_the_error_has_the_command() {
    isolated(|shop| {
        let setting = "apparmor_restrict_unprivileged_userns";
        shop.outside(&format!(
            "mkdir ../kernel; echo 1 > ../kernel/{setting}; mount --bind ../kernel /proc/sys/kernel"
        ))
        .ok();
        without(libc::SYS_unshare);
        shop.run("true")
            .fails_with(&format!("sudo {}/bin/veilfs doctor --install-apparmor-profile", shop.dir.display()));
    });
}
