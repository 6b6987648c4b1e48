//! Publishing and its clean-up, under a fault at every operation of the store.
#![allow(clippy::unwrap_used, clippy::panic)]

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use shardkeep::engine::array::View;
use shardkeep::engine::format::live::FullName;
use shardkeep::engine::format::native::{Layout, ROOT, SaveId};
use shardkeep::engine::format::{ArrayInfo, Hash, Role};
use shardkeep::engine::store::faulty::{FaultyStore, Outcome};
use shardkeep::engine::store::{Features, LocalStore};
use shardkeep::engine::{
    ArraySpec, Budget, Draft, Existing, Folder, Monitor, Piece, Publication, Publisher, Reading,
    Source, Subscription, Target, WriteOptions,
};
use shardkeep::{Casting, Compression, DType, Region, Result, Tree};

const LENGTH: usize = 3000;
const BUDGET: Budget = Budget { memory: 8 << 20, threads: 1, is_limited: true };

/// Versions differ in two elements.
fn weights(number: u64) -> Vec<u8> {
    let mut bytes = Vec::from_iter((0..LENGTH).map(|i| (i * 7) as u8));
    bytes[number as usize * 31] ^= 0x55;
    bytes
}

fn local(path: &Path) -> LocalStore {
    LocalStore::new(path.to_owned(), Features::default())
}

fn save_full(publication: &Publication, id: SaveId, monitor: &Monitor) -> Result<()> {
    let (session, _) = publication.full()?;
    let compression = Compression::None;
    let options =
        WriteOptions { compression, budget: BUDGET, base: None, base_is_optional: false, monitor };
    let transaction = session.begin(Some(id), Existing::Refuse)?;
    let report = session.write(&transaction, &options).inspect_err(|_| session.abort())?;
    session.commit(&[report], monitor).map(drop)
}

/// Takes a version through the steps that the Python package does.
fn publish(publisher: &Arc<Publisher>, number: u64) -> Result<()> {
    static IDS: AtomicUsize = AtomicUsize::new(1);
    let info = ArrayInfo { shape: [LENGTH][..].into(), dtype: DType::UInt8, role: Role::Array };
    let view = View::contiguous(info.region(), info.dtype);
    let draft = Draft {
        number,
        tree: Tree::Array(0),
        specs: vec![ArraySpec { info, layout: 0, compare: false }],
        layouts: vec![Layout { grid: Default::default(), holders: vec![0], sharding: None }],
        objects: Default::default(),
        dtype: None,
        process: 0,
        processes: 1,
    };
    let (publication, feed) = Publication::new(Arc::clone(publisher), draft)?;
    feed.push([Piece { spec: 0, view, bytes: Arc::new(weights(number)), charge: 0 }])?;
    drop(feed);
    let monitor = &Monitor::default();
    let id = SaveId(Hash(IDS.fetch_add(1, Relaxed) as u128));
    let name = FullName { position: publisher.begin()?, id };
    let is_patch = publication.scan(name, BUDGET, monitor)?.base.is_some();
    if is_patch {
        publication.commit(Some(vec![publication.finish_patch(monitor)?]), monitor)?;
    } else {
        save_full(&publication, id, monitor)?;
        publication.commit(None, monitor)?;
    }
    if publisher.tidy()? && is_patch && save_full(&publication, id, monitor).is_ok() {
        publisher.sweep();
    }
    publication.keep();
    Ok(())
}

fn read(source: &Source) -> Result<Vec<u8>> {
    let mut bytes = vec![0; LENGTH];
    let region = Region::whole(&[LENGTH]);
    let target = Target { array: 0, region, dtype: DType::UInt8, bytes: &mut bytes };
    source.read(vec![target], Casting::Exact, &Reading::new(BUDGET, &Monitor::default()))?;
    Ok(bytes)
}

