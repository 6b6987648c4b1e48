//! Stands between the standard library and the C library, so that the local store's own code runs
//! on calls that fail, fall short or are refused.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{CStr, OsStr, c_char, c_int, c_uint, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

#[derive(Debug)]
pub struct Call {
    pub name: &'static str,
    pub path: PathBuf,
    /// Bytes to read or write.
    pub length: usize,
    /// Where in the file, if the call says so.
    pub offset: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Done,
    /// Only so many bytes are read or written.
    Short(usize),
    /// It has no effect, and sets this `errno`.
    Failed(c_int),
    /// If it takes effect, it sets this `errno` all the same.
    FailedAfter(c_int),
}

type Judge = Arc<Mutex<dyn FnMut(&Call) -> Outcome + Send>>;

static WATCHED: Mutex<Vec<(PathBuf, Judge)>> = Mutex::new(Vec::new());

thread_local! {
    static IS_JUDGING: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work`, and asks `judge` before each call that any thread makes on a path under `folder`.
pub fn watching<T>(
    folder: &Path,
    judge: impl FnMut(&Call) -> Outcome + Send + 'static,
    work: impl FnOnce() -> T,
) -> T {
    WATCHED.lock().unwrap().push((folder.to_owned(), Arc::new(Mutex::new(judge))));
    let result = work();
    // Dropping a judge may close files, which takes the lock.
    let removed: Vec<_> =
        WATCHED.lock().unwrap().extract_if(.., |(other, _)| other == folder).collect();
    drop(removed);
    result
}

fn intercept(call: Call, perform: impl FnOnce(usize) -> i64) -> i64 {
    let is_above = |(folder, _): &&(PathBuf, Judge)| call.path.starts_with(folder);
    let judge = WATCHED.lock().unwrap().iter().find(is_above).map(|(_, judge)| Arc::clone(judge));
    let Some(judge) = judge.filter(|_| !IS_JUDGING.replace(true)) else {
        return perform(call.length);
    };
    // The lock is held through the call, so that the judge sees files at rest.
    let mut judge = judge.lock().unwrap();
    let outcome = judge(&call);
    IS_JUDGING.set(false);
    match outcome {
        Outcome::Done => perform(call.length),
        Outcome::Short(length) => perform(length),
        Outcome::Failed(errno) | Outcome::FailedAfter(errno) => {
            // A descriptor is released even if closing it fails.
            let takes_effect = outcome == Outcome::FailedAfter(errno) || call.name == "close";
            if takes_effect && perform(call.length) == -1 {
                return -1;
            }
            // SAFETY: the location is this thread's own.
            unsafe { *libc::__errno_location() = errno };
            -1
        }
    }
}

fn opened(name: &'static str, descriptor: c_int, length: usize) -> Call {
    let path = std::fs::read_link(format!("/proc/self/fd/{descriptor}")).unwrap_or_default();
    Call { name, path, length, offset: None }
}

fn named(name: &'static str, path: *const c_char) -> Call {
    // SAFETY: each of these calls takes a C string.
    let path = OsStr::from_bytes(unsafe { CStr::from_ptr(path) }.to_bytes()).into();
    Call { name, path, length: 0, offset: None }
}

fn kind_of_open(flags: c_int) -> &'static str {
    match flags {
        _ if flags & libc::O_CREAT != 0 => "create",
        _ if flags & libc::O_ACCMODE != libc::O_RDONLY => "reopen",
        _ => "open",
    }
}

/// A mount of an object store would copy all that is in a folder. Only a save in Orbax's format has
/// no other way, and one of its two names then ends as a marker's does.
fn renamed(from: *const c_char, to: *const c_char) -> Call {
    let (from, to) = (named("rename", from), named("rename", to));
    let is_orbax =
        [&from, &to].iter().any(|call| call.path.extension() == Some("pending".as_ref()));
    assert!(is_orbax || !from.path.is_dir(), "a folder is renamed");
    to
}

/// Defines functions of the C library, which the linker then prefers, in terms of system calls.
macro_rules! interpose {
    ($($name:ident($($parameter:ident: $type:ty),*) -> $result:ty =
        $call:expr, |$length:pat_param| $number:ident($($argument:expr),*);)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($parameter: $type),*) -> $result {
            // SAFETY: the caller's arguments are passed on, with at most a shorter length.
            let perform = |$length| unsafe { libc::syscall(libc::$number, $($argument as i64),*) };
            intercept($call, perform) as $result
        }
    )*};
}

const HERE: c_int = libc::AT_FDCWD;

interpose! {
    open64(path: *const c_char, flags: c_int, mode: c_uint) -> c_int =
        named(kind_of_open(flags), path), |_| SYS_openat(HERE, path, flags, mode);
    mkdir(path: *const c_char, mode: c_uint) -> c_int =
        named("mkdir", path), |_| SYS_mkdirat(HERE, path, mode);
    rmdir(path: *const c_char) -> c_int =
        named("rmdir", path), |_| SYS_unlinkat(HERE, path, libc::AT_REMOVEDIR);
    unlink(path: *const c_char) -> c_int =
        named("unlink", path), |_| SYS_unlinkat(HERE, path, 0);
    rename(from: *const c_char, to: *const c_char) -> c_int =
        renamed(from, to), |_| SYS_renameat2(HERE, from, HERE, to, 0);
    linkat(a: c_int, from: *const c_char, b: c_int, to: *const c_char, flags: c_int) -> c_int =
        named("link", to), |_| SYS_linkat(a, from, b, to, flags);
    ftruncate64(file: c_int, size: i64) -> c_int =
        opened("truncate", file, 0), |_| SYS_ftruncate(file, size);
    write(file: c_int, bytes: *const c_void, length: usize) -> isize =
        opened("write", file, length), |length| SYS_write(file, bytes, length);
    pwrite64(file: c_int, bytes: *const c_void, length: usize, at: i64) -> isize =
        Call { offset: Some(at as u64), ..opened("write", file, length) },
        |length| SYS_pwrite64(file, bytes, length, at);
    pread64(file: c_int, bytes: *mut c_void, length: usize, at: i64) -> isize =
        opened("read", file, length), |length| SYS_pread64(file, bytes, length, at);
}

/// Only a file that is open for writing has anything to lose.
#[unsafe(no_mangle)]
extern "C" fn close(file: c_int) -> c_int {
    // SAFETY: the descriptor is the caller's, and is closed once.
    let perform = |_| unsafe { libc::syscall(libc::SYS_close, file as i64) };
    // SAFETY: this only reads the descriptor's flags.
    let flags = unsafe { libc::fcntl(file, libc::F_GETFL) };
    if flags & libc::O_ACCMODE == libc::O_RDONLY {
        return perform(0) as c_int;
    }
    intercept(opened("close", file, 0), perform) as c_int
}

#[unsafe(no_mangle)]
extern "C" fn opendir(path: *const c_char) -> *mut libc::DIR {
    let flags = libc::O_DIRECTORY | libc::O_CLOEXEC;
    // SAFETY: the caller passes a C string.
    let open = |_| unsafe { libc::syscall(libc::SYS_openat, HERE as i64, path, flags as i64) };
    match intercept(named("list", path), open) {
        -1 => std::ptr::null_mut(),
        // SAFETY: the descriptor is open, and the stream takes it over.
        folder => unsafe { libc::fdopendir(folder as c_int) },
    }
}

/// What is in a folder of this name is reported to be on a FUSE mount.
pub const FUSE_MOUNT: &str = "fuse-mount";

#[unsafe(no_mangle)]
extern "C" fn statfs(path: *const c_char, info: *mut libc::statfs) -> c_int {
    // SAFETY: the caller's arguments are passed on.
    let status = unsafe { libc::syscall(libc::SYS_statfs, path, info) };
    if status == 0 && named("statfs", path).path.iter().any(|part| part == FUSE_MOUNT) {
        // SAFETY: the kernel has just filled it.
        unsafe { (*info).f_type = libc::FUSE_SUPER_MAGIC };
    }
    status as c_int
}

/// No power is cut here, so the real disk need not be waited for.
#[unsafe(no_mangle)]
extern "C" fn fsync(file: c_int) -> c_int {
    intercept(opened("sync", file, 0), |_| 0) as c_int
}

#[unsafe(no_mangle)]
extern "C" fn fdatasync(file: c_int) -> c_int {
    fsync(file)
}

/// What a file system may lack.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Feature {
    ExclusiveRename,
    HardLinks,
    DirectIo,
    Locks,
    Preallocation,
}

/// Runs `work` in a thread to which, and to whose children, the kernel refuses these features with
/// the errors of a mount that lacks them. The store asks for some without the C library.
pub fn lacking<T: Send>(features: &[Feature], work: impl FnOnce() -> T + Send) -> T {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W};

    let step = |code: u32, k: u32, jf: u8| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut program = Vec::new();
    for feature in features {
        // A call, and the test that one of its arguments must pass.
        let (number, argument, test, value, errno) = match feature {
            Feature::ExclusiveRename => {
                let flags = libc::RENAME_NOREPLACE | libc::RENAME_EXCHANGE;
                (libc::SYS_renameat2, 4, BPF_JSET, flags, libc::EINVAL)
            }
            Feature::HardLinks => (libc::SYS_linkat, 0, BPF_JEQ, HERE as u32, libc::EPERM),
            Feature::DirectIo => (libc::SYS_fcntl, 1, BPF_JEQ, libc::F_SETFL as u32, libc::EINVAL),
            Feature::Preallocation => (libc::SYS_fallocate, 1, BPF_JEQ, 0, libc::EOPNOTSUPP),
            Feature::Locks => (libc::SYS_fcntl, 1, BPF_JEQ, libc::F_OFD_SETLK as u32, libc::ENOLCK),
        };
        program.extend([
            step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
            step(BPF_JMP | BPF_JEQ, number as u32, 3),
            step(BPF_LD | BPF_W | BPF_ABS, 16 + 8 * argument, 0),
            step(BPF_JMP | test, value, 1),
            step(BPF_RET, libc::SECCOMP_RET_ERRNO | errno as u32, 0),
        ]);
    }
    program.push(step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0));
    let filtered = move || {
        let filter = libc::sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
        // SAFETY: `filter` points to a whole program, which the kernel copies.
        let is_set = unsafe {
            libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1u64, 0u64, 0u64, 0u64) == 0
                && libc::prctl(libc::PR_SET_SECCOMP, u64::from(libc::SECCOMP_MODE_FILTER), &filter)
                    == 0
        };
        assert!(is_set, "{}", std::io::Error::last_os_error());
        work()
    };
    std::thread::scope(|scope| scope.spawn(filtered).join()).unwrap()
}
