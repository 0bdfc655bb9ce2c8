//! The `[redact]` keys, and which of them need trust.

use crate::common::isolated;

const GITLEAKS: &str = "[[rules]]\nid = 'badge'\nregex = 'badge-[0-9]{6}'\n[allowlist]\nregexes = ['ghp_']\n";

#[test]
fn keys_that_loosen_wait_for_trust() {
    isolated(|shop| {
        for (line, key, gone) in [
            ("enabled = false", "redact.enabled", "github-token"),
            ("allow = ['^ghp_']", "redact.allow", "app.yml"),
            ("env_files = 'keys'", "redact.env_files", "  emptied  "),
        ] {
            shop.write("veilfs.toml", format!("[redact]\n{line}\n"));
            let ran = shop.veilfs(&["scan"]);
            assert!(ran.out.contains(gone) && ran.err.contains(key), "{ran}");
            let out = shop.outside("veilfs trust > /dev/null; veilfs scan").ok();
            assert!(!out.contains(gone), "{out}");
        }
    });
}

#[test]
fn keys_that_tighten_work_at_once() {
    isolated(|shop| {
        let keys = "rules = [{ id = 'acme', regex = 'acme_[0-9]{4}' }]\ninternal_domains = ['@Corp.Example']\ngitleaks = 'leaks.toml'";
        shop.write("veilfs.toml", format!("[redact]\n{keys}\n"));
        shop.write("leaks.toml", GITLEAKS);
        shop.write("a.js", "acme_1234 ann@corp.example badge-123456");
        let ran = shop.veilfs(&["scan"]);
        assert!(
            ["acme", "internal-email", "gitleaks:badge", "github-token"].iter().all(|rule| ran.out.contains(rule)),
            "{ran}"
        );
        assert_eq!(ran.err, "");
        shop.mount();
        shop.inside("echo > leaks.toml").fails_with("leaks.toml");
    });
}

#[test]
fn an_untrusted_policy_reads_nothing_outside_the_project() {
    isolated(|shop| {
        shop.write("../leaks.toml", GITLEAKS);
        shop.write("a.js", "badge-123456");
        shop.outside("ln -s ../leaks.toml link.toml; ln -s ../missing dangling.toml; ln -s .. up").ok();
        for path in ["../missing", "dangling.toml", "up/missing", "../leaks.toml", "~/../leaks.toml", "link.toml"] {
            shop.write("veilfs.toml", format!("[redact]\ngitleaks = '{path}'\n"));
            let ran = shop.veilfs(&["scan"]);
            assert!(
                ran.code == 0 && !ran.out.contains("badge") && ran.err.contains("redact.gitleaks"),
                "{path}: {ran}"
            );
        }
        assert!(shop.outside("veilfs trust; veilfs scan").ok().contains("gitleaks:badge"));
    });
}

#[test]
fn a_fault_is_named_with_its_line() {
    isolated(|shop| {
        shop.write("bad.toml", "[[rules]]\nid = 'a'\nregex = 'hunter22('\n");
        for (line, message) in [
            ("rules = [{ id = 'a', regex = 'hunter22(' }]", "veilfs.toml:2: bad regex: unclosed group"),
            ("rules = [{ id = 'known-value', regex = 'a' }]", "veilfs.toml:2: a rule's id"),
            ("allow = ['a*']", "veilfs.toml:2: this regex in redact.allow matches every value"),
            ("internal_domains = ['https://corp.example']", "is not a domain"),
            ("env_files = 'key'", "veilfs.toml:2"),
            ("gitleaks = 'missing.toml'", "missing.toml does not exist"),
            ("gitleaks = 'bad.toml'", "bad.toml:3: bad regex"),
        ] {
            shop.write("veilfs.toml", format!("[redact]\n{line}\n"));
            let ran = shop.veilfs(&["scan"]).fails_with(message);
            assert!(ran.code == 2 && !ran.err.contains("hunter22"), "{ran}");
        }
    });
}

#[test]
fn a_gitleaks_file_brings_the_rules_of_the_file_that_it_extends() {
    isolated(|shop| {
        shop.write("veilfs.toml", "[redact]\ngitleaks = 'ci/leaks.toml'\n");
        shop.write("a.js", "badge-123456");
        shop.write("../base.toml", GITLEAKS);
        let scan = |base: &str| {
            shop.write("ci/leaks.toml", format!("[extend]\npath = '{base}'\n"));
            shop.veilfs(&["scan"])
        };
        for (base, warning) in
            [("base.toml", "leaks.toml:1: "), ("../base.toml", "redact.gitleaks"), ("ci/leaks.toml", "")]
        {
            let ran = scan(base);
            assert!(ran.code == 0 && !ran.out.contains("badge") && ran.err.contains(warning), "{base}: {ran}");
        }
        shop.write("base.toml", GITLEAKS);
        assert!(scan("base.toml").ok().contains("gitleaks:badge"));
        shop.mount();
        shop.inside("echo > base.toml").fails_with("base.toml");
    });
}
