//! A GGUF file, or all the splits of one. Headers are checked at the door; rows are mapped on demand.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;

use super::choices::{split_name, split_of};
use super::header::{Header, MAX_BYTES, TensorInfo};
use crate::config::Config;
use crate::container::distinct;
use crate::json::Object;
use crate::mapped::MappedFile;
use crate::{Error, ErrorExt, Result};

pub struct File {
    /// The splits in order, or the one file.
    pub paths: Vec<PathBuf>,
    /// The first split's file name, for messages.
    pub name: String,
    pub metadata: Object,
    tensors: BTreeMap<String, (TensorInfo, Arc<MappedFile>, usize)>,
}

impl File {
    /// Opens the model that the file at `path` is, or is any split of.
    pub fn open(path: &Path) -> Result<Self> {
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let mut file =
            Self { paths: Vec::new(), name, metadata: Object::new(), tensors: BTreeMap::new() };
        let (source, header) = read(path)?;
        let [_, count, _] = split_keys(&header, &file.name)?;
        if count <= 1 {
            return file.add(path, &source, header).map(|()| file);
        }

        let name = file.name.clone();
        let Some((stem, _)) = split_of(&name).filter(|split| split.1 == count) else {
            let hint = format!(
                "give the splits their names back, such as {}",
                split_name("NAME", 0, count)
            );
            return Err(Error::file(
                path,
                format!("is one of {count} splits, but is not named so"),
                hint,
            ));
        };
        let total = split_keys(&header, &name)?[2];
        file.name = split_name(stem, 0, count);
        let hint = "put all the splits of one model in one folder";
        for index in 0..count {
            let path = path.with_file_name(split_name(stem, index, count));
            if !path.exists() {
                return Err(Error::file(&path, "is missing", hint));
            }
            let (source, header) = read(&path)?;
            if split_keys(&header, &name)? != [index, count, total] {
                return Err(Error::file(&path, "is not the split that its name says", hint));
            }
            file.add(&path, &source, header)?;
        }
        Ok(file)
    }

    fn add(&mut self, path: &Path, source: &Arc<MappedFile>, header: Header) -> Result<()> {
        if self.paths.is_empty() {
            self.metadata = header.metadata;
        }
        self.paths.push(path.to_owned());
        for (name, (info, offset)) in header.tensors {
            if self.tensors.insert(name.clone(), (info, source.clone(), offset)).is_some() {
                let problem = format!("holds `{name}`, and so does an earlier split");
                return Err(Error::file(path, problem, "download the splits again"));
            }
        }
        Ok(())
    }

    pub(crate) fn open_files(&self) -> Vec<Arc<MappedFile>> {
        distinct(self.tensors.values().map(|(_, source, _)| source))
    }

    pub fn keys(&self) -> Config<'_> {
        Config::new(&self.metadata, &self.name)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    pub fn info(&self, name: &str) -> Option<&TensorInfo> {
        self.tensors.get(name).map(|(info, ..)| info)
    }

    /// Maps some rows of a tensor, counted through all its outer axes.
    pub fn rows(&self, name: &str, rows: Range<usize>) -> Result<Bytes> {
        let found = self.tensors.get(name).filter(|(info, ..)| rows.end <= info.rows());
        let (info, source, offset) = found.ok_or_else(|| Error::tensor(name, "is not stored"))?;
        let (start, length) =
            (offset + rows.start * info.row_bytes(), rows.len() * info.row_bytes());
        source.map(start, length)
    }
}

fn read(path: &Path) -> Result<(Arc<MappedFile>, Header)> {
    let source = MappedFile::open(path)?;
    let header = Header::parse(&source.map_part(0..MAX_BYTES)?, source.size()?, path)?;
    Ok((source, header))
}

/// A split's index, the number of splits, and the number of tensors in them all.
fn split_keys(header: &Header, file: &str) -> Result<[usize; 3]> {
    let keys = Config::new(&header.metadata, file);
    let get = |key| Ok::<_, Error>(keys.get(key)?.unwrap_or(0));
    Ok([get("split.no")?, get("split.count")?, get("split.tensors.count")?])
}
