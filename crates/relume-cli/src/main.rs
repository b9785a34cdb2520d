//! The native `relume` binary.

fn main() -> std::process::ExitCode {
    relume_cli::main(std::env::args_os()).into()
}
