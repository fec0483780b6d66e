//! Finds the MPI library that a program will load, as the dynamic loader would. See ld.so(8).

use std::{
    collections::BTreeSet,
    env,
    fs::{self, File},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use elf::{ElfStream, abi, endian::AnyEndian, section::SectionHeader};

use super::Command;

/// The languages' own libraries and MPICH's, which start or join no job unless the program asks.
const RUNTIME: [&str; 15] = [
    "ld-linux",
    "libc.so",
    "libdl.so",
    "libgcc_s.so",
    "libgfortran.so",
    "libgomp.so",
    "libm.so",
    "libmpi.so",
    "libmpich.so",
    "libmpichfort.so",
    "libmpifort.so",
    "libpthread.so",
    "libquadmath.so",
    "librt.so",
    "libstdc++.so",
];

/// Parts of the names, in C or Fortran, of the calls that meet other jobs, use UCX directly, or
/// load or run code that we have not read.
const REACHING_OUT: [&str; 12] = [
    "comm_accept",
    "comm_connect",
    "comm_join",
    "spawn",
    "ucp_",
    "dlopen",
    "execl",
    "execv",
    "execute_command_line",
    "popen\0",
    "system\0",
    "system_sub\0",
];

/// A program with more libraries is not worth reading through.
const MAX_LIBRARIES: usize = 32;

/// A program or shared library.
struct Object {
    needed: Vec<String>,
    /// Where to look for those before `LD_LIBRARY_PATH`, and after it.
    rpath: Vec<PathBuf>,
    runpath: Vec<PathBuf>,
}

impl Object {
    fn read(path: &Path) -> Option<Self> {
        let (mut elf, strings) = open(path)?;
        let entries: Vec<_> =
            elf.dynamic().ok()??.iter().map(|it| (it.d_tag, it.d_val())).collect();
        let strings = elf.section_data_as_strtab(&strings).ok()?;
        let values = |tag| {
            let offsets = entries.iter().filter(move |entry| entry.0 == tag);
            offsets.filter_map(|entry| strings.get(entry.1 as usize).ok())
        };
        let directories = |tag| {
            let expand = |list: &str| {
                let origin = fs::canonicalize(path).ok()?.parent()?.to_str()?.to_owned();
                Some(list.replace("${ORIGIN}", &origin).replace("$ORIGIN", &origin))
            };
            let list = values(tag).next().and_then(expand);
            list.iter().flat_map(env::split_paths).collect()
        };
        Some(Self {
            needed: values(abi::DT_NEEDED).map(Into::into).collect(),
            rpath: directories(abi::DT_RPATH),
            runpath: directories(abi::DT_RUNPATH),
        })
    }

    fn locate(&self, name: &str, command: &Command) -> Option<PathBuf> {
        let rpath = self.rpath.iter().filter(|_| self.runpath.is_empty()).cloned();
        let library_path = command.get("LD_LIBRARY_PATH");
        let library_path = library_path.into_iter().flat_map(env::split_paths);
        let directories = rpath.chain(library_path).chain(self.runpath.iter().cloned());
        let mut candidates = directories.map(|it| command.directory.join(it).join(name));
        candidates.find(|path| path.exists()).or_else(|| in_loader_cache(name))
    }
}

/// An ELF file, and the section that names its dynamic symbols and libraries.
fn open(path: &Path) -> Option<(ElfStream<AnyEndian, File>, SectionHeader)> {
    let elf = ElfStream::open_stream(File::open(path).ok()?).ok()?;
    let sections = elf.section_headers();
    let dynamic = sections.iter().find(|section| section.sh_type == abi::SHT_DYNAMIC)?;
    let strings = *sections.get(dynamic.sh_link as usize)?;
    Some((elf, strings))
}

/// A library's constants, which are a small part of it.
pub(super) fn constants_of(path: &Path) -> Option<Vec<u8>> {
    let (mut elf, _) = open(path)?;
    let section = *elf.section_header_by_name(".rodata").ok()??;
    Some(elf.section_data(&section).ok()?.0.to_vec())
}

fn reaches_out(path: &Path) -> Option<bool> {
    let (mut elf, strings) = open(path)?;
    let names = elf.section_data(&strings).ok()?.0.to_ascii_lowercase();
    Some(REACHING_OUT.iter().any(|part| memchr::memmem::find(&names, part.as_bytes()).is_some()))
}

/// The cache ends with each library's full path, as a C string. If it offers a choice, we are
/// not sure enough.
fn in_loader_cache(name: &str) -> Option<PathBuf> {
    let cache = fs::read("/etc/ld.so.cache").ok()?;
    let ending = format!("/{name}\0");
    let mut paths = memchr::memmem::find_iter(&cache, &ending).filter_map(|at| {
        let start = memchr::memrchr(0, &cache[..at])? + 1;
        str::from_utf8(&cache[start..at + ending.len() - 1]).ok()
    });
    paths.next().filter(|_| paths.next().is_none()).map(Into::into)
}

/// The extension module through which a Python interpreter would load MPI, if it has just one.
pub(super) fn mpi4py_of(interpreter: &Path, command: &Command) -> Option<PathBuf> {
    let entries = |directory: PathBuf, prefix: &'static str| {
        let entries = fs::read_dir(directory).into_iter().flatten().flatten();
        let named =
            entries.filter(move |it| it.file_name().as_bytes().starts_with(prefix.as_bytes()));
        named.map(|entry| entry.path())
    };
    let prefix = interpreter.parent()?.parent()?;
    let user = command.get("HOME").map(|home| Path::new(&home).join(".local"));
    let prefixes = [prefix.to_owned(), prefix.join("local")].into_iter().chain(user);
    let versions = prefixes.flat_map(|prefix| entries(prefix.join("lib"), "python3"));
    let installed = versions.flat_map(|it| [it.join("site-packages"), it.join("dist-packages")]);
    let listed = command.get("PYTHONPATH");
    let packages = listed.into_iter().flat_map(env::split_paths).chain(installed);
    let modules: BTreeSet<_> = packages
        .flat_map(|packages| entries(packages.join("mpi4py"), "MPI."))
        .filter(|path| path.extension() == Some("so".as_ref()))
        .filter_map(|path| fs::canonicalize(path).ok())
        .collect();
    modules.first().filter(|_| modules.len() == 1).cloned()
}

