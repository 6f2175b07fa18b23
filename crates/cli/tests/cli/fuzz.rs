//! Mutated files give a result or an error, and never a panic. These call the libraries, as they
//! try thousands. BLOOMERY_FUZZ_SECONDS makes each go on for that much processor time.

mod mutate;

use std::collections::BTreeMap;
use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

use anyhow::Result;
use bloomery_checkpoint::{Format, Model, Silent};
use bloomery_convert::{Options, Preset};
use bloomery_runtime::internal::Session;
use bloomery_verify::internal::bisect::Case;
use bloomery_verify::{Extras, Request, Sides};
use fastrand::Rng;
use rustix::time::{ClockId, clock_gettime};
use serde_json::Value;

use crate::support::{Scratch, bloomery, fixture, read_json};

const TRIALS: u64 = 400;
/// In a long run, an input that takes this many seconds of processor time is a failure too.
const TOO_SLOW: i64 = 5;

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|number| number.parse().unwrap())
}

/// Runs `trial` on the seeds from BLOOMERY_FUZZ_SEED on.
fn fuzz(trial: impl Fn(&mut Rng) -> Result<()>) {
    let (first, seconds) =
        (setting("BLOOMERY_FUZZ_SEED").unwrap_or(0), setting("BLOOMERY_FUZZ_SECONDS"));
    let clock = || clock_gettime(ClockId::ProcessCPUTime).tv_sec;
    let (mut counts, mut failures) = ([0; 2], BTreeMap::new());
    let more =
        |seed: &u64| seconds.map_or(seed - first < TRIALS, |seconds| clock() < seconds as i64);
    for seed in (first..).take_while(more) {
        let started = clock();
        match catch_unwind(AssertUnwindSafe(|| trial(&mut Rng::with_seed(seed)))) {
            Ok(_) if seconds.is_some() && clock() - started > TOO_SLOW => {
                drop(failures.insert(seed, Some("it is slow".into())))
            }
            Ok(result) => counts[usize::from(result.is_ok())] += 1,
            Err(panic) => drop(failures.insert(seed, panic.downcast_ref::<String>().cloned())),
        }
    }
    println!("{} inputs were refused, and {} accepted", counts[0], counts[1]);
    assert!(failures.is_empty(), "by seed: {failures:#?}");
    assert!(counts.iter().all(|&count| count > 0), "the mutations are too mild or too wild");
}

/// Runs `work` while the file at `path` is edited.
fn edited(
    path: &Path,
    edit: impl FnOnce(&mut Vec<u8>),
    work: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let whole = fs::read(path).unwrap();
    let mut bytes = whole.clone();
    edit(&mut bytes);
    fs::write(path, bytes).unwrap();
    let result = catch_unwind(AssertUnwindSafe(work));
    fs::write(path, whole).unwrap();
    result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn edit_json(rng: &mut Rng, bytes: &mut Vec<u8>, known: &[(String, Value)]) {
    let mut value = serde_json::from_slice(bytes).unwrap();
    (0..rng.usize(1..4)).for_each(|_| mutate::json(rng, &mut value, known));
    *bytes = value.to_string().into();
}

/// Tokenizes with the model, plans a conversion of it, and runs it.
fn exercise(path: &Path) -> Result<()> {
    let model = Model::open(path)?;
    if let Some(tokenizer) = model.tokenizer()? {
        tokenizer.decode(&tokenizer.encode(" Naïve 你好 <s>\n")?)?;
        tokenizer.render_chat("a")?;
    }
    for to in [Format::Gguf, Format::Gptq, Format::CompressedTensors] {
        let mut options = Options::default();
        (options.to, options.allow_lossy) = (Some(to), true);
        drop(bloomery_convert::internal::plan(&model, Path::new("out"), &options));
    }
    Session::new(&model, &Default::default(), 3, None, false)?.feed(&[0, 1, 2], usize::MAX)?;
    Ok(())
}

fn files_in(folder: &Path, wanted: impl Fn(&str) -> bool) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(Result::unwrap);
    let mut files: Vec<_> = entries
        .filter(|entry| wanted(entry.file_name().to_str().unwrap()))
        .map(|entry| entry.path())
        .collect();
    files.sort();
    files
}

fn pick<'a, T>(rng: &mut Rng, all: &'a [T]) -> &'a T {
    &all[rng.usize(..all.len())]
}

#[test]
fn configs() {
    let names = crate::expectations::cases(&fixture("")).into_iter().map(|(model, _)| model);
    let models: Vec<_> = names.map(|model| Scratch::copy_of(model.to_str().unwrap())).collect();
    let files: Vec<_> = models
        .iter()
        .flat_map(|model| files_in(&model.file(""), |name| name.ends_with(".json")))
        .collect();
    let (configs, mut known): (Vec<_>, _) =
        (files.iter().filter(|file| file.ends_with("config.json")).collect(), Vec::new());
    configs.iter().for_each(|file| mutate::entries(&read_json(file), &mut known));
    fuzz(|rng| {
        let file = if rng.bool() { *pick(rng, &configs) } else { pick(rng, &files) };
        edited(file, |bytes| edit_json(rng, bytes, &known), || exercise(file.parent().unwrap()))
    });
}

