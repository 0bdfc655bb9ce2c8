use super::attempt;
use crate::audit::{Filter, PathPattern, moment};

#[test]
fn times_are_taken_as_users_type_them() {
    let zone = jiff::tz::TimeZone::fixed(jiff::tz::offset(2));
    let now = jiff::ZonedDateTime::new("2026-03-10T12:00:00Z".parse().unwrap(), zone);
    for (text, expected) in [
        ("10m", "2026-03-10T11:50:00Z"),
        ("2 hours ago", "2026-03-10T10:00:00Z"),
        ("3d", "2026-03-07T12:00:00Z"),
        ("9:30", "2026-03-10T07:30:00Z"),
        ("09:30:15", "2026-03-10T07:30:15Z"),
        ("today", "2026-03-09T22:00:00Z"),
        ("2026-01-31", "2026-01-30T22:00:00Z"),
        ("2026-01-31 09:30:00", "2026-01-31T07:30:00Z"),
        ("2026-01-31T09:30:00.250Z", "2026-01-31T09:30:00.25Z"),
    ] {
        assert_eq!(moment(text, &now).map(|time| time.to_string()).as_deref(), Some(expected), "{text}");
    }
    for text in ["10", "01/02/2026", "soon", ""] {
        assert_eq!(moment(text, &now), None, "{text}");
    }
}

#[test]
fn path_patterns_work_as_in_gitignore() {
    for (pattern, path, expected) in [
        (".env", "api/.env", true),
        ("/.env", "api/.env", false),
        ("./.env", ".env", true),
        ("*.pem", "a/b/tls.pem", true),
        ("conf/", "conf/prod/key", true),
        ("conf/*.yml", "conf/a/b.yml", false),
        ("app/[id]/.env", "app/[id]/.env", true),
        ("/usr/bin/curl", "/usr/bin/curl", true),
        (".env", ".envrc", false),
        (".env", "*", true),
    ] {
        let filter = Filter { paths: vec![PathPattern::parse(pattern).unwrap()], ..Filter::default() };
        assert_eq!(filter.matches(&attempt("cat", 1, path)), expected, "{pattern} on {path}");
    }
}

#[test]
fn a_process_is_found_by_its_program() {
    let filter = Filter { processes: vec!["my tool".into(), "cat".into()], ..Filter::default() };
    for (command, expected) in
        [("/bin/cat .env", true), ("[cat]", true), ("'/opt/my tool' x", true), ("*", true), ("grep cat", false)]
    {
        assert_eq!(filter.matches(&attempt(command, 1, ".env")), expected, "{command}");
    }
}
