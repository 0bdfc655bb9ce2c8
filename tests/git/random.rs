//! Random git commands on both sides, in a repository and one nested in it, with no waiting for each other.

use crate::common::{Shop, assert_no_secret, env_key, eventually, hidden_value, token};
use crate::story::{DUMP, mounted};

const STEPS: usize = 70;
/// The project's repository and a nested one. Each has a remote, and each remote has a colleague's clone.
const REPOSITORIES: [(&str, &str); 2] = [(".", "outer"), ("inner", "inner")];
const PREPARE: &str = r#"printf '[paths]\nhide = ["**/conf/prod/"]\n' > veilfs.toml && echo /inner > .gitignore
    git add -A && git commit -qm Prepare && top=$(dirname "$PWD")
    for name in outer inner; do git clone -q --bare . ../$name.git && git clone -q ../$name.git ../$name-colleague; done
    git remote add origin "$top/outer.git" && git fetch -q && git clone -q "$top/inner.git" inner
    mkdir -p ~/.config/veilfs && printf '[git]\npush = ["agent/*"]\n' > ~/.config/veilfs/config.toml"#;

/// A command that either side may run. None drops a commit, so every one that is made must be found in the end.
fn command(rng: &mut fastrand::Rng, name: &str) -> String {
    let branch = rng.choice(["main", "one", "two"]).unwrap();
    let file = rng.choice(["app.yml", "README.md", "conf/dev.txt", "a.txt", "b/c.txt"]).unwrap();
    let edit = format!("mkdir -p b && echo {name} >> {file}");
    match rng.u8(..18) {
        0..=4 => format!("{edit} && git add {file} && git commit -qm {name} && echo made"),
        5 => format!("{edit} && git add -A"),
        6 => format!("git commit -q --allow-empty -am {name} && echo made"),
        7 | 8 => format!("git switch -q {branch} || git switch -qc {branch}"),
        9 => format!("git merge -q --no-edit {branch} || git merge --abort"),
        10 => {
            format!("git rebase -q --no-fork-point --reapply-cherry-picks --empty=keep {branch} || git rebase --abort")
        }
        11 => format!("{edit} && git add {file} && git stash -q && git stash pop -q"),
        12 => "git reset -q --hard".into(),
        13 => format!("{edit} && git stash -qum {name} && git stash list | grep -q {name} && echo stashed"),
        14 | 15 => "git pull -q --no-rebase --no-edit origin main || git merge --abort".into(),
        16 => format!("git push -q origin HEAD:refs/heads/agent/{name} && echo pushed"),
        _ => "git status && git log -3 -p && git clean -fdq".into(),
    }
}

fn play(shop: &Shop, seed: u64) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut made = Vec::new();
    for step in 0..STEPS {
        let is_agent = rng.bool();
        let name = format!("{}-{step}", if is_agent { "agent" } else { "user" });
        let (dir, remote) = rng.choice(REPOSITORIES).unwrap();
        if rng.u8(..8) == 0 {
            let push =
                format!("echo 'token: {}' > {name}.yml && git add -A && git commit -qm Up && git push -q", token());
            shop.shell(&shop.dir.join(format!("{remote}-colleague")), &push).ok();
        }
        let script = format!("cd {dir}; {}", command(&mut rng, &name));
        // A command may fail, on a conflict or on the other side's lock, as it would in a shared checkout.
        let ran = if is_agent { shop.inside(&script) } else { shop.outside(&script) };
        println!("{name}: {script}: {} {}", ran.code, ran.err);
        assert_no_secret(if is_agent { ran.out.clone() + &ran.err } else { String::new() });
        let outcome = ["made", "stashed", "pushed"].into_iter().find(|word| ran.out.ends_with(&format!("{word}\n")));
        made.extend(outcome.map(|outcome| (dir, outcome, name)));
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
    assert!(made.len() > 8);
    for (dir, remote) in REPOSITORIES {
        let (outside, inside) = (
            |script: &str| shop.shell(&shop.real.join(dir), script),
            |script| shop.shell(&shop.view.join(dir), script),
        );
        shop.await_same_head_in(dir);
        assert_no_secret(inside(DUMP).ok());
        let history = outside("git fsck --strict --no-dangling && git log -p --all").ok();
        assert!(!history.to_lowercase().contains("redacted"), "a placeholder was committed:\n{history}");
        let subjects = outside("git log --all --format=%s; git stash list").ok();
        let reflogs = "git log -g --all --date=raw --format='%gD %h %gs: %s'";
        println!("outside:\n{}\ninside:\n{}", outside(reflogs).out, inside(reflogs).out);
        let remote = format!("git -C {}/{remote}.git", shop.dir.display());
        for (_, outcome, name) in made.iter().filter(|(its, ..)| *its == dir) {
            let is_kept = match *outcome {
                "made" => subjects.lines().any(|subject| subject == name),
                "stashed" => subjects.lines().any(|subject| subject.ends_with(&format!(": {name}"))),
                _ => outside(&format!("git cat-file -e $({remote} rev-parse agent/{name})")).code == 0,
            };
            assert!(is_kept, "{name} is lost, with seed {seed}");
        }
        for git in ["git", &remote] {
            let show = format!(
                "for id in $({git} rev-list --branches); do echo NEXT $id; {git} show $id:{{app.yml,.env,conf/prod/key}}; done"
            );
            for files in outside(&show).ok().split("NEXT").skip(1) {
                assert!([token(), env_key(), hidden_value()].iter().all(|secret| files.contains(secret)), "{files}");
            }
        }
        assert!(shop.read_real(&format!("{dir}/app.yml")).contains(&token()));
    }
}

macro_rules! seeds {
    ($($(#[$attribute:meta])? $name:ident = $seed:literal)*) => {$(
        #[test]
        $(#[$attribute])?
        fn $name() {
            mounted(PREPARE, |shop| play(shop, $seed));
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
