//! Caches and outside edits: what is cached sends no request, and nothing stays stale.

use std::fs;
use std::os::unix::fs::FileExt;
use std::process::Stdio;

use crate::common::{Shop, assert_no_secret, eventually, isolated, token};

/// A counter of the daemon's, summed over the threads whose names start with `threads`.
fn counter(shop: &Shop, threads: &str, file: &str, field: &str) -> u64 {
    let tasks = fs::read_dir(format!("/proc/{}/task", crate::daemon_of(shop, &shop.view)))
        .unwrap()
        .map(|task| task.unwrap().path());
    let named = tasks.filter(|task| fs::read_to_string(task.join("comm")).is_ok_and(|name| name.starts_with(threads)));
    let value = |text: String| text.lines().find_map(|line| line.strip_prefix(field)?.trim().parse::<u64>().ok());
    named.filter_map(|task| value(fs::read_to_string(task.join(file)).ok()?)).sum()
}

fn await_warm_up(shop: &Shop) {
    eventually("the warm-up is over", || counter(shop, "warm-up", "status", "Tgid:") == 0);
}

/// Each request is answered with one write.
fn requests_for(shop: &Shop, script: &str) -> u64 {
    await_warm_up(shop);
    let before = counter(shop, "fuser-", "io", "syscw:");
    shop.inside(script).ok();
    // `statfs` is never cached, and is answered after the closes that the script left queued.
    rustix::fs::statfs(&shop.view).unwrap();
    counter(shop, "fuser-", "io", "syscw:") - before
}

/// Makes the machine look as if so many threads wanted a core, whatever the other tests do.
fn pretend_running(shop: &Shop, threads: u32) {
    fs::write(shop.dir.join("load"), format!("0 0 0 {threads}/9999 1\n")).unwrap();
    shop.shell(&shop.dir, "mount --bind load /proc/loadavg").ok();
}

fn fill(shop: &Shop) {
    (0..200).for_each(|n| shop.write(format!("src/d{}/f{n}.txt", n % 10), format!("file {n}\n")));
}

fn assert_same_as_real(shop: &Shop, dir: &str) {
    let script = format!(
        "cd {dir}; find . -printf '%p %y %m\\n' -type f -printf '%p %s %T@\\n' | sort; find . -type f | sort | xargs -r cat"
    );
    eventually("the view equals the project", || shop.inside(&script).out == shop.outside(&script).out);
}

#[test]
fn a_warm_walk_sends_no_request_and_a_warm_read_only_opens_and_closes() {
    isolated(|shop| {
        fill(shop);
        shop.mount();
        let (walk, read) = ("find src -printf '%s'; test ! -e src/missing", "find src -type f | xargs cat");
        await_warm_up(shop);
        shop.inside("test ! -e src/missing; cat src/*/*").ok();
        // `find` asks for the filesystem's type, and so does the count itself.
        let statfs = requests_for(shop, "find src/d0 -maxdepth 0");
        assert!(statfs <= 3, "{statfs}");
        let (walked, reads) = (requests_for(shop, walk), requests_for(shop, read));
        assert!(walked <= statfs + 1, "{walked}");
        assert!((398..=402 + statfs).contains(&reads), "{reads}");
    });
}

#[test]
fn a_small_file_comes_masked_with_its_first_open() {
    isolated(|shop| {
        let (secret, sizes) = (token(), [100, 4096, 4097, 128 << 10]);
        for size in sizes {
            shop.write(format!("{size}.txt"), format!("{}{secret}\n", " ".repeat(size - secret.len() - 1)));
        }
        shop.mount();
        await_warm_up(shop);
        // Held open, so that no close is counted.
        let mut open = Vec::new();
        for size in sizes {
            let path = shop.view.join(format!("{size}.txt"));
            open.push(fs::File::open(&path).unwrap());
            let (before, mut sent) = (counter(shop, "fuser-", "io", "syscr:"), vec![0; size]);
            open.last().unwrap().read_exact_at(&mut sent, 0).unwrap();
            assert_eq!(counter(shop, "fuser-", "io", "syscr:"), before, "{size}");
            let text = String::from_utf8(sent.clone()).unwrap();
            assert!(!text.contains(&secret) && text.trim().len() == secret.len(), "{size}");

            let mut read = vec![0; size];
            rustix::fs::fadvise(open.last().unwrap(), 0, None, rustix::fs::Advice::DontNeed).unwrap();
            open.last().unwrap().read_exact_at(&mut read, 0).unwrap();
            assert!(counter(shop, "fuser-", "io", "syscr:") > before && read == sent, "{size}");
        }
    });
}

