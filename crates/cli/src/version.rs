//! `--version`, and what `--verbose` adds to it.

use clap::{Arg, ArgAction, Command};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Adds `--version` and `--verbose` to `command`.
pub fn with_flags(command: Command) -> Command {
    let verbose = Arg::new("verbose")
        .long("verbose")
        .action(ArgAction::SetTrue)
        .requires("version")
        .help("With --version, also print the CPU features and the GPU found");
    // clap stops at `--version`, before it has seen what follows.
    let given: Vec<_> = std::env::args_os().skip(1).collect();
    let is_verbose = given.len() == 2 && given.iter().any(|argument| argument == "--verbose");
    command.arg(verbose).version(if is_verbose { machine().leak() } else { VERSION })
}

fn machine() -> String {
    let gpu = bloomery_runtime::internal::gpu().unwrap_or_else(|why| format!("none ({why})"));
    format!(
        "{VERSION}\ncpu      {}\nkernels  {}\nthreads  {}\ngpu      {gpu}",
        [&[std::env::consts::ARCH][..], &features()].concat().join(" "),
        bloomery_runtime::internal::instruction_set(),
        std::thread::available_parallelism().map_or(1, usize::from),
    )
}

/// The CPU features that bloomery can use and this CPU has.
fn features() -> Vec<&'static str> {
    macro_rules! found {
        ($detected:ident: $($name:tt)*) => {
            [$(std::arch::$detected!($name).then_some($name)),*].into_iter().flatten().collect()
        };
    }
    #[cfg(target_arch = "x86_64")]
    return found!(is_x86_feature_detected: "sse2" "sse4.2" "avx2" "fma" "f16c" "avx512f" "avx512bw" "avx512vnni" "avx512bf16" "sha");
    #[cfg(target_arch = "aarch64")]
    return found!(is_aarch64_feature_detected: "neon" "fp16" "sha2");
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    Vec::new()
}
