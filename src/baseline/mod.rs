//! Lets the user declare that committed findings are no secrets, such as test keys and a `.env` of defaults.
//!
//! [`findings`] lists what could be accepted, and [`group`] guesses which of that is harmless. The decisions go to the
//! record in `policy/baseline.rs`, and `detect/accepted.rs` applies them. A team shares its decisions in a committed
//! file. That file holds a tag for each finding, and trusting it accepts the findings that have those tags.

mod findings;
mod group;

use std::collections::BTreeSet;
use std::path::Path;

use crate::detect::Accepted;
use crate::error::Result;
use crate::policy::baseline::{Record, TEAM_FILE, TeamFile};
use crate::project::Project;
use crate::state::{self, State};
use crate::text::count;
pub(crate) use findings::{Finding, Standing, collect, rows};
pub(crate) use group::Group;

pub(crate) fn add<'a>(to: &mut Accepted, findings: impl IntoIterator<Item = &'a Finding>) {
    findings.into_iter().for_each(|finding| to.entry(finding.path.clone()).or_default().extend(&finding.values));
}

/// Words how many findings these are, as in "3 findings in 2 files". They are sorted by path.
pub(crate) fn amount(findings: &[&Finding]) -> String {
    let files = findings.chunk_by(|a, b| a.path == b.path).count();
    format!("{} in {}", count(findings.len(), "finding"), count(files, "file"))
}

pub(crate) fn accept(project: &Project, findings: &[&Finding]) -> Result<()> {
    project.policy.floor.check("baseline", "a baseline")?;
    let (mut record, _) = Record::load(&project.root, &project.state);
    add(&mut record.own, findings.iter().copied());
    record.save(&project.state)
}

/// Makes a change to the record of each work tree that has one, since any of them applies in all.
fn change_everywhere(root: &Path, state: &State, mut change: impl FnMut(&mut Record)) -> Result<()> {
    for state in state::of_other_work_trees(root).iter().chain([state]) {
        if let Some(mut record) = Record::read(state) {
            change(&mut record);
            record.save(state)?;
        }
    }
    Ok(())
}

/// Takes the paths that are `chosen` out of the baseline, and returns how many there were.
pub(crate) fn revoke(project: &Project, chosen: impl Fn(&Path) -> bool) -> Result<usize> {
    let mut revoked = BTreeSet::new();
    change_everywhere(&project.root, &project.state, |record| {
        revoked.extend(record.accepted().into_keys().filter(|path| chosen(path)));
        [&mut record.own, &mut record.team].into_iter().for_each(|part| part.retain(|path, _| !chosen(path)));
    })?;
    Ok(revoked.len())
}

/// Writes the team's file with all that is accepted now, and says what was done.
pub(crate) fn share(project: &Project) -> Result<String> {
    let (mut record, findings) = (Record::load(&project.root, &project.state).0, collect(project)?);
    let accepted: Vec<&Finding> = findings.iter().filter(|finding| finding.standing == Standing::Accepted).collect();
    let team = TeamFile(accepted.iter().map(|finding| (finding.path.clone(), finding.tag)).collect());
    team.write(&project.root)?;
    (record.team, record.trusted) = (Accepted::new(), Some(team.digest()));
    add(&mut record.team, accepted.iter().copied());
    record.save(&project.state)?;
    Ok(format!(
        "wrote {} to {TEAM_FILE}; commit it, and it applies for each who runs `veilfs trust`",
        amount(&accepted)
    ))
}

/// Accepts the findings that the team's file names, and returns the lines that say so. With no such file there are none.
pub(crate) fn trust_team(project: &Project) -> Result<Vec<String>> {
    let Some(team) = TeamFile::read(&project.root)? else { return Ok(Vec::new()) };
    let (mut record, waits) = Record::load(&project.root, &project.state);
    // A weak value's tag also fits the value that replaces it, so trusting the same file again must not read them anew.
    if !waits {
        return Ok(vec![format!("{TEAM_FILE} is trusted already")]);
    }
    let findings = collect(project)?;
    let is_named = |finding: &&Finding| {
        finding.standing != Standing::Moved && team.0.contains(&(finding.path.clone(), finding.tag))
    };
    let named: Vec<&Finding> = findings.iter().filter(is_named).collect();
    add(&mut record.team, named.iter().copied());
    record.trusted = Some(team.digest());
    record.save(&project.state)?;
    let mut lines = vec![format!("trusted {TEAM_FILE}, which accepts {}", amount(&named))];
    lines.extend(rows(&named));
    Ok(lines)
}

pub(crate) fn distrust_team(root: &Path, state: &State) -> Result<()> {
    change_everywhere(root, state, |record| (record.team, record.trusted) = Default::default())
}
