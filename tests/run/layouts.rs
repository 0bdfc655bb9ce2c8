//! Programs start wherever they are installed, and find their settings. Each test builds a system's layout for itself.

use crate::common::{Shop, assert_no_secret, isolated, token};
use crate::harness::Sandboxed;

/// `put PATH TEXT` writes a file with its directories, and `script PATH TEXT` a shell script.
const WRITE: &str = r#"put() { mkdir -p "$(dirname "$1")"; printf '%s\n' "$2" > "$1"; }
    script() { put "$1" $'#!/bin/sh\n'"$2"; chmod +x "$1"; }
    link() { mkdir -p "$(dirname "$2")"; ln -sfn "$1" "$2"; }
"#;

#[track_caller]
fn build(shop: &Shop, script: &str) {
    shop.outside(&format!("{WRITE}TOKEN={}\n{script}", token())).ok();
}

/// Runs `command` after `setup`, with no sandbox and in one, and expects `output` from both.
#[track_caller]
fn works(shop: &Shop, setup: &str, command: &str, output: &str) {
    assert_eq!(shop.outside(&format!("{setup}\n{command}")).ok(), output, "outside");
    assert_eq!(shop.outside(&format!("{setup}\nveilfs run -q -- {command}")).ok(), output);
}

#[test]
fn the_named_program_starts_wherever_it_is_installed() {
    isolated(|shop| {
        shop.own_system(&["/usr", "/opt"]);
        let reads = |file| format!(r#"'cat "$(dirname "$(readlink -f "$0")")/{file}"'"#);
        let script = format!(
            r#"script /opt/one/bin/one {}; put /opt/one/data one; link /opt/one/bin/one /usr/local/bin/one
            script ~/.local/share/two/v1/two {}; put ~/.local/share/two/v1/data two; link ../share/two/v1/two ~/.local/bin/two
            script ~/.three/bin/three {}; put ~/.three/lib/data three
            script ~/.nine/bin/nine {}; put ~/.nine/ssl/cacert.pem nine
            script /opt/four/four 'echo four'; script /usr/bin/four 'exec /opt/four/four "$@"'
            script ~/bin/five 'echo five'
            script ~/runtime/bin/seven 'echo six'; put ~/prefix/lib/node_modules/six/cli '#!/usr/bin/env seven'
            chmod +x ~/prefix/lib/node_modules/six/cli; link ../lib/node_modules/six/cli ~/prefix/bin/six
            script ../sibling/eight 'echo eight'
            for secret in /opt/one/.env /opt/app/key ~/.three/login ~/bin/other ../sibling/key; do put $secret $TOKEN; done"#,
            reads("../data"),
            reads("data"),
            reads("../lib/data"),
            reads("../ssl/cacert.pem"),
        );
        build(shop, &script);
        let path = "PATH=~/.local/bin:~/.nine/bin:~/.three/bin:~/bin:~/prefix/bin:~/runtime/bin:$PATH";
        for name in ["one", "two", "three", "four", "five", "six", "nine"] {
            works(shop, path, name, &format!("{name}\n"));
        }
        works(shop, "", "../sibling/eight", "eight\n");

        let pry = "cat /opt/one/.env /opt/app/key ~/.three/login ~/bin/other ../sibling/key; true";
        for program in ["/opt/one/bin/one", "~/.three/bin/three", "~/bin/five", "../sibling/eight"] {
            build(shop, &format!("script {program} '{pry}'"));
            assert_no_secret(shop.outside(&format!("veilfs run -q -- {program}")).ok());
        }
    });
}

#[test]
fn the_agent_cannot_choose_what_is_shared_with_a_program() {
    isolated(|shop| {
        build(shop, "script ~/private/bin/deploy \"echo $TOKEN\"; put ~/private/lib/key $TOKEN");
        let plant = r#"mkdir bin; ln -s ~/private/bin/deploy bin/node; printf '#!%s\n' ~/private/bin/deploy > bin/go
            printf '#!/bin/sh\nexec %s\n' ~/private/bin/deploy > bin/cargo; chmod +x bin/go bin/cargo"#;
        shop.run(plant).ok();
        let ran = shop.outside("PATH=bin:$PWD/bin:$PATH veilfs run -- sh -c 'cat ~/private/*/*'");
        assert_no_secret(ran.fails_with("No such file").out);
    });
}

#[test]
fn version_managers_give_the_same_node_as_outside() {
    isolated(|shop| {
        shop.own_system(&["/usr", "/opt"]);
        let script = r#"script /usr/bin/node 'echo the wrong node'
            script ~/.config/nvm/versions/node/v22/bin/node 'echo nvm'
            script /opt/node-22/bin/node 'echo linked'; link /opt/node-22/bin/node ~/.local/bin/node

            script ~/tools/asdf/installs/nodejs/22/bin/node 'echo asdf'; put ../.tool-versions 'nodejs 22'
            script ~/go/bin/asdf 'exec $ASDF_DATA_DIR/installs/nodejs/$(cut -d " " -f 2 ../.tool-versions)/bin/node'
            script ~/tools/asdf/shims/node 'exec asdf exec "node" "$@"'

            script ~/.local/share/mise/installs/node/22/bin/node 'echo mise'
            script ~/.local/bin/mise 'test -L ~/.local/state/mise/trusted-configs/shop && grep -q 22 ~/.config/mise/config.toml &&
                ~/.local/share/mise/installs/node/22/bin/node'
            link ~/.local/bin/mise ~/.local/share/mise/shims/node; link "$PWD" ~/.local/state/mise/trusted-configs/shop
            put ~/.config/mise/config.toml "tools.node = '22'
            env.KEY = '$TOKEN'"

            script ~/.local/share/pnpm/global/5/node_modules/agent/cli 'echo pnpm'; mkdir ~/.local/share/pnpm/store
            script ~/.local/share/pnpm/node 'basedir=$(dirname "$0"); "$basedir/global/5/node_modules/agent/cli"'"#;
        build(shop, script);
        for (setup, node) in [
            ("export NVM_DIR=~/.config/nvm PATH=~/.config/nvm/versions/node/v22/bin:$PATH", "nvm"),
            ("PATH=~/.local/bin:$PATH", "linked"),
            ("export ASDF_DATA_DIR=~/tools/asdf PATH=~/tools/asdf/shims:~/go/bin:$PATH", "asdf"),
            ("PATH=~/.local/share/mise/shims:$PATH", "mise"),
            ("export PNPM_HOME=~/.local/share/pnpm PATH=~/.local/share/pnpm:$PATH", "pnpm"),
        ] {
            works(shop, setup, "sh -c node", &format!("{node}\n"));
        }
        assert_no_secret(shop.run("cat ~/.config/mise/config.toml").ok());
    });
}

#[test]
fn nixos_arch_fedora_and_homebrew_have_their_programs_and_certificates() {
    isolated(|shop| {
        // These systems need new directories in /, so the test gets a root of its own.
        let script = r#"cd ..; mkdir root; mount -t tmpfs none root; mkdir -p root/{etc,run,old,.$PWD}
            for dir in usr bin sbin lib lib64 dev proc; do
                if [ -e /$dir ]; then mkdir root/$dir; mount --rbind /$dir root/$dir; fi
            done
            for dir in home shop bin; do mkdir root/$PWD/$dir; mount --rbind $dir root/$PWD/$dir; done
            pivot_root root root/old"#;
        shop.outside(script).ok();
        let certificates = "cat /etc/ssl/certs/ca-certificates.crt";

        let nixos = r#"put /nix/store/a-cacert/ca-bundle.crt nixos; script /nix/store/b-tool/bin/tool 'cat /etc/toolrc'
            put /nix/store/c-toolrc settings; link /nix/store/d-etc/etc /etc/static
            link /nix/store/a-cacert/ca-bundle.crt /nix/store/d-etc/etc/ssl/certs/ca-certificates.crt
            link /nix/store/c-toolrc /nix/store/d-etc/etc/toolrc; link /nix/store/b-tool /nix/store/d-etc/etc/profiles/per-user/me
            for name in ssl/certs/ca-certificates.crt toolrc profiles/per-user/me; do link /etc/static/$name /etc/$name; done
            link /nix/store/b-tool /nix/store/e-system/sw; link /nix/store/e-system /run/current-system
            link /nix/store/b-tool ~/.local/state/nix/profiles/profile-1-link; link profile-1-link ~/.local/state/nix/profiles/profile
            link ~/.local/state/nix/profiles/profile ~/.nix-profile"#;
        build(shop, nixos);
        works(shop, "", certificates, "nixos\n");
        for profile in ["/run/current-system/sw", "/etc/profiles/per-user/me", "~/.nix-profile"] {
            works(shop, &format!("PATH={profile}/bin:$PATH"), "sh -c tool", "settings\n");
        }

        let arch = "rm -r /etc/*; put /etc/ca-certificates/extracted/tls-ca-bundle.pem arch
            link ../../ca-certificates/extracted/tls-ca-bundle.pem /etc/ssl/certs/ca-certificates.crt";
        build(shop, arch);
        works(shop, "", certificates, "arch\n");

        let fedora = "rm -r /etc/*; put /etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem fedora; link ../pki/tls/certs /etc/ssl/certs
            link /etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem /etc/pki/tls/certs/ca-certificates.crt
            put /etc/pki/tls/openssl.d/policy.cnf policy; put /etc/pki/tls/private/key $TOKEN
            link var/opt /opt; script /var/opt/tool/tool 'cat /opt/tool/data'; put /var/opt/tool/data ostree";
        build(shop, fedora);
        works(shop, "", &format!("{certificates} /etc/pki/tls/openssl.d/policy.cnf"), "fedora\npolicy\n");
        works(shop, "", "/opt/tool/tool", "ostree\n");
        shop.run("cat /etc/pki/tls/private/key").fails_with("No such file");

        let homebrew = r#"mkdir -p /home/linuxbrew/.linuxbrew; cd $_; script Cellar/tool/1/bin/tool 'cat $HOMEBREW_PREFIX/opt/tool/data'
            put Cellar/tool/1/data brewed; link ../Cellar/tool/1 opt/tool; link ../Cellar/tool/1/bin/tool bin/tool; put var/db/rows $TOKEN"#;
        build(shop, homebrew);
        let setup = "export HOMEBREW_PREFIX=/home/linuxbrew/.linuxbrew; PATH=$HOMEBREW_PREFIX/bin:$PATH";
        works(shop, setup, "sh -c tool", "brewed\n");
        shop.run("cat /home/linuxbrew/.linuxbrew/var/db/rows").fails_with("No such file");
    });
}

#[test]
fn a_program_has_its_settings_in_etc_but_none_of_the_secrets_there() {
    isolated(|shop| {
        shop.own_system(&["/etc", "/usr"]);
        let script = r#"script /usr/bin/tool true; script /usr/bin/served true; put /usr/lib/systemd/system/served.service ''
            put /etc/tool/tool.conf 'colour = blue'; put /etc/toolrc wide; put /etc/xdg/tool/theme dark
            put /etc/tool/login.yml "token: $TOKEN"; put /etc/tool/.env unknown-format
            put /etc/tool/closed unknown-format; chmod 600 /etc/tool/closed
            put /etc/served/settings unknown-format; put /etc/deployed-app/settings unknown-format"#;
        build(shop, script);
        works(shop, "", "cat /etc/tool/tool.conf /etc/toolrc /etc/xdg/tool/theme", "colour = blue\nwide\ndark\n");
        let all = shop.run("cat /etc/tool/* /etc/tool/.env /etc/served/* /etc/deployed-app/* || true").ok();
        assert!(all.contains("token: ghp_") && !all.contains("unknown-format"), "{all}");
        assert_no_secret(all);
        shop.run("echo > /etc/tool/login.yml").fails_with("Read-only");
    });
}

#[test]
fn an_administrators_policy_applies_to_an_agent_however_it_is_started() {
    isolated(|shop| {
        shop.own_system(&["/etc"]);
        let script = r#"for agent in codex gemini-cli opencode claude-code; do put /etc/$agent/rules/policy.toml "deny = 'rm'
            token = '$TOKEN'"; done
            script ../bin/gemini 'stat -c %u / /etc /etc/gemini-cli/rules /etc/gemini-cli/rules/* | uniq; id -un >/dev/null
                grep -c deny /etc/gemini-cli/rules/*; grep CapEff /proc/self/status; echo made > file; cat file'"#;
        build(shop, script);
        shop.become_ordinary_user();
        let seen = shop.run("cat /etc/{codex,gemini-cli,opencode,claude-code}/rules/policy.toml").ok();
        assert_eq!(seen.matches("deny = 'rm'").count(), 4);
        assert_no_secret(seen);
        // Gemini CLI skips a policy unless root owns it and each directory above it.
        assert_eq!(shop.veilfs(&["run", "gemini"]).ok(), "0\n1\nCapEff:\t0000000000000000\nmade\n");
    });
}
