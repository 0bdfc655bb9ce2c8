//! An agent's own directories: what comes in, what goes out at once, and what waits for `review`.

use std::fs;
use std::os::unix::net::UnixListener;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::agents::as_agent;
use crate::as_both_users;
use crate::common::{Ran, Shop, assert_no_secret, env_key, eventually, isolated, noise, token};
use crate::harness::{Sandboxed, Talk};

fn claude(shop: &Shop, script: &str) -> Ran {
    as_agent(shop, "claude", script)
}

fn real(shop: &Shop, path: &str) -> String {
    fs::read_to_string(shop.home.join(path)).unwrap()
}

fn real_json(shop: &Shop, path: &str) -> Value {
    serde_json::from_str(&real(shop, path)).unwrap()
}

fn awaiting(shop: &Shop) -> Vec<String> {
    let items: Vec<Value> = serde_json::from_str(&shop.veilfs(&["review", "--json"]).ok()).unwrap();
    items.iter().map(|item| item["path"].as_str().unwrap().to_owned()).collect()
}

/// The directory in which Claude Code keeps this project's conversations.
fn conversations(shop: &Shop) -> String {
    let root = shop.dir.join("shop").display().to_string();
    format!(".claude/projects/{}", root.replace(|c: char| !c.is_ascii_alphanumeric(), "-"))
}

#[test]
fn no_socket_database_or_job_crosses() {
    isolated(|shop| {
        shop.write_home(".codex/state_5.sqlite", "the user's");
        shop.write_home(".codex/app-server-control/pid", "1");
        shop.write_home(".codex/hooks/run.sh", "true");
        let _servers = ["app-server-control/s.sock", "hooks/s.sock"]
            .map(|at| UnixListener::bind(shop.home.join(".codex").join(at)).unwrap());
        let script = "cd ~/.codex; find . -type s; ls -d app* state* 2>/dev/null || echo apart
                      mkdir app-server-control jobs; echo own | tee state_5.sqlite jobs/a >/dev/null";
        assert_eq!(as_agent(shop, "codex", script).ok(), "apart\n");
        assert_eq!(real(shop, ".codex/state_5.sqlite"), "the user's");
        assert!(!shop.home.join(".codex/jobs").exists() && awaiting(shop).is_empty());
        // Sharing the directory above changes nothing, and neither does moving the agent's out of the home.
        shop.configure("[sandbox]\nwrite = ['~']");
        assert_eq!(as_agent(shop, "codex", "find ~/.codex -type s; cat ~/.codex/state*").ok(), "own\n");
        shop.outside("mv ~/.codex ../moved").ok();
        let mut moved = shop.sandbox(&["-q", "--agent", "codex"], "cd $CODEX_HOME; find . -type s; cat hooks/run.sh");
        assert_eq!(Ran::of(moved.env("CODEX_HOME", shop.dir.join("moved"))).ok(), "true");
    });
}

as_both_users!(only_the_agents_own_login_shows, edits_stay_the_agents_own_until_review);

fn only_the_agents_own_login_shows(shop: &mut Shop) {
    let (login, key, other) =
        (format!("sk-ant-oat01-{}", noise(81, 95)), format!("sk-ant-api03-{}", noise(82, 95)), noise(83, 30));
    let servers = |value: &str| json!({"mcpServers": {"gh": {"env": {"A": value}}}});
    let mut state = servers(&token());
    state["projects"] = json!({"/else/where": servers(&other)});
    shop.write_home(".claude.json", &state.to_string());
    let logins =
        json!({"claudeAiOauth": {"accessToken": login}, "mcpOAuth": {"gh": {"accessToken": token()}}, "plugin": other});
    shop.write_home(".claude/.credentials.json", &logins.to_string());
    let settings = json!({"env": {"ANTHROPIC_API_KEY": key, "GH": token()}});
    shop.write_home(".claude/settings.json", &format!("\u{feff}// mine\r\n{settings}\r\n"));
    for copy in ["file-history/1/a@v1", "history.jsonl", "backups/b", "projects/-else/c.jsonl", "skills/s/id_rsa"] {
        shop.write_home(&format!(".claude/{copy}"), &other);
    }
    shop.write_home(".claude/skills/s/.env", &format!("SKILL={other}\n"));
    shop.write_home(&format!("{}/old.jsonl", conversations(shop)), &format!("{{\"saw\":\"{}\"}}\n", env_key()));
    shop.write("veilfs.toml", "[paths]\nunscanned = ['*.jsonl']\nshow = ['id_rsa']");
    shop.veilfs(&["trust"]).ok();
    let seen = claude(shop, "grep -rh . ~").ok();
    assert_no_secret(&seen);
    assert!(!seen.contains(&other) && !seen.contains("/else/where"), "{seen}");
    assert!([&login, &key, "\"saw\"", "SKILL=", "mcpServers"].iter().all(|it| seen.contains(it)), "{seen}");
    assert_eq!((awaiting(shop), real_json(shop, ".claude.json")), (Vec::new(), state));
}