#[test]
fn tracked_files_are_scanned_ahead_but_only_on_an_idle_core() {
    isolated(|shop| {
        fill(shop);
        shop.write("large.txt", format!("{}{}\n", "an ordinary line\n".repeat(200_000), token()));
        shop.commit_all();
        shop.write("untracked.txt", "an ordinary line\n".repeat(200_000));
        pretend_running(shop, 9999);
        shop.mount();
        let count = |threads, field| counter(shop, threads, "io", field);
        eventually("it has looked at the load several times", || {
            counter(shop, "scan-ahead", "status", "voluntary_ctxt_switches:") > 12
        });
        assert!(count("scan-ahead", "rchar:") < 100_000);

        pretend_running(shop, 1);
        eventually("the scan is over", || counter(shop, "scan-ahead", "status", "Tgid:") == 0);
        assert!(!shop.events().iter().any(|event| event["action"] == "redacted"));
        // Each open is answered, and each close. No content is sent along.
        let before = count("fuser-", "wchar:");
        assert_eq!(shop.inside("cat src/*/* | wc -l").ok(), "200\n");
        assert!(count("fuser-", "wchar:") - before < 200 * 56);
        // A scan of this size would be made on a thread of its own, which only the whole process's count includes.
        let read_to_open = |path: &str| {
            let io = format!("/proc/{}/io", crate::daemon_of(shop, &shop.view));
            let read = || fs::read_to_string(&io).unwrap().split_whitespace().nth(1).unwrap().parse::<u64>().unwrap();
            let before = read();
            fs::File::open(shop.view.join(path)).unwrap();
            read() - before
        };
        assert!(read_to_open("large.txt") < 3_000_000 && read_to_open("untracked.txt") > 3_000_000);
        assert_no_secret(shop.read_view("large.txt") + &shop.read_view("app.yml"));
        shop.expect_event("redacted", "large.txt");
        shop.write("src/d0/f0.txt", "edited\n");
        assert_eq!(shop.read_view("src/d0/f0.txt"), "edited\n");
    });
}

#[test]
fn an_idle_daemon_never_wakes() {
    isolated(|shop| {
        shop.commit_all();
        pretend_running(shop, 1);
        shop.mount();
        shop.inside("cat app.yml; echo x > new").ok();
        eventually("the daemon is asleep", || {
            let before = counter(shop, "", "status", "voluntary_ctxt_switches:");
            std::thread::sleep(std::time::Duration::from_millis(1500));
            counter(shop, "", "status", "voluntary_ctxt_switches:") == before
        });
    });
}

#[test]
fn every_kind_of_outside_edit_shows() {
    isolated(|shop| {
        fill(shop);
        shop.mount();
        for edit in [
            "echo more >> d1/f1.txt",
            "sed -i s/file/FILE/ d2/f2.txt",
            "rm d3/f3.txt; chmod 600 d3/f13.txt",
            "mv d4 moved; echo x > moved/new",
            "rm -r d5; mkdir d5; echo again > d5/f5.txt",
            "mkdir -p a/b/c; echo deep > a/b/c/f",
            "rm d6/f6.txt; mkdir d6/f6.txt; ln d7/f7.txt d6/f6.txt/link; ln -s d7 soft",
            "mv d8 ../../away; echo changed > ../../away/f8.txt; mkdir ../../away/sub; mv ../../away d8",
            "echo late > d8/sub/late; mv d9 d1/; mv d1 d0/",
        ] {
            assert_same_as_real(shop, "src");
            shop.outside(&format!("cd src; {edit}")).ok();
        }
        assert_same_as_real(shop, "src");
    });
}

