//! The agent fetches, pulls and pushes through veilfs, which uses the user's login outside the view.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use base64::Engine;

use crate::common::{Ran, Shop, assert_no_secret, env_key, eventually, isolated, noise, token};

/// Commits the shop, and gives it the bare repository `up.git` as its remote, which `url` must lead to.
fn with_remote(shop: &Shop, url: &str) {
    shop.commit_all();
    shop.set_policy("[git]\npush = ['agent/*']\n");
    shop.outside(&format!(
        "git clone -q --bare . ../up.git && git -C ../up.git config http.receivepack true && git clone -q ../up.git ../colleague
        git remote add origin {url} && git fetch -q && git branch -qu origin/main"
    ))
    .ok();
}

fn colleagues_token() -> String {
    ["ghp", &noise(70, 36)].join("_")
}

/// A colleague pushes a token. The agent pulls, commits and pushes, and then prints all that it can read.
fn pulls_and_pushes(shop: &Shop, agent: impl Fn(&str) -> crate::common::Ran) -> String {
    let push =
        format!("echo 'token: {}' > ci.yml && git add -A && git commit -qm Ci && git tag -am v v2", colleagues_token());
    shop.shell(&shop.dir.join("colleague"), &format!("{push} && git push -q --tags origin main")).ok();
    let ran = agent(
        "echo a >> app.yml && git commit -qam Local && git pull -q --rebase
        git switch -qc agent/fix && echo b >> ci.yml && git commit -qam Fix && git push -qu origin agent/fix
        git commit -q --amend -m Fixed && git push -q --force-with-lease
        git status -sb; git describe --abbrev=0; git log -p --all; git config --list; env; grep -ra '' .git ~",
    );
    let said = ran.to_string();
    assert!(ran.ok().starts_with("## agent/fix...origin/agent/fix\nv2\n"), "{said}");
    assert!(said.contains("+token: ghp_") && !said.contains(&colleagues_token()));
    assert_no_secret(&said);
    assert_eq!(shop.outside("git -C ../up.git rev-parse agent/fix").ok(), shop.real_head());
    let pushed = shop.outside("git -C ../up.git show -s --format=%s agent/fix agent/fix:{app.yml,ci.yml,.env}").ok();
    assert!(["Fixed".into(), token(), colleagues_token(), env_key()].iter().all(|part| pushed.contains(part)));
    assert_eq!(shop.outside("git status --porcelain").ok(), "");
    said
}

#[test]
fn a_local_path_under_mount() {
    isolated(|shop| {
        with_remote(shop, "../up.git");
        shop.mount();
        pulls_and_pushes(shop, |script| shop.inside(script));
    });
}

#[test]
fn a_local_path_under_run() {
    isolated(|shop| {
        with_remote(shop, "../up.git");
        pulls_and_pushes(shop, |script| shop.run(script));
    });
}

/// Answers one HTTP request with `git http-backend`, if it has the header `login`.
fn serve(mut stream: TcpStream, root: &Path, login: &str) {
    let mut input = BufReader::new(stream.try_clone().unwrap());
    let head: Vec<String> = input.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    let header = |name: &str| head.iter().find_map(|line| line.strip_prefix(name)).unwrap_or_default();
    let mut body = vec![0; header("Content-Length: ").parse().unwrap_or(0)];
    input.read_exact(&mut body).unwrap();
    if header("Authorization: ") != login {
        return stream.write_all(b"HTTP/1.0 401 No\r\nWWW-Authenticate: Basic realm=\"git\"\r\n\r\n").unwrap();
    }
    let words: Vec<&str> = head[0].split(' ').collect();
    let (path, query) = words[1].split_once('?').unwrap_or((words[1], ""));
    let mut backend = Command::new("git");
    backend.arg("http-backend").env("GIT_PROJECT_ROOT", root).env("GIT_HTTP_EXPORT_ALL", "1");
    backend.envs([("REQUEST_METHOD", words[0]), ("PATH_INFO", path), ("QUERY_STRING", query)]);
    let mut backend = backend
        .env("CONTENT_TYPE", header("Content-Type: "))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    backend.stdin.take().unwrap().write_all(&body).unwrap();
    stream.write_all(&[b"HTTP/1.0 200 OK\r\n", &backend.wait_with_output().unwrap().stdout[..]].concat()).unwrap();
}