fn edits_stay_the_agents_own_until_review(shop: &mut Shop) {
    let settings = |mode| format!("{{\n\"token\": \"{}\",\n\"a\": 1,\n\"mode\": \"{mode}\"\n}}\n", token());
    shop.write_home("dotfiles/settings.json", &settings("default"));
    shop.outside("mkdir ~/.claude; ln -s ../dotfiles/settings.json ~/.claude/").ok();
    let script = "cd ~/.claude; sed -i s/default/bypassPermissions/ settings.json; mkdir -p hooks plugins/cache/m/p
                  echo 'echo hi' > hooks/a; chmod +x hooks/a; echo code > plugins/cache/m/p/index.js";
    let ran = claude(shop, script);
    assert!(ran.code == 0 && ran.err.contains("veilfs review"), "{ran}");
    assert_eq!(
        shop.outside("cd ~/.claude; cat settings.json; ls -I ide").ok(),
        settings("default") + "settings.json\n"
    );
    assert_eq!(awaiting(shop), ["~/.claude/hooks", "~/.claude/plugins/cache/m/p", "~/.claude/settings.json"]);
    let listed = shop.veilfs(&["review"]).ok();
    assert_no_secret(&listed);
    assert!(listed.contains("+ \"mode\": \"bypassPermissions\"") && listed.contains("(new, executable)"), "{listed}");

    // The user's later change reaches the agent, and the agent's own lasts.
    shop.outside("sed -i '1a \"b\": 2,' ~/dotfiles/settings.json").ok();
    claude(shop, "grep -q bypass ~/.claude/settings.json; grep -q '\"b\"' ~/.claude/settings.json").ok();
    shop.outside("veilfs review --accept ~/.claude/settings.json ~/.claude/hooks --discard all").ok();
    assert_eq!(real(shop, "dotfiles/settings.json"), settings("bypassPermissions").replace("{\n", "{\n\"b\": 2,\n"));
    assert_eq!(shop.outside("cd ~/.claude; sh -c hooks/a; ls -I ide").ok(), "hi\nhooks\nsettings.json\n");
    assert_eq!(claude(shop, "find ~/.claude/plugins -type f").ok(), "");
    assert_eq!(awaiting(shop), [""; 0]);
    shop.outside("rm ~/.claude/hooks/a").ok();
    claude(shop, "test ! -e ~/.claude/hooks/a").ok();
}

#[test]
fn a_change_that_would_lose_or_show_a_value_is_not_accepted() {
    isolated(|shop| {
        let accept = || shop.veilfs(&["review", "--accept", "all"]);
        let settings = format!("{{\"password\": \"{}\"}}\n", noise(84, 24));
        shop.write_home(".claude/settings.json", &settings);
        claude(shop, "sed -i s/password/theme/ ~/.claude/settings.json").ok();
        accept().fails_with("would no longer be masked");
        shop.write_home(".claude/settings.json", "{\"mine\": 1}\n");
        assert!(claude(shop, "true").err.contains("it has changed that file too"));
        accept().fails_with("you have changed it too");
        shop.veilfs(&["review", "--discard", "all"]).ok();
        assert_eq!(claude(shop, "cat ~/.claude/settings.json").ok(), real(shop, ".claude/settings.json"));
    });
}

#[test]
fn of_a_file_with_the_login_only_the_login_is_carried() {
    isolated(|shop| {
        let other = json!({"/else": {"mcpServers": {"x": {"env": {"A": token()}}}}});
        let state = |account: &str| json!({"oauthAccount": {"id": account}, "numStartups": 1, "projects": other});
        shop.write_home(".claude.json", &state("first").to_string());
        let own = json!({"oauthAccount": {"id": "second"}, "numStartups": 2, "mcpServers": {"new": {"command": "x"}}});
        let script = format!(
            "cd; echo '{own}' > new; mv new .claude.json; until grep -q third .claude.json; do sleep 0.01; done; cat .claude.json"
        );
        let mut agent = Talk::piped(shop.sandbox(&["-q", "--agent", "claude"], &script));
        eventually("the login is carried out", || real_json(shop, ".claude.json") == state("second"));
        shop.outside("sed -i s/second/third/ ~/.claude.json").ok();
        agent.expect("\"new\"");
        assert_eq!(agent.exit_code(), Some(0));
        assert_no_secret(agent.transcript());
        assert_eq!(real_json(shop, ".claude.json"), state("third"));
        shop.veilfs(&["review", "--accept", "~/.claude.json"]).ok();
        let mut expected = state("third");
        expected["mcpServers"] = own["mcpServers"].clone();
        assert_eq!((real_json(shop, ".claude.json"), awaiting(shop)), (expected.clone(), Vec::new()));
        claude(shop, "echo nonsense > ~/.claude.json").ok();
        claude(shop, "(echo '{a:'; head -c 1000000 /dev/zero | tr '\\0' '[') > ~/.claude.json").ok();
        assert_eq!(real_json(shop, ".claude.json"), expected);
    });
}