#[test]
fn a_current_directory_survives_its_outside_move() {
    isolated(|shop| {
        fill(shop);
        shop.mount();
        let script = "cd src/d1; mv ../../../shop/src/d1 ../../../shop/there; until test -e \"$0/there\"; do sleep 0.01; done; echo x > new; cat f1.txt";
        assert_eq!(shop.inside(script).ok(), "file 1\n");
        assert_eq!(shop.read_real("there/new"), "x\n");
    });
}

#[test]
fn a_queue_overflow_leaves_nothing_stale() {
    isolated(|shop| {
        fill(shop);
        shop.mount();
        assert_same_as_real(shop, "src");
        assert!(!shop.view.join("src/late").exists());
        let daemon = crate::daemon_of(shop, &shop.view);
        let limit: u32 = fs::read_to_string("/proc/sys/fs/fanotify/max_queued_events").unwrap().trim().parse().unwrap();
        let storm = format!("kill -STOP {daemon}; seq {} | xargs touch; seq {0} | xargs rm", limit + 100);
        shop.outside(&format!(
            "{storm}; cd src; echo x > late; rm d1/f1.txt; echo y >> d2/f2.txt; mv d3 d33; kill -CONT {daemon}"
        ))
        .ok();
        eventually("a name that was absent shows", || shop.view.join("src/late").exists());
        assert_same_as_real(shop, "src");
    });
}