#[test]
fn pickles() {
    let (model, pieces) =
        (Scratch::copy_of("ct-pickled"), Scratch::copy_of("sentencepiece/internlm2"));
    let mut files = files_in(&model.file(""), |name| name.ends_with(".bin"));
    // The other binary format that a folder may hold.
    files.push(pieces.file("tokenizer.model"));
    fuzz(|rng| {
        let file = pick(rng, &files);
        edited(file, |bytes| mutate::bytes(rng, bytes, 6000), || exercise(file.parent().unwrap()))
    });
}

#[test]
fn gguf() {
    let scratch = Scratch::copy_of("gguf");
    for name in
        ["llama", "gemma3", "mixtral", "phi3-longrope", "mistral", "sentencepiece/internlm2"]
    {
        let out = scratch.file(&format!("{}.gguf", name.replace('/', "-")));
        bloomery!("convert", fixture(name), out, "--no-verify", "--allow-lossy").exits(0);
    }
    let files =
        files_in(&scratch.file(""), |name| name.ends_with(".gguf") && name != "blocks.gguf");
    fuzz(|rng| {
        let (file, reach) = (pick(rng, &files), rng.usize(500..12_000));
        edited(file, |bytes| mutate::bytes(rng, bytes, reach), || exercise(file))
    });
}

#[test]
fn dumps() {
    let is_file = |name: &str| name.contains('.') && name != "README.md";
    let folders = [
        "llama-cpp",
        "trtexec",
        "debugger",
        "sglang/TP0_PP0_Rank0_pid1",
        "sglang-late-logits/TP0_PP0_Rank0_pid1",
    ];
    let folders = folders.map(|name| Scratch::copy_of(&format!("dumps/{name}")));
    let loose = Scratch::new();
    fs::create_dir(loose.file("")).unwrap();
    for file in files_in(&fixture("dumps"), is_file)
        .into_iter()
        .chain([fixture("llama.expect/trace-bf16.safetensors")])
    {
        fs::write(loose.file("").join(file.file_name().unwrap()), fs::read(&file).unwrap())
            .unwrap();
    }
    // Each file with what is opened to read it.
    let alone = |scratch: &Scratch| {
        files_in(&scratch.file(""), is_file)
            .into_iter()
            .map(|file| (file.clone(), file))
            .collect::<Vec<_>>()
    };
    let together = |scratch: &Scratch| {
        alone(scratch).into_iter().map(|(file, _)| (file, scratch.file(""))).collect()
    };
    let kinds: Vec<_> = [&loose, &loose, &folders[0]]
        .map(alone)
        .into_iter()
        .chain(folders[1..].iter().map(together))
        .collect();
    fuzz(|rng| {
        let kind = pick(rng, &kinds);
        let ((file, dump), reach) = (pick(rng, kind), 1 << rng.usize(6..13));
        let model = fixture(if file.to_string_lossy().contains("gemma3") {
            "dumps/gemma3-wide"
        } else {
            "llama"
        });
        edited(
            file,
            |bytes| mutate::bytes(rng, bytes, reach),
            || {
                let report = Sides::open(&model, dump, &Extras::default(), &Silent)?
                    .diff(&Request::default(), &Silent)?;
                drop((report.to_string(), report.to_html(), report.to_junit()));
                Ok(())
            },
        )
    });
}

#[test]
fn targets() {
    const PARTS: [&str; 32] = [
        ".*", ".*", ".+", ".", "_proj", "model", r"\.", r"\d+", "layers", "mlp", "(", ")", "(.*)",
        "(?!", "(?<=", "(?=", "(?P<a>", "(?i)", "[", "]", "[^q]", "|", "*", "?", "{2,999}",
        "{99999}", r"\1", r"\b", r"\K", "^", "$", "é",
    ];
    let model = Model::open(&fixture("mixtral")).unwrap();
    let target = |rng: &mut Rng| {
        let start = *pick(rng, &["re:", "re:", "re:.*", "re:.*", "Linear", "Llama", "lm_head", ""]);
        start.to_owned() + &(0..rng.usize(..7)).map(|_| *pick(rng, &PARTS)).collect::<String>()
    };
    fuzz(|rng| {
        let mut options = Options::default();
        (options.quantize, options.group_size) = (Some(Preset::W8A16), 4);
        options.targets = (0..rng.usize(..3)).map(|_| target(rng)).collect();
        options.ignore = vec![target(rng)];
        Ok(bloomery_convert::internal::plan(&model, Path::new("out"), &options).map(drop)?)
    });
}

/// A case is only opened, as running it would run whatever its command has become.
#[test]
fn cases() {
    let files = ["cases", "engine"]
        .map(|folder| files_in(&fixture(folder), |name| name.ends_with(".toml")))
        .concat();
    let texts: Vec<_> = files.iter().map(|file| fs::read_to_string(file).unwrap()).collect();
    let values: Vec<Value> = texts.iter().map(|text| toml::from_str(text).unwrap()).collect();
    let (scratch, mut known) = (Scratch::new(), Vec::new());
    values.iter().for_each(|value| mutate::entries(value, &mut known));
    fuzz(|rng| {
        let mut value = pick(rng, &values).clone();
        (0..rng.usize(1..4)).for_each(|_| mutate::json(rng, &mut value, &known));
        let mut bytes =
            toml::to_string(&value).unwrap_or_else(|_| pick(rng, &texts).clone()).into_bytes();
        if rng.bool() {
            mutate::bytes(rng, &mut bytes, usize::MAX);
        }
        fs::write(scratch.path("case.toml"), bytes).unwrap();
        Ok(Case::open(&scratch.path("case.toml")).map(drop)?)
    });
}