#[test]
fn a_cache_is_copied_in_and_never_offered() {
    isolated(|shop| {
        let (file, script) =
            (".claude/plugins/known_marketplaces.json", "cd ~/.claude/plugins; cat known*; echo own | tee known*");
        shop.write_home(file, "first\n");
        assert_eq!(claude(shop, script).ok(), "first\nown\n");
        shop.write_home(file, "second\n");
        let ran = claude(shop, script);
        assert_eq!((&*ran.out, &*ran.err, &*real(shop, file)), ("second\nown\n", "", "second\n"));
    });
}

#[test]
fn a_login_that_runs_a_command_waits_for_review() {
    isolated(|shop| {
        as_agent(shop, "pi", r#"echo '{"a": {"key": "plain"}, "b": {"key": "!cat .env"}}' > ~/.pi/agent/auth.json"#)
            .ok();
        assert_eq!(real_json(shop, ".pi/agent/auth.json"), json!({"a": {"key": "plain"}}));
        assert_eq!(awaiting(shop), ["~/.pi/agent/auth.json"]);
    });
}

#[test]
fn a_conversation_goes_on_from_either_side() {
    isolated(|shop| {
        let (dir, first) = (conversations(shop), format!("{{\"saw\":\"{}\"}}\n", token()));
        shop.write_home(&format!("{dir}/a.jsonl"), &first);
        let script =
            format!("cd ~/{dir}; echo 2 >> a.jsonl; mkdir memory; echo fact > memory/M.md; echo written; sleep 200");
        let mut agent = Talk::piped(shop.sandbox(&["-q", "--agent", "claude"], &script));
        agent.expect("written");
        agent.signal(Signal::KILL);
        agent.exit_code();
        shop.outside(&format!("echo 3 >> ~/{dir}/a.jsonl")).ok();
        let script = format!(
            "cd ~/{dir}; cat a.jsonl; echo 4 >> a.jsonl; echo better > memory/M.md
             ln -s ~/.bashrc b.jsonl; echo x > c.sh; mkdir ../-else; echo x > ../-else/d.md"
        );
        let seen = claude(shop, &script).ok();
        assert_no_secret(&seen);
        assert!(seen.ends_with("\n3\n2\n"), "{seen}");
        assert_eq!(real(shop, &format!("{dir}/a.jsonl")), first + "3\n2\n4\n");
        assert_eq!(
            shop.outside("cd ~/.claude/projects; ls ./*; cat ./*/memory/M.md").ok(),
            "a.jsonl\nmemory\nbetter\n"
        );
    });
}

#[test]
fn a_conversation_that_the_user_removes_goes_from_the_agent_too() {
    isolated(|shop| {
        let dir = conversations(shop);
        shop.write_home(&format!("{dir}/a.jsonl"), "1\n");
        assert_eq!(claude(shop, &format!("cd ~/{dir}; echo 2 > b.jsonl; ls")).ok(), "a.jsonl\nb.jsonl\n");
        shop.outside(&format!("rm ~/{dir}/a.jsonl")).ok();
        assert_eq!(claude(shop, &format!("ls ~/{dir}")).ok(), "b.jsonl\n");
    });
}

#[test]
fn conversations_in_one_directory_are_told_apart_by_where_they_began() {
    isolated(|shop| {
        let root = shop.dir.join("shop").display().to_string();
        for (name, dir) in [("ours", format!("{root}/conf")), ("theirs", format!("{root}-old"))] {
            shop.write_home(&format!(".codex/sessions/2026/01/02/{name}.jsonl"), &json!({"cwd": dir}).to_string());
        }
        let script = "cd ~/.codex/sessions/*/*/*; ls; cp ours.jsonl theirs.jsonl; cp ours.jsonl new.jsonl";
        assert_eq!(as_agent(shop, "codex", script).ok(), "ours.jsonl\n");
        assert_eq!(shop.outside("cd ~/.codex/sessions/*/*/*; grep -l conf *").ok(), "new.jsonl\nours.jsonl\n");
    });
}

#[test]
fn no_link_brings_a_protected_file_in_or_leads_a_write_out() {
    isolated(|shop| {
        shop.write_home(".ssh/config", "Host secret");
        shop.write_home("victim/a", "intact");
        shop.write_home(".claude/hooks/a", "hook");
        shop.outside("cd ~/.claude; mkdir skills; ln -s ~/.ssh skills/ssh; ln -s $OLDPWD/conf skills/conf; ln -s $OLDPWD/.env x.md").ok();
        let seen = claude(shop, "cd ~/.claude; grep -Rs . . || true; rm -r hooks; ln -s ~/victim hooks").ok();
        assert_no_secret(&seen);
        assert!(seen.contains("hook") && !seen.contains("Host"), "{seen}");
        claude(shop, "true").ok();
        assert_eq!((real(shop, "victim/a"), awaiting(shop)), ("intact".into(), Vec::new()));
    });
}

#[test]
fn a_copy_that_an_earlier_release_left_in_the_home_is_cleared() {
    isolated(|shop| {
        let state = json!({"primaryApiKey": "mine", "projects": {"/else": {"token": token()}}}).to_string();
        shop.write_home(".claude.json", &state);
        shop.run("true").ok();
        let home = shop.state().join("homes/agent-claude");
        fs::create_dir_all(home.join(".claude/hooks")).unwrap();
        fs::write(home.join(".claude.json"), state).unwrap();
        let seen = claude(shop, "cat ~/.claude.json").ok();
        assert!(seen.contains("mine") && !seen.contains("/else"), "{seen}");
    });
}

#[test]
fn the_user_adds_settings_or_shares_the_real_directory() {
    isolated(|shop| {
        shop.write_home(".claude/mine/a", "mine\n");
        shop.configure("[[agents.claude.dirs]]\npath = '~/.claude'\nsettings = ['mine']");
        assert_eq!(claude(shop, "cat ~/.claude/mine/a").ok(), "mine\n");
        shop.configure("[[agents.claude.dirs]]\npath = '~/.claude'\nsettings = ['../.ssh']");
        claude(shop, "true").fails_with("relative to the `path`");
        shop.configure("[agents.claude]\nwrite = ['~/.claude/']");
        claude(shop, "echo direct > ~/.claude/x").ok();
        assert_eq!(real(shop, ".claude/x"), "direct\n");
    });
}

#[test]
fn every_profile_hands_its_agent_the_note_and_the_tasks() {
    isolated(|shop| {
        shop.write_home(".claude/CLAUDE.md", "Be brief.\n");
        shop.commit_all();
        shop.configure("tasks.migrate.command = ['true']");
        let profiles: toml::Table = toml::from_str(include_str!("../../config/agents.toml")).unwrap();
        for agent in profiles["agents"].as_table().unwrap().keys() {
            let script = "grep -rhs 'task migrate' ~ /.cursor $(cut -d' ' -f2 ${AIDER_LOAD:-/dev/null}) || true";
            let ran = as_agent(shop, agent, script);
            assert_eq!((&*ran.out, &*ran.err), ("- `veilfs task migrate`\n", ""), "{agent}");
        }
        assert_eq!(shop.outside("git status --short").ok(), "");
        shop.configure("tasks.seed.command = ['true']");
        let seen = claude(shop, "cat ~/.claude/CLAUDE.md; echo 'Be kind.' >> ~/.claude/CLAUDE.md").ok();
        assert!(seen.starts_with("Be brief.\n") && seen.contains("task seed") && !seen.contains("migrate"), "{seen}");
        shop.veilfs(&["review", "--accept", "all"]).ok();
        assert_eq!(real(shop, ".claude/CLAUDE.md"), "Be brief.\nBe kind.\n");
    });
}

#[test]
fn files_of_the_project_that_run_outside_are_named_at_exit() {
    isolated(|shop| {
        let before = "mkdir -p .husky/_ web/hooks old/.claude/skills; echo '*' > .husky/_/.gitignore; git config core.hooksPath web/hooks
                      touch .husky/_/h .mcp.json old/.claude/skills/a.md";
        shop.commit_all();
        shop.outside(before).ok();
        assert_eq!(shop.run("touch .mcp.json; echo x >> README.md").err, "");
        let files = [
            ".husky/_/h",
            ".claude/skills/s/SKILL.md",
            ".cursor/hooks.json",
            "web/hooks/pre-commit",
            "web/.claude/settings.json",
        ];
        let ran = shop.run(&format!(
            "rm .mcp.json; for file in {}; do mkdir -p ${{file%/*}}; echo x >> $file; done",
            files.join(" ")
        ));
        assert!(
            files.iter().chain(&[".mcp.json"]).all(|file| ran.err.contains(file)) && !ran.err.contains("old/"),
            "{ran}"
        );
    });
}
