use crate::common::isolated;

#[test]
fn bash_completes_commands_and_flags_but_no_hidden_command() {
    isolated(|shop| {
        let complete = |words: &str| {
            shop.outside(&format!(
                r#"source <(veilfs completions bash)
                COMP_WORDS=(veilfs {words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
                _veilfs veilfs "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"; echo "${{COMPREPLY[*]}}""#
            ))
            .ok()
        };
        assert_eq!(complete("ver"), "verify\n");
        assert_eq!(complete("audit --su"), "--summary\n");
        assert_eq!(complete("audit --action re"), "redacted refused\n");
    });
}

#[test]
fn the_manual_has_a_page_for_each_command_in_the_help() {
    isolated(|shop| {
        shop.veilfs(&["man", "../man"]).ok();
        let commands =
            shop.outside(r"veilfs --help | sed -n 's/^  \([a-z]\+\) .*/veilfs-\1.1/p' | grep -v help | sort").ok();
        assert!(commands.contains("veilfs-mount.1"));
        assert_eq!(shop.outside("cd ../man; ls veilfs-* | sort").ok(), commands);
        assert_eq!(shop.veilfs(&["man"]).ok(), shop.outside("cat ../man/veilfs.1").ok());
    });
}

#[test]
#[ignore = "needs dpkg-dev, which only Debian and its kin have"]
fn the_debian_package_holds_a_working_program_and_its_files() {
    isolated(|shop| {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/packaging/deb.sh");
        let package =
            shop.outside(&format!("DPKG_DEB_COMPRESSOR_TYPE=none VEILFS=../bin/veilfs '{script}' ../dist")).ok();
        let package = package.trim();
        assert!(shop.outside(&format!("dpkg-deb --field {package} Depends")).ok().contains("fuse3"));
        shop.outside(&format!(
            "dpkg-deb --extract {package} ../root; cd ../root/usr; bin/veilfs --version; cd share
            ls man/man1/veilfs-audit.1.gz bash-completion/completions/veilfs zsh/vendor-completions/_veilfs \
               fish/vendor_completions.d/veilfs.fish veilfs/apparmor-profile doc/veilfs/docs/audit.md"
        ))
        .ok();
    });
}
