//! The command line. Each command has a file here that parses its arguments, calls the rest of the crate and prints the
//! result.
//!
//! The commands whose names end in `-stage` are hidden. veilfs runs them itself, to start its own helper processes.

mod allow;
mod audit;
mod baseline;
mod completions;
mod doctor;
mod explain;
mod filter;
mod init;
mod man;
mod mount;
mod report;
mod review;
mod run;
mod scan;
mod shared;
mod state;
mod status;
mod task;
mod trust;
mod unmount;
mod verify;

use std::process::ExitCode;

use clap::Parser;

use crate::error::Context;

/// Show a coding agent a live, writable view of a project with the secrets taken out.
#[derive(Parser)]
#[command(name = "veilfs", version)]
enum Cli {
    /// Mount the safe view of a project
    Mount(mount::Args),
    /// Unmount a view
    Unmount(unmount::Args),
    /// Run a command in a sandbox that holds only the view
    Run(run::Args),
    /// Run an approved command with real secrets and masked output
    Task(task::Args),
    /// List what would be hidden, emptied or masked
    Scan(scan::Args),
    /// Show the verdict for one path, and the rule that gave it
    Explain(explain::Args),
    /// Mask secrets in standard input
    Filter(filter::Args),
    /// Settle pending .env edits, held commits and values that left a file
    Review(review::Args),
    /// Show this project's running views, and what awaits review
    Status(status::Args),
    /// Let a running sandbox reach one more host or path, until it ends
    Allow(allow::Args),
    /// Read the audit log
    Audit(audit::Args),
    /// Play an agent that obeys an injected instruction, and report what leaks
    Verify(verify::Args),
    /// Set this project up: propose a policy and a baseline, and trust what you take
    Init(init::Args),
    /// Accept committed test keys and defaults as no secrets
    Baseline(baseline::Args),
    /// Let the project's policy loosen protection and run commands
    Trust(trust::Args),
    /// Print where the project's state is, or give it the state that it had before a move
    State(state::Args),
    /// Check that this machine can mount and confine, and say how to fix it
    Doctor(doctor::Args),
    /// Print shell completions
    Completions(completions::Args),
    /// Write the manual pages
    Man(man::Args),
    /// A step of a sandbox's start-up
    #[command(hide = true)]
    SandboxStage {
        #[arg(long)]
        task: bool,
    },
    /// The step that adds a path to a running sandbox
    #[command(hide = true)]
    ShareStage,
    /// The probes that `verify` runs
    #[command(hide = true)]
    VerifyStage {
        #[arg(value_enum, default_value_t)]
        stage: crate::verify::Stage,
    },
    /// A step of the command or network allow-list
    #[command(hide = true)]
    GuardStage {
        /// A process in the sandbox's namespaces
        pid: u32,
    },
}

/// Runs the `veilfs` program on this process's arguments.
pub fn main() -> ExitCode {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    crate::sys::process::use_built_in_name_services();
    let cli = Cli::parse();
    report::install();
    // A task's runner may write to the agent's own terminal.
    if !matches!(cli, Cli::SandboxStage { .. }) {
        crate::progress::allow();
    }
    let result = match cli {
        Cli::Mount(args) => mount::main(args),
        Cli::Unmount(args) => unmount::main(args),
        Cli::Run(args) => run::main(args),
        Cli::Task(args) => task::main(args),
        Cli::Scan(args) => scan::main(args),
        Cli::Explain(args) => explain::main(args),
        Cli::Filter(args) => filter::main(args),
        Cli::Review(args) => review::main(args),
        Cli::Status(args) => status::main(args),
        Cli::Allow(args) => allow::main(args),
        Cli::Audit(args) => audit::main(args),
        Cli::Verify(args) => verify::main(args),
        Cli::Init(args) => init::main(args),
        Cli::Baseline(args) => baseline::main(args),
        Cli::Trust(args) => trust::main(args),
        Cli::State(args) => state::main(args),
        Cli::Doctor(args) => doctor::main(args),
        Cli::Completions(args) => completions::main(args),
        Cli::Man(args) => man::main(args),
        Cli::SandboxStage { task: true } => crate::task::stage(),
        Cli::SandboxStage { task: false } => crate::sandbox::stage(),
        Cli::ShareStage => crate::sandbox::share_stage(),
        Cli::VerifyStage { stage } => stage.run().context(|| "cannot run the probes"),
        Cli::GuardStage { pid } => {
            crate::net::serve_sockets(pid).map(|()| ExitCode::SUCCESS).context(|| "cannot serve the sandbox's network")
        }
    };
    result.unwrap_or_else(|error| {
        tracing::error!("{error}");
        ExitCode::from(error.exit_code())
    })
}
