//! Finds bloomery.json, the record that `convert` leaves with its output. See docs/convert.md.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::config::Config;
use crate::json::{self, Object};
use crate::{Error, ErrorExt, Result, file};

pub const NAME: &str = "bloomery.json";
pub const FORMAT: u32 = 1;

/// The record's place for a model's folder or GGUF file.
pub fn path(model: &Path) -> PathBuf {
    let mut beside = model.as_os_str().to_owned();
    beside.extend([".", NAME].map(std::ffi::OsStr::new));
    if model.is_dir() { model.join(NAME) } else { beside.into() }
}

/// Fails if `model` was written in a later format. A damaged record does not stop a model's use.
pub(crate) fn refuse_newer(model: &Path) -> Result<()> {
    let path = path(model);
    json::read(&path).map_or(Ok(()), |record| check_format(&record, &path))
}

/// The SHA-256 of each file that was written, by its name beside the record, if there is one.
pub fn hashes(model: &Path) -> Result<Option<BTreeMap<String, String>>> {
    let path = path(model);
    let Some(record) = json::read_if_present(&path)? else { return Ok(None) };
    check_format(&record, &path)?;
    let name = path.display().to_string();
    let record = Config::new(&record, &name);
    let output = record.require("output", record.section("output")?)?;
    let files: BTreeMap<String, String> = output.required("files")?;
    match files.keys().find(|name| !file::stays_inside(name)) {
        Some(name) => Err(output.error("files", format!("points outside its folder, to `{name}`"))),
        None => Ok(Some(files)),
    }
}

fn check_format(record: &Object, path: &Path) -> Result<()> {
    match record.get("format").and_then(serde_json::Value::as_u64) {
        Some(format) if format > FORMAT.into() => {
            let problem = format!("has record format {format}, newer than {FORMAT}");
            Err(Error::file(path, problem, "upgrade bloomery"))
        }
        _ => Ok(()),
    }
}
