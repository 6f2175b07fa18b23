//! bloomery as the engine: its settings, and the commands that run it.

use bloomery_checkpoint::{FloatType, Model};
use bloomery_runtime::Options;
use bloomery_runtime::internal::OptionsExt;

use super::case::{Bench, Engine, Generate};
use super::setting::Choice;
use super::{Kind, Prints, Setting};

/// No matmul has more epilogues than this, so higher limits are all alike.
const MAX_EPILOGUES: usize = 2;

/// Each setting, from its value in `options` to its safest. Some have only that one value.
pub fn settings(options: &Options, model: &Model) -> Vec<Setting> {
    let setting = |name: &str, flag: &str, labels: Vec<String>| {
        let choice =
            |label| Choice { arguments: vec![format!("{flag}={label}")], label, variable: None };
        let kind = name.starts_with("fuse.").then_some(Kind::Fusion);
        Setting { name: name.into(), kind, values: labels.into_iter().map(choice).collect() }
    };
    let mut settings = Vec::new();
    let listed = options.decisions().to_string();
    for (key, value) in listed.split(' ').filter_map(|pair| pair.split_once('=')) {
        let mut labels = vec![value.to_owned()];
        match value.parse::<usize>() {
            Ok(limit) => labels.extend((0..limit.min(MAX_EPILOGUES)).rev().map(|n| n.to_string())),
            Err(_) => labels.extend((value != "off").then(|| "off".into())),
        }
        settings.push(setting(key, &format!("--set={key}"), labels));
    }
    // bf16 has the range that f16 lacks.
    let types = [FloatType::F16, FloatType::Bf16, FloatType::F32].into_iter();
    let wider = types.skip_while(|&dtype| dtype != options.dtype_for(model));
    settings.push(setting("dtype", "--dtype", wider.map(|dtype| dtype.to_string()).collect()));
    settings
}

/// The command is a `diff`, which prints its report in the place of a dump. `with_ids` says whether
/// it is given the input, or takes the reference's.
pub fn engine(options: &Options, with_ids: bool) -> Engine {
    let command = |words: &str| {
        let (device, threads) = (options.device, rayon::current_num_threads());
        let line =
            format!("{{bloomery}} {words} --json --device={device} --threads={threads} {{flags}}");
        line.split_whitespace().map(String::from).collect()
    };
    let input = if with_ids { "--ids={ids}" } else { "" };
    Engine {
        command: command(&format!("diff {{reference}} {{model}} {input}")),
        generate: Some(Generate {
            command: Some(command("run {model} --ids={ids} -n {n}")),
            prints: Prints::Ids,
            pattern: Some(r#""ids": \[([^\]]*)\]"#.into()),
        }),
        // Unlike `run`, it does the same work however wrong its tokens are.
        bench: Some(Bench {
            command: Some(command("bench {model} -p 32 -n 8")),
            pattern: Some(r#""latency_s": ([^,\s]+)"#.into()),
        }),
        ..Engine::default()
    }
}
