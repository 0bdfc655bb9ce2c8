//! A restore is right or does not happen, whatever the user does between the agent's read and its save.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::common::{Shop, app_yml, eventually, isolated, noise, token};
use crate::model::Stop;

const PROD: &str = "prod:\n  password: maple77leaf\n";
const TEST: &str = "test:\n  password: tulip42rose\n";

/// What can happen to the daemon between a read and a save.
const BREAKS: [fn(&Shop); 3] = [
    |_| {},
    Shop::remount,
    |shop| {
        crate::crash(shop);
        shop.mount();
    },
];

#[test]
fn passwords_that_the_user_swaps_keep_their_placeholders() {
    isolated(|shop| {
        for pause in BREAKS {
            shop.outside("rm -rf ~/.local").ok();
            shop.write("db.yml", [PROD, TEST].concat());
            shop.mount();
            let seen = shop.read_view("db.yml");
            shop.write("db.yml", [TEST, PROD].concat());
            pause(shop);
            let (prod, test) = seen.split_at(PROD.len());
            assert_eq!(shop.read_view("db.yml"), [test, prod].concat());
            fs::write(shop.view.join("db.yml"), format!("{seen}# saved\n")).unwrap();
            assert_eq!(shop.read_real("db.yml"), [PROD, TEST, "# saved\n"].concat());
            shop.unmount();
        }
    });
}

#[test]
fn a_checkout_brings_back_the_password_that_the_agent_dropped() {
    isolated(|shop| {
        for pause in BREAKS {
            shop.outside("rm -rf ~/.local .git").ok();
            shop.write("db.yml", [PROD, TEST].concat());
            shop.commit_all();
            shop.mount();
            shop.inside("sed -i 1,2d db.yml").ok();
            shop.outside("echo '# by the user' >> db.yml").ok();
            pause(shop);
            shop.inside("cat db.yml; git checkout db.yml; git diff --exit-code").ok();
            assert_eq!(shop.read_real("db.yml"), [PROD, TEST].concat());
            shop.unmount();
        }
    });
}

#[test]
fn each_commit_gets_its_own_version_of_a_password() {
    isolated(|shop| {
        shop.write("db.yml", PROD);
        shop.commit_all();
        shop.outside("sed -i s/maple77leaf/cedar13bark/ db.yml; git commit -qam Rotate").ok();
        shop.mount();
        for (commit, password) in [("HEAD~", "maple77leaf"), ("HEAD", "cedar13bark"), ("HEAD~", "maple77leaf")] {
            shop.inside(&format!("git show {commit}:db.yml > db.yml")).ok();
            assert_eq!(shop.read_real("db.yml"), PROD.replace("maple77leaf", password));
            shop.remount();
        }
    });
}

#[test]
fn files_of_one_name_never_share_a_placeholder_and_keep_theirs_when_moved() {
    isolated(|shop| {
        shop.write("a/db.yml", PROD);
        shop.write("b/db.yml", TEST);
        shop.mount();
        shop.inside("cp a/db.yml ~/a; cp b/db.yml ~/b; mv a c").ok();
        shop.remount();
        shop.inside("cmp c/db.yml ~/a; mv c/db.yml b/db.yml; cat ~/a ~/b > b/db.yml").ok();
        assert_eq!(shop.read_real("b/db.yml"), [PROD, TEST].concat());
    });
}

#[test]
fn a_copy_read_before_the_user_changed_a_value_saves_the_value_that_it_had() {
    isolated(|shop| {
        let settings = app_yml() + PROD;
        shop.write("app.yml", &settings);
        shop.mount();
        let seen = shop.read_view("app.yml");
        let rotated = settings.replace("maple77leaf", "cedar13bark").replace(&noise(2, 36), &noise(5, 36));
        shop.write("app.yml", rotated);
        fs::write(shop.view.join("app.yml"), seen).unwrap();
        assert_eq!(shop.read_real("app.yml"), settings);
        assert!(shop.veilfs(&["review"]).ok().contains("app.yml: 2 values left the file"));
    });
}

