//! Saves that copy extended attributes, and a state directory on a filesystem with few features.

use crate::common::{Shop, assert_no_secret, isolated, token};

fn attribute(shop: &Shop, path: &str) -> String {
    shop.outside(&format!("getfattr --only-values -n user.origin {path}")).ok()
}

#[test]
fn a_masked_attribute_survives_a_save_that_copies_it() {
    isolated(|shop| {
        let url = format!("https://example.com/?token={}", token());
        shop.outside(&format!("setfattr -n user.origin -v '{url}' README.md")).ok();
        shop.mount();
        for save in [
            "getfattr -d README.md | setfattr --restore=-",
            "cp -a README.md draft; echo more >> draft; mv draft README.md",
            "getfattr -d README.md > ~/saved; rm README.md; echo new > README.md; setfattr --restore ~/saved",
            "vim -Nes -c 'set backupcopy=no writebackup' -c 'normal ox' -c wq README.md; cp -a README.md copy",
        ] {
            assert_no_secret(shop.inside(&format!("{save}; getfattr -d *")).ok());
            assert_eq!(attribute(shop, "README.md"), url, "{save}");
        }
        let edited = r#"-v "$(getfattr --only-values -n user.origin README.md)&more""#;
        for path in ["README.md", "app.yml"] {
            shop.inside(&format!("setfattr -n user.origin {edited} {path}")).fails_with("not permitted");
        }
        assert_eq!(attribute(shop, "README.md"), url);
    });
}

#[test]
fn passwords_with_one_placeholder_are_not_mixed_up() {
    isolated(|shop| {
        let url = |seed| format!("https://me:{}@example.com/", &crate::common::noise(seed, 10));
        shop.outside(&format!(
            "touch a b; setfattr -n user.origin -v {} a; setfattr -n user.origin -v {} b",
            url(1),
            url(2)
        ))
        .ok();
        shop.mount();
        shop.inside("mkdir copies; cp -a a b copies").ok();
        assert_eq!([attribute(shop, "copies/a"), attribute(shop, "copies/b")], [url(1), url(2)]);
    });
}

#[test]
fn the_state_can_be_on_a_filesystem_without_rename_flags() {
    isolated(|shop| {
        shop.outside("mkdir -p ~/.local/state ~/disk; bindfs ~/disk ~/.local/state").ok();
        shop.commit_all();
        shop.mount();
        let script = "echo A=1 >> .env; echo B=2 > a.env; mv -n a.env b.env; mv -n b.env .env || true
            mkdir -p __pycache__/a; mv -n __pycache__/a __pycache__/b; cat .env b.env app.yml > out; ls __pycache__";
        assert_eq!(shop.inside(script).ok(), "b\n");
        assert!(shop.read_real("out").starts_with("A=1\nB=2\n"));
        assert_eq!(
            shop.inside("git commit -q --allow-empty -m Agent; git log --format=%s").ok(),
            "Agent\nOpen the shop\n"
        );
        shop.unmount();
        assert_eq!(shop.outside("git log -1 --format=%s").ok(), "Agent\n");
    });
}
