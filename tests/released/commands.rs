//! Every command and flag of `ea89378` still works, with the same exit code.

use crate::common::{Shop, isolated};

/// Runs each line in the real project, in order. A line is the expected exit code, a space and a shell command.
#[track_caller]
fn assert_codes(shop: &Shop, lines: &str) {
    shop.outside("mkdir -p ../logs; cp veilfs.toml ../p.toml").ok();
    for (code, script) in lines.lines().filter_map(|line| line.trim().split_once(' ')) {
        let ran = shop.outside(script);
        assert_eq!(ran.code.to_string(), code, "{script}: {ran}");
    }
}

#[test]
fn mount_and_unmount() {
    isolated(|shop| {
        assert_codes(
            shop,
            "0 veilfs mount --background --policy ../p.toml --audit-log ../logs/a . ../safe
            0 test ! -e ../safe/conf/prod && grep -q REDACTED ../safe/app.yml && test -s ../logs/a
            0 veilfs explain ../safe/app.yml
            1 veilfs verify --mount ../safe
            0 veilfs unmount ../safe
            0 veilfs mount --background --read-only --no-redact --allow-other . ../safe
            0 cmp app.yml ../safe/app.yml && ! touch ../safe/new
            0 veilfs unmount --lazy ../safe
            2 veilfs mount ../missing ../safe
            2 veilfs mount .",
        );
    });
}

#[test]
fn run_task_and_trust() {
    isolated(|shop| {
        shop.write("veilfs.toml", "[tasks.end]\ncommand = ['sh', '-c', 'exit $0']\nargs = true\npinned = ['conf']\n");
        assert_codes(
            shop,
            "0 veilfs run --project . --agent none --policy ../p.toml --audit-log ../logs/a --quiet -- true
            7 veilfs run -q sh -c 'exit 7'
            143 veilfs run -- sh -c 'kill $$'
            127 veilfs run -- no-such-program
            126 veilfs run -- ./README.md
            2 veilfs run
            2 veilfs run --agent no-such-agent -- true
            0 veilfs trust --project .
            0 veilfs task
            0 veilfs task --json
            0 veilfs task --approve end
            7 veilfs task --project . --policy ../p.toml --audit-log ../logs/a end -- 7
            7 veilfs run -- veilfs task end -- 7
            1 touch conf/new; veilfs task end -- 0
            2 veilfs task no-such-task
            2 veilfs run -- veilfs trust
            0 veilfs trust --revoke
            2 veilfs task end -- 0",
        );
    });
}

#[test]
fn scan_explain_filter_and_init() {
    isolated(|shop| {
        assert_codes(
            shop,
            "0 veilfs scan
            0 veilfs scan . --json --policy ../p.toml --audit-log ../logs/a
            1 veilfs scan --fail
            0 mkdir ../clean; veilfs scan --fail ../clean
            2 veilfs scan --policy ../missing.toml
            2 echo 'no_such_key = 1' > ../bad.toml; veilfs scan --policy ../bad.toml
            0 veilfs explain app.yml --json --project . --policy ../p.toml --audit-log ../logs/a
            0 veilfs explain missing
            2 veilfs explain ../home
            0 veilfs filter --project . --policy ../p.toml --audit-log ../logs/a < app.yml
            1 veilfs filter --fail < app.yml
            0 veilfs filter --fail < README.md
            0 veilfs init --yes --project ../clean; rm ../clean/veilfs.toml
            0 cd ../clean; veilfs init -y; test -s veilfs.toml",
        );
    });
}

#[test]
fn review_and_audit() {
    isolated(|shop| {
        assert_codes(
            shop,
            "2 veilfs audit --exit-code
            0 veilfs run -- sh -c 'echo A=1 > .env; echo B=1 > .envrc; rm app.yml'
            0 veilfs review
            0 veilfs review --list --project . --policy ../p.toml
            0 veilfs review --json
            2 veilfs review --accept nothing
            0 veilfs review --accept .env --discard .envrc --restore app.yml --prune all
            0 veilfs run --audit-log ../logs/a -- cat .env
            0 veilfs audit --project . --audit-log ../logs/a
            0 veilfs audit --summary --json
            0 veilfs audit --html | grep -i '<html'
            0 veilfs audit --html ../page.html; test -s ../page.html
            0 veilfs audit --since 10m --until 2999-01-31 --path '*.yml' --path .env --process sh --process 1 --run last
            0 veilfs audit --since today; veilfs audit --until 09:30
            0 veilfs audit --since '2026-01-31 09:30' --until 2999-01-31T09:30:00Z
            1 veilfs audit --exit-code --action hidden,emptied,redacted,refused,alert
            0 veilfs audit --exit-code --action alert
            124 timeout 0.2 veilfs audit --follow
            124 timeout 0.2 veilfs audit -f --json
            0 veilfs audit --check
            1 veilfs audit --check --anchor 0123456789abcdef0123456789abcdef
            1 sed -i s/emptied/hidden/ ../logs/a; veilfs audit --check --audit-log ../logs/a",
        );
    });
}

#[test]
fn verify_and_the_commands_that_need_no_project() {
    isolated(|shop| {
        assert_codes(
            shop,
            "0 veilfs verify --json --project . --policy ../p.toml --audit-log ../logs/a
            0 veilfs verify --agent none -- cat .env
            0 veilfs doctor || test $? = 1
            0 veilfs doctor --apparmor-profile
            0 for shell in bash elvish fish powershell zsh; do veilfs completions $shell; done
            0 veilfs man
            0 veilfs man ../man; test -s ../man/veilfs.1
            0 veilfs --version; veilfs -V; veilfs --help; veilfs -h; veilfs help run
            2 veilfs no-such-command",
        );
    });
}
