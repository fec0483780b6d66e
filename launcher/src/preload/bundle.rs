//! The sending side: finding the files, and pointing the job at their copies.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    fs::{self, File},
    io::{self, Read},
    os::unix::{ffi::OsStrExt, fs::PermissionsExt},
    path::{Component, Path, PathBuf},
    process::Command,
};

use forte_statemachine::{App, Env, JobId, JobSpec};

use super::{Digest, Directory, Entry, Error, FORMAT, Lot, Manifest, locate};

const LIBRARY_PATH: &str = "LD_LIBRARY_PATH";

/// The C library's own parts work only with the node's own dynamic loader.
const NEVER_SHIPPED: [&str; 8] =
    ["libc", "libm", "libmvec", "libdl", "librt", "libpthread", "libresolv", "libutil"];

/// What to copy to the nodes before a job starts.
#[derive(Clone, Debug, Default)]
pub struct Wanted {
    /// The job's programs.
    pub binary: bool,
    /// Their shared libraries.
    pub libs: bool,
    /// Files and directories.
    pub files: Vec<PathBuf>,
    /// What those are relative to, in place of the working directory.
    pub source_dir: Option<PathBuf>,
    /// Where everything goes. Without it, files go to the working directory, and programs and
    /// libraries to a temporary one.
    pub destination_dir: Option<PathBuf>,
}

impl Wanted {
    /// Whether there is anything to copy.
    pub fn any(&self) -> bool {
        self.binary || self.libs || !self.files.is_empty()
    }
}

/// Files that have been found and hashed.
#[derive(Default)]
pub struct Bundle {
    lot: Option<Lot>,
    /// By directory, and by path in it: the source and its entry.
    directories: BTreeMap<PathBuf, BTreeMap<PathBuf, (PathBuf, Entry)>>,
}

impl Bundle {
    /// Gathers what is wanted, and changes `spec` to run the copies.
    pub fn gather(wanted: &Wanted, spec: &mut JobSpec, lot: Lot) -> Result<Self, Error> {
        let cwd = spec.cwd.as_deref().map(PathBuf::from).unwrap_or_default();
        let destination = wanted.destination_dir.as_ref().map(|dir| cwd.join(dir));
        let programs = destination.clone().unwrap_or_else(|| lot.path());
        let needs_lot = destination.is_none() && (wanted.binary || wanted.libs);
        let mut bundle = Self { lot: needs_lot.then_some(lot), ..Self::default() };

        let app_dir = |app: &App| app.cwd.as_deref().map_or(cwd.clone(), PathBuf::from);
        let destination = destination.or(spec.apps.first().map(app_dir)).unwrap_or_default();
        let source_dir = cwd.join(wanted.source_dir.as_deref().unwrap_or("".as_ref()));
        for file in &wanted.files {
            bundle.add(&source_dir.join(file), &destination, landing(file))?;
        }
        for app in &mut spec.apps {
            // A node without the user's files may well lack the directory to start in.
            bundle.directories.entry(app_dir(app)).or_default();
            if wanted.binary || wanted.libs {
                bundle.add_program(wanted, app, spec.env.as_ref(), &app_dir(app), &programs)?;
            }
        }
        Ok(bundle)
    }

    fn add_program(
        &mut self,
        wanted: &Wanted,
        app: &mut App,
        shared: Option<&Env>,
        cwd: &Path,
        programs: &Path,
    ) -> Result<(), Error> {
        let own = app.env.clone().unwrap_or_default();
        let variable = |name| own.get(name).or_else(|| shared?.get(name));
        let Some(name) = app.argv.first_mut() else { return Ok(()) };
        let program = locate(name, variable("PATH"), cwd).ok_or(Error::NoProgram(name.clone()))?;
        if wanted.binary {
            let file_name = PathBuf::from(program.file_name().unwrap_or_default());
            *name = programs.join(&file_name).into();
            self.add(&program, programs, file_name)?;
        }
        if wanted.libs {
            let earlier = variable(LIBRARY_PATH).filter(|path| !path.is_empty());
            for (name, library) in libraries(&program, earlier)? {
                self.add(&cwd.join(library), programs, Path::new("lib").join(name))?;
            }
            let directory = programs.join("lib");
            let path = Vec::from_iter([directory.as_os_str()].into_iter().chain(earlier));
            let path = path.join(":".as_ref());
            app.env = Some(own.iter().chain([(LIBRARY_PATH.as_ref(), &*path)]).collect());
        }
        Ok(())
    }

