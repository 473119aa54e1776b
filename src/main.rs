fn main() -> std::process::ExitCode {
    crwatcher::main(crwatcher::Registry::builtin())
}