/// What a binary and its libraries are linked with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Linkage {
    OpenMpi,
    OtherMpi,
    /// No MPI, as far as can be seen, but it may load or run code that has some.
    RunsOtherCode,
    Plain,
}

impl Linkage {
    /// `None` if the file is no binary.
    pub fn of(binary: &Path, command: &Command) -> Option<Self> {
        const OPEN_MPI: [&str; 3] = ["libmpi.so.40", "libmpi_mpifh.", "libopen-pal."];
        const OTHER_MPI: [&str; 2] = ["libmpi.so.12", "libmpich"];
        let is_among = |name: &str, list: &[&str]| list.iter().any(|it| name.starts_with(it));

        let mut linkage = if reaches_out(binary)? { Self::RunsOtherCode } else { Self::Plain };
        let mut unread = Vec::from_iter(Object::read(binary));
        let mut seen = BTreeSet::new();
        while let Some(object) = unread.pop() {
            if object.needed.iter().any(|name| is_among(name, &OPEN_MPI)) {
                return Some(Self::OpenMpi);
            }
            if object.needed.iter().any(|name| is_among(name, &OTHER_MPI)) {
                return Some(Self::OtherMpi);
            }
            for name in object.needed.iter().filter(|name| !is_among(name, &RUNTIME)) {
                if !seen.insert(name.clone()) {
                    continue;
                }
                let path = (seen.len() <= MAX_LIBRARIES).then(|| object.locate(name, command));
                match path.flatten().and_then(|path| Object::read(&path)) {
                    Some(library) => unread.push(library),
                    None => linkage = Self::RunsOtherCode,
                }
            }
        }
        Some(linkage)
    }
}

/// The parts of MPI that a program will load.
#[derive(Debug, Default)]
pub(super) struct Libraries {
    program: PathBuf,
    found: Vec<(String, PathBuf)>,
    /// They load when an interpreter asks for them, not before `main`.
    pub interpreted: bool,
    /// The program has its own use for hwloc.
    pub uses_hwloc: bool,
}

impl Libraries {
    /// For a program that has nothing to do with MPI, this reads only the program's headers.
    pub fn of(command: &Command) -> Self {
        const FOLLOWED: [&str; 5] = ["libhwloc.", "libmpi", "libopen-pal", "libucp.", "libucs."];
        let Some(program) = command.program() else { return Self::default() };
        let interpreted =
            program.file_name().is_some_and(|it| it.as_bytes().starts_with(b"python"));
        let first = if interpreted { mpi4py_of(&program, command) } else { Some(program.clone()) };
        let mut unread = Vec::from_iter(first.and_then(|path| Object::read(&path)));
        let uses_hwloc =
            unread.iter().flat_map(|it| &it.needed).any(|it| it.starts_with("libhwloc"));
        let mut libraries = Self { program, found: Vec::new(), interpreted, uses_hwloc };
        while let Some(object) = unread.pop() {
            for name in &object.needed {
                if FOLLOWED.iter().any(|prefix| name.starts_with(prefix))
                    && libraries.named(name).is_none()
                    && let Some(path) = object.locate(name, command)
                {
                    unread.extend(Object::read(&path));
                    libraries.found.push((name.clone(), path));
                }
            }
        }
        libraries
    }

    /// Whether the program might talk to processes outside its job. If unsure, it might.
    pub fn may_reach_other_jobs(&self, command: &Command) -> bool {
        let keeps_to_itself = || {
            let (mut unread, mut seen) = (vec![self.program.clone()], BTreeSet::new());
            while let Some(path) = unread.pop() {
                let object = Object::read(&path).filter(|_| reaches_out(&path) == Some(false))?;
                for name in &object.needed {
                    if !RUNTIME.iter().any(|it| name.starts_with(it)) && seen.insert(name.clone()) {
                        let path = object.locate(name, command);
                        unread.push(path.filter(|_| seen.len() <= MAX_LIBRARIES)?);
                    }
                }
            }
            Some(())
        };
        command.get("LD_PRELOAD").is_some() || keeps_to_itself().is_none()
    }

    /// The library whose name starts with `prefix`.
    pub fn named(&self, prefix: &str) -> Option<&Path> {
        self.found.iter().find(|(name, _)| name.starts_with(prefix)).map(|(_, path)| &**path)
    }
}
