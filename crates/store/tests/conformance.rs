//! What every store must do. Each check runs on a local folder, and on the bucket at
//! `SHARDKEEP_TEST_URL`, which `tests/test_buckets.py` provides for each cloud.
#![allow(clippy::unwrap_used)]

use std::io::{self, ErrorKind, Write};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, SystemTime};

use shardkeep_array::Buffer;
use shardkeep_store::{
    Address, Cloud, Features, IfExists, LocalStore, RemoteStore, SequentialWriter, Store, Writer,
};

const MIB: usize = 1 << 20;

macro_rules! conformance {
    ($($check:ident),* $(,)?) => {
        mod local {$(
            #[test]
            fn $check() {
                let folder = tempfile::tempdir().unwrap();
                let store = super::LocalStore::new(folder.path().into(), super::Features::default());
                super::$check(&*super::folder(&store, "new"));
            }
        )*}

        mod bucket {$(
            #[test]
            #[ignore = "needs a server"]
            fn $check() {
                super::$check(&*super::folder(&super::remote(), stringify!($check)));
            }
        )*}
    };
}

conformance!(
    what_is_missing_is_not_found,
    small_files_are_written_once,
    names_are_kept_as_they_are,
    a_listing_has_files_and_folders,
    appends_from_many_threads_land_at_their_offsets,
    a_staged_file_appears_whole_or_not_at_all,
    a_file_is_written_in_pieces_of_any_length,
    a_link_outlives_its_source,
    publishing_consumes_the_marker,
    a_revoked_marker_cannot_be_published,
    one_of_many_publishers_wins,
    publishing_and_revoking_have_one_outcome,
);

fn remote() -> RemoteStore {
    let url = std::env::var("SHARDKEEP_TEST_URL").unwrap();
    let (scheme, rest) = url.split_once(':').unwrap();
    RemoteStore::new(Address::parse(Cloud::of_scheme(scheme).unwrap(), rest).unwrap(), &[]).unwrap()
}

fn folder(parent: &dyn Store, name: &str) -> Arc<dyn Store> {
    let child = parent.child(name);
    child.create_folder().unwrap();
    child
}

fn kind<T>(result: io::Result<T>) -> Option<ErrorKind> {
    result.err().map(|error| error.kind())
}

fn contents(store: &dyn Store, name: &str) -> Vec<u8> {
    let mut reader = store.open(name).unwrap();
    reader.read(0..reader.size(), &mut Buffer::default()).unwrap().to_vec()
}

fn names(store: &dyn Store) -> Vec<String> {
    let mut names = match store.list() {
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        result => result.unwrap(),
    };
    names.sort();
    names
}

/// Bytes that differ by `seed` and by position.
fn pattern(seed: u8, length: usize) -> Buffer {
    let period: Vec<_> = (0..251u8).map(|i| i.wrapping_mul(seed | 1) ^ seed).collect();
    let mut buffer = Buffer::paged(length).unwrap();
    buffer.copy_from_slice(&period.repeat(length.div_ceil(period.len()))[..length]);
    buffer
}

fn what_is_missing_is_not_found(store: &dyn Store) {
    folder(store, "folder").put("file", b"x").unwrap();
    let missing = Some(ErrorKind::NotFound);
    assert_eq!(kind(store.open("nothing")), missing);
    assert_eq!(kind(store.open("nothing/file")), missing);
    assert_eq!(kind(store.modified("nothing")), missing);
    assert_eq!(kind(store.touch("nothing")), missing);
    assert_eq!(kind(store.child("fold").list()), missing);
    let read = |mut reader: Box<dyn shardkeep_store::Reader>| {
        reader.read(0..reader.size(), &mut Buffer::default()).map(drop)
    };
    let opened = kind(store.open("folder").and_then(read));
    assert!(matches!(opened, Some(ErrorKind::NotFound | ErrorKind::IsADirectory)), "{opened:?}");
    store.remove("nothing").unwrap();
    store.remove_all(&[]).unwrap();
    assert_eq!(names(store), ["folder"]);
}

