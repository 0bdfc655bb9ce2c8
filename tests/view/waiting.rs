//! A slow request holds up only what it works on. Each test keeps one request from ending, and makes others meanwhile.

use std::fs::{self, File};
use std::process::{Child, Stdio};

use crate::common::{Shop, app_yml, eventually, isolated};

fn start_inside(shop: &Shop, script: &str) -> Child {
    shop.command("bash").args(["-ec", script]).current_dir(&shop.view).stdout(Stdio::null()).spawn().unwrap()
}

#[test]
fn other_files_are_read_and_saved_during_the_scan_of_a_huge_file_with_stored_values() {
    isolated(|shop| {
        shop.write("logs/huge.yml", app_yml());
        shop.mount();
        shop.inside("echo '# edited' | tee -a app.yml logs/huge.yml").ok();
        shop.unmount();
        shop.outside("truncate -s 1T logs/huge.yml").ok();
        shop.mount();

        let mut scan = start_inside(shop, "head -c 1 logs/huge.yml");
        eventually("the scan is under way", || crate::daemon_bytes(shop, "rchar") > 8 << 20);
        shop.inside("grep -q REDACTED app.yml; sed -i s/3000/4000/ app.yml; mv conf/dev.txt .; mv dev.txt logs").ok();
        assert!(shop.read_real("app.yml").starts_with(&app_yml().replace("3000", "4000")));
        assert!(scan.try_wait().unwrap().is_none(), "the scan was over too soon");
        crate::crash(shop);
        scan.wait().unwrap();
    });
}

#[test]
fn other_directories_are_used_during_the_rename_of_one() {
    isolated(|shop| {
        shop.write("web/new/app.yml", app_yml());
        (0..8).for_each(|n| shop.write(format!("web/new/deep/{n}"), "text"));
        shop.mount();
        shop.inside("echo '# edited' >> web/new/app.yml; mv web/new web/old").ok();
        // Moving the directory back needs its file's edit lock, which `review` may hold for a long time.
        let lock = File::open(shop.state().join("store/edit-lock")).unwrap();
        lock.lock().unwrap();
        let below = File::open(shop.view.join("web/old/deep")).unwrap();
        let mut rename = start_inside(shop, "mv web/old web/new");
        eventually("the rename waits", || fs::read_to_string("/proc/locks").unwrap().contains("-> FLOCK"));

        std::thread::scope(|scope| {
            // These are more than the daemon has threads for requests, and each must wait for the rename.
            let reader = |n: u8| {
                let (flags, mode) = (rustix::fs::OFlags::RDONLY, rustix::fs::Mode::empty());
                std::io::read_to_string(File::from(rustix::fs::openat(&below, n.to_string(), flags, mode).unwrap()))
            };
            let readers: Vec<_> = (0..8).map(|n| scope.spawn(move || reader(n))).collect();
            let done = shop.inside("cat conf/dev.txt; echo new > conf/a; mv conf/a conf/b; ls conf").ok();
            assert_eq!(done, "dev\nb\ndev.txt\n");
            assert!(rename.try_wait().unwrap().is_none(), "the rename was over too soon");
            lock.unlock().unwrap();
            readers.into_iter().for_each(|reader| assert_eq!(reader.join().unwrap().unwrap(), "text"));
        });
        assert!(rename.wait().unwrap().success());
        assert!(shop.read_real("web/new/app.yml").starts_with(&app_yml()));
    });
}

#[test]
fn a_process_that_waits_for_a_long_scan_can_be_ended_but_no_timer_disturbs_it() {
    isolated(|shop| {
        shop.outside("truncate -s 1T huge").ok();
        shop.mount();
        let mut readers = [(); 2].map(|()| start_inside(shop, "exec head -c 1 huge"));
        eventually("the scan is under way", || crate::daemon_bytes(shop, "rchar") > 8 << 20);
        for (reader, signal) in readers.iter_mut().zip(["TERM", "KILL"]) {
            shop.outside(&format!("kill -{signal} {}", reader.id())).ok();
            eventually("the reader has ended", || reader.try_wait().unwrap().is_some());
        }

        shop.outside("truncate -s 16M huge").ok();
        let with_timer = r#"perl -MTime::HiRes=ualarm -e '$SIG{ALRM} = sub {}; ualarm 1000, 1000; open F, "huge" or die $!; ualarm 0'"#;
        shop.inside(with_timer).ok();
    });
}