#[test]
fn running_out_of_watches_is_said_and_leaves_nothing_stale() {
    isolated(|shop| {
        fill(shop);
        // The limit belongs to this new user namespace alone.
        let script = "echo 3 > /proc/sys/user/max_fanotify_marks
            veilfs mount --background . ../safe >/dev/null
            list() { (cd $1/src; find . -type f | sort | xargs grep -H ''); }
            list ../safe >/dev/null
            for d in src/d*; do echo new > $d/new; sed -i s/file/FILE/ $d/*1.txt 2>/dev/null || true; done; rm src/d2/f2.txt
            timeout 20 sh -c 'until diff -r src ../safe/src >/dev/null 2>&1; do sleep 0.05; done'
            veilfs unmount ../safe";
        let ran =
            crate::common::Ran::of(shop.command("unshare").args(["--map-root-user", "--mount", "bash", "-ec", script]));
        assert!(ran.code == 0 && ran.err.contains("max_user_marks"), "{ran}");
    });
}

#[test]
fn watchers_inside_see_outside_edits_but_not_those_of_hidden_files() {
    isolated(|shop| {
        shop.mount();
        let heard = shop.dir.join("heard");
        let mut command = shop.command("inotifywait");
        command.args(["-mr", "-e", "create,modify,close_write,delete,attrib", "--format", "%e %f"]).arg(&shop.view);
        let log = fs::File::create(&heard).unwrap();
        let mut watcher = command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
        let hears = |event: &str| eventually(event, || fs::read_to_string(&heard).unwrap().contains(event));
        hears("Watches established");
        for (edit, event) in [
            ("echo x >> conf/prod/key; echo x > id_rsa; rm id_rsa; echo x >> README.md", "MODIFY README.md"),
            ("true", "CLOSE_WRITE,CLOSE README.md"),
            ("echo x > conf/new.txt", "CREATE new.txt"),
            ("mkdir made", "CREATE,ISDIR made"),
            ("chmod 600 app.yml", "ATTRIB app.yml"),
            ("sed -i s/dev/DEV/ conf/dev.txt", "MODIFY dev.txt"),
            ("rm conf/new.txt", "DELETE new.txt"),
            ("rmdir made", "DELETE,ISDIR made"),
        ] {
            shop.outside(edit).ok();
            hears(event);
        }
        watcher.kill().and_then(|()| watcher.wait()).unwrap();
        let all = fs::read_to_string(heard).unwrap();
        assert!(!all.contains("key") && !all.contains("id_rsa"), "{all}");
        assert_eq!(shop.outside("cat README.md conf/dev.txt; ls conf").ok(), "# Shop\nx\nDEV\ndev.txt\nprod\n");
    });
}

#[test]
fn the_end_of_a_growing_log_is_read_without_a_new_scan() {
    isolated(|shop| {
        shop.write("big.log", "an ordinary line of a log\n".repeat(300_000));
        shop.mount();
        shop.inside("tail -n 1 big.log").ok();
        let read_so_far = || {
            let io = fs::read_to_string(format!("/proc/{}/io", crate::daemon_of(shop, &shop.view))).unwrap();
            io.lines().find_map(|line| line.strip_prefix("rchar: ")?.parse::<u64>().ok()).unwrap()
        };
        let before = read_so_far();
        for n in 0..5 {
            shop.outside(&format!("echo {n} {} >> big.log", token())).ok();
            assert!(shop.inside("tail -n 1 big.log").ok().starts_with(&format!("{n} ghp_REDACTED")));
        }
        assert!(read_so_far() - before < 4 << 20);
        // Its start is checked when it is read, not taken on trust.
        shop.outside(&format!("echo {} | dd of=big.log conv=notrunc status=none; echo end >> big.log", token())).ok();
        assert!(shop.inside("head -n 1 big.log").ok().starts_with("ghp_REDACTED"));
    });
}

#[test]
fn slow_scans_block_no_other_request() {
    isolated(|shop| {
        shop.mount();
        // Files that would take hours, more of them than there are threads.
        let slow = "for n in $(seq 9); do truncate -s 4T ../shop/huge$n; head -c 1 huge$n >/dev/null 2>&1 & done";
        shop.inside(slow).ok();
        eventually("every scan has begun", || counter(shop, "slow", "status", "Threads:") >= 81);
        assert_eq!(shop.inside("echo x > new; mv new newer; cat newer README.md").ok(), "x\n# Shop\n");
        crate::crash(shop);
    });
}

#[test]
fn it_works_with_few_descriptors() {
    isolated(|shop| {
        (0..1500).for_each(|n| shop.write(format!("d{n}/f"), "x"));
        shop.outside("ulimit -n 1024; veilfs mount --background . ../safe").ok();
        assert_eq!(shop.inside("cat d*/f | wc -c; rm -r d*; ls -d d* 2>/dev/null | wc -l").ok(), "1500\n0\n");
    });
}

#[test]
fn readers_writers_and_outside_edits_together_neither_hang_nor_leak() {
    isolated(|shop| {
        fill(shop);
        shop.mount();
        let script = "
            rounds() { for n in $(seq 40); do eval \"$1\" || true; done; }
            rounds 'grep -ra \"\" .' 2>/dev/null &
            rounds 'cat src/hot.yml src/moving.yml; rg -uuu --mmap . src/hot.yml' 2>/dev/null &
            rounds 'sed -i \"1i # $n\" app.yml; echo $n >> src/hot.yml; mkdir -p src/w; mv src/w src/w$n; rm -r src/w$n' 2>/dev/null &
            cd ../shop
            rounds 'yes plain | head -c 70000 > src/hot.yml; grep token app.yml | dd of=src/hot.yml bs=4096 seek=$((n % 16)) conv=notrunc status=none' &
            rounds 'cp app.yml src/t; mv src/t src/moving.yml; cp .env src/.env.$n; mv src/d1 src/dx; mv src/dx src/d1; rm src/.env.$n' &
            wait";
        let seen = shop.inside(script).ok();
        assert!(seen.contains("REDACTED"));
        assert_no_secret(seen);
        assert!(shop.read_real("app.yml").ends_with(&crate::common::app_yml()));
        shop.outside("rm src/hot.yml src/moving.yml").ok();
        assert_same_as_real(shop, "src");
        shop.unmount();
    });
}