fn small_files_are_written_once(store: &dyn Store) {
    for (name, bytes) in [("empty", &b""[..]), ("short", b"abc"), ("long", &pattern(1, 200_000))] {
        store.put(name, bytes).unwrap();
        assert_eq!(kind(store.put(name, bytes)), Some(ErrorKind::AlreadyExists));
        store.touch(name).unwrap();
        assert_eq!(contents(store, name), bytes);
        let (mut reader, size) = (store.open_immutable(name).unwrap(), bytes.len());
        let mut scratch = Buffer::default();
        for range in [0..0, size / 4..size / 2, size / 2..size, size..size] {
            let read = reader.read(range.start as u64..range.end as u64, &mut scratch);
            assert_eq!(read.unwrap(), &bytes[range]);
        }
        let too_far = reader.read(0..size as u64 + 1, &mut scratch);
        assert_eq!(kind(too_far), Some(ErrorKind::UnexpectedEof));
        let (modified, slack) = (store.modified(name).unwrap(), Duration::from_secs(600));
        assert!((modified - slack..modified + slack).contains(&SystemTime::now()));
    }
}

fn names_are_kept_as_they_are(store: &dyn Store) {
    let odd = ["a b", "a%20b", "a+b", "a=1&b?c#d", "x<y>'\"", "größe ☃"];
    let inner = folder(store, "100% a+b é");
    for name in odd {
        inner.put(name, name.as_bytes()).unwrap();
    }
    let mut sorted = odd;
    sorted.sort_unstable();
    assert_eq!(names(&*inner), sorted);
    for name in odd {
        assert_eq!(contents(store, &format!("100% a+b é/{name}")), name.as_bytes());
    }
    inner.remove_all(&odd.map(String::from)).unwrap();
    assert_eq!(names(&*inner), [""; 0]);
}

fn a_listing_has_files_and_folders(store: &dyn Store) {
    let files: Vec<_> = (0..8).map(|i| format!("file{i}")).collect();
    files.iter().for_each(|name| store.put(name, b"").unwrap());
    folder(store, "1/deep").put("file", b"x").unwrap();
    folder(store, "10").put("file", b"x").unwrap();
    assert_eq!(names(store), [&["1".into(), "10".into()], &files[..]].concat());
    assert_eq!(names(&*store.child("1")), ["deep"]);
    store.remove_all(&[&["nothing".into()], &files[1..]].concat()).unwrap();
    assert_eq!(names(store), ["1", "10", "file0"]);
}

