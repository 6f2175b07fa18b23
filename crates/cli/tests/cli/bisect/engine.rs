//! Engines for the tests of `bisect` and `check`, all of them sh scripts.

use std::fs;
use std::path::{Path, PathBuf};

use crate::support::{
    Run, Scratch, Tensors, bloomery, edit_tensors, fixture, ids_argument, read_tensors, trace_of,
};

/// A folder that holds a case.
pub struct Bench {
    pub folder: Scratch,
    pub case: PathBuf,
}

impl Bench {
    /// `text` as a case, whose `@` is the folder of fixtures.
    pub fn of(text: &str) -> Self {
        let folder = Scratch::new();
        let bench = Self { case: folder.path("a.case.toml"), folder };
        bench.write("a.case.toml", text);
        bench
    }

    /// A case for `script`, with `rest` after its `command`. The script gets the dump's path as `$1`
    /// and then the flags. Beside it lie transformers' trace as `right`, that with a doubled
    /// projection as `wrong`, and its logits alone as `thin`.
    pub fn scripted(script: &str, rest: &str) -> Self {
        let bench = Self::of(&format!(
            "format = 1\nreference = '@/llama'\n[engine]\n\
             command = ['sh', 'engine.sh', '{{dump}}', '{{flags}}']\n{rest}"
        ));
        bench.write("engine.sh", script);
        let dump = |name, edit: fn(&mut Tensors)| {
            edit_tensors(&trace_of("llama"), &bench.folder.path(name), edit)
        };
        dump("right", |_| {});
        dump("wrong", |trace| trace.get_mut(WRONG_STAGE).unwrap().edit(|_, x| 2.0 * x));
        dump("thin", |trace| {
            trace.retain(|name, _| ["input_ids", "lm_head"].contains(&name.as_str()))
        });
        bench
    }

    /// fixtures/engine/engine.sh, with the builds that it picks from.
    pub fn opening_case() -> Self {
        const MODEL: &str = "llama-bias-linear";
        let bench = Self::of(&fs::read_to_string(fixture("engine/engine.toml")).unwrap());
        let path = |name: &str| bench.folder.path(name);
        fs::copy(fixture("engine/engine.sh"), path("engine.sh")).unwrap();
        fs::copy(trace_of(MODEL), path("reference.safetensors")).unwrap();
        let ids = ids_argument(read_tensors(&trace_of(MODEL))["input_ids"].ids());

        for name in ["build", "build-qkv", "build-epilogues", "build-qkv-epilogues"] {
            let build = path(&format!("builds/{name}"));
            fs::create_dir_all(&build).unwrap();
            fs::copy(fixture(MODEL).join("config.json"), build.join("config.json")).unwrap();
            let weights = |folder: &Path| folder.join("model.safetensors");
            edit_tensors(&weights(&fixture(MODEL)), &weights(&build), |weights| {
                miscompile(name, weights)
            });

            let trace = path("builds/trace");
            bloomery!("run", build, ids, "-n0", "--trace", trace).exits(0);
            for (taps, more) in [("caches", "_cache"), ("caches+v", "v_proj")] {
                let tapped = |stage: &str| {
                    let layer = stage.ends_with(|c: char| c.is_ascii_digit());
                    layer
                        || ["input_ids", "lm_head", "_cache", "o_proj.input", more]
                            .iter()
                            .any(|end| stage.ends_with(end))
                };
                edit_tensors(&trace, &path(&format!("builds/{name}.{taps}")), |trace| {
                    trace.retain(|stage, _| tapped(stage))
                });
            }
        }
        bench
    }

    pub fn write(&self, name: &str, text: &str) {
        let text = text.replace("@/", &format!("{}/", fixture("").display()));
        fs::write(self.folder.path(name), text).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.folder.path(name)).unwrap()
    }

    /// Replaces a piece of the case.
    pub fn with(self, old: &str, new: &str) -> Self {
        let text = self.read("a.case.toml");
        assert!(text.contains(old), "`{old}` is not in: {text}");
        self.write("a.case.toml", &text.replacen(old, new, 1));
        self
    }

    /// Adds keys to the top of the case.
    pub fn with_keys(self, keys: &str) -> Self {
        self.with("format = 1", &format!("format = 1\n{keys}"))
    }

    pub fn bisect(&self) -> Run {
        bloomery!("bisect", self.case, "--json")
    }

    pub fn check(&self) -> Run {
        bloomery!("check", self.folder.path(""))
    }
}

pub const WRONG_STAGE: &str = "model.layers.1.mlp.down_proj";

/// The fused product writes V's columns one place on, and a residual overwrites the bias before it.
fn miscompile(build: &str, weights: &mut Tensors) {
    for (name, tensor) in weights {
        if build.contains("qkv") && name.contains("v_proj") {
            let row = tensor.data.len() / tensor.shape[0];
            tensor.data.rotate_right(row);
        }
        if build.contains("epilogues")
            && (name.ends_with("o_proj.bias") || name.ends_with("down_proj.bias"))
        {
            tensor.data.fill(0);
        }
    }
}