#[test]
fn an_unchanged_save_changes_no_byte() {
    isolated(|shop| {
        let passwords: String = (0..10).map(|n| format!("db{n}:\n  password: \"k{n}#z\"\n")).collect();
        let saves = ["cat ~/seen > app.yml", "cp ~/seen t; mv t app.yml", "rm app.yml; dd if=~/seen of=app.yml bs=7"];
        for save in saves {
            shop.outside("rm -rf ~/.local .git").ok();
            shop.write("app.yml", app_yml() + &passwords);
            shop.mount();
            let shown = shop.read_view("app.yml");
            let short: Vec<&str> = shown.split('"').skip(1).step_by(2).collect();
            assert!(short.len() == 10 && short.iter().all(|it| it.starts_with("XQ")), "{shown}");
            // The user's file holds the placeholders themselves: by chance in base64, and pasted from a chat.
            let chance: String = short.iter().map(|it| format!("{}{it}{}\n", noise(7, 30), noise(8, 30))).collect();
            let content = format!("{}{passwords}logo: |\n{chance}{shown}# it shows {}\n", app_yml(), short[0]);
            shop.write("app.yml", &content);
            shop.inside(&format!("cp app.yml ~/seen; {save}")).ok();
            assert_eq!(shop.read_real("app.yml"), content, "{save}");

            let more = format!("{}{}\n", noise(9, 30), short[3]);
            shop.inside(&format!("printf {more:?} >> app.yml")).ok();
            assert_eq!(shop.read_real("app.yml"), content.clone() + &more, "{save}");
            shop.unmount();
        }
    });
}

#[test]
fn a_commit_restores_no_placeholder_that_stands_in_the_file_by_chance() {
    isolated(|shop| {
        shop.write("db.yml", "password: \"k1#z\"\n");
        shop.mount();
        let short = shop.read_view("db.yml").split('"').nth(1).unwrap().to_owned();
        shop.unmount();
        let content = format!("password: \"k1#z\"\nlogo: {}{short}\n# it shows {short}\n", noise(7, 30));
        shop.write("db.yml", &content);
        shop.commit_all();
        shop.mount();
        shop.inside("echo 'port: 1' >> db.yml; git commit -qam Port").ok();
        eventually("the commit lands", || shop.outside("git log -1 --format=%s").ok() == "Port\n");
        assert_eq!(shop.outside("git show HEAD:db.yml").ok(), content + "port: 1\n");
    });
}

#[test]
fn a_value_is_stored_whole_although_the_user_rewrites_its_file_meanwhile() {
    isolated(|shop| {
        shop.mount();
        for round in 0..60 {
            let name = format!("conf/{round}.yml");
            shop.write(&name, app_yml());
            let (seen, done) = (shop.read_view(&name), AtomicBool::new(false));
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    for shift in (0..).take_while(|_| !done.load(Ordering::Relaxed)) {
                        shop.write(&name, "#".repeat(shift % 9) + &app_yml() + &"#".repeat(9));
                    }
                });
                let _stop = Stop(&done);
                shop.inside(&format!("echo >> {name}")).ok();
            });
            // The save below can then get the token only from what veilfs has kept.
            shop.write(&name, "");
            fs::write(shop.view.join(&name), seen).unwrap();
            assert_eq!(shop.read_real(&name), app_yml(), "round {round}");
        }
    });
}

#[test]
fn a_file_that_is_replaced_outside_reads_as_the_old_or_the_new_one() {
    isolated(|shop| {
        let version = |n: usize| format!("token: {}\n{}\n", token(), n.to_string().repeat(1 + n % 7));
        shop.write("conf/live.yml", version(0));
        shop.mount();
        let first_line = shop.inside("echo >> conf/live.yml; head -n 1 conf/live.yml").ok();
        shop.write("conf/live.yml", version(0));
        let done = AtomicBool::new(false);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for n in (1..).take_while(|_| !done.load(Ordering::Relaxed)) {
                    shop.write("conf/draft", version(n));
                    fs::rename(shop.real.join("conf/draft"), shop.real.join("conf/live.yml")).unwrap();
                }
            });
            let _stop = Stop(&done);
            let read = || {
                for _ in 0..1000 {
                    fs::metadata(shop.view.join("conf/live.yml")).unwrap();
                    let seen = shop.read_view("conf/live.yml");
                    let digits = seen.strip_prefix(&first_line).unwrap().trim_end();
                    let is_whole = |n: usize| version(n).ends_with(&format!("\n{digits}\n"));
                    assert!((1..=digits.len().min(9)).any(|end| is_whole(digits[..end].parse().unwrap())), "{seen}");
                }
            };
            [scope.spawn(read), scope.spawn(read)].into_iter().for_each(|reader| reader.join().unwrap());
        });
    });
}
