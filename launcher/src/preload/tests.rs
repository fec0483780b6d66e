use std::{
    fs::{self, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
};

use forte_registry::net::Token;
use forte_statemachine::{App, JobSpec};
use tempfile::TempDir;

use super::*;

/// A directory with `from/data/a` and `from/b`.
fn sources() -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    fs::create_dir_all(dir.path().join("from/data")).unwrap();
    fs::write(dir.path().join("from/data/a"), "alpha").unwrap();
    fs::write(dir.path().join("from/b"), "beta").unwrap();
    fs::set_permissions(dir.path().join("from/b"), Permissions::from_mode(0o4751)).unwrap();
    dir
}

fn spec_in(dir: &Path) -> JobSpec {
    let apps = vec![App { argv: vec!["./from/b".into()], ..App::default() }];
    JobSpec { apps, cwd: Some(dir.into()), ..JobSpec::default() }
}

fn stream(bundle: Bundle, job: u64, oldest_live: u64) -> Vec<u8> {
    bundle.into_pieces(job.into(), oldest_live.into(), 7).flat_map(Result::unwrap).collect()
}

/// The stream that takes `files` from `from` to `to`.
fn pack(dir: &Path, files: &[&str]) -> Result<Vec<u8>, Error> {
    let wanted = Wanted {
        files: files.iter().map(Into::into).collect(),
        source_dir: Some("from".into()),
        destination_dir: Some("to".into()),
        ..Wanted::default()
    };
    let lot = Shelf::of(&Token::generate()).lot();
    Ok(stream(Bundle::gather(&wanted, &mut spec_in(dir), lot)?, 1, 1))
}

#[test]
fn files_keep_their_names_and_modes_and_are_not_written_twice() {
    let dir = sources();
    let stream = pack(dir.path(), &["./data", "../from/b", "b"]).unwrap();
    unpack(&stream[..]).unwrap();
    assert_eq!(fs::read_to_string(dir.path().join("to/data/a")).unwrap(), "alpha");
    let first = fs::metadata(dir.path().join("to/b")).unwrap();
    assert_eq!(first.mode() & 0o7777, 0o751);
    unpack(&stream[..]).unwrap();
    assert_eq!(fs::metadata(dir.path().join("to/b")).unwrap().ino(), first.ino());
}

#[test]
fn damaged_or_short_contents_leave_no_file() {
    let dir = sources();
    let whole = pack(dir.path(), &["b"]).unwrap();
    let short = &whole[..whole.len() - 1];
    for stream in [short, &[short, b"?"].concat()] {
        assert!(matches!(unpack(stream), Err(Error::Damaged(_))));
        assert_eq!(fs::read_dir(dir.path().join("to")).unwrap().count(), 0);
    }
}

#[test]
fn nothing_is_written_outside_the_destination() {
    let dir = sources();
    let (to, outside) = (dir.path().join("to"), dir.path().join("outside"));
    [&to, &outside].into_iter().try_for_each(fs::create_dir).unwrap();
    symlink(&outside, to.join("data")).unwrap();
    symlink(outside.join("b"), to.join("b")).unwrap();
    let through_a_link = pack(dir.path(), &["b", "data/a"]).unwrap();
    assert!(matches!(unpack(&through_a_link[..]), Err(Error::Escapes(_))));
    assert!(!to.join("b").is_symlink());

    for path in ["../outside/c".into(), outside.join("c")] {
        let entries = vec![Entry { path: path.into(), mode: 0o700, contents: None }];
        let directories = vec![Directory { path: to.clone().into(), entries }];
        let stream = rmp_serde::to_vec_named(&Manifest { directories, ..Manifest::default() });
        assert!(matches!(unpack(&stream.unwrap()[..]), Err(Error::Escapes(_))));
    }
    assert_eq!(fs::read_dir(outside).unwrap().count(), 0);
}

#[test]
fn sources_that_cannot_be_sent_are_refused() {
    let dir = sources();
    fs::write(dir.path().join("b"), "another").unwrap();
    assert!(matches!(pack(dir.path(), &["b", "../b"]), Err(Error::Clash(..))));
    assert!(matches!(pack(dir.path(), &["/dev/null"]), Err(Error::Special(_))));
    symlink(".", dir.path().join("from/data/again")).unwrap();
    assert!(matches!(pack(dir.path(), &["data"]), Err(Error::Source(..))));
}

#[test]
fn a_jobs_programs_go_once_it_has_surely_ended() {
    let (dir, shelf) = (sources(), Shelf::of(&Token::generate()));
    let preload = |job, oldest_live| {
        let (wanted, mut spec) =
            (Wanted { binary: true, ..Wanted::default() }, spec_in(dir.path()));
        let bundle = Bundle::gather(&wanted, &mut spec, shelf.lot()).unwrap();
        unpack(&stream(bundle, job, oldest_live)[..]).unwrap();
        PathBuf::from(&*spec.apps[0].argv[0])
    };
    let programs = [preload(1, 1), preload(2, 1), preload(3, 2)];
    assert_eq!(programs.each_ref().map(|path| path.exists()), [false, true, true]);
    shelf.clear();
    assert!(!programs.iter().any(|path| path.exists()));
}
