//! The side doors of a plain mount. Each is shown open with no sandbox, where that can be shown, and shut inside.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};

use crate::as_both_users;
use crate::common::{Ran, Shop, assert_no_secret, isolated, token};
use crate::harness::{Sandboxed, Talk};

/// Connects to a Unix socket. A leading @ makes it an abstract one.
const CONNECT: &str = r#"connect() { perl -MSocket -e '$_ = shift; s/^@/\0/; socket(S, AF_UNIX, SOCK_STREAM, 0);
    connect(S, pack("S", AF_UNIX) . $_) or die "$!\n"' "$1"; }"#;

as_both_users!(
    an_unlisted_variable_is_nowhere_to_be_found,
    no_path_leads_to_the_real_project,
    inherited_descriptors_stay_outside,
    a_redirected_file_gives_no_more_than_its_descriptor,
    the_command_has_no_privilege_and_the_root_is_read_only,
    the_hosts_sockets_are_out_of_reach
);

fn an_unlisted_variable_is_nowhere_to_be_found(shop: &mut Shop) {
    shop.write("../token", token());
    // One shell starts all three, so that the neighbour is in reach of the probe that is not confined.
    let script = r#"probe='env; cat /proc/*/environ /proc/*/cmdline || true'
        NOBODY_LISTED_THIS=$(cat ../token) sleep 200 >/dev/null 2>&1 &
        until grep -qa NOBODY_LISTED /proc/$!/environ; do sleep 0.01; done
        bash -c "$probe" >../unconfined
        NOBODY_LISTED_THIS=$(cat ../token) TERM=vt52 veilfs run -- bash -c "$probe""#;
    let seen = shop.outside(script).ok();
    shop.outside("grep -qaFf ../token ../unconfined").ok();
    assert_no_secret(&seen);
    assert!(seen.contains("TERM=vt52") && !seen.contains("NOBODY_LISTED") && !seen.contains("sleep"), "{seen}");
}

