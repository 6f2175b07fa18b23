//! Moves a finished output out of its hidden folder, by renames that a kill may interrupt anywhere.
//!
//! ```text
//! new/       what has yet to move in
//! leaving/   what has moved out, while more is to follow: a recovery puts it back
//! replaced/  the same folder once all is out: a recovery moves the rest of `new` in
//! ```

use std::ffi::OsString;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use bloomery_checkpoint::internal::{ErrorExt, gguf};
use bloomery_checkpoint::{Error, Result};

pub const NEW: &str = "new";
const LEAVING: &str = "leaving";
const REPLACED: &str = "replaced";

type Move = (PathBuf, PathBuf);

/// Makes `new` the folder `out`, which does not exist.
pub fn whole(new: &Path, out: &Path) -> io::Result<()> {
    fs::create_dir_all(out.parent().unwrap_or(out))?;
    fs::rename(new, out)
}

/// Replaces the entries `old` of `out` with what was built in `partial`, or else changes nothing.
pub fn entries(partial: &Path, out: &Path, old: &[String]) -> io::Result<()> {
    fs::create_dir_all(out)?;
    let moves = plan(partial, out, old)?;
    fs::create_dir(partial.join(LEAVING))?;
    for (done, (from, to)) in moves.iter().enumerate() {
        if let Err(cause) = rename(from, to) {
            moves[..done].iter().rev().try_for_each(|(from, to)| rename(to, from))?;
            fs::remove_dir(partial.join(LEAVING))?;
            return Err(cause);
        }
    }
    Ok(())
}

/// Whether `partial` may hold the only copy of an old model.
pub fn has_begun(partial: &Path) -> bool {
    [LEAVING, REPLACED].iter().any(|name| partial.join(name).exists())
}

/// Leaves `out` with the old model or the new one, whole, if their exchange was cut short.
pub fn recover(partial: &Path, out: &Path) -> Result<()> {
    let from = partial.join(if partial.join(REPLACED).exists() { NEW } else { LEAVING });
    if !from.exists() {
        return Ok(());
    }
    let moved = arrivals(&from, out).and_then(|moves| {
        // Another model may have been put there since.
        moves.iter().try_for_each(|(_, to)| check_free(to))?;
        moves.iter().try_for_each(|(from, to)| fs::rename(from, to))
    });
    moved.map_err(Error::io("recover the model that is in", &from))
}

fn plan(partial: &Path, out: &Path, old: &[String]) -> io::Result<Vec<Move>> {
    let leaving = partial.join(LEAVING);
    let mut moves = in_order(old.iter().map(OsString::from), out, &leaving);
    moves.reverse();
    moves.push((leaving, partial.join(REPLACED)));
    moves.extend(arrivals(&partial.join(NEW), out)?);
    Ok(moves)
}

fn arrivals(from: &Path, out: &Path) -> io::Result<Vec<Move>> {
    let names = fs::read_dir(from)?.map(|entry| Ok(entry?.file_name()));
    Ok(in_order(names.collect::<io::Result<Vec<_>>>()?, from, out))
}

/// Nothing loads without the config.json or the GGUF file, so that comes last.
fn in_order(names: impl IntoIterator<Item = OsString>, from: &Path, to: &Path) -> Vec<Move> {
    let mut moves: Vec<_> =
        names.into_iter().map(|name| (from.join(&name), to.join(&name))).collect();
    moves.sort_by_cached_key(|(from, _)| (from.ends_with("config.json"), gguf::is_gguf(from)));
    moves
}

fn rename(from: &Path, to: &Path) -> io::Result<()> {
    check_free(to).and_then(|()| fs::rename(from, to))
}

/// A file that appeared during the conversion is not ours to replace.
fn check_free(to: &Path) -> io::Result<()> {
    if to.symlink_metadata().is_ok() {
        return Err(io::Error::new(
            ErrorKind::AlreadyExists,
            format!("{} is in the way", to.display()),
        ));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    const OLD: [&str; 3] = ["a", "config.json", "old"];
    const FRESH: [&str; 3] = ["a", "config.json", "fresh"];

    /// The hidden folder and the output, each with a model whose files say which it is.
    fn prepare(root: &Path) -> [PathBuf; 2] {
        let [partial, out] = ["partial", "out"].map(|name| root.join(name));
        for (folder, names) in [(partial.join(NEW), FRESH), (out.clone(), OLD)] {
            fs::create_dir_all(&folder).unwrap();
            names.iter().for_each(|name| fs::write(folder.join(name), names[2]).unwrap());
        }
        [partial, out]
    }

    fn holds(out: &Path, names: [&str; 3]) -> bool {
        let files = fs::read_dir(out).unwrap().map(|entry| entry.unwrap().path());
        let found: BTreeMap<_, _> =
            files.map(|path| (path.clone(), fs::read_to_string(path).unwrap())).collect();
        found == names.map(|name| (out.join(name), names[2].to_owned())).into()
    }

    #[test]
    fn a_kill_after_any_move_leaves_no_mix_and_is_recovered() {
        for done in 0..=OLD.len() + 1 + FRESH.len() {
            let root = tempfile::tempdir().unwrap();
            let [partial, out] = prepare(root.path());
            let moves = plan(&partial, &out, &OLD.map(String::from)).unwrap();
            fs::create_dir(partial.join(LEAVING)).unwrap();
            moves[..done].iter().for_each(|(from, to)| rename(from, to).unwrap());
            assert!(!out.join("config.json").exists() || holds(&out, OLD) || holds(&out, FRESH));
            recover(&partial, &out).unwrap();
            assert!(holds(&out, if done > OLD.len() { FRESH } else { OLD }), "after {done}");
        }
    }

    #[test]
    fn a_file_that_appeared_meanwhile_undoes_the_exchange() {
        let root = tempfile::tempdir().unwrap();
        let [partial, out] = prepare(root.path());
        fs::write(out.join("fresh"), "the user's").unwrap();
        assert!(entries(&partial, &out, &OLD.map(String::from)).is_err());
        assert_eq!(fs::read_to_string(out.join("fresh")).unwrap(), "the user's");
        fs::remove_file(out.join("fresh")).unwrap();
        assert!(holds(&out, OLD) && !has_begun(&partial));
    }
}
