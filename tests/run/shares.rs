//! `[sandbox] read`, `write` and `env`, and what they can never open.

use std::fs;

use crate::as_both_users;
use crate::common::{Ran, Shop, assert_no_secret, isolated, token};
use crate::harness::Sandboxed;

as_both_users!(the_policy_widens_the_sandbox, sharing_everything_around_still_hides_the_project_and_veilfs);

fn the_policy_widens_the_sandbox(shop: &mut Shop) {
    shop.outside("mkdir ../docs ~/cache; echo manual > ../docs/a").ok();
    shop.configure("[sandbox]\nread = ['../docs', '~/absent']\nwrite = ['~/cache']\nenv = ['MY_FLAG', 'APP_*']");
    let mut command = shop.sandbox(&[], "cat ../docs/a; echo $MY_FLAG $APP_A $MY_FLAGS > ~/cache/b; touch ../docs/c");
    let ran = Ran::of(command.env("MY_FLAG", "1").env("APP_A", "2").env("MY_FLAGS", "3"));
    assert_eq!(ran.fails_with("Read-only").fails_with("not sharing ~/absent").out, "manual\n");
    assert_eq!(fs::read_to_string(shop.home.join("cache/b")).unwrap(), "1 2\n");
}

fn sharing_everything_around_still_hides_the_project_and_veilfs(shop: &mut Shop) {
    shop.write_home(".ssh/id_ed25519", &token());
    shop.write_home(".codex/auth.json", &token());
    shop.write_home("notes", "shared\n");
    shop.configure("# own-words\n[sandbox]\nwrite = ['..', '~']");
    shop.outside("mkdir ../logs; (echo '# own-words'; cat veilfs.toml) > ../policy.toml").ok();
    let script = r#"set +e; cat .env ~/notes; grep -rE 'ghp_[[:alnum:]]{36}|sk_live_|own-[w]ords' .. --exclude=veilfs --exclude=app.yml
        find ~/.local/state/veilfs ~/.config/veilfs ../logs -mindepth 1
        for dir in ~/.config ~/.config/veilfs ~/.local ~/.local/state ../logs ../shop; do mv $dir $dir.moved && echo $dir; done
        touch ~/.config/veilfs/x && echo config; echo x > ../policy.toml && echo policy; true"#;
    let flags = ["--audit-log", "../logs/audit.jsonl", "--policy", "../policy.toml"];
    assert_eq!(Ran::of(&mut shop.sandbox(&flags, script)).ok(), "shared\n");
}

#[test]
fn a_share_inside_the_project_or_the_state_is_left_out() {
    isolated(|shop| {
        shop.run("true").ok();
        shop.outside("ln -s \"$PWD/conf\" ~/link").ok();
        let state = shop.state();
        shop.configure(&format!("[sandbox]\nread = ['.env', 'conf/prod', '~/link', '{}']", state.display()));
        let ran = shop.run(&format!("cat .env conf/prod/key ~/link/prod/key; ls {}", state.display()));
        assert_eq!((ran.out.as_str(), ran.err.matches("not sharing").count()), ("", 4), "{ran}");
    });
}

#[test]
fn a_second_mount_of_the_project_is_covered() {
    isolated(|shop| {
        let script = "mkdir -p '../shared/all of it' ../shared/part; mount --bind . '../shared/all of it'
                      mount --bind conf/prod ../shared/part; echo fine > ../shared/file";
        shop.outside(script).ok();
        shop.configure("[sandbox]\nread = ['../shared']");
        assert_eq!(shop.run("grep -rh . ../shared").ok(), "fine\n");
    });
}

#[test]
fn a_project_below_a_toolchain_is_still_a_view() {
    isolated(|shop| {
        let script = "mkdir ~/.nvm; cp -r . ~/.nvm/shop; cd ~/.nvm/shop
                      XDG_STATE_HOME=~/.nvm/state veilfs run -- sh -c 'cat .env; touch made; ls ~/.nvm/state/veilfs'; ls made";
        assert_eq!(shop.outside(script).ok(), "made\n");
    });
}

#[test]
fn a_link_that_the_agent_made_shares_nothing() {
    isolated(|shop| {
        shop.write_home("private/key", &token());
        let agent = |script| Ran::of(&mut shop.sandbox(&["--agent", "claude"], script));
        shop.configure("[agents.claude]\nwrite = ['~/.claude/']");
        agent("ln -s ~/private ~/.claude/local").ok();
        shop.configure("");
        let ran = agent("cat ~/.claude/local/key ~/private/key").fails_with("could have made the link");
        assert_no_secret(ran.out);
    });
}

#[test]
fn a_link_in_a_directory_that_was_once_shared_writable_shares_nothing() {
    isolated(|shop| {
        shop.write_home("private/key", &token());
        shop.write_home(".cache/uv/package", "downloaded\n");
        shop.configure("[sandbox]\nwrite = ['~/.cache']");
        shop.run("ln -s ~/private ~/.cache/pip").ok();
        shop.configure("");
        assert_eq!(shop.run("cat ~/.cache/*/*").ok(), "downloaded\n");
    });
}

#[test]
fn a_home_and_a_login_behind_the_users_own_links_work() {
    isolated(|shop| {
        shop.write_home("dotfiles/codex/auth.json", "login\n");
        let script = "ln -s dotfiles/codex ~/.codex; ln -s home ../door; cd ..; export HOME=$PWD/door; cd shop
                      veilfs run --agent codex -- sh -c 'cat ~/.codex/auth.json; basename ~'";
        assert_eq!(shop.outside(script).ok(), "login\ndoor\n");
    });
}

#[test]
fn a_credential_is_shared_only_by_name() {
    isolated(|shop| {
        shop.write_home(".cargo/config.toml", "settings\n");
        shop.write_home(".cargo/credentials.toml", &token());
        shop.write_home(".npmrc", "mirror\n");
        shop.configure("[sandbox]\nread = ['~/.cargo', '~/.npmrc']");
        assert_eq!(shop.run("cat ~/.cargo/* ~/.npmrc").ok(), "settings\nmirror\n");
    });
}

#[test]
fn a_projects_policy_widens_nothing_until_it_is_trusted() {
    isolated(|shop| {
        shop.write_home("notes", "mine\n");
        shop.write("veilfs.toml", "[sandbox]\nread = ['~/notes']\n[agents.bash]\nread = ['~/notes']\n");
        shop.run("cat ~/notes").fails_with("ignoring sandbox.read, agents");
        shop.veilfs(&["trust"]).ok();
        assert_eq!(shop.run("cat ~/notes").ok(), "mine\n");
    });
}
