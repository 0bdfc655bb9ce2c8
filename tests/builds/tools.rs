//! Real tools, run by an ordinary user: first by the agent and then by the user, while the sandbox runs and after it.

use std::path::Path;

use crate::common::{Shop, assert_no_secret, env_key, token};
use crate::harness::{Sandboxed, Talk, as_ordinary_user};
use crate::put;

/// Puts a directory of tools at /usr/local/games, where an ordinary user and the sandbox can reach it.
fn install(tools: &Path) {
    rustix::mount::mount_bind(tools, "/usr/local/games").unwrap();
}

fn install_from_npm() {
    install(&Path::new(env!("CARGO_TARGET_TMPDIR")).join("tools"));
}

/// `build` builds the project and prints what the result holds, which for the user must be all of `values`.
fn stays_true(shop: &Shop, build: &str, values: &[String]) {
    let build = format!("export PATH=/usr/local/games/bin:$PATH; {build}");
    let users_build_is_true = || {
        let printed = shop.outside(&build).ok();
        assert!(values.iter().all(|value| printed.contains(value)), "the user got:\n{printed}");
    };
    let mut agent = Talk::piped(shop.sandbox(&["--quiet"], &format!("{build}; echo built; read")));
    agent.expect("built");
    assert!(agent.transcript().contains("REDACTED"), "{}", agent.transcript());
    assert_no_secret(agent.transcript());
    users_build_is_true();
    agent.send("\n");
    assert_eq!(agent.exit_code(), Some(0));

    // The next session starts from what the user has built.
    assert_no_secret(shop.run(&format!("rm -rf out dist; {build}")).ok());
    users_build_is_true();
}

#[test]
fn python() {
    as_ordinary_user(|shop| {
        put(shop, "settings.py", format!("TOKEN = '{}'\n", token()));
        stays_true(shop, "/usr/bin/python3 -c 'import settings; print(settings.TOKEN)'", &[token()]);
    });
}

#[test]
fn python_with_a_cache_that_git_tracks() {
    as_ordinary_user(|shop| {
        put(shop, "settings.py", format!("TOKEN = '{}'\n", token()));
        put(shop, "__pycache__/.keep", "");
        shop.commit_all();
        stays_true(shop, "/usr/bin/python3 -c 'import settings; print(settings.TOKEN)'", &[token()]);
    });
}

#[test]
fn make() {
    as_ordinary_user(|shop| {
        put(shop, "main.c", format!("int puts(const char *);\nint main() {{ puts(\"{}\"); }}\n", token()));
        put(shop, "Makefile", "all: app out\napp: main.o\n\tcc -o $@ $^\nout: .env\n\trev $< > $@\n");
        stays_true(shop, "make -s; ./app; rev out", &[token(), env_key()]);
    });
}

fn write_crate(shop: &Shop) {
    install(Path::new(env!("CARGO")).ancestors().nth(2).unwrap());
    put(shop, "Cargo.toml", "[package]\nname = \"shop\"\nversion = \"0.1.0\"\nedition = \"2021\"\n");
    let main = format!("fn main() {{ println!(\"{} {{}}\", include_str!(\"../.env\")); }}\n", token());
    put(shop, "src/main.rs", main);
}

#[test]
fn cargo() {
    as_ordinary_user(|shop| {
        write_crate(shop);
        stays_true(shop, "cargo run -q", &[token(), env_key()]);
        let script =
            "PATH=/usr/local/games/bin:$PATH; cargo build 2>&1; test -s target/CACHEDIR.TAG; cargo clean -q; ls";
        let printed = shop.run(script).ok();
        assert!(!printed.contains("Compiling") && !printed.contains("target\n"), "{printed}");
        assert!(shop.outside("target/debug/shop").ok().contains(&token()));
    });
}

#[test]
fn cargo_with_a_shared_target_directory() {
    as_ordinary_user(|shop| {
        write_crate(shop);
        shop.configure("[paths]\nshow = [\"/target/\"]\n");
        stays_true(shop, "cargo run -q", &[token(), env_key()]);
    });
}

#[test]
#[ignore = "needs tsc"]
fn tsc() {
    as_ordinary_user(|shop| {
        install_from_npm();
        put(shop, "src/main.ts", format!("export const token = '{}';\n", token()));
        let options = r#""composite": true, "outDir": "out", "types": [], "lib": ["es5"], "skipLibCheck": true"#;
        put(shop, "tsconfig.json", format!(r#"{{"compilerOptions": {{{options}}}, "include": ["src"]}}"#));
        stays_true(shop, "tsc --build; cat out/src/main.js", &[token()]);
    });
}

#[test]
#[ignore = "needs vite"]
fn vite() {
    as_ordinary_user(|shop| {
        install_from_npm();
        put(shop, ".env", format!("VITE_KEY={}\n", env_key()));
        put(shop, "index.html", "<script type=module src=/main.js></script>\n");
        put(shop, "main.js", format!("console.log('{}', import.meta.env.VITE_KEY);\n", token()));
        stays_true(shop, "vite build --logLevel error; cat dist/assets/*.js", &[token(), env_key()]);
    });
}