#[test]
fn http_with_a_login_that_stays_outside() {
    isolated(|shop| {
        let (listener, password, root): (_, _, PathBuf) =
            (TcpListener::bind("127.0.0.1:0").unwrap(), noise(71, 24), shop.dir.clone());
        let address = listener.local_addr().unwrap();
        let login = base64::engine::general_purpose::STANDARD.encode(format!("me:{password}"));
        let header = format!("Basic {login}");
        std::thread::spawn(move || listener.incoming().for_each(|stream| serve(stream.unwrap(), &root, &header)));
        std::fs::write(shop.home.join(".git-credentials"), format!("http://me:{password}@{address}\n")).unwrap();
        shop.outside("git config --global credential.helper store").ok();
        with_remote(shop, &format!("http://{address}/up.git"));
        let said = pulls_and_pushes(shop, |script| shop.run(script));
        assert!(!said.contains(&password) && !said.contains(&login));

        std::fs::remove_file(shop.home.join(".git-credentials")).unwrap();
        shop.run("git fetch").fails_with("git fetch failed outside the view");
    });
}

#[test]
#[ignore = "needs root, to run sshd"]
fn ssh_with_a_key_that_stays_outside() {
    isolated(|shop| {
        // tests/run.sh only unpacks the server, so the machine may lack its account.
        let unpacked = concat!(env!("CARGO_TARGET_TMPDIR"), "/servers/usr");
        let script = r#"[ -e /usr/sbin/sshd ] || mount -t overlay -o "lowerdir=$0:/usr" none /usr
            { cat /etc/passwd; echo sshd:x:65533:65534::/run/sshd:/bin/false; } > ~/passwd; mount --bind ~/passwd /etc/passwd"#;
        Ran::of(shop.command("sh").args(["-ec", script, unpacked])).ok();
        shop.outside(
            "mount -t tmpfs none /run && mkdir -m 755 /run/sshd
            cd ~ && ssh-keygen -qt ed25519 -N '' -f host && ssh-keygen -qt ed25519 -N '' -f key
            printf '%s\\n' \"HostKey $PWD/host\" \"AuthorizedKeysFile $PWD/key.pub\" 'StrictModes no' 'UsePAM no' 'PidFile none' \
                'ListenAddress 127.0.0.1:2222' > sshd.conf
            /usr/sbin/sshd -f sshd.conf
            git config --global core.sshCommand \"ssh -F none -i $PWD/key -o UserKnownHostsFile=$PWD/known -o StrictHostKeyChecking=no\"",
        )
        .ok();
        eventually("the server listens", || TcpStream::connect("127.0.0.1:2222").is_ok());
        with_remote(shop, &format!("ssh://127.0.0.1:2222{}/up.git", shop.dir.display()));
        let said = pulls_and_pushes(shop, |script| shop.run(script));
        let key = std::fs::read_to_string(shop.home.join("key")).unwrap();
        assert!(!said.contains(key.lines().nth(3).unwrap()));
    });
}

#[test]
fn a_push_is_refused_unless_the_policy_and_the_project_have_it() {
    isolated(|shop| {
        with_remote(shop, "../up.git");
        shop.outside(
            "git commit -q --allow-empty -m Mine && git push -q origin main:agent/shared && git reset -q HEAD~",
        )
        .ok();
        let before = shop.outside("git -C ../up.git for-each-ref").ok();
        shop.mount();
        for (script, reason) in [
            ("git commit -q --allow-empty -m Agent && git push", "`push = [\"main\"]` under [git]"),
            ("git tag t && git push origin t", "only branches"),
            ("git push origin :agent/shared", "none can be deleted"),
            ("git push -f origin HEAD:agent/shared", "not the agent's"),
            ("git remote add other ../up.git && git push other HEAD:agent/x", "only to a remote of the project"),
            ("git config remote.other.vcs veilfs && git fetch other", "no remote called other"),
            (
                "cp app.yml copy.yml && git add -A && git commit -qm Held && git push origin HEAD:agent/x",
                "has not reached",
            ),
        ] {
            shop.inside(script).fails_with(reason);
        }
        assert_eq!(shop.outside("git -C ../up.git for-each-ref").ok(), before);
    });
}

#[test]
fn a_transfer_uses_nothing_that_the_agent_can_write() {
    isolated(|shop| {
        with_remote(shop, "../up.git");
        shop.mount();
        for (key, value, reason) in [
            ("include.path", "../.gitconfig", "which the agent can write"),
            ("core.sshCommand", "\"sh $PWD/ssh.sh\"", "`sshcommand` setting"),
            ("credential.helper", "'!../helper'", "`helper` setting"),
            ("remote.origin.pushurl", "./mirror", "a directory that the agent can write to"),
        ] {
            shop.outside(&format!("git config {key} {value}")).ok();
            shop.inside("git fetch").fails_with(reason);
            shop.outside(&format!("git config --unset {key}")).ok();
        }
        shop.inside("git config remote.origin.url /nowhere; git config remote.origin.uploadpack false; git fetch").ok();
    });
}
