//! What gets into the log, and what never does.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::common::{assert_no_secret, env_key, eventually, isolated, token};
use crate::{attempts, log_file, matching};

#[test]
fn an_attempt_is_in_the_log_by_the_time_it_returns() {
    isolated(|shop| {
        shop.mount();
        let pid = shop.inside("echo $$; exec cat .env").ok();
        let [event] = &shop.events()[..] else { panic!("{:?}", shop.events()) };
        let fields = ["v", "action", "op", "path", "uid", "command", "count"].map(|key| event[key].to_string());
        assert_eq!(fields.join(" "), r#"1 "emptied" "open" ".env" 0 "cat .env" 1"#);
        assert!(event["rule"].as_str().unwrap().ends_with(".env"));
        assert_eq!(event["pid"].to_string(), pid.trim());
        assert_eq!(fs::metadata(log_file(shop)).unwrap().permissions().mode() & 0o777, 0o600);
    });
}

#[test]
fn every_reader_is_logged_although_the_kernel_caches() {
    isolated(|shop| {
        shop.mount();
        shop.inside("for _ in 1 2 3; do cat .env app.yml README.md; cat conf/prod/key || true; done").ok();
        for action in ["emptied", "redacted", "hidden"] {
            assert_eq!(matching(shop, &["--action", action]).len(), 3, "{action}");
        }
        assert_eq!(shop.events().len(), 9);
    });
}

#[test]
fn a_thread_is_logged_as_its_process() {
    isolated(|shop| {
        shop.mount();
        std::thread::scope(|scope| scope.spawn(|| shop.read_view(".env")).join().unwrap());
        assert_eq!(shop.expect_event("emptied", ".env")["pid"], std::process::id());
    });
}

#[test]
fn repeats_arrive_as_a_count_while_the_view_is_mounted() {
    isolated(|shop| {
        shop.mount();
        shop.inside("for _ in {1..2000}; do : < .env; done").ok();
        eventually("every repeat is counted", || attempts(&shop.events()) == 2000);
        assert!(shop.events().len() < 10);
    });
}

#[test]
fn a_recursive_grep_neither_drowns_the_log_nor_hides_another_reader() {
    isolated(|shop| {
        for index in 0..3000 {
            shop.write(format!("many/{index}.env"), "A=1\n");
        }
        shop.mount();
        shop.inside("head many/1.env; grep -r KEY many || true; tail many/2.env").ok();
        shop.unmount();
        let grep = matching(shop, &["--process", "grep"]);
        assert_eq!(attempts(&grep), 3000);
        assert!(grep.len() < 600, "{} lines", grep.len());
        assert_eq!(matching(shop, &["--process", "head"])[0]["path"], "many/1.env");
        assert_eq!(matching(shop, &["--process", "tail"])[0]["path"], "many/2.env");
    });
}

#[test]
fn a_secret_in_a_command_line_or_a_path_is_masked() {
    isolated(|shop| {
        shop.write(format!("{}/.env", token()), "A=1\n");
        shop.mount();
        let (key, token) = (env_key(), token());
        // The second command has the token across the point where the log cuts a command short.
        let padding = "x".repeat(980);
        shop.inside(&format!("! grep {key} .env; ! grep -e {padding} -e {token} .env; cat {token}/.env")).ok();
        let log = fs::read_to_string(log_file(shop)).unwrap();
        assert_eq!(shop.events().len(), 3);
        assert_no_secret(&log);
        assert!(!log.contains(&token[..14]), "{log}");
    });
}

#[test]
fn passwords_in_arguments_are_masked_even_when_files_are_not() {
    isolated(|shop| {
        shop.mount_with(&["--no-redact"]);
        let arguments = [&token(), "--password 'two horses9'", "'--password=two horses9'", "'DB_PASSWORD=two horses9'"];
        for argument in arguments {
            shop.inside(&format!("exec bash -c ': <.env' login {argument}")).ok();
        }
        let log = fs::read_to_string(log_file(shop)).unwrap();
        assert_eq!(log.matches(" login ").count(), arguments.len());
        assert_no_secret(&log);
        assert!(!log.contains("horses"), "{log}");
    });
}

#[test]
fn hostile_names_stay_text_in_the_file_the_terminal_and_the_page() {
    isolated(|shop| {
        let name = r#"$'<img src=x onerror=alert(1)>\e[2J\n\xff\u202e","hash":"&.env'"#;
        shop.outside(&format!("touch {name}")).ok();
        shop.mount();
        shop.inside(&format!("cat {name}")).ok();
        let outputs = [&["audit"][..], &["audit", "--summary"], &["audit", "--json"], &["audit", "--html"]];
        for text in outputs.map(|args| shop.veilfs(args).ok()) {
            assert!(text.contains("onerror") && text.contains(r"\xff"), "{text}");
            assert!(!text.contains(['\x1b', '\u{202e}', '\u{fffd}']), "{text}");
        }
        assert_eq!(shop.veilfs(&["audit"]).ok().lines().count(), 2);
        let page = shop.veilfs(&["audit", "--html"]).ok();
        assert!(page.contains("&lt;img src=x") && !page.contains("<img"), "{page}");
        shop.veilfs(&["audit", "--check"]).ok();
    });
}

#[test]
fn a_log_inside_the_project_is_hidden_with_its_rotated_files() {
    isolated(|shop| {
        shop.write("logs/audit.jsonl.000001", "");
        shop.mount_with(&["--audit-log", "logs/audit.jsonl"]);
        assert_eq!(shop.inside("ls -A logs").ok(), "");
        shop.inside("echo forged >> logs/audit.jsonl").fails_with("denied");
        assert!(!matching(shop, &["--audit-log", "logs/audit.jsonl", "--path", "logs"]).is_empty());
    });
}

#[test]
fn a_file_that_is_no_log_is_refused_and_left_alone() {
    isolated(|shop| {
        let view = shop.view.to_str().unwrap();
        let mount = |log| shop.veilfs(&["mount", "--background", "--audit-log", log, ".", view]);
        mount("README.md").fails_with("holds something else");
        assert_eq!(shop.read_real("README.md"), "# Shop\n");
        shop.outside("mkfifo ../pipe").ok();
        mount("../pipe").fails_with("not a regular file");
    });
}
