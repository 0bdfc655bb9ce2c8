//! The `veilfs` program.

fn main() -> std::process::ExitCode {
    veilfs::cli_main()
}
