//! The folder and the environment variables that make a command record itself.

use std::ffi::OsString;
use std::fs;
use std::path::Path;

use bloomery_checkpoint::internal::ErrorExt;
use bloomery_checkpoint::internal::partial::Partial;

use crate::Result;

/// Every stage of about 700 tokens of an 8B model, in 16 bits.
pub const DEFAULT_MAX_BYTES: u64 = 4 << 30;
const LIBRARY: (&str, &[u8]) = ("ggml.so", include_bytes!(concat!(env!("OUT_DIR"), "/ggml.so")));
const PACKAGE: &str = "bloomery_capture";
const SOURCES: &[(&str, &str)] = &crate::python_sources!(
    "__init__" "calls" "graph_runs" "in_genai" "in_mlx" "in_onnxruntime" "in_openvino" "in_servers"
    "in_torch" "onnx_graph" "onnx_weights" "positions" "records" "run_onnx" "startup"
);

#[derive(Clone)]
pub struct Settings {
    /// Whether to read the KV cache and the logits alone, and change nothing that runs.
    pub light: bool,
    /// With none, all.
    pub layers: Vec<usize>,
    /// For each process.
    pub max_bytes: u64,
    /// Whether to keep an ONNX graph's quantized weights, for as long as the hooks live.
    pub keeps_weights: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self { light: false, layers: Vec::new(), max_bytes: DEFAULT_MAX_BYTES, keeps_weights: true }
    }
}

/// For one run of a command.
pub struct Hooks {
    pub(super) settings: Settings,
    folder: Partial,
}

impl Hooks {
    pub fn new(settings: Settings) -> Result<Self> {
        let temporary = std::env::temp_dir();
        let failed = || bloomery_checkpoint::Error::io("write in", &temporary);
        let parent = std::path::absolute(&temporary).map_err(failed())?;
        let folder =
            Partial::claim(&parent, &parent.join(fastrand::u128(..).to_string()), |_| Ok(()))?;
        let write = |folder: &Path| {
            // The command loads code from here, so nobody else may write to it.
            fs::set_permissions(folder, std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
            fs::write(folder.join(LIBRARY.0), LIBRARY.1)?;
            fs::create_dir(folder.join(PACKAGE))?;
            for (name, code) in SOURCES {
                fs::write(folder.join(format!("{PACKAGE}/{name}.py")), code)?;
            }
            fs::copy(folder.join(PACKAGE).join("startup.py"), folder.join("sitecustomize.py"))
        };
        write(folder.path()).map_err(failed())?;
        Ok(Self { settings, folder })
    }

    /// It is removed with the hooks.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Hooks for a second run, which changes nothing in the engine.
    pub fn light(&self) -> Result<Self> {
        Self::new(Settings { light: true, ..self.settings.clone() })
    }

    /// What to set for the command. `own` gives the values that it would have had.
    pub fn variables(
        &self,
        own: impl Fn(&'static str) -> Option<OsString>,
    ) -> Vec<(&'static str, OsString)> {
        let Settings { light, layers, max_bytes, keeps_weights } = &self.settings;
        let before = |name, first: &Path| {
            let rest = own(name).filter(|rest| !rest.is_empty());
            (
                name,
                [Some(first.into()), rest]
                    .into_iter()
                    .flatten()
                    .collect::<Vec<_>>()
                    .join(":".as_ref()),
            )
        };
        let layers: String = layers.iter().map(|layer| format!(",{layer},")).collect();
        let optional = [
            light.then(|| ("BLOOMERY_CAPTURE_LIGHT", "1".into())),
            keeps_weights.then(|| ("BLOOMERY_CAPTURE_WEIGHTS", "1".into())),
            (!layers.is_empty()).then(|| ("BLOOMERY_CAPTURE_LAYERS", layers.into())),
        ];
        let always = [
            ("BLOOMERY_CAPTURE", self.folder().into()),
            ("BLOOMERY_CAPTURE_BYTES", max_bytes.to_string().into()),
            before("LD_PRELOAD", &self.folder().join(LIBRARY.0)),
            before("PYTHONPATH", self.folder()),
        ];
        always.into_iter().chain(optional.into_iter().flatten()).collect()
    }
}

/// The command that runs an ONNX `file` on `ids` under a capture. `head_dim` is 0 if it is unknown.
pub fn onnx_command(python: &Path, file: &Path, ids: &[u32], head_dim: usize) -> Vec<OsString> {
    // The current folder may be a checkpoint with a `numpy.py` in it.
    let code = format!(
        "import sys; sys.path[:] = filter(None, sys.path); import runpy; \
         runpy.run_module('{PACKAGE}.run_onnx', run_name='__main__')"
    );
    let ids: Vec<_> = ids.iter().map(u32::to_string).collect();
    let texts = [ids.join(","), head_dim.to_string()].map(OsString::from);
    [python.into(), "-c".into(), code.into(), file.into()].into_iter().chain(texts).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_file_of_the_package_is_embedded() {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/src/capture/python");
        for entry in fs::read_dir(folder).unwrap() {
            let name = entry.unwrap().file_name().into_string().unwrap();
            let Some(name) = name.strip_suffix(".py") else { continue };
            assert!(SOURCES.iter().any(|(known, _)| *known == name), "{name}");
        }
    }
}
