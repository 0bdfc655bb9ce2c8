//! What the command finds inside: the view, its own user, a private home, and the reasons.

use std::fs;

use crate::as_both_users;
use crate::common::{Ran, Shop, app_yml, assert_no_secret, isolated};
use crate::harness::{Sandboxed, Talk, processes};

as_both_users!(the_view_is_at_the_projects_own_path, git_status_shows_no_phantom_file, the_home_is_private_and_lasts);

fn the_view_is_at_the_projects_own_path(shop: &mut Shop) {
    let seen = shop.run("pwd; id -u; cat .env app.yml; ls conf; echo new > made; sed -i s/3000/4000/ app.yml").ok();
    assert_no_secret(&seen);
    let expected = format!("{}\n{}# the shop's", shop.real.display(), shop.outside("id -u").ok());
    assert!(seen.starts_with(&expected) && seen.ends_with("port: 3000\ndev.txt\n"), "{seen}");
    assert_eq!(shop.read_real("made"), "new\n");
    assert_eq!(shop.read_real("app.yml"), app_yml().replace("3000", "4000"));
}

fn git_status_shows_no_phantom_file(shop: &mut Shop) {
    shop.write_home(".config/git/ignore", "*.scratch\n");
    shop.commit_all();
    shop.outside("touch mine.scratch").ok();
    let mut agent = Talk::piped(shop.sandbox(&["-q", "--agent", "claude"], "git status --short; echo listed; read"));
    agent.expect("listed");
    assert_eq!(agent.transcript(), "listed\n");
    assert_eq!(shop.outside("git status --short").ok(), "");
    agent.send("\n");
    assert_eq!(agent.exit_code(), Some(0));
    assert_eq!(shop.outside("git status --short").ok(), "");
}

fn the_home_is_private_and_lasts(shop: &mut Shop) {
    shop.write_home("notes", "mine");
    shop.run("test ! -e ~/notes; echo kept > ~/memo; echo gone > /tmp/memo").ok();
    assert_eq!(shop.run("cat ~/memo; test ! -e /tmp/memo").ok(), "kept\n");
    assert!(!shop.home.join("memo").exists());
    shop.outside("mkdir ../other; cd ../other; veilfs run -- test ! -e ~/memo").ok();
}

#[test]
fn git_has_the_users_name_and_none_of_their_other_settings() {
    isolated(|shop| {
        let config = "[user]\nname = \"Zoë \\\"Z\\\" Test\"\nemail = z@example.com\n[credential]\nhelper = store\n";
        shop.write_home(".gitconfig", config);
        let listed = shop.run("cd; git config user.name; git config user.email; ! git config credential.helper").ok();
        assert_eq!(listed, "Zoë \"Z\" Test\nz@example.com\n");
        shop.run("git config --global alias.st status").ok();
        shop.write_home(".gitconfig", "[user]\nname = Renamed\n");
        assert_eq!(shop.run("git config --global user.name; git config alias.st").ok(), "Renamed\nstatus\n");
    });
}

#[test]
fn the_command_starts_where_the_user_is() {
    isolated(|shop| {
        let seen =
            shop.outside("cd conf; veilfs run --project .. -- pwd; cd /; veilfs run --project \"$0\" -- pwd").ok();
        assert_eq!(seen, format!("{0}/conf\n{0}\n", shop.real.display()));
    });
}

#[test]
fn a_project_with_an_odd_name_in_the_home_works() {
    isolated(|shop| {
        let script = r#"dir=~/$'my code/caf\xe9 \\ shop'; mkdir -p "$dir"; cd "$dir"; echo hi > f; touch ../beside
                        veilfs run -- sh -c 'cat f; ls .. | wc -l; printf %s "$0" | od -An -tx1' $'\xff'"#;
        assert_eq!(shop.outside(script).ok(), "hi\n1\n ff\n");
    });
}

#[test]
fn the_summaries_say_what_is_open_and_what_happened() {
    isolated(|shop| {
        shop.write_home(".codex/auth.json", "login");
        let mut command = shop.sandbox(&["--agent", "codex"], "cat .env; ! cat conf/prod/key; echo N=1 > .env");
        let ran = Ran::of(command.env("OPENAI_API_KEY", "fake-login").env("CODEX_X", "1"));
        assert_eq!((ran.code, ran.out.as_str()), (0, ""), "{ran}");
        for part in [
            "the whole network is open; any command may run",
            "placeholders inside: OPENAI_API_KEY",
            "login ~/.codex/auth.json; variables CODEX_X",
            "stayed hidden: conf/prod",
            "veilfs review",
        ] {
            assert!(ran.err.contains(part), "{part}: {ran}");
        }
        assert!(!ran.err.contains("fake-login"));
    });
}

#[test]
fn explain_works_inside_and_keeps_quiet_about_what_exists() {
    isolated(|shop| {
        assert!(shop.run("cd conf; veilfs explain ../.env").ok().contains("emptied"));
        let about = |name: &str| shop.run(&format!("veilfs explain conf/prod/{name}")).ok().replace(name, "NAME");
        assert!(about("key").contains("hidden"));
        assert_eq!(about("key"), about("absent"));
        assert!(shop.run("veilfs explain ~/.ssh").ok().contains("outside the project"));
    });
}

#[test]
fn the_log_names_the_process_as_the_host_sees_it() {
    isolated(|shop| {
        let mut agent = Talk::piped(shop.sandbox(&["-q"], "exec cat .env README.md -"));
        agent.expect("# Shop");
        let (pid, _) = processes().into_iter().find(|(_, line)| line.starts_with("cat .env")).unwrap();
        let event = shop.expect_event("emptied", ".env");
        assert_eq!(event["pid"], pid);
        assert!(event.to_string().contains("cat .env README.md"), "{event}");
    });
}

#[test]
fn toolchains_come_without_their_credentials() {
    isolated(|shop| {
        for tool in [".cargo/bin/fake-cargo", ".nvm/versions/node/v1/bin/fake-node", ".pyenv/shims/fake-python"] {
            shop.write_home(tool, "#!/bin/sh\necho \"${0##*/}\"\n");
        }
        for file in [".cargo/credentials.toml", ".nvm/versions/node/v1/etc/npmrc", ".npmrc"] {
            shop.write_home(file, &crate::common::token());
        }
        let script = r#"chmod -R +x ~/.cargo ~/.nvm ~/.pyenv
            PATH=~/.cargo/bin:~/.nvm/versions/node/v1/bin:~/.pyenv/shims:$PATH veilfs run -- sh -ec '
                fake-cargo; fake-node; fake-python; mkdir ~/.cargo/registry
                if touch ~/.cargo/bin/x; then exit 1; fi; grep -r ghp_ ~ || true'"#;
        assert_eq!(shop.outside(script).ok(), "fake-cargo\nfake-node\nfake-python\n");
        assert!(!fs::exists(shop.home.join(".cargo/registry")).unwrap());
    });
}
