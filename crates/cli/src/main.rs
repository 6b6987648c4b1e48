//! The `shardkeep` binary.

fn main() -> std::process::ExitCode {
    shardkeep_cli::run(std::env::args_os().skip(1), None, None).into()
}
