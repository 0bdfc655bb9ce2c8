//! `run --also` and `[sandbox] also`: further directories as views.

use crate::as_both_users;
use crate::common::{Ran, Shop, assert_no_secret, env_key, isolated, noise, token};
use crate::harness::{Sandboxed, Talk};

/// Makes the repository `../lib`, and returns the value in its `.env`.
fn sibling(shop: &Shop) -> String {
    let (own, token, key) = (noise(71, 32), token(), env_key());
    let script = format!(
        "mkdir ../lib; cd ../lib; git init -q; echo 'token: {token}' > ci.yml; echo 'saw {key}' > old.log
         git add .; git commit -qm First; echo LIB_KEY={own} > .env; echo 'saw {own}' > ../shop/lib.log"
    );
    shop.outside(&script).ok();
    own
}

as_both_users!(a_further_directory_is_masked_writable_and_logged);

fn a_further_directory_is_masked_writable_and_logged(shop: &mut Shop) {
    let own = sibling(shop);
    let script = "cat lib.log; cd ../lib; cat .env ci.yml old.log; git log -p; veilfs explain .env
                  sed -i 's/^token/api_token/' ci.yml; git commit -qam Rename; echo NEW=1 > .env";
    let ran = Ran::of(&mut shop.sandbox(&["--also", "../lib"], script));
    let lib = shop.dir.join("lib").display().to_string();
    assert!(ran.err.contains(&format!("1 item awaiting `veilfs review --project {lib}`")), "{ran}");
    let seen = ran.ok();
    assert_no_secret(&seen);
    assert!(!seen.contains(&own) && seen.contains("emptied") && seen.matches("saw ").count() == 3, "{seen}");
    assert_eq!(shop.outside("git -C ../lib show HEAD:ci.yml").ok(), format!("api_token: {}\n", token()));
    shop.expect_event("emptied", &format!("{lib}/.env"));
    shop.expect_event("redacted", &format!("{lib}/ci.yml"));
    shop.veilfs(&["review", "--project", "../lib", "--accept", ".env"]).ok();
    assert_eq!(shop.read_real("../lib/.env"), format!("LIB_KEY={own}\nNEW=1\n"));
}

#[test]
fn a_value_that_one_view_learns_later_is_masked_in_the_other() {
    isolated(|shop| {
        sibling(shop);
        let late = noise(72, 32);
        shop.write("late.log", format!("saw {late}\n"));
        let script = "cat late.log; read; until grep -q REDACTED late.log; do sleep 0.01; done; echo masked";
        let mut agent = Talk::piped(shop.sandbox(&["-q", "--also", "../lib"], script));
        agent.expect(&late);
        shop.write("../lib/.env.local", format!("LATE={late}\n"));
        agent.send("\n");
        agent.expect("masked");
    });
}

#[test]
fn both_policies_protect_and_only_its_own_loosens() {
    isolated(|shop| {
        sibling(shop);
        shop.outside("cd ../lib; echo a > a.mine; echo b > b.its; echo c > c.open").ok();
        shop.write("../lib/veilfs.toml", "[paths]\nhide = ['*.its']\n");
        shop.write("veilfs.toml", "[paths]\nhide = ['*.mine']\nshow = ['.env']\n[sandbox]\nalso = ['../lib']\n");
        shop.run("ls ../lib").fails_with("sandbox.also");
        shop.veilfs(&["trust"]).ok();
        assert_eq!(shop.run("cat ../lib/.env ../lib/?.*").ok(), "c\n");
    });
}

#[test]
fn a_task_reads_a_further_directory_and_cannot_write_it() {
    isolated(|shop| {
        sibling(shop);
        shop.configure(
            "sandbox.also = ['../lib']\ntasks.t.command = ['sh', '-c', 'wc -c < ../lib/.env; touch ../lib/x']",
        );
        assert_eq!(shop.run("veilfs task t").fails_with("Read-only").out, "0\n");
    });
}

#[test]
fn a_share_never_shows_the_real_further_directory() {
    isolated(|shop| {
        let own = sibling(shop);
        shop.outside("mkdir ../again; mount --bind ../lib ../again").ok();
        shop.configure("[sandbox]\nread = ['..', '../lib/.env']");
        let ran = Ran::of(&mut shop.sandbox(&["--also", "../lib"], "cat ../lib/.env; ls -A ../again"));
        assert!(ran.err.contains("not sharing") && !ran.err.contains(&own), "{ran}");
        assert_eq!(ran.ok(), "");
    });
}

#[test]
fn a_directory_that_cannot_be_served_is_refused_with_the_reason() {
    isolated(|shop| {
        shop.outside("mkdir -p ../a/b").ok();
        let also = |flags: &[&str]| Ran::of(&mut shop.sandbox(flags, "true"));
        also(&["--also", "../absent"]).fails_with("../absent");
        also(&["--also", "../home"]).fails_with("is your home directory");
        also(&["--also", "../a", "--also", "../a/b"]).fails_with("it holds");
        also(&["--also", "../a", "--also", "../a/", "--also", "conf"]).ok();
    });
}
