//! Every policy key of `ea89378` is still accepted, with every kind of value that it took.

use crate::common::isolated;
use crate::harness::Sandboxed;

const EVERY_KEY: &str = r#"
[paths]
hide = ["/conf/prod/", "*.{bak,old}", "!keep.bak"]
empty = ["*.secrets"]
read_only = ["scripts/"]
show = ["fixtures/.env"]
unscanned = ["testdata/"]

[redact]
enabled = true
env_files = "keys"
internal_domains = ["corp.example"]
allow = ['^sk_test_']
rules = [{ id = "acme", regex = 'acme_[a-z0-9]{8}' }]
gitleaks = "gitleaks.toml"

[git]
mode = "shadow"
history = 100

[sandbox]
read = ["~/notes", "../design", "$ANDROID_HOME", "${SDK:-/opt/sdk}"]
write = ["~/.cache/tool-*"]
env = ["MY_FLAG", "NEXT_PUBLIC_*"]
optional = ["landlock", "socket-scope"]

[agents.robot]
read = ["~/.robot.conf"]
write = ["~/.robot/"]
sync = ["~/.robot.json"]
hide = ["~/.robot/private/"]
watch = ["~/.robot/settings.json"]
watch_keys = ["hooks"]
env = ["ROBOT_*"]
hosts = ["api.example.com"]
commands = ['^uname$']

[agents.claude]
env = ["AWS_REGION"]

[commands]
allow = ['^cat ']
supervised = ['^git ']
env = ["NODE_OPTIONS"]

[network]
allow = ["api.example.com", "*.example.org", "git.example.com:22", "[2001:db8::1]", "127.0.0.1:5432", "localhost:5433"]

[secrets]
FROM_COMMAND = { command = ["echo", "value"], directory = "~", timeout = 120 }
FROM_KEY = { dotenv = ".env", key = "STRIPE_KEY" }
FROM_FILE = { dotenv = ".env" }
FROM_VARIABLE = { env = "LANG" }

[tasks.full]
command = ["printenv"]
secrets = ["FROM_COMMAND", "FROM_KEY", "FROM_FILE", "FROM_VARIABLE"]
env = { MODE = "test" }
args = ['^MODE$']
stdin = false
hosts = []
ports = [3000]
pinned = ["README.md"]

[tasks.open]
command = ["true"]
args = true
"#;

const OTHER_VALUES: &str = r#"
redact = { enabled = false, env_files = "empty" }
git.mode = "hidden"
tasks.closed = { command = ["true"], args = false, stdin = true }
"#;

#[test]
fn every_key_is_accepted_in_the_projects_file() {
    isolated(|shop| {
        shop.write("veilfs.toml", EVERY_KEY);
        shop.write("gitleaks.toml", "[[rules]]\nid = 'badge'\nregex = 'badge-[0-9]{6}'\n");
        shop.write("notes.txt", "acme_a1b2c3d4 badge-481516 sam@corp.example\n");
        shop.veilfs(&["trust"]).ok();
        let found = shop.veilfs(&["scan"]).ok();
        assert!(
            ["acme", "gitleaks:badge", "internal-email", "keys-only"].iter().all(|it| found.contains(it)),
            "{found}"
        );
        assert_eq!(shop.veilfs(&["run", "--agent", "robot", "--", "cat", "README.md"]).ok(), "# Shop\n");
        assert_eq!(shop.veilfs(&["task", "full", "--", "MODE"]).ok(), "test\n");
    });
}

#[test]
fn the_other_values_are_accepted_in_the_users_config() {
    isolated(|shop| {
        shop.commit_all();
        shop.configure(OTHER_VALUES);
        assert_eq!(shop.run("test ! -e .git; veilfs task closed; cat .env app.yml").ok(), shop.read_real("app.yml"));
    });
}
