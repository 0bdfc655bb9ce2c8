//! Ordinary operations on ordinary files give the results that they give natively.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};

use rustix::fs::{CWD, FlockOperation, RenameFlags, SeekFrom};
use rustix::io::Errno;

use crate::common::{Shop, eventually, isolated};

const SCRIPT: &str = "
    mkdir w; cd w
    echo one > a; mv a b; cat b
    printf '#!/bin/sh\\necho old\\n' > run; chmod 755 run; sed -i s/old/new/ run; ./run
    (umask 077; touch private; mkdir closed); (umask 000; touch open)
    ln b hard; echo two >> hard; cat b; stat -c %h b; rm b; stat -c %h hard
    ln -s \"$PWD/missing\" dangling; cat dangling 2>&1 | cut -d: -f3; rm dangling
    ln -s hard soft; readlink soft; cat soft
    truncate -s 100 sized; truncate -s 10 sized; fallocate -l 8192 room; fallocate -p -o 0 -l 4096 room
    touch -d '2001-02-03 04:05:06.789' dated; touch -d '1960-01-01 00:00:00.5' old; stat -c %y dated old
    mkfifo pipe; echo through > pipe & cat pipe; wait
    setfattr -n user.note -v hello hard; getfattr -d hard; setfattr -x user.note hard; getfattr -d hard
    mkdir -p d/e/f; touch d/e/f/g; mv d moved; rmdir moved 2>&1 | cut -d: -f3; cp -a moved copy; rm -r moved
    mkdir gone; (cd gone; rmdir ../gone; stat -c %h .; touch x 2>&1 | cut -d: -f3)
    echo kept > locked; chmod 444 locked; cat locked; echo x > blind; chmod 200 blind; echo y >> blind; chmod 600 blind; cat blind
    mkdir many; (cd many; seq 3000 | xargs touch; ls | wc -l); rm -r many
    sync hard .
    find . -mindepth 1 -printf '%p %y %m %n %u' \\( -type f -printf ' %s' -o -true \\) -printf '\\n' | LC_ALL=C sort
";

fn same_as_native(shop: &Shop) {
    shop.mount();
    let native = shop.shell(&shop.home, SCRIPT).ok();
    assert!(native.contains("./run f 755"), "{native}");
    assert_eq!(shop.inside(SCRIPT).ok(), native);
    let listing = "find w -printf '%p %y %m %i %s %T@\\n' | LC_ALL=C sort";
    assert_eq!(shop.inside(listing).ok(), shop.outside(listing).ok());
    shop.unmount();
}

#[test]
fn everyday_commands_behave_as_native() {
    isolated(|shop| same_as_native(shop));
}

#[test]
#[ignore = "needs root, to act as another user through fusermount3"]
fn everyday_commands_behave_as_native_for_an_ordinary_user() {
    isolated(|shop| {
        shop.become_ordinary_user();
        same_as_native(shop);
    });
}

#[test]
fn an_unlinked_file_lives_while_it_is_open() {
    isolated(|shop| {
        shop.mount();
        let path = shop.view.join("temp");
        let file = File::options().read(true).write(true).create_new(true).open(&path).unwrap();
        fs::remove_file(&path).unwrap();
        file.write_all_at(b"still here", 0).unwrap();
        file.set_len(5).unwrap();
        file.set_permissions(fs::Permissions::from_mode(0o600)).unwrap();
        let stat = file.metadata().unwrap();
        assert_eq!((stat.nlink(), stat.len(), stat.mode() & 0o777), (0, 5, 0o600));
        assert_eq!(fs::read(format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&file))).unwrap(), b"still");
        assert!(!shop.outside("ls -A").ok().contains("temp"));
    });
}

#[test]
fn rename_honours_its_flags() {
    isolated(|shop| {
        shop.mount();
        let rename =
            |from, to, flags| rustix::fs::renameat_with(CWD, shop.view.join(from), CWD, shop.view.join(to), flags);
        assert_eq!(rename("README.md", "app.yml", RenameFlags::NOREPLACE), Err(Errno::EXIST));
        let masked = shop.read_view("app.yml");
        rename("README.md", "app.yml", RenameFlags::EXCHANGE).unwrap();
        assert_eq!(rename(".env", "app.yml", RenameFlags::EXCHANGE), Err(Errno::PERM));
        assert_eq!(rename("app.yml", ".env", RenameFlags::EXCHANGE), Err(Errno::PERM));
        shop.remount();
        assert_eq!((shop.read_view("README.md"), shop.read_view("app.yml").as_str()), (masked, "# Shop\n"));
        assert_eq!(shop.read_real("README.md"), crate::common::app_yml());
    });
}

#[test]
fn holes_sockets_and_free_space_pass_through() {
    isolated(|shop| {
        File::create(shop.real.join("sparse")).unwrap().write_all_at(b"data", 1 << 20).unwrap();
        shop.mount();
        let data = |dir: &std::path::Path| rustix::fs::seek(File::open(dir.join("sparse")).unwrap(), SeekFrom::Data(0));
        assert_eq!(data(&shop.view), data(&shop.real));
        let _listener = UnixListener::bind(shop.view.join("socket")).unwrap();
        UnixStream::connect(shop.view.join("socket")).unwrap();
        assert_eq!(
            rustix::fs::statvfs(&shop.view).unwrap().f_blocks,
            rustix::fs::statvfs(&shop.real).unwrap().f_blocks
        );
    });
}

#[test]
fn locks_hold_between_the_view_and_the_real_directory() {
    isolated(|shop| {
        shop.mount();
        let open = |dir: &std::path::Path| File::options().read(true).write(true).open(dir.join("README.md")).unwrap();
        let outside = open(&shop.real);
        outside.lock().unwrap();
        assert_eq!(shop.inside("flock -n README.md true").code, 1);
        assert_eq!(shop.inside("timeout 0.2 flock README.md true").code, 124);
        let mut waiter = shop.command("flock").arg(shop.view.join("README.md")).arg("true").spawn().unwrap();
        outside.unlock().unwrap();
        assert!(waiter.wait().unwrap().success());

        let inside = open(&shop.view);
        rustix::fs::fcntl_lock(&inside, FlockOperation::LockExclusive).unwrap();
        assert_eq!(rustix::fs::fcntl_lock(&outside, FlockOperation::NonBlockingLockShared), Err(Errno::AGAIN));
        drop(inside);
        eventually("the lock is free", || {
            rustix::fs::fcntl_lock(&outside, FlockOperation::NonBlockingLockShared).is_ok()
        });
    });
}

#[test]
fn appends_from_both_sides_all_land() {
    isolated(|shop| {
        shop.write("both.log", "");
        shop.mount();
        let script = "for i in $(seq 300); do echo in $i >> both.log; done & for i in $(seq 300); do echo out $i >> ../shop/both.log; done; wait";
        shop.inside(script).ok();
        assert_eq!(shop.outside("sort -u both.log | grep -cE '^(in|out) [0-9]+$'").ok(), "600\n");
        eventually("the view agrees", || shop.read_view("both.log") == shop.read_real("both.log"));
    });
}

#[test]
fn a_tree_deeper_than_a_path_can_name_works() {
    isolated(|shop| {
        shop.mount();
        let script = "name=$(printf 'd%.0s' $(seq 200)); for i in $(seq 25); do mkdir $name; cd $name; done; echo deep > f; cat f";
        assert_eq!(shop.inside(script).ok(), "deep\n");
    });
}
