//! Where veilfs is started: in a subdirectory, in another work tree, or on a project that leads back to itself.

use crate::common::{Shop, assert_no_secret, env_key, hidden_value, isolated, noise};
use crate::harness::Sandboxed;
use crate::verdict;

/// Makes the shop a monorepo whose top protects something in `apps/web`, where a log holds the top's secrets.
pub fn monorepo(shop: &Shop, more: &str) {
    shop.write("veilfs.toml", format!("{more}\npaths.hide = ['/conf/prod/', '/apps/*/private.txt', '/README.md']\n"));
    shop.write(".env", format!("STRIPE_KEY={}\nLICENCE={}\n", env_key(), noise(7, 32)));
    shop.write("apps/web/private.txt", "private\n");
    shop.write("apps/web/README.md", "# Web\n");
    shop.write("apps/web/debug.log", format!("saw {} and {}\n", noise(7, 32), hidden_value()));
    shop.commit_all();
}

#[test]
fn a_subdirectory_has_the_repositorys_policy_and_known_values() {
    isolated(|shop| {
        monorepo(shop, "");
        let script = "ls; cat debug.log; git log -p; test ! -e ../../.env; ! git show HEAD:./private.txt";
        let seen = shop.outside(&format!("cd apps/web; veilfs run -q -- sh -ec '{script}'")).ok();
        assert!(seen.starts_with("README.md\ndebug.log\nsaw ") && !seen.contains(&noise(7, 32)), "{seen}");
        assert_no_secret(seen);
        assert!(!shop.outside("cd apps/web; veilfs filter < debug.log").out.contains(&noise(7, 32)));
        shop.outside("cd conf/prod; veilfs run -- true").fails_with("is hidden by `/conf/prod/`");

        // A built-in rule whose directory is the project itself holds too.
        shop.write("config/master.key", "key");
        assert_eq!(verdict(shop, "config", "master.key"), "hidden");
    });
}

#[test]
fn work_trees_share_trust_and_nothing_else_does() {
    isolated(|shop| {
        shop.write("veilfs.toml", "[tasks.job]\ncommand = ['sh', 'job.sh']\npinned = ['job.sh']\n");
        shop.write("job.sh", "echo ran\n");
        shop.commit_all();
        shop.outside("veilfs trust; git worktree add -q ../tree; git clone -q . ../clone; cp -r ../tree ../copy").ok();
        assert_eq!(shop.outside("cd ../tree; veilfs task job").ok(), "ran\n");
        // The copy names the repository, and then also claims the shop as a work tree, but the shop knows neither.
        let claim = "mkdir -p .git/worktrees/x; echo \"$PWD/../shop/.git\" > .git/worktrees/x/gitdir";
        for other in ["cd ../copy".to_owned(), format!("cd ../clone; {claim}")] {
            shop.outside(&format!("{other}; veilfs task job")).fails_with("veilfs trust");
        }
        shop.outside("cd ../tree; echo 'echo changed' > job.sh; veilfs task job").fails_with("job.sh changed");
        shop.outside("cd ../tree; veilfs trust --revoke; cd ../shop; veilfs task job").fails_with("veilfs trust");
    });
}

#[test]
fn mount_warns_of_what_leads_to_the_real_project() {
    isolated(|shop| {
        let mount = || {
            let said = shop.outside("veilfs mount --background . ../safe").err;
            shop.unmount();
            said
        };
        shop.outside("ln -s ../README.md conf/near; ln -s /usr/bin far").ok();
        shop.write(".venv/pyvenv.cfg", "home = /usr/bin\n");
        shop.write(".venv/lib/python3.12/site-packages/other.pth", format!("{}-two/src\n", shop.real.display()));
        assert_eq!(mount(), "");

        shop.write(".venv/lib/python3.12/site-packages/shop.pth", format!("{}/src\n", shop.real.display()));
        shop.outside("mkdir -p node_modules/@shop; ln -s $PWD/conf node_modules/@shop/conf; ln -s ../shop/conf up")
            .ok();
        let said = mount();
        assert!(said.contains("the virtualenv .venv leads to the real project"), "{said}");
        assert!(said.contains("the link node_modules/@shop/conf (like 1 more) leads to the real project"), "{said}");
        assert_eq!(shop.run("true").err, "");
    });
}