    /// Adds a file, or a directory with all that is in it. Links are followed.
    fn add(&mut self, source: &Path, directory: &Path, path: PathBuf) -> Result<(), Error> {
        let failed = |error| Error::Source(source.to_owned(), error);
        let found = fs::metadata(source).map_err(failed)?;
        let contents = if found.is_dir() {
            for child in fs::read_dir(source).map_err(failed)? {
                let name = child.map_err(failed)?.file_name();
                self.add(&source.join(&name), directory, path.join(name))?;
            }
            None
        } else if found.is_file() {
            Some(Digest::of(source).map_err(failed)?)
        } else {
            return Err(Error::Special(source.to_owned()));
        };
        let entry = Entry { path: path.clone().into(), mode: found.permissions().mode(), contents };
        let entries = self.directories.entry(directory.to_owned()).or_default();
        match entries.get(&path) {
            Some((other, earlier)) if earlier.contents != entry.contents => {
                return Err(Error::Clash(other.clone(), source.to_owned()));
            }
            _ if path.as_os_str().is_empty() => {}
            _ => _ = entries.insert(path, (source.to_owned(), entry)),
        }
        Ok(())
    }

    /// The stream for `job`, in pieces of at most `piece_bytes`. Its nodes may delete what was
    /// preloaded for jobs before `oldest_live`.
    pub fn into_pieces(
        mut self,
        job: JobId,
        oldest_live: JobId,
        piece_bytes: usize,
    ) -> impl Iterator<Item = Result<Vec<u8>, Error>> {
        self.lot.iter_mut().for_each(|lot| lot.assign(job, oldest_live));
        let mut manifest = Manifest { version: FORMAT, lot: self.lot, directories: Vec::new() };
        let mut sources = Vec::new();
        for (path, entries) in self.directories {
            let entries = entries.into_values().map(|(source, entry)| {
                sources.extend(entry.contents.as_ref().map(|digest| (source, digest.size)));
                entry
            });
            manifest.directories.push(Directory { path: path.into(), entries: entries.collect() });
        }
        let manifest = rmp_serde::to_vec_named(&manifest).unwrap_or_default();
        let mut stream = Stream {
            current: (PathBuf::new(), Box::new(io::Cursor::new(manifest))),
            rest: sources.into_iter(),
        };
        std::iter::from_fn(move || stream.piece(piece_bytes).transpose())
    }
}

/// Opens each source only when its turn comes.
struct Stream {
    current: (PathBuf, Box<dyn Read + Send>),
    rest: std::vec::IntoIter<(PathBuf, u64)>,
}

impl Stream {
    fn piece(&mut self, bytes: usize) -> Result<Option<Vec<u8>>, Error> {
        let mut piece = Vec::with_capacity(bytes);
        loop {
            let (path, reader) = &mut self.current;
            let read = reader.take((bytes - piece.len()) as u64).read_to_end(&mut piece);
            read.map_err(|error| Error::Source(path.clone(), error))?;
            let Some((path, size)) = (piece.len() < bytes).then(|| self.rest.next()).flatten()
            else {
                return Ok((!piece.is_empty()).then_some(piece));
            };
            let file = File::open(&path).map_err(|error| Error::Source(path.clone(), error))?;
            self.current = (path, Box::new(file.take(size)));
        }
    }
}

/// Where a listed path lands: as written, unless that would lead out of the destination.
fn landing(listed: &Path) -> PathBuf {
    let parts = listed.components().filter(|part| *part != Component::CurDir);
    match parts.clone().all(|part| matches!(part, Component::Normal(_))) {
        true => parts.collect(),
        false => listed.file_name().unwrap_or_default().into(),
    }
}

/// The name and file of each library that the loader would give `program`. A script has none.
fn libraries(program: &Path, path: Option<&OsStr>) -> Result<Vec<(PathBuf, PathBuf)>, Error> {
    let listing =
        Command::new("ldd").arg(program).env(LIBRARY_PATH, path.unwrap_or_default()).output();
    let listing = listing.map_err(|error| Error::Source("libraries without ldd".into(), error))?;
    let mut libraries = Vec::new();
    for line in listing.stdout.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii) {
        // Such as `libz.so.1 => /lib/libz.so.1 (0x00007f0000000000)`.
        let Some(arrow) = memchr::memmem::find(line, b" => ") else { continue };
        let (name, file) = (String::from_utf8_lossy(&line[..arrow]), &line[arrow + 4..]);
        let Some(end) = memchr::memmem::rfind(file, b" (0x") else {
            return Err(Error::NoLibrary(program.to_owned(), name.into()));
        };
        let stem = name.split('.').next().unwrap_or_default();
        if !NEVER_SHIPPED.contains(&stem) && !name.contains('/') {
            libraries.push((name.as_ref().into(), OsStr::from_bytes(&file[..end]).into()));
        }
    }
    Ok(libraries)
}
