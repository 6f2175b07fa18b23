fn main() -> std::process::ExitCode {
    bloomery_cli::main()
}
