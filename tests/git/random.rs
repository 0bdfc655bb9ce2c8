//! Random git commands on both sides, with no waiting for each other.

use crate::common::{Shop, assert_no_secret, env_key, eventually, hidden_value, token};
use crate::story::mounted;

const STEPS: usize = 60;

/// A command that either side may run. None drops a commit, so every one that is made must be found in the end.
fn command(rng: &mut fastrand::Rng, name: &str) -> String {
    let branch = rng.choice(["main", "one", "two"]).unwrap();
    let file = rng.choice(["app.yml", "README.md", "conf/dev.txt", "a.txt", "b/c.txt"]).unwrap();
    let edit = format!("mkdir -p b && echo {name} >> {file}");
    match rng.u8(..14) {
        0..=4 => format!("{edit} && git add {file} && git commit -qm {name} && echo made"),
        5 => format!("{edit} && git add -A"),
        6 => format!("git commit -q --allow-empty -am {name} && echo made"),
        7 | 8 => format!("git switch -q {branch} || git switch -qc {branch}"),
        9 => format!("git merge -q --no-edit {branch} || git merge --abort"),
        10 => {
            format!("git rebase -q --no-fork-point --reapply-cherry-picks --empty=keep {branch} || git rebase --abort")
        }
        11 => format!("{edit} && git stash -q && git stash pop -q"),
        12 => "git reset -q --hard".into(),
        _ => "git status && git log -3 -p && git clean -fdq".into(),
    }
}

fn play(shop: &Shop, seed: u64) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut made = Vec::new();
    for step in 0..STEPS {
        let is_agent = rng.bool();
        let name = format!("{}-{step}", if is_agent { "agent" } else { "user" });
        let script = command(&mut rng, &name);
        // A command may fail, on a conflict or on the other side's lock, as it would in a shared checkout.
        let ran = if is_agent { shop.inside(&script) } else { shop.outside(&script) };
        println!("{name}: {script}: {} {}", ran.code, ran.err);
        assert_no_secret(if is_agent { ran.out.clone() + &ran.err } else { String::new() });
        made.extend(ran.out.ends_with("made\n").then_some(name));
        match rng.u8(..20) {
            0 => shop.remount(),
            1..=12 => std::thread::sleep(std::time::Duration::from_millis(rng.u64(..250))),
            _ => {}
        }
    }

    eventually("nothing is held", || {
        shop.remount();
        let held = shop.held();
        println!("held: {held:?}");
        held.iter().for_each(|(id, _)| println!("{}", shop.veilfs(&["review", "--accept", id])));
        held.is_empty()
    });
    shop.await_same_head();
    assert_no_secret(shop.dump());
    shop.assert_sound();
    let subjects = shop.outside("git log --all --format=%s").ok();
    assert!(made.len() > 5);
    let reflogs = "git log -g --all --date=raw --format='%gD %h %gs: %s'";
    println!("outside:\n{}\ninside:\n{}", shop.outside(reflogs).out, shop.inside(reflogs).out);
    for name in made {
        assert!(subjects.lines().any(|subject| subject == name), "{name} is lost, with seed {seed}");
    }
    for commit in shop.outside("git rev-list --branches").ok().lines() {
        let files = shop.outside(&format!("git show {commit}:app.yml {commit}:.env {commit}:conf/prod/key")).ok();
        assert!([token(), env_key(), hidden_value()].iter().all(|secret| files.contains(secret)), "{commit}: {files}");
    }
    assert!(shop.read_real("app.yml").contains(&token()));
}

macro_rules! seeds {
    ($($(#[$attribute:meta])? $name:ident = $seed:literal)*) => {$(
        #[test]
        $(#[$attribute])?
        fn $name() {
            mounted("", |shop| play(shop, $seed));
        }
    )*};
}

seeds! {
    seed_1 = 1
    seed_2 = 2
    seed_3 = 3
    #[ignore = "more of the same"] seed_4 = 4
    #[ignore = "more of the same"] seed_5 = 5
    #[ignore = "more of the same"] seed_6 = 6
    #[ignore = "more of the same"] seed_7 = 7
    #[ignore = "more of the same"] seed_8 = 8
    #[ignore = "more of the same"] seed_9 = 9
    #[ignore = "more of the same"] seed_10 = 10
    #[ignore = "more of the same"] seed_11 = 11
    #[ignore = "more of the same"] seed_12 = 12
    #[ignore = "more of the same"] seed_13 = 13
    #[ignore = "more of the same"] seed_14 = 14
    #[ignore = "more of the same"] seed_15 = 15
}