/// Goes as far as it can. Every version on the way must be exact.
fn follow(subscription: &Subscription) -> Result<Option<u64>> {
    let monitor = Monitor::default();
    while subscription
        .advance(&|source| read(&source).map(drop), &Reading::new(BUDGET, &monitor))?
    {
        let (arrived, source) = subscription.pin().unwrap();
        assert_eq!(read(&source).unwrap(), weights(arrived.number));
    }
    Ok(subscription.arrived().map(|arrived| arrived.number))
}

fn newest(path: &Path) -> Option<u64> {
    follow(&Subscription::new(Folder::new(local(path)))).unwrap()
}

fn names(path: &Path, ending: &str) -> Vec<String> {
    let names = fs::read_dir(path).unwrap().map(|e| e.unwrap().file_name().into_string().unwrap());
    names.filter(|name| name.ends_with(ending)).collect()
}

/// A store whose operation number `at` has this outcome. After a crash, all later ones fail.
fn faulty(path: &Path, at: usize, outcome: Outcome, crash: bool) -> FaultyStore {
    FaultyStore::new(local(path), move |number, _| match number {
        _ if number == at => outcome,
        _ if number > at && crash => Outcome::Fail,
        _ => Outcome::Succeed,
    })
}

fn scratch() -> tempfile::TempDir {
    tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap()
}

/// The publisher takes over a folder, writes a full version, a patch with a full version beside it,
/// and sweeps away the earlier publisher's files.
#[test]
fn no_fault_loses_a_version_or_leaves_files_for_good() {
    for (outcome, crash) in
        [(Outcome::Fail, false), (Outcome::FailAfter, false), (Outcome::FailAfter, true)]
    {
        for at in 0.. {
            let folder = scratch();
            let path = folder.path();
            let start = |store| Arc::new(Publisher::new(store, Some(1)).unwrap());
            let earlier = start(Folder::new(local(path)));
            [1, 2].into_iter().for_each(|number| publish(&earlier, number).unwrap());

            let store = faulty(path, at, outcome, crash);
            let publisher = start(Folder::new(store.clone()));
            let mut last = 2;
            for number in [3, 4] {
                let published = publish(&publisher, number);
                let found = newest(path).unwrap();
                let is_right = found == number || (published.is_err() && found == last);
                assert!(is_right, "{found} after {published:?}, at {:?}", store.log().get(at));
                last = found;
            }
            let is_untouched = store.log().len() <= at;

            // A marker that names this process would pass for that of a running save.
            let is_marked = |name: &String| !names(&path.join(name), ".pending").is_empty();
            let marked = Vec::from_iter(names(path, ".full").into_iter().filter(is_marked));
            let publisher = if crash { start(Folder::new(local(path))) } else { publisher };
            let published = [5, 6, 7, 8].map(|number| publish(&publisher, number));
            if is_untouched {
                assert!(at > 60, "only {at} operations");
                break;
            }
            assert!(published.iter().all(Result::is_ok), "{published:?}");
            assert_eq!(newest(path), Some(8));
            let mut fulls = names(path, ".full");
            fulls.retain(|name| !marked.contains(name));
            let is_whole = |name: &String| path.join(name).join(ROOT).exists();
            assert!(fulls.len() == 2 && fulls.iter().all(is_whole), "{:?}", store.log().get(at));
            assert_eq!(names(path, ".record").len(), 2);
            assert_eq!(names(&path.join("patches"), "").len(), 2);
        }
    }
}

#[test]
fn a_subscriber_gets_the_newest_version_after_a_fault_in_any_of_its_reads() {
    for at in 0.. {
        let folder = scratch();
        let path = folder.path();
        let publisher = Arc::new(Publisher::new(Folder::new(local(path)), None).unwrap());
        (1..=3).for_each(|number| publish(&publisher, number).unwrap());
        let store = faulty(path, at, Outcome::Fail, false);
        let subscription = Subscription::new(Folder::new(store.clone()));
        let found = follow(&subscription).or_else(|_| follow(&subscription));
        assert_eq!(found.unwrap(), Some(3), "{:?}", store.log().get(at));
        if store.log().len() <= at {
            return assert!(at > 15, "only {at} operations");
        }
    }
}
