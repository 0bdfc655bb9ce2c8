//! `veilfs scan` lists what the view would hide, empty, mask or withhold, without mounting anything. In a
//! sandbox it asks the host, since the files there are masked already.

mod findings;

use std::collections::BTreeSet;
use std::fmt::Write;
use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::ExitCode;

use super::shared::{LogFlag, PolicyFlag, open_project, print};
use crate::error::{Context, Result};
use crate::explain::ADVICE;
use crate::explain::report::{Finding, Report, Verdict};
use crate::sandbox;
use crate::text::count;

/// The path column is padded to at most this width. A longer path shifts the rest of its own row, and no other row.
const MAX_PADDED: usize = 60;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The project's real directory, or in a sandbox any directory of the view
    #[arg(default_value = ".")]
    dir: PathBuf,
    /// Exit with 1 if a visible file holds a secret or is withheld
    #[arg(long)]
    fail: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    policy: PolicyFlag,
    #[command(flatten)]
    log: LogFlag,
}

fn table(findings: &[Finding]) -> String {
    let width = findings.iter().map(|finding| finding.path.chars().count()).filter(|&len| len <= MAX_PADDED).max();
    let width = width.unwrap_or(MAX_PADDED).max("PATH".len());
    let mut table = format!("{:width$}  {:>6}  {:10}  RULE\n", "PATH", "LINE", "VERDICT");
    for Finding { path, line, verdict, rule, reason } in findings {
        let line = line.map_or("-".to_owned(), |line| line.to_string());
        let reason = reason.as_ref().map_or(String::new(), |reason| format!(" ({reason})"));
        let _ = writeln!(table, "{path:width$}  {line:>6}  {:10}  {rule}{reason}", verdict.name());
    }
    table
}

fn summary(report: &Report) -> String {
    let mut summary = String::new();
    let formats: BTreeSet<&str> = report.unopened.iter().map(|file| &*file.format).collect();
    if !formats.is_empty() {
        let (files, formats) = (count(report.unopened.len(), "file"), Vec::from_iter(formats).join(", "));
        let _ = writeln!(summary, "Served, but not looked into in full: {files} ({formats}). `--json` lists them.");
    }
    let withheld = match report.count(Verdict::Withheld) {
        0 => String::new(),
        files => {
            summary += "To serve a withheld file as it is, list it under `paths.unscanned`.\n";
            format!(", {files} withheld")
        }
    };
    if report.left_out > 0 {
        let _ = writeln!(
            summary,
            "Left out: {}. `veilfs scan DIR` lists one directory.",
            count(report.left_out, "finding")
        );
    }
    let hidden = if sandbox::is_inside() {
        summary += "Hidden paths are not listed. If one seems to be missing, ask `veilfs explain PATH`.\n";
        String::new()
    } else {
        format!("{} hidden, ", report.count(Verdict::Hidden))
    };
    format!(
        "{summary}{hidden}{} emptied, {} masked{withheld}; scanned {} ({})",
        report.count(Verdict::Emptied) + report.count(Verdict::KeysOnly),
        report.count(Verdict::Masked),
        count(report.files, "file"),
        indicatif::HumanBytes(report.bytes),
    )
}

pub(super) fn main(args: Args) -> Result<ExitCode> {
    let report = if sandbox::is_inside() {
        sandbox::ask_scan(&args.dir)?
    } else {
        let project = open_project(&args.dir, &args.policy, Some(&args.log))?;
        if !project.policy.redact.enabled {
            tracing::warn!("redact.enabled is false, so no content is masked");
        }
        findings::collect(&project)?
    };
    if args.json {
        print(serde_json::to_string_pretty(&report).context(|| "cannot write JSON")?)?;
    } else if report.findings.is_empty() {
        print(summary(&report))?;
    } else {
        print(format_args!("{}\n{}", table(&report.findings), summary(&report)))?;
    }
    if !args.json && !report.advice.is_empty() {
        print(format_args!(
            "\nThe real files are intact. Keep each placeholder as it is when you edit a file.\n{ADVICE}"
        ))?;
        report.advice.iter().try_for_each(|step| print(format_args!("  - {step}")))?;
    } else if !args.json
        && std::io::stderr().is_terminal()
        && report.count(Verdict::Masked) + report.count(Verdict::Withheld) > 0
    {
        tracing::info!("if some of these are committed test data or defaults, `veilfs baseline` lets agents read them");
    }
    let unreadable = report.count(Verdict::Unreadable);
    if unreadable > 0 {
        tracing::error!("could not read {}", count(unreadable, "path"));
    }
    let failed = unreadable > 0 || args.fail && report.count(Verdict::Masked) + report.count(Verdict::Withheld) > 0;
    Ok(if failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
