//! Words what the user can do about something that the view keeps from the agent.

use super::report::Verdict;
use crate::policy::Policy;

/// The steps that the user can take, outside the sandbox, about files with these `verdicts`. Each is one line.
pub(super) fn steps(policy: &Policy, verdicts: &[Verdict], has_env_file: bool) -> Vec<String> {
    let has = |wanted: &[Verdict]| verdicts.iter().any(|verdict| wanted.contains(verdict));
    let allows = |key| !policy.floor.closes(key);
    let mut steps = Vec::new();
    if has_env_file && has(&[Verdict::Emptied]) && allows("redact.env_files") {
        let how = match () {
            () if policy.untrusted.contains(&"redact.env_files") => "run `veilfs trust`",
            () if !policy.has_project_file() => "run `veilfs init`",
            () => "set `env_files = \"keys\"` under [redact] in veilfs.toml, and run `veilfs trust`",
        };
        steps.push(format!("so that an app finds its settings in an env file: {how}"));
    }
    if !verdicts.is_empty() && allows("baseline") {
        steps.push("if it is committed test data or a default, and no secret: run `veilfs baseline`".into());
    }
    if has(&[Verdict::Hidden]) {
        steps.push(
            "if the agent may have the file: list it under `paths.show` in veilfs.toml, and run `veilfs trust`".into(),
        );
    }
    if has(&[Verdict::Emptied, Verdict::KeysOnly, Verdict::Baseline, Verdict::Masked]) {
        let names = Vec::from_iter(policy.tasks.tasks.keys().map(|name| &*name.0)).join(", ");
        let how = match () {
            () if !names.is_empty() => {
                format!("nothing, if it is one of these, which `veilfs task NAME` runs: {names}")
            }
            () if policy.untrusted.contains(&"tasks") => {
                "run `veilfs trust`, for which the project's tasks wait".into()
            }
            () if !allows("tasks") => return steps,
            () if !policy.has_project_file() => "run `veilfs init`, which proposes tasks".into(),
            () => "add it under [tasks] in veilfs.toml, and run `veilfs trust`".into(),
        };
        steps.push(format!("if a command needs the real values: {how}"));
    }
    steps
}