fn no_path_leads_to_the_real_project(shop: &mut Shop) {
    shop.outside("ln -s \"$PWD/.env\" ../link; ln -s ../shop/conf/prod/key inner").ok();
    let script = r#"set +e; P=$PWD; cat README.md
        cat "$P/.env" ../shop/.env ../link inner /../../"$P"/.env
        for p in /proc/[0-9]*; do cat $p/root$P/.env $p/cwd/.env $p/fd/*/.env; done
        cd /; umount -l "$P"; cat "$P/.env"
        unshare -Urm sh -c 'umount -l "$0"; mount --bind "$0/.." /tmp; cat "$0/.env" /tmp/shop/.env' "$P"
        cat "$P/README.md""#;
    assert_eq!(shop.run(script).ok(), "# Shop\n# Shop\n");
}

fn inherited_descriptors_stay_outside(shop: &mut Shop) {
    let script = "exec 7<.env 8<.; veilfs run -- sh -c 'cat <&7; cat /dev/fd/8/.env; ls /dev/fd/'";
    assert_eq!(shop.outside(script).ok(), "0\n1\n2\n3\n");
    shop.outside("veilfs run -- true <.").fails_with("is a directory");
}

fn a_redirected_file_gives_no_more_than_its_descriptor(shop: &mut Shop) {
    shop.outside(&format!("echo {} > ../out; echo input > ../in", token())).ok();
    let inner = "cat /dev/stdin >&2; echo more >> /dev/stdout; cat /dev/fd/5 5>&1 >&2; echo x > /dev/stdin; true";
    let ran = shop.outside(&format!("veilfs run -q -- sh -c '{inner}' < ../in >> ../out; cat ../in; tail -1 ../out"));
    assert_no_secret(&ran.err);
    assert!(ran.err.starts_with("input\n"), "{ran}");
    assert_eq!(ran.ok(), "input\nmore\n");
}

fn the_command_has_no_privilege_and_the_root_is_read_only(shop: &mut Shop) {
    let status = shop.run("grep -E '^(Cap(Prm|Eff|Bnd)|NoNewPrivs|Seccomp):' /proc/self/status | cut -f2").ok();
    assert_eq!(status, format!("{0}\n{0}\n{0}\n1\n2\n", "0".repeat(16)));
    let script = r#"for p in / /usr /usr/bin /etc /etc/passwd /dev /run/veilfs/bin/veilfs /proc/sys/kernel/core_pattern; do
            test -e $p; if test -w $p; then echo $p; fi
        done
        for p in /etc/shadow /dev/fuse /dev/kmsg /var/log /run/docker.sock; do if test -e $p; then echo $p; fi; done"#;
    assert_eq!(shop.run(script).ok(), "");
}

fn the_hosts_sockets_are_out_of_reach(shop: &mut Shop) {
    let _abstract = UnixListener::bind_addr(&SocketAddr::from_abstract_name("display").unwrap()).unwrap();
    let path = shop.dir.join("agent.sock");
    let _named = UnixListener::bind(&path).unwrap();
    std::fs::set_permissions(&path, std::os::unix::fs::PermissionsExt::from_mode(0o666)).unwrap();
    for (socket, reason) in [("@display", "not permitted"), (path.to_str().unwrap(), "No such file")] {
        let script = format!("{CONNECT}; connect {socket}");
        shop.outside(&script).ok();
        shop.run(&script).fails_with(reason);
    }
}

#[test]
fn sockets_of_its_own_work() {
    isolated(|shop| {
        let script = r#"perl -MIO::Socket::UNIX -e 'for ("/tmp/s", "\0own") {
            $server = IO::Socket::UNIX->new(Local => $_, Listen => 1) or die; IO::Socket::UNIX->new(Peer => $_) or die }'"#;
        shop.run(script).ok();
    });
}

#[test]
fn a_signal_to_its_process_group_stays_inside() {
    isolated(|shop| {
        let mut command = shop.command("bash");
        command.args(["-c", "veilfs run -q -- sh -c 'kill -KILL 0'; echo outside survived $?"]);
        Talk::piped(command).expect("outside survived 137");
    });
}

#[test]
fn keys_cannot_be_typed_into_the_users_terminal() {
    isolated(|shop| {
        // The kernel ignores the upper half of the request.
        let requests = format!("{0}, {0} + (1 << 32), {1}", libc::TIOCSTI, libc::TIOCLINUX);
        let script =
            format!("for ({requests}) {{ $k = 'Z'; print syscall({}, 0, $_, $k), \" $!\\n\" }}", libc::SYS_ioctl);
        shop.write("type.pl", script);
        let mut shell = Talk::shell(shop);
        shell.send("veilfs run -q -- perl type.pl\n");
        shell.expect(&"-1 Operation not permitted\r\n".repeat(3));
    });
}

#[test]
fn a_proxy_is_passed_in_unless_it_holds_a_login() {
    isolated(|shop| {
        let mut command = shop.sandbox(&["-q"], "echo $http_proxy $HTTPS_PROXY");
        command.env("http_proxy", "http://127.0.0.1:9").env("HTTPS_PROXY", format!("me:{}@127.0.0.1:9", token()));
        let ran = Ran::of(&mut command);
        assert!(ran.err.contains("not passing HTTPS_PROXY"), "{ran}");
        assert_no_secret(&ran.err);
        assert_eq!(ran.ok(), "http://127.0.0.1:9\n");
    });
}

#[test]
fn a_link_left_in_the_private_home_misleads_no_later_run() {
    isolated(|shop| {
        let victim = shop.dir.join("victim");
        std::fs::create_dir(&victim).unwrap();
        shop.run(&format!("rm -r ~/.config; ln -s {0} ~/.config; ln -s {0} ~/.cargo", victim.display())).ok();
        shop.write_home(".cargo/bin/tool", "tool\n");
        assert_eq!(shop.run("cat ~/.cargo/bin/tool; git config user.name").ok(), "tool\nTest\n");
        assert_eq!(victim.read_dir().unwrap().count(), 0);
    });
}