fn appends_from_many_threads_land_at_their_offsets(store: &dyn Store) {
    let writer = store.create("large", 0).unwrap();
    let append = |seed, length| {
        let bytes = pattern(seed, length);
        (writer.append(&bytes).unwrap(), bytes)
    };
    let mut pieces: Vec<_> = thread::scope(|scope| {
        let lengths = [9 * MIB, 4096, 3 * MIB, 5 * MIB];
        let threads: Vec<_> =
            (1..).zip(lengths).map(|(seed, n)| scope.spawn(move || append(seed, n))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    let (end, padded) = append(9, 4096);
    writer.finish(end + 100).unwrap();
    pieces.push((end, pattern(9, 100)));
    assert_eq!(padded[..100], pieces[4].1[..]);
    let (mut reader, mut scratch) = (store.open("large").unwrap(), Buffer::default());
    assert_eq!(reader.size(), pieces.iter().map(|(_, bytes)| bytes.len() as u64).sum::<u64>());
    for (offset, bytes) in pieces {
        let read = reader.read(offset..offset + bytes.len() as u64, &mut scratch).unwrap();
        assert!(read == &bytes[..], "at {offset}");
    }
}

fn a_staged_file_appears_whole_or_not_at_all(store: &dyn Store) {
    for length in [0, 4096, 8 * MIB + 4096] {
        let stage = |seed, replace| -> Box<dyn Writer> {
            let writer = store.stage("file", 0, replace).unwrap();
            writer.append(&pattern(seed, length)).unwrap();
            writer
        };
        drop(stage(1, IfExists::Fail));
        assert_eq!(names(store), [""; 0]);
        let (first, second) = (stage(2, IfExists::Fail), stage(3, IfExists::Fail));
        assert_eq!(kind(store.open("file")), Some(ErrorKind::NotFound));
        first.finish(length as u64).unwrap();
        assert_eq!(kind(second.finish(length as u64)), Some(ErrorKind::AlreadyExists));
        drop((first, second));
        assert!(contents(store, "file") == pattern(2, length)[..]);
        stage(4, IfExists::Replace).finish(length as u64).unwrap();
        assert!(contents(store, "file") == pattern(4, length)[..]);
        assert_eq!(names(store), ["file"]);
        store.remove("file").unwrap();
    }
}

fn a_file_is_written_in_pieces_of_any_length(store: &dyn Store) {
    for length in [0, 1, 8192, 8193, 30_000] {
        let bytes = pattern(length as u8, length);
        let mut file =
            SequentialWriter::with_memory(store, "file", 1 << 20, IfExists::Fail, 8192).unwrap();
        bytes.chunks(777).for_each(|piece| file.write_all(piece).unwrap());
        file.flush().unwrap();
        assert_eq!(kind(store.open("file")), Some(ErrorKind::NotFound));
        file.finish().unwrap();
        assert!(contents(store, "file") == bytes[..], "{length}");
        store.remove("file").unwrap();
    }
}

fn a_link_outlives_its_source(store: &dyn Store) {
    let (old, new) = (folder(store, "o l+d"), folder(store, "new"));
    old.put("file", &pattern(1, 100_000)).unwrap();
    new.link("link", &*old, "file").unwrap();
    old.remove("file").unwrap();
    assert_eq!(contents(&*new, "link"), pattern(1, 100_000)[..]);
    assert!(new.link("other", &*old, "file").is_err());
    assert_eq!(names(&*new), ["link"]);
}

fn publishing_consumes_the_marker(store: &dyn Store) {
    ["a", "b", "c"].into_iter().for_each(|marker| store.put(marker, b"").unwrap());
    store.touch("c").unwrap();
    store.publish("a", "root", b"first", IfExists::Fail).unwrap();
    assert_eq!(
        kind(store.publish("b", "root", b"second", IfExists::Fail)),
        Some(ErrorKind::AlreadyExists)
    );
    assert_eq!(contents(store, "root"), b"first");
    store.publish("c", "root", b"third", IfExists::Replace).unwrap();
    assert_eq!(contents(store, "root"), b"third");
    assert!(store.revoke("b", "root").unwrap());
    assert_eq!(names(store), ["root"]);
}

fn a_revoked_marker_cannot_be_published(store: &dyn Store) {
    for replace in [IfExists::Fail, IfExists::Replace] {
        store.put("marker", b"").unwrap();
        assert!(store.revoke("marker", "root").unwrap());
        assert_eq!(kind(store.touch("marker")), Some(ErrorKind::NotFound));
        assert_eq!(kind(store.publish("marker", "root", b"x", replace)), Some(ErrorKind::NotFound));
        assert_eq!(names(store), [""; 0]);
    }
}

fn one_of_many_publishers_wins(store: &dyn Store) {
    let race = |replace: IfExists| -> Vec<String> {
        let publish = |name: String| {
            store.put(&name, b"").unwrap();
            match kind(store.publish(&name, "root", name.as_bytes(), replace)) {
                Some(ErrorKind::AlreadyExists) => None,
                other => other.is_none().then_some(name).or_else(|| unreachable!("{other:?}")),
            }
        };
        thread::scope(|scope| {
            let start = |i| scope.spawn(move || publish(format!("{replace:?}{i}")));
            let threads: Vec<_> = (0..4).map(start).collect();
            threads.into_iter().filter_map(|thread| thread.join().unwrap()).collect()
        })
    };
    let root = || String::from_utf8(contents(store, "root")).unwrap();
    assert_eq!(race(IfExists::Fail), [root()]);
    let all = race(IfExists::Replace);
    assert!(all.len() == 4 && all.contains(&root()), "{all:?}");
}

fn publishing_and_revoking_have_one_outcome(store: &dyn Store) {
    for round in 0..10 {
        let (marker, root) = (&format!("marker{round}"), &format!("root{round}"));
        store.put(marker, b"").unwrap();
        thread::scope(|scope| {
            let publisher = scope.spawn(|| store.publish(marker, root, b"x", IfExists::Fail));
            thread::sleep(Duration::from_millis(round));
            // This is when clean-up would delete the save's data.
            let is_ruled_out = store.revoke(marker, root).unwrap() && store.open(root).is_err();
            let is_published = publisher.join().unwrap().is_ok();
            assert_eq!(store.open(root).is_ok(), is_published);
            assert!(!(is_ruled_out && is_published));
        });
    }
}
