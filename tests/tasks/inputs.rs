//! What a task is given besides variables: files, a directory, and values that refer to others.

use crate::common::{assert_no_secret, env_key, hidden_value, isolated, noise, token};
use crate::harness::{Sandboxed, Talk};
use crate::{define, digest, prove};

#[test]
fn a_task_alone_reads_its_files_as_they_are_and_cannot_change_them() {
    isolated(|shop| {
        let master_key = hex::encode(noise(41, 16));
        shop.write("config/master.key", &master_key);
        shop.write("conf/prod/other", "other");
        let script = format!(
            "for file in config/master.key conf/prod/key; do V=$(cat $file); {0}; echo $V >&2; done
             V=$(sed -n 's/^STRIPE_KEY=//p' .env); {0}; V=$(awk '/token/ {{ print $2 }}' app.yml); {0}
             ls conf/prod; cp config/master.key copy; echo x >> .env || mv config moved || mv conf/prod moved || echo kept",
            prove("V")
        );
        define(shop, &script, "files = ['config/master.key', '/conf/prod/key', './.env', 'app.yml']");
        shop.veilfs(&["task", "job"]).fails_with("have not been approved");
        shop.veilfs(&["task", "--approve", "job"]).ok();
        let ran = shop.run("veilfs task job; cat config/master.key conf/prod/key .env app.yml copy >&2 || true");
        assert!(!ran.to_string().contains(&master_key), "{ran}");
        assert_no_secret(ran.to_string());
        let digests = [master_key, hidden_value(), env_key(), token()].map(|value| digest(shop, &value));
        assert_eq!(ran.ok(), digests.concat() + "key\nkept\n");
    });
}

#[test]
fn a_task_starts_in_its_cwd() {
    isolated(|shop| {
        define(shop, "cat dev.txt; echo ${PWD##*/}", "cwd = 'conf/'");
        assert_eq!(shop.run("veilfs task job").ok(), "dev\nconf\n");
        for (key, cause) in [
            ("cwd = 'missing'", "missing is not a directory"),
            ("cwd = '..'", "paths in the project"),
            ("files = ['conf/prod']", "takes regular files"),
            ("use = ['STRIPE_KEY']", "in both secrets and use"),
        ] {
            define(shop, "echo ran", key);
            shop.veilfs(&["task", "job"]).fails_with(cause);
        }
    });
}

#[test]
fn references_in_an_env_file_are_filled_in_and_masked() {
    isolated(|shop| {
        let password = noise(42, 20);
        shop.write(
            ".env",
            format!("PASSWORD={password}\nPORT=5432\nURL=\"pg://app:${{PASSWORD}}@${{HOST:-db}}:$PORT\"\n"),
        );
        let command = format!("command = ['bash', '-c', '{}; echo $URL']", prove("URL"));
        for name in ["URL", "ALL"] {
            shop.configure(&format!("secrets.{name}.dotenv = '.env'\n[tasks.job]\n{command}\nsecrets = ['{name}']"));
            let out = shop.run("veilfs task job").ok();
            assert!(
                out.starts_with(&digest(shop, &format!("pg://app:{password}@db:5432"))) && !out.contains(&password),
                "{out}"
            );
        }
    });
}

#[test]
fn the_echo_of_a_right_guess_comes_back_like_that_of_a_wrong_one() {
    isolated(|shop| {
        shop.write(".env", "STRIPE_KEY=tulipgarden\n");
        define(shop, "exec cat", "");
        let mut agent = Talk::piped(shop.sandbox(&["-q"], "veilfs task job"));
        for guess in [" maple", " tulip"] {
            agent.send(guess);
            agent.expect(guess);
        }
    });
}
